"""Layouts known from descriptions. Every row here is invented."""

import re
import shutil
from datetime import date
from pathlib import Path

import pytest

from fedsim.errors import InputError
from fedsim.methods.resolving import resolve_settings
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from tests.sites.importers.layouts import touch, workbook, write


def named(rows, column="label"):
    return {Path(row["file"]).name: row[column] for row in rows}


@pytest.fixture
def cyst_x_v2(source):
    header = ["Patient ID", "Age", "Sex", "Size", "Duct", "Risk"]
    for sequence, risk in (("t1", 2), ("t2", 0)):
        rows = [header, ["ahn01.nii.gz", 60, "F", 1, 1, risk], ["IU_4", 70, "M", 1, 1, None]]
        workbook(source / f"classification/IPMN_labels_{sequence}_total.xlsx", rows)
        for folder in ("images", "masks"):
            touch(source / "segmentation" / sequence / folder, ["AHN01.nii.gz", "IU_4.nii.gz"])
    return source


@pytest.mark.parametrize(("variant", "label"), [(None, "high risk"), ("T2", "no risk")])
def test_cyst_x_prefers_the_crops_of_its_sequence(cyst_x_v2, imported, variant, label):
    touch(cyst_x_v2 / "classification", ["t1/images/AHN01.nii.gz", "t2/images/AHN01.nii.gz"])
    [row] = imported("cyst-x", variant=variant).rows["AHN"]
    assert row["file"].endswith(f"classification/{(variant or 't1').lower()}/images/AHN01.nii.gz")
    assert row["label"] == label
    assert "mask" not in row


def test_cyst_x_without_crops_takes_whole_scans_and_says_so(cyst_x_v2, imported):
    result = imported("cyst-x")
    [row] = result.everything
    assert row["file"].endswith("t1/images/AHN01.nii.gz")
    assert row["mask"].endswith("t1/masks/AHN01.nii.gz")
    assert "whole scans" in result.out


def test_cyst_x_takes_unsorted_volumes_but_never_the_other_sequence(source, imported):
    write(source / "IPMN_labels_t1_total.csv", "Patient ID,risk assessment", "EMC9,1")
    touch(source, ["t2/EMC9.nii.gz"])
    with pytest.raises(InputError, match="t1_clean_ROI"):
        imported("cyst-x")
    touch(source, ["scans/EMC9.nii.gz"])
    assert imported("cyst-x").rows["EMC"][0]["file"].endswith("scans/EMC9.nii.gz")


def test_cyst_x_joins_t1_and_t2_by_the_table_that_pairs_them(cyst_x_v2, imported):
    rows = [["Patient ID T1", "Patient ID  T2", "Age", "risk assessment"]]
    rows += [["ahn01.nii.gz", "AHN77", 60, 2], [None, "IU_4", 70, 0], ["IU_4", "IU_5", 70, None]]
    workbook(cyst_x_v2 / "classification/IPMN_labels_total.xlsx", [*rows, ["IU_6", None, 50, 1]])
    touch(cyst_x_v2 / "segmentation", ["t2/images/AHN77.nii.gz", "t2/masks/AHN77.nii.gz"])
    touch(cyst_x_v2 / "segmentation", ["t1/images/IU_6.nii.gz"])
    result = imported("cyst-x", variant="both")
    found = [
        (row["case_id"], row["patient_id"], row["label"], row["file"].split("segmentation/")[1])
        for row in result.everything
    ]
    assert found == [
        ("ahn01", "ahn01", "high risk", "t1/images/AHN01.nii.gz"),
        ("ahn01", "ahn01", "high risk", "t2/images/AHN77.nii.gz"),
        ("iu_4", "iu_4", "no risk", "t2/images/IU_4.nii.gz"),
    ]
    assert all(row["mask"] == row["file"].replace("images", "masks") for row in result.everything)
    settings = resolve_settings(read_federation(result.dest).settings)
    assert (settings.by_case, settings.region.by) == (True, "mask")
    assert re.search(r"Total +2 +2 +2 ", result.out)
    assert "1 row naming a scan that has no mask" in result.out

    shutil.rmtree(cyst_x_v2 / "segmentation/t2/masks")
    with pytest.raises(InputError, match="whole scans with their masks"):
        imported("cyst-x", variant="both", dest="none")
    touch(cyst_x_v2 / "classification", ["t1/images/AHN01.nii.gz", "t2/images/AHN77.nii.gz"])
    crops = imported("cyst-x", variant="both", dest="crops")
    assert (crops.sizes, read_federation(crops.dest).settings) == ([("AHN", 2)], {"by_case": True})


def ph2_images(folder):
    for name in ("IMD901", "IMD902", "IMD903"):
        files = [f"_Dermoscopic_Image/{name}", f"_lesion/{name}_lesion", f"_roi/{name}_R1_Label4"]
        touch(folder / "PH2 Dataset images" / name, [f"{name}{file}.bmp" for file in files])


