import pytest

from fedsim.errors import InputError
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import survey
from sites.catalogue.values.findings import states_in
from tests.sites.importers.layouts import touch, write

CHEXPERT = (
    "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Enlarged Cardiomediastinum,Cardiomegaly,"
    "Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,"
    "Pleural Effusion,Pleural Other,Fracture,Support Devices"
)
NIH = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
)


def chexpert(folder, table, *rows):
    """The images lie where a re-packed copy has them, without the top folder."""
    write(folder / f"{table}.csv", CHEXPERT, *(f"CheXpert-v1.0-small/{table}/{r}" for r in rows))
    touch(folder / table, [row.partition(",")[0] for row in rows])


def read_back(result):
    cases = (case for spec in result.specs.values() for case in survey(spec, "multilabel").cases)
    return {case.patient_id: states_in(case.label) for case in cases}


def test_chexpert(source, imported):
    chexpert(
        source,
        "train",
        "patient00007/study1/view1_frontal.jpg,Male,61,Frontal,AP,,,1.0,,,-1.0,,,,0.0,,,,",
        "patient00007/study1/view2_lateral.jpg,Male,61,Lateral,,,,1.0,,,-1.0,,,,0.0,,,,",
        "patient00008/study1/view1_frontal.jpg,Female,30,Frontal,LL,1.0,,,,,,,,,,,,,",
    )
    row = "patient70001/study1/view1_frontal.jpg,Female,44,Frontal,PA,1.0" + ",0.0" * 13
    chexpert(source, "valid", row)
    result = imported("chexpert")
    assert result.sizes == [("PA", 1), ("AP", 1), ("lateral", 1)]
    (row,) = result.rows["AP"]
    marks = [row[name] for name in ("cardiomegaly", "edema", "pneumothorax", "fracture")]
    assert (row["patient_id"], marks) == ("patient00007", ["1", "-1", "0", "0"])
    assert row["file"].endswith("train/patient00007/study1/view1_frontal.jpg")
    assert row.keys().isdisjoint({"label", "no finding"})
    assert {spec.hospital for spec in result.specs.values()} == {"CheXpert"}
    assert read_federation(result.dest).settings == {"task": "multilabel"}
    states = read_back(result)["patient00007"]
    assert (len(states), states["cardiomegaly"], "edema" in states) == (12, True, False)
    assert "projections, not hospitals" in result.out
    assert "Left out 1 row without a known projection" in result.out


def test_nih(source, imported):
    write(
        source / "Data_Entry_2017.csv",
        NIH,
        "00000009_000.png,Mass|Pleural_Thickening,0,9,058Y,M,PA,2500,2048,0.168,0.168,",
        "00000009_001.png,No Finding,1,9,059Y,M,AP,2500,2048,0.168,0.168,",
        "00000010_000.png,Hernia,0,10,070Y,F,AP,2500,2048,0.168,0.168,",
    )
    touch(source, ["images_001/images/00000009_000.png", "images_002/images/00000009_001.png"])
    write(source / "test_list.txt", "00000009_000.png")
    result = imported("nih")
    (ill,), (well,) = result.rows.values()
    assert [name for name, cell in ill.items() if cell == "1"] == ["mass", "pleural thickening"]
    assert [*well.values()].count("0") == 14
    assert (ill["patient_id"], ill["published_split"], well["patient_id"]) == ("9", "test", "9")
    assert "Images not found: 1" in result.out


def test_a_table_that_was_edited_is_refused(source, imported):
    chexpert(source, "train", "patient1/study1/view1.jpg,Male,61,Frontal,AP,,0.5,,,,,,,,,,,,")
    with pytest.raises(InputError, match=r"'0\.5' under enlarged cardiomediastinum"):
        imported("chexpert")
    write(source / "Data_Entry_2017.csv", NIH, "1.png,Mass;Edema,0,9,58,M,PA")
    with pytest.raises(InputError, match="the finding 'mass;edema'"):
        imported("nih")


@pytest.mark.parametrize("cut", [{"deal": 2}, {"by_column": "hospital"}])
def test_findings_survive_a_cut(source, imported, cut):
    rows = [
        "1.png,P1,a,1,-1",
        "2.png,P2,a,0,0",
        "3.png,P3,b,1,1",
        "4.png,P4,b,0,0",
        "5.png,P5,b,,1",
    ]
    write(source / "labels.csv", "file,patient_id,hospital,Mass,Oedema", *rows)
    touch(source, [row[:5] for row in rows])
    result = imported("site", task="multilabel", **cut)
    neither = {"mass": False, "oedema": False}
    assert read_back(result) == {
        "P1": {"mass": True},
        "P2": neither,
        "P3": {"mass": True, "oedema": True},
        "P4": neither,
        "P5": {"oedema": True},
    }
