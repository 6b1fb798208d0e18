"""Masks with named segments: DICOM SEG as highdicom writes it, RTSTRUCT and Slicer's .seg.nrrd."""

import highdicom as hd
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import FileMetaDataset, uid
from pydicom.sr.codedict import codes

import fedsim
from fedsim.errors import InputError
from sites.cases.masks.legend import make_legend
from sites.cases.masks.values import inspect_mask
from sites.catalogue.case import Case
from sites.catalogue.spec import SiteSpec
from sites.imaging import read_scan
from sites.imaging.volumes import in_file_order
from tests.helpers import write_table
from tests.sites.cases.test_masks import read_site
from tests.sites.imaging import builders
from tests.sites.imaging.builders import item

LIVER, TUMOUR = np.zeros((2, 12, 14, 8), bool)
LIVER[2:9, 3:11, 1:7], TUMOUR[3:5, 4:8, 2:4] = True, True
LABELS = LIVER + TUMOUR.astype(np.uint8)
BOTH = {"Liver": LIVER, "Tumour": TUMOUR}
ANATOMY = np.random.default_rng(0).integers(0, 200, LIVER.shape).astype(np.uint16)
PLANES = ["axial", "coronal", "sagittal"]
STUDY = {
    **dict.fromkeys(["PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], ""),
    **dict.fromkeys(["StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"], ""),
    "PatientID": "p1",
    "StudyInstanceUID": "1.2.4",
    "SOPClassUID": uid.CTImageStorage,
    "FrameOfReferenceUID": "1.2.5",
    "SliceThickness": 1,
}


def scanned(folder, plane="axial", volume=ANATOMY):
    sources = builders.slices(volume, plane, **STUDY)
    builders.save_all(sources, folder)
    return sources


def cut(voxels, plane="axial"):
    """[slices, rows, columns], as the scanner cut the image."""
    return np.stack([each.pixel_array for each in builders.slices(voxels.astype("u2"), plane)])


def seg(sources, frames, kind="BINARY", **options):
    """`frames` has [slices, rows, columns] for each name."""
    tissue = codes.SCT.Tissue
    described = [
        hd.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
        for number, name in enumerate(frames, start=1)
    ]
    pixels = np.stack([*frames.values()], -1)
    pixels = pixels.astype("f4" if kind == "FRACTIONAL" else "u1")
    made = (hd.UID(), 9, hd.UID(), 1, "maker", "model", "1", "1")
    return hd.seg.Segmentation(sources, pixels, kind, described, *made, **options)


def seg_of(sources, structures=BOTH, plane="axial", **options):
    return seg(sources, {name: cut(v, plane) for name, v in structures.items()}, **options)


def box(source, top, left, bottom, right):
    """A contour around these rows and columns, by the standard's equation C.7.6.2.1-1."""
    across, down = np.reshape(source.ImageOrientationPatient, (2, 3))
    corners = [(top, left), (top, right + 1), (bottom + 1, right + 1), (bottom + 1, left)]
    return [
        np.array(source.ImagePositionPatient)
        + (row - 0.5) * source.PixelSpacing[0] * down
        + (column - 0.5) * source.PixelSpacing[1] * across
        for row, column in corners
    ]


def boxes(sources, voxels, plane="axial"):
    places = (np.argwhere(frame) for frame in cut(voxels, plane))
    pairs = zip(sources, places, strict=True)
    return [box(source, *on.min(0), *on.max(0)) for source, on in pairs if len(on)]


def rtstruct(contours, reference="1.2.5"):
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=reference)
            for number, name in enumerate(contours, start=4)
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=number,
                ContourSequence=[
                    item(
                        ContourGeometricType="CLOSED_PLANAR" if len(corners) > 1 else "POINT",
                        ContourData=np.round(corners, 3).ravel().tolist(),
                    )
                    for corners in own
                ],
            )
            for number, own in reversed([*enumerate(contours.values(), start=4)])
        ],
        RTROIObservationsSequence=[item(ObservationNumber=1)],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def slicer(path, layers, segments, origin=(0, 0, 0)):
    """`layers` [layers, x, y, z] lie on a grid of 1 x 2 x 3 mm in RAS."""
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([[np.nan] * 3, np.diag([-1.0, -2, 3])]),
        "space origin": np.multiply(origin, [-1, -1, 1]),
        "kinds": ["list", "domain", "domain", "domain"],
    }
    if len(layers) == 1:
        (layers,) = layers
        header |= {key: header[key][1:] for key in ("space directions", "kinds")}
    for number, fields in enumerate(segments):
        header |= {f"Segment{number}_{k}": v for k, v in ({"ID": f"id{number}"} | fields).items()}
    nrrd.write(str(path), np.uint8(layers), header)
    path.write_bytes(path.read_bytes().replace(b"Laesion", "Läsion".encode()))
    return path.name