def ph2_text(folder):
    write(
        folder / "PH2_dataset.txt",
        "||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Streaks ||",
        "|| IMD901 ||                        ||                  0 ||         2 |       A ||",
        "|| IMD902 ||       Dysplastic Nevus ||                  1 ||         0 |       A ||",
        "|| IMD903 ||                        ||                  2 ||         1 |       P ||",
        "Légende: 0 - Common Nevus",
        encoding="latin-1",
    )


def ph2_workbook(folder):
    header = ["Image Name", "Histological Diagnosis", "Common Nevus", "Atypical Nevus", "Melanoma"]
    legend = [["Legends:"], [None, "A", "Absent"], *[[None, "P", "Present"]] * 9, []]
    rows = [[f"IMD90{n + 1}", None, *[None] * n, "X"] for n in range(3)]
    workbook(folder / "PH2_dataset.xlsx", [*legend, header, *rows])


@pytest.mark.parametrize("write_table", [ph2_text, ph2_workbook])
def test_ph2_from_either_table(source, imported, write_table):
    ph2_images(source / "PH2Dataset")
    write_table(source / "PH2Dataset")
    rows = imported("skin").rows["PH2"]
    assert named(rows) == {"IMD901.bmp": "naevus", "IMD902.bmp": "naevus", "IMD903.bmp": "melanoma"}
    assert named(rows, "mask")["IMD902.bmp"].endswith("IMD902_lesion.bmp")


def test_all_seven_skin_sources_in_the_papers_order(source, imported):
    ph2_images(source / "z")
    ph2_text(source / "z")
    write(
        source / "release_v0/meta/meta.csv",
        "case_num,diagnosis,clinic,derm",
        "1,melanoma (in situ),NEL/a1.jpg,NEL/Nel2.JPG",
        "2,melanosis,NEL/a3.jpg,NEL/a4.jpg",
        "3,blue nevus,FCl/a5.jpg,FCl/Nel2.jpg",
    )
    touch(source / "release_v0/images", ["NEL/a1.jpg", "NEL/nel2.jpg", "FCL/Nel2.jpg"])
    truth, metadata = ["image,MEL,NV,UNK"], ["image,lesion_id,sex"]
    for name, lesion in (("ISIC_1_downsampled", ""), ("ISIC_2", "HAM_1"), ("ISIC_3", "BCN_1")):
        truth.append(f"{name},1.0,0.0,0.0")
        metadata.append(f"{name},{lesion},male")
    write(source / "ISIC_2019_Training_GroundTruth.csv", *truth)
    write(source / "ISIC_2019_Training_Metadata.csv", *metadata)
    write(
        source / "ISIC_2019_Test_GroundTruth.csv",
        "image,MEL,NV,UNK,score_weight",
        "ISIC_4,0.0,1.0,0.0,1.0",
        "ISIC_5,0.0,0.0,1.0,1.0",
    )
    write(
        source / "bcn_20k_train.csv",
        "bcn_filename,diagnosis,lesion_id,capture_date,split",
        "BCN_01.jpg,SCC,BCN_1,2012-05-16,train",
    )
    write(source / "MILK10k_Training_GroundTruth.csv", "lesion_id,NV,SCCKA", "IL_1,0.0,1.0")
    write(source / "metadata.csv", "isic_id,lesion_id,image_type", "ISIC_6,IL_1,dermoscopic")
    touch(source / "images", ["BCN_01.jpg", *(f"ISIC_{n}.jpg" for n in range(1, 7))])
    result = imported("skin")
    assert [(site, named(rows)) for site, rows in result.rows.items()][1:] == [
        ("MSK", {"ISIC_1.jpg": "melanoma"}),
        ("derm7pt", {"nel2.jpg": "melanoma", "Nel2.jpg": "naevus"}),
        ("HAM10000", {"ISIC_2.jpg": "melanoma"}),
        ("BCN", {"BCN_01.jpg": "squamous cell carcinoma"}),
        ("other-ISIC", {"ISIC_4.jpg": "naevus"}),
        ("MILK10k", {"ISIC_6.jpg": "squamous cell carcinoma"}),
    ]
    [case] = list_cases(result.specs["BCN"])
    assert (case.acquired, case.split) == (date(2012, 5, 16), None)
    assert "Left out 1 row of derm7pt" in result.out


@pytest.mark.parametrize("name", ["HAM10000_metadata", "HAM10000_metadata.tab"])
def test_ham10000_as_dataverse_names_it(source, imported, name):
    write(source / name, "lesion_id\timage_id\tdx", '"HAM_1"\t"ISIC_1"\t"nv"')
    touch(source, ["part_1/ISIC_1.jpg"])
    assert named(imported("skin").everything) == {"ISIC_1.jpg": "naevus"}


