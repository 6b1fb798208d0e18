from collections import Counter
from pathlib import Path

import pytest

from sites.catalogue.survey import list_cases
from tests.sites.importers.layouts import real_listing, real_table, touch


def labels(rows):
    return Counter(row["label"].lower() for row in rows)


def test_cyst_x_has_seven_centres_and_652_labelled_cases(source, imported):
    rows = real_table("cyst_x/IPMN_labels_t1_total.csv", source / "osf")
    names = [row["  Patient ID"].removesuffix(".nii.gz") + ".nii.gz" for row in rows]
    for folder in ("IPMN_Classification/t1_clean_ROI", "IPMN_Classification/t2_clean_ROI"):
        touch(source / "osf" / folder, names)
    result = imported("Cyst_X")
    sizes = {"NYU": 150, "MCF": 134, "NU": 186, "AHN": 16, "MCA": 24, "IU": 64, "EMC": 78}
    assert result.sizes == list(sizes.items())
    cases = [case for spec in result.specs.values() for case in list_cases(spec)]
    assert Counter(c.label for c in cases) == {"no risk": 164, "low risk": 339, "high risk": 149}
    assert all("t1_clean_ROI" in case.file for case in cases)
    assert ["Total", "652", "3", "652", "662"] in [line.split() for line in result.out.splitlines()]
    assert "Left out 71 rows without a risk class" in result.out


@pytest.mark.slow
def test_fetal_planes_has_four_scanners_whose_shared_patients_do_not_leak(source, imported):
    rows = real_table("fetal_planes_db/FETAL_PLANES_DB_data.csv", source, ";")
    touch(source / "Images", [row["Image_name"] + ".png" for row in rows])
    result = imported("fetal-planes")
    sizes = {"Voluson-E6": 5862, "Aloka": 5114, "Voluson-S10": 1082, "Other": 342}
    assert result.sizes == list(sizes.items())
    assert {spec.hospital for spec in result.specs.values()} == {"fetal-planes"}
    cases = [case for spec in result.specs.values() for case in list_cases(spec)]
    assert len({case.patient for case in cases}) == 1792
    assert len(labels(result.everything)) == 6
    assert {row["published_split"] for row in result.everything} == {"train", "test"}


def test_bus_bra_is_cut_by_device_and_finds_masks_under_their_other_prefix(source, imported):
    rows = real_table("bus_bra/bus_data.csv", source / "BUSBRA")
    touch(source / "BUSBRA/Images", [row["ID"] + ".png" for row in rows])
    touch(source / "BUSBRA/Masks", [row["ID"].replace("bus", "mask") + ".png" for row in rows])
    result = imported("bus-bra")
    sizes = {"GE-Logiq-7": 902, "GE-Logiq-5": 809, "Toshiba-Aplio-300": 139, "U-Systems": 25}
    assert result.sizes == list(sizes.items())
    assert {spec.hospital for spec in result.specs.values()} == {"bus-bra"}
    assert len({row["patient_id"] for row in result.everything}) == 1064
    for row in result.everything:
        assert Path(row["mask"]).name == Path(row["file"]).name.replace("bus", "mask")


def test_bus_uclm_tells_images_from_masks_of_the_same_name(source, imported):
    touch(source / "a/b", real_listing("bus_uclm/listing.txt"))
    real_table("bus_uclm/INFO.csv", source / "a/b/BUS-UCLM", ";")
    result = imported("bus-uclm")
    rows = result.everything
    assert labels(rows) == {"normal": 419, "benign": 174, "malignant": 90}
    assert len({case.patient for case in list_cases(result.specs["BUS-UCLM"])}) == 38
    folders = {(Path(row["file"]).parent.name, Path(row["mask"]).parent.name) for row in rows}
    assert folders == {("images", "masks")}
    assert {row["doppler"] for row in rows} == {row["calliper_marks"] for row in rows}
    assert {row["doppler"] for row in rows} == {"yes", "no"}


def test_busi_takes_no_mask_for_an_image(source, imported):
    touch(source, real_listing("busi/listing.txt"))
    result = imported("busi")
    rows = result.everything
    assert labels(rows) == {"benign": 437, "malignant": 210, "normal": 133}
    assert all(row["mask"] == row["file"].replace(".png", "_mask.png") for row in rows)
    assert sum(row["further_masks"].count(".png") for row in rows) == 18
    patients = {Path(case.file).stem: case.patient for case in list_cases(result.specs["BUSI"])}
    assert patients["benign (433)"] == patients["malignant (145)"]
    assert len(set(patients.values())) == 779
    assert not any(case.patient_id for case in list_cases(result.specs["BUSI"]))


@pytest.mark.slow
def test_skin_reads_ham10000_once_and_has_one_vocabulary(source, imported):
    isic = real_table("isic2019/ISIC_2019_Training_GroundTruth.csv", source / "isic")
    real_table("isic2019/ISIC_2019_Training_Metadata.EDITED_COPY.csv", source / "isic")
    touch(source / "isic/ISIC_2019_Training_Input", [row["image"] + ".jpg" for row in isic])
    ham = real_table("ham10000/HAM10000_metadata.csv", source / "ham")
    touch(source / "ham/HAM10000_images_part_1", [row["image_id"] + ".jpg" for row in ham[:50]])
    real_table("milk10k/MILK10k_Training_GroundTruth.csv", source / "milk")
    milk = real_table("milk10k/MILK10k_Training_Metadata.csv", source / "milk")
    touch(source / "milk", [row["isic_id"] + ".jpg" for row in milk])
    result = imported("skin")
    assert result.sizes == [("MSK", 2903), ("HAM10000", 10015), ("BCN", 12413), ("MILK10k", 5240)]
    assert len({Path(row["file"]).name for row in result.everything}) == len(result.everything)
    assert [len(labels(rows)) for rows in result.rows.values()] == [3, 8, 8, 11]
    assert len(labels(result.everything)) == 11
    assert labels(result.rows["HAM10000"])["squamous cell carcinoma"] == 197
    assert len({row["patient_id"] for row in result.rows["HAM10000"]}) == 7470
    dermoscopic = {row["isic_id"] for row in milk if row["image_type"] == "dermoscopic"}
    assert {Path(row["file"]).stem for row in result.rows["MILK10k"]} == dermoscopic
    assert "for lack of images: PH2, derm7pt, other-ISIC" in result.out


def test_part_of_ham10000_alone_is_imported_and_the_rest_counted(source, imported):
    rows = real_table("ham10000/HAM10000_metadata.csv", source)[::20]
    touch(source / "HAM10000_images_part_2", [row["image_id"] + ".jpg" for row in rows])
    result = imported("skin")
    assert result.sizes == [("HAM10000", 501)]
    assert labels(result.everything)["melanoma"] == sum(row["dx"] == "mel" for row in rows)
    assert "Images not found: 9,514" in result.out