@pytest.fixture
def read(tmp_path):
    def labels(mask, structures=None, image="scan"):
        if not isinstance(mask, str):
            mask = builders.save(mask, tmp_path / "mask.dcm").name
        return read_site(tmp_path, image, [mask], structures)

    return labels


@pytest.fixture
def sources(tmp_path):
    return scanned(tmp_path / "scan")


@pytest.fixture
def nifti(tmp_path):
    affine = nibabel.affines.from_matvec(np.diag([1.0, 2, 3]), [-40, 7, 100])
    nibabel.Nifti1Image(ANATOMY, affine).to_filename(tmp_path / "scan.nii")
    return "scan.nii"


def assert_both(found, names=("liver", "tumour")):
    assert found[0] == [*names]
    assert np.array_equal(found[1], LABELS)


@pytest.mark.parametrize("plane", PLANES)
def test_a_seg_and_a_structure_set_are_placed_by_their_geometry(tmp_path, read, plane):
    sources = scanned(tmp_path / "scan", plane)
    backwards = dict(reversed(BOTH.items()))
    assert_both(read(seg_of(sources, backwards, plane)))
    assert_both(read(rtstruct({name: boxes(sources, v, plane) for name, v in BOTH.items()})))


def test_the_kinds_of_seg(sources, read):
    apart = {"Liver": LIVER & ~TUMOUR, "Tumour": TUMOUR}
    assert_both(read(seg_of(sources, apart, kind="LABELMAP")))
    assert_both(read(seg_of(sources, apart, kind="LABELMAP", transfer_syntax_uid=uid.RLELossless)))
    assert_both(read(seg_of(sources, omit_empty_frames=False)))
    unsure = {name: 0.3 + 0.4 * cut(voxels) for name, voxels in BOTH.items()}
    assert_both(read(seg(sources, unsure, "FRACTIONAL")))


def test_a_seg_fits_the_nifti_copy_of_its_scan_and_may_have_a_folder(tmp_path, sources, read):
    scan = read_scan(tmp_path / "scan")
    nibabel.Nifti1Image(in_file_order(scan), scan.affine).to_filename(tmp_path / "copy.nii")
    builders.save(seg_of(sources), tmp_path / "300-Segmentation" / "1-1.dcm")
    assert_both(read("300-Segmentation", image="copy.nii"))


def test_a_single_slice_or_a_picture_takes_its_own_outline(tmp_path, sources, read):
    frames = {name: cut(voxels)[2:3] for name, voxels in BOTH.items()}
    wanted = cut(LABELS)[2]
    builders.save(sources[2], tmp_path / "slice.dcm")
    contours = {name: boxes(sources, v * (np.arange(8) == 2)) for name, v in BOTH.items()}
    for mask in (seg(sources[2:3], frames), rtstruct(contours)):
        assert np.array_equal(read(mask, image="slice.dcm")[1], wanted)

    unplaced = {k: v for k, v in STUDY.items() if k not in ("SOPClassUID", "FrameOfReferenceUID")}
    picture = builders.image(sources[2].pixel_array, PatientOrientation=["L", "P"], **unplaced)
    builders.save(picture, tmp_path / "picture.dcm")
    assert np.array_equal(read(seg([picture], frames), image="picture.dcm")[1], wanted)
    Image.fromarray(np.uint8(ANATOMY[0])).save(tmp_path / "other.png")
    with pytest.raises(InputError, match="it is 14 x 12 and the image 14 x 8"):
        read(seg([picture], frames), image="other.png")
    with pytest.raises(InputError, match="the image has no place in the patient"):
        read(rtstruct(contours), image="picture.dcm")