def test_isic_without_its_metadata_is_refused(source, imported):
    write(source / "ISIC_2019_Training_GroundTruth.csv", "image,MEL,NV", "ISIC_1,1.0,0.0")
    with pytest.raises(InputError, match=r"ISIC_2019_Training_Metadata\.csv"):
        imported("skin")


@pytest.fixture
def fpus23(source):
    boxes = [["head"], ["arm", "arm"], ["head", "arm"], []]
    for pose in ("huvf", "hdvb"):
        stream = f"stream_{pose}_aroundhead_h"
        touch(source / "Dataset/four_poses" / stream, [f"frame_{n}.png" for n in range(4)])
        inner = {
            "boxes": ["".join(f'<box label="{part}"/>' for part in parts) for parts in boxes],
            "annos": [f"<tag><attribute>h</attribute><attribute>{pose}</attribute></tag>"] * 4,
        }
        for kind, frames in inner.items():
            images = [f'<image name="frame_{n}.png">{xml}</image>' for n, xml in enumerate(frames)]
            path = source / "Dataset" / kind / "annotation" / stream / "annotations.xml"
            write(path, "<annotations>", *images, "</annotations>")
    touch(source / "Dataset_Plane", ["AC_PLANE/1.png", "NO_PLANE/1.png"])


@pytest.mark.usefixtures("fpus23")
def test_fpus23_keeps_frames_of_one_body_part_grouped_by_stream(imported):
    result = imported("fpus23")
    assert list(result.rows) == ["hdvb", "huvf"]
    for pose, rows in result.rows.items():
        assert named(rows) == {"frame_0.png": "head", "frame_1.png": "arms"}
        assert all(pose in row["file"] for row in rows)
        assert {row["patient_id"] for row in rows} == {f"stream_{pose}_aroundhead_h"}
    assert "Left out 2 rows with several body parts" in result.out


@pytest.mark.usefixtures("fpus23")
def test_fpus23_has_poses_and_planes_too(imported):
    poses = imported("fpus23", variant="pose").everything
    assert [row["label"] for row in poses] == ["hdvb"] * 4 + ["huvf"] * 4
    planes = imported("fpus23", dest="planes", variant="plane")
    assert [row["label"] for row in planes.everything] == ["ac plane", "no plane"]
    assert "inflates the scores" in planes.out
    assert "no published count" in planes.out


def test_acdc_takes_the_two_annotated_frames(source, imported):
    for folder, ends in (("training/patient001", ["", "_gt"]), ("testing/patient101", [""])):
        patient = Path(folder).name
        write(source / folder / "Info.cfg", "ED: 1", "ES: 12", "Group: DCM", "Height: 170.0")
        frames = [f"{patient}_frame{n}{end}.nii.gz" for n in ("01", "12") for end in ends]
        touch(source / folder, [f"{patient}_4d.nii.gz", *frames])
    result = imported("acdc")
    masks = {name: Path(mask).name for name, mask in named(result.everything, "mask").items()}
    assert masks == {
        "patient001_frame01.nii.gz": "patient001_frame01_gt.nii.gz",
        "patient001_frame12.nii.gz": "patient001_frame12_gt.nii.gz",
        "patient101_frame01.nii.gz": "",
        "patient101_frame12.nii.gz": "",
    }
    assert result.specs["ACDC"].structures["myocardium"] == [2]
    cases = list_cases(result.specs["ACDC"])
    assert {(c.patient_id, c.label) for c in cases} == {
        ("patient001", "dcm"),
        ("patient101", "dcm"),
    }


def test_mm_whs_is_cut_by_modality(source, imported):
    for kind in ("mr_train", "ct_train"):
        touch(source / kind, [f"{kind}_1001_{end}.nii.gz" for end in ("image", "label")])
    touch(source, ["ct_test/ct_test_2001_image.nii.gz"])
    result = imported("MM_WHS")
    assert result.sizes == [("CT", 1), ("MR", 1)]
    assert result.rows["MR"][0]["mask"].endswith("mr_train_1001_label.nii.gz")
    assert "Left out 1 row without a mask" in result.out
    assert {420, 421} <= set(result.specs["MR"].structures["left atrium"])


@pytest.mark.parametrize("real", ["Real World", "Real_World"])
def test_office_home_keeps_files_of_the_same_name_apart(source, imported, real):
    names = ["Alarm_Clock/00001.jpg", "Bed/00001.jpg", "Bed/.DS_Store", "Bed/._00001.jpg"]
    for domain in (real, "Product", "Clipart", "Art"):
        touch(source / "OfficeHomeDataset_10072016" / domain, names)
    result = imported("office-home")
    assert result.sizes == [("Art", 2), ("Clipart", 2), ("Product", 2), ("Real-World", 2)]
    assert [case.label for case in list_cases(result.specs["Art"])] == ["alarm clock", "bed"]
