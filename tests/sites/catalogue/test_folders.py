import pytest
from PIL import Image

from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey


def listed(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return survey(SiteSpec(name="north", path=folder))


@pytest.mark.parametrize(
    "mask",
    [
        "cyst/img1Mask.png",
        "cyst/img1_mask_final.png",
        "cyst/img1_mask (2).png",
        "cyst/img1_seg.manual.png",
        "cyst/gt_img1.png",
        "cyst/label.nii.gz",
        "cyst_mask/img1.png",
    ],
)
def test_a_mask_is_no_case_however_it_is_named(tmp_path, mask):
    assert [case.file for case in listed(tmp_path, "cyst/img1.png", mask).cases] == [
        "cyst/img1.png"
    ]


def test_words_like_those_of_masks_do_not_cost_an_image(tmp_path):
    files = ["cyst/a.png", "cyst/a_segment.png", "cyst/length.png", "with_mask/a.png"]
    assert [case.file for case in listed(tmp_path, *files).cases] == files


def test_a_picture_named_as_dicom_is_a_case(tmp_path):
    (tmp_path / "cyst").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "cyst" / "a.dcm", format="JPEG")
    assert [case.file for case in listed(tmp_path).cases] == ["cyst/a.dcm"]


def test_no_file_in_a_class_folder_is_dropped_in_silence(tmp_path):
    files = ("a.png", "a.json", "b.dcm.gz", "c.npy", "IM1", "d.ima")
    listing = listed(tmp_path, *(f"cyst/{file}" for file in files))
    assert ": cyst/IM1, cyst/b.dcm.gz, cyst/c.npy are in formats" in listing.warnings[0]
    assert "d.ima is damaged" in listing.unreadable[0]


def test_folders_are_not_taken_for_classes_above_a_label_table(tmp_path):
    (problem,) = listed(tmp_path, "first/a.png", "second/b.png", "meta/labels.csv").problems
    assert 'table = "meta/labels.csv"' in problem