def test_a_contour_holds_the_voxels_whose_centres_it_encloses(sources, read):
    turns = np.linspace(0, 2 * np.pi, 400, endpoint=False)

    def circle(radius):
        return np.c_[5.2 + radius * np.cos(turns), 12.3 + radius * np.sin(turns), [6] * 400]

    line = [[1, 1, 6], [2, 1, 6], [3, 1, 6]]
    mask = rtstruct({"Ring": [circle(7), circle(2.5), line], "Isocentre": [[[1, 2, 3]]]})
    rows, columns = np.mgrid[:14, :12]
    distance = np.hypot(columns - 5.2, 2 * rows - 12.3)
    names, labels = read(mask)
    assert names == ["ring"]
    assert np.array_equal(cut(labels)[2], (distance > 2.5) & (distance < 7))
    assert labels.sum() == cut(labels)[2].sum()


@pytest.mark.filterwarnings("ignore:The value length")
def test_a_contour_counts_also_if_it_was_interpolated_or_is_there_twice(sources, read):
    mask = rtstruct({"Tumour": 2 * boxes(sources, TUMOUR), "Liver": boxes(sources, LIVER)})
    for contour in mask.ROIContourSequence[0].ContourSequence[1:-1]:
        contour.ContourGeometricType = "INTERPOLATED_PLANAR"
    assert_both(read(mask))


def test_a_segment_on_every_other_slice_is_refused_unless_it_is_background(sources, read):
    mask = rtstruct({"Body": boxes(sources, LIVER | True), "Liver": boxes(sources, LIVER)[::2]})
    with pytest.raises(InputError, match=r"every few slices only: 'liver' in mask\.dcm"):
        read(mask)
    assert read(mask, {"background": "liver"})[0] == ["body"]
    specks = np.zeros_like(LIVER)
    specks[[2, 4, 6], [3, 5, 7], [1, 3, 5]] = True
    assert read(seg_of(sources, {"Liver": LIVER, "Bleeds": specks}))[0] == ["bleeds", "liver"]


def test_what_was_drawn_on_another_scan_is_refused(tmp_path, sources, read):
    liver = np.array(boxes(sources, LIVER))
    finer = builders.slices(ANATOMY, **STUDY)
    for source in finer:
        source.PixelSpacing = [1, 0.5]
    wrong = [
        ("FrameOfReferenceUID is another", rtstruct({"Liver": liver}, "1.2.6")),
        ("between the image's slices", rtstruct({"Liver": liver + np.array([0, 0, 1.4])})),
        ("outside the image", rtstruct({"Liver": liver + np.array([0, 0, 30])})),
        ("outside the image", rtstruct({"Liver": liver + np.array([90, 0, 0])})),
        ("another size or orientation", seg_of(finer)),
    ]
    for message, mask in wrong:
        with pytest.raises(InputError, match=f"mask.dcm does not fit .*scan: .*{message}"):
            read(mask)


def test_stripes_are_refused_but_small_lesions_on_distant_slices_are_not(sources, read):
    striped = LIVER * (np.arange(8) % 2)
    for mask in (seg_of(sources, {"Liver": striped}), rtstruct({"Liver": boxes(sources, striped)})):
        with pytest.raises(InputError, match="every few slices only"):
            read(mask)
    spots = np.zeros(LIVER.shape, bool)
    spots[[2, 5, 8], 6, [1, 3, 5]] = True
    assert np.array_equal(read(seg_of(sources, {"Spots": spots}))[1], spots)


