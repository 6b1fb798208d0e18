"""Which images make a case, and how their answers make one."""

import numpy as np
import pytest
import torch

from fedsim.errors import InputError
from fedsim.methods.resolving import resolve_settings
from fedsim.tasks import TASKS
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import each_once, images_by_case
from sites.catalogue.survey import survey
from sites.gate import admit_site
from tests.helpers import write_table
from tests.sites.imaging import builders
from tests.sites.studies.views import write_views


def listed(folder, text, *, by_case=True, subgroups=(), **spec):
    (folder / "labels.csv").write_text(text.replace(" ", "\n"))
    site = SiteSpec(name="s", path=folder, **spec)
    return survey(site, subgroups=subgroups, by_case=by_case)


def files(listing):
    return ["".join(c.file[0] for c in own) for own in images_by_case(listing.cases)]


def test_without_the_setting_case_id_is_the_patient_and_joins_nothing(tmp_path):
    table = "file,label,Case_ID a.png,x,007 b.png,x,8 c.png,x,7 d.png,x, e.png,x,n/a"
    plain, joined = listed(tmp_path, table, by_case=False), listed(tmp_path, table)
    assert (files(plain), files(joined)) == ([*"abcde"], ["ac", "b", "d", "e"])
    assert [case.patient for case in plain.cases] == [case.patient for case in joined.cases]
    assert "each case counts as a patient" in joined.warnings[0]
    assert "5 images make 4 cases, joined by case_id: 3 with 1, 1 with 2." in joined.notes[-1]


def test_a_case_has_one_patient_also_where_ids_are_left_blank(tmp_path):
    rows = "a.png,x,p,1 b.png,x,,1 c.png,y,p,2 d.png,x,,3 e.png,x,,3 f.png,x,,4"
    listing = listed(tmp_path, f"file,label,patient_id,case_id {rows}")
    assert files(listing) == ["ab", "c", "de", "f"]
    assert [case.patient_id for case in listing.cases] == [*"ppp", "", "", ""]
    assert len({case.patient for case in listing.cases}) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label,patient_id,case_id a.png,x,p,1 b.png,y,p,1", "different labels"),
        ("file,label,patient_id,case_id a.png,x,p,1 b.png,x,q,1", "several patients"),
        ("file,label,pseudonym,case_id a.png,x,p,1 b.png,x,p,2", 'patient_id = "pseudonym"'),
        ("file,label,patient_id,case_id a.png,x,p,1.2E+11", "rounded an id"),
    ],
)
def test_rows_that_disagree_or_leave_the_patient_open_are_refused(tmp_path, table, message):
    assert message in listed(tmp_path, table).problems[0]


def test_dicom_tags_show_that_two_cases_are_one_patients(tmp_path):
    for name in "ab":
        picture = builders.image(np.eye(8, dtype=np.uint8), PatientID="p17")
        builders.save(picture, tmp_path / f"{name}.dcm")
    table = "file,label,case_id a.dcm,x,1 b.dcm,x,2"
    assert "one patient has the cases 1 and 2" in listed(tmp_path, table).problems[0]
    by_tags = listed(tmp_path, table, columns={"patient_id": ""})
    assert (by_tags.problems, [c.patient_id for c in by_tags.cases]) == ([], ["p17", "p17"])


def test_a_case_is_in_the_subgroups_that_all_its_images_share(tmp_path):
    table = "file,label,case_id,sex,view a.png,x,1,F,cc b.png,x,1,F,mlo"
    (case,) = each_once(listed(tmp_path, table, subgroups=("sex", "view")).cases)
    assert [*dict(case.subgroups)] == ["sex"]


def test_no_case_straddles_splits_and_a_site_counts_cases_but_a_turn_images(tmp_path):
    rows = [row | {"patient_id": ""} for row in write_views(tmp_path)]
    write_table(tmp_path / "labels.csv", rows)
    spec, settings = SiteSpec(name="s", path=tmp_path), resolve_settings({"by_case": True})
    manifest = admit_site(spec, settings).manifest
    assert len({(case.case_id, case.split) for case in manifest.cases}) == 24
    told = manifest.holdings(spec, settings)
    assert sum(told.splits.values()) == told.without_patient_id == sum(told.classes.values()) == 24
    assert told.lessons[0].cases == len(manifest.select("train")) > told.training_cases

    given = [row | {"split": ("train", "test")[at % 2]} for at, row in enumerate(rows)]
    write_table(tmp_path / "labels.csv", given)
    with pytest.raises(InputError, match="is in test and train"):
        admit_site(spec, settings)
    with pytest.raises(InputError, match="one split"):
        resolve_settings({"by_case": True, "split.by": "image"})


def test_answers_are_joined_by_their_log_odds():
    each = torch.tensor([[[0.9, 0.1], [0.5, 0.5]]])
    for task in ("classification", "ordinal", "multilabel"):
        assert TASKS[task].fused(each)[0].tolist() == pytest.approx([0.75, 0.25])
        assert torch.equal(TASKS[task].fused(each[:, :1]), each[:, 0])
        assert TASKS[task].fused(torch.eye(2)[None])[0].tolist() == pytest.approx([0.5, 0.5])
    findings = TASKS["multilabel"].fused(torch.full((1, 3, 2), 0.9))
    assert findings[0].tolist() == pytest.approx([0.9, 0.9])