def test_a_faulty_export_does_not_pass_for_a_healthy_case(sources, read):
    unscaled = seg_of(sources, kind="FRACTIONAL", max_fractional_value=1)
    assert_both(read(unscaled))
    unscaled.MaximumFractionalValue = 255
    with pytest.raises(InputError, match="holds only 0 and 1"):
        read(unscaled)
    bare = rtstruct({"Liver": boxes(sources, LIVER)})
    del bare.ROIContourSequence
    with pytest.raises(InputError, match="no whole structure set"):
        read(bare)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_a_square_pictures_mask_from_itk_keeps_its_rows(tmp_path, read, suffix):
    drawn = np.uint8(LABELS[:, :12, 2])
    Image.fromarray(99 * drawn).save(tmp_path / "square.png")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(drawn), tmp_path / f"mask{suffix}")
    assert np.array_equal(read(f"mask{suffix}", image="square.png")[1], drawn)


def test_a_file_that_is_cut_short_is_refused(tmp_path, sources, read):
    for mask in (seg_of(sources), rtstruct({name: boxes(sources, v) for name, v in BOTH.items()})):
        whole = builders.save(mask, tmp_path / "whole.dcm").read_bytes()
        for kept in (0.7, 0.85, 0.96):
            (tmp_path / "cut.dcm").write_bytes(whole[: int(kept * len(whole))])
            with pytest.raises(InputError, match=r"cut\.dcm"):
                read("cut.dcm")


def test_slicers_segments_go_by_their_names(tmp_path, nifti, read):
    path, origin = tmp_path / "a.seg.nrrd", np.array([-40, 7, 100])
    liver, tumour = {"Name": "Liver", "Layer": 0}, {"Name": "Tumour", "Layer": 0}
    shared = [tumour | {"LabelValue": 1}, liver | {"LabelValue": 2}]
    overlapping = [tumour | {"LabelValue": 3, "Layer": 1}, liver | {"LabelValue": 3}]
    old = [{"Name": "Liver"}, {"Name": "Tumour"}]
    for layers, segments, start in (
        ([(3 - LABELS) % 3], shared, origin),
        ([3 * LIVER, 3 * TUMOUR], overlapping, origin),
        ([LIVER[2:, 3:, 1:], TUMOUR[2:, 3:, 1:]], old, origin + np.array([2, 6, 3])),
    ):
        assert_both(read(slicer(path, layers, segments, start), image=nifti))
    foreign = [{"Name": "Leber"}, {"Name": "Laesion"}]
    assert read(slicer(path, [LIVER, TUMOUR], foreign, origin), image=nifti)[0] == [
        "leber",
        "läsion",
    ]
    with pytest.raises(InputError, match="gives to no segment"):
        read(slicer(path, [LABELS], shared[:1], origin), image=nifti)
    with pytest.raises(InputError, match="another origin"):
        read(slicer(path, [LIVER, TUMOUR], old), image=nifti)


def test_an_editors_own_name_is_a_number_and_an_empty_file_is_healthy(tmp_path, nifti):
    own = [{"Name": "Segment_1"}]
    masks = [
        slicer(tmp_path / "empty.seg.nrrd", np.zeros((1, 1, 1, 1)), own),
        slicer(tmp_path / "drawn.seg.nrrd", [LIVER], own, (-40, 7, 100)),
    ]
    assert read_site(tmp_path, nifti, masks[::-1])[0] == ["foreground"]
    names, labels = read_site(tmp_path, nifti, masks)
    assert (names, labels.shape, labels.any()) == ([], LIVER.shape, False)


def test_structures_merges_names_and_leaves_some_out(sources, read):
    left = np.arange(12)[:, None, None] < 4
    parts = {"BODY": LIVER | True, "Liver": LIVER, "GTV-1": TUMOUR & left, "GTV 2": TUMOUR & ~left}
    mask = rtstruct({name: boxes(sources, voxels) for name, voxels in parts.items()})
    given = {"liver": [], "tumour": ["gtv-1", " GTV  2"], "background": "Body"}
    assert_both(read(mask, given))
    assert read(mask, {"background": "body"})[0] == ["gtv 2", "gtv-1", "liver"]
    with pytest.raises(InputError, match="stand for no structure: 'gtv 2'"):
        read(mask, given | {"tumour": "GTV-1"})
    with pytest.raises(InputError, match=r"Every mask .* is empty"):
        read(mask, {"background": [*parts]})


def test_names_beside_bare_values_must_be_explained(tmp_path, sources):
    scan = read_scan(tmp_path / "scan")
    nibabel.Nifti1Image(in_file_order(scan, LABELS), scan.affine).to_filename(tmp_path / "m.nii")
    builders.save(seg_of(sources), tmp_path / "m.dcm")
    with pytest.raises(InputError, match="'liver', 'tumour', and also values without a name: 1, 2"):
        read_site(tmp_path, "scan", ["m.nii", "m.dcm"])
    for masks in (["m.nii", "m.dcm"], ["m.dcm", "m.nii"]):
        assert_both(read_site(tmp_path, "scan", masks, {"liver": 1, "tumour": 2}))


def test_aliases_hold_for_segments(tmp_path, sources):
    builders.save(seg_of(sources), tmp_path / "m.dcm")
    scan = read_scan(tmp_path / "scan")
    values = inspect_mask(tmp_path, Case("scan", "", mask="m.dcm"), scan, None)
    legend = make_legend(SiteSpec(name="a", path=tmp_path, aliases={"Tumour": "HCC"}), [values])
    assert legend.structures(values) == ["hcc", "liver"]


def test_a_federation_of_seg_and_rtstruct_trains_and_its_model_draws(simulate, command, tmp_path):
    rng = np.random.default_rng(0)
    for site in ("a", "b"):
        rows, folder = [], tmp_path / "data" / site
        for index in range(10):
            inside = np.roll(LIVER, rng.integers(-1, 2, 3), (0, 1, 2))
            voxels = rng.integers(0, 60, inside.shape) + 150 * inside
            sources = scanned(folder / f"p{index}", volume=voxels.astype("u2"))
            mask = rtstruct({"GTV": boxes(sources, inside)})
            mask = mask if site == "a" else seg_of(sources, {"Tumour": inside})
            builders.save(mask, folder / f"p{index}" / "outline.dcm")  # Beside its slices.
            files = {"file": f"p{index}", "mask": f"p{index}/outline.dcm"}
            rows.append(files | {"patient_id": f"{site}{index}", "acquired": 2020})
        write_table(folder / "labels.csv", rows)
    (tmp_path / "data" / "federation.toml").write_text('[structures]\ntumour = "GTV"\n')
    settings = {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 2], "train.learning_rate": 0.02}
    report = simulate(tmp_path / "data", settings | {"train.epochs": 6}, task="segmentation")
    assert report["classes"] == ["tumour"]
    assert report["summary"]["final_dice"] > 0.7
    command("export", "--to", tmp_path / "model")
    (row,) = fedsim.load_model(tmp_path / "model").predict(folder / "p9", masks=tmp_path / "out")
    assert (read_scan(row["mask"]).pixels == inside).mean() > 0.85
    assert row["millilitres"] == {"tumour": pytest.approx(0.006 * row["structures"]["tumour"])}
    drawn = read_site(folder, "p9", [row["seg"]])[1]
    assert np.array_equal(drawn, read_scan(row["mask"]).pixels)
    again = command("predict", tmp_path / "model", folder / "p9", "--masks", tmp_path / "out")
    assert f"({row['millilitres']['tumour']:.2f} ml)" in again.out
    assert (again.code, "patient's name" in again.err) == (0, True)
