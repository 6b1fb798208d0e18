import csv
import json
import re
import shutil
import time

import numpy as np
import pytest
from scipy.stats import ttest_rel
from sklearn.metrics import balanced_accuracy_score

from fedsim.errors import RunError
from fedsim.methods.registry import METHODS
from fedsim.privacy.guarantee import guarantee
from server.compare.results import spreadsheets, tables
from server.compare.results.costs import COSTS
from server.reporting.reports import build_report, list_runs
from server.store.workspace import Workspace
from sites.client.site import Site
from tests.helpers import ROOT, set_flags, start_python, write_site


@pytest.fixture
def ridge(tmp_path):
    """The manual's example."""
    page = (ROOT / "docs" / "own-method.md").read_text(encoding="utf-8")
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(source.splitlines()) < 60
    (tmp_path / "ridge.py").write_text(source, encoding="utf-8")
    return tmp_path / "ridge.py"


def states(plan):
    return [job["state"] for job in plan]


@pytest.mark.slow
def test_a_comparison_resumes_tests_its_pairs_and_writes_its_files(
    compare, ridge, pair, workspace, monkeypatch, tmp_path, simulate
):
    asked = ("--methods", "simplecil,ridge.py:Ridge", "--seeds", "3", "--set", "penalty=0.5")
    asked += ("--score", "validation_log_loss")
    assert states(compare(*asked, "--dry-run", "--json")) == ["new"] * 6
    assert not workspace.exists()

    def stop(site, request, tensors, honest=Site.train):
        if (request.settings["seed"], request.stage) == (1, 2):
            raise KeyboardInterrupt
        return honest(site, request, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", stop)
        assert "goes on from here" in compare(*asked, code=130).err
    plan = compare(*asked, "--dry-run", "--json")
    assert states(plan) == ["finished"] * 2 + ["stopped"] + ["new"] * 3
    first, second = compare(*asked, "--json", "--to", "out")["rows"]
    assert len(Workspace(workspace).run_ids()) == 6
    assert first["runs"][:2] == [plan[0]["run"], plan[2]["run"]]

    def losses(row):
        reports = (build_report(Workspace(workspace), run) for run in row["runs"])
        return [report["stages"][-1]["validation"]["log_loss"] for report in reports]

    expected = ttest_rel(losses(second), losses(first))
    assert second["against_first"]["p"] == pytest.approx(expected.pvalue)
    alone = simulate(pair, {"penalty": 0.5}, method="ridge.py:Ridge", seed=2)
    assert alone["summary"]["final_accuracy"] == second["scores"]["final_accuracy"]["values"][2]
    assert alone["details"]["pooled"]["classes"]["red"]["sensitivity"] == 1

    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    lines = list(csv.DictReader(files["comparison.csv"].decode().splitlines()))
    assert float(lines[1]["p"]) == second["against_first"]["p"]
    mean = f"{100 * second['scores']['final_accuracy']['mean']:.1f}"
    for name in ("txt", "md", "tex"):
        assert re.search(f"Ridge.* {mean} ", files[f"comparison.{name}"].decode())
    for name in ("scores", "stages"):
        assert b">Ridge<" in files[f"comparison-{name}.svg"]
        assert files[f"comparison-{name}.pdf"].startswith(b"%PDF")

    ridge.write_text(ridge.read_text(encoding="utf-8") + "# Edited.\n", encoding="utf-8")
    assert states(compare(*asked, "--dry-run", "--json")) == ["finished", "new"] * 3
    shutil.copy(pair / "south" / "images" / "023.png", pair / "north" / "images" / "000.png")
    assert states(compare(*asked, "--dry-run", "--json")) == ["new"] * 6


@pytest.mark.slow
def test_every_method_runs_and_a_failed_one_does_not_stop_the_rest(compare, monkeypatch, workspace):
    def fail(site, request, tensors, honest=Site.train):
        if request.settings["method"] == "routed":
            raise RunError("spoilt")
        return honest(site, request, tensors)

    monkeypatch.setattr(Site, "train", fail)
    result = compare("--study", "baselines", "--seeds", "1", "--json", code=1)
    assert result["failed"] == ["routed, seed 0"]
    rows = {row["label"]: row for row in result["rows"] if row["runs"]}
    assert rows.keys() == METHODS.keys() - {"routed"}
    assert any("breaks the rules" in note for note in result["notes"])
    reports = {name: build_report(Workspace(workspace), r["runs"][0]) for name, r in rows.items()}
    assert len({report["fingerprints"]["split"] for report in reports.values()}) == 1
    lora = 2 * 4 * 2 * 8 * 24  # Blocks, projections, factors, rank and width.
    for name in ("finetune", "ranpac", "fedavg"):
        assert reports[name]["summary"]["trainable_parameters"] == lora
    for name in ("pooled", "local"):
        details = reports[name]["details"]["sites"]
        assert details["south"]["classes"]["red"]["sensitivity"] == 1
    assert reports["local"]["details"]["sites"]["north"]["classes"]["red"]["ppv"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("torch.linalg.solve", "torch.linalg.slove", "no attribute 'slove'"),
        (".softmax(-1)", "", "'Ridge' gave probabilities outside 0 to 1"),
        (".softmax(-1)", ".softmax(-1)[0]", "They need the shape [candidates, "),
    ],
)
def test_a_mistake_in_an_own_method_is_named_and_stops_no_other(
    compare, ridge, tmp_path, right, wrong, message
):
    ridge.write_text(ridge.read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8")
    result = compare("--methods", "ridge.py:Ridge,simplecil", "--seeds", "1", "--to", "out", code=1)
    assert message in result.err
    assert re.search(r"\nsimplecil +1 ", result.out)
    for name in ("txt", "md", "tex"):
        text = (tmp_path / "out" / f"comparison.{name}").read_text(encoding="utf-8")
        assert re.search("failed are left out.*'Ridge, seed 0'", text)


@pytest.mark.slow
def test_the_files_say_which_runs_pair(compare, tmp_path):
    asked = ("--methods", "simplecil", "--seeds", "4,", "--folds", "2", "--score", "seconds")
    text = compare(*asked, "--vary", "split.seed=0,1", "--to", "out").out
    assert "2-fold cross-validation" in text
    assert "No run of 'simplecil, split.seed=1' pairs" in text
    assert "fills the feature cache" in text
    lines = (tmp_path / "out" / "comparison-runs.csv").read_text(encoding="utf-8").splitlines()
    repeats = [(line["seed"], line["fold"]) for line in csv.DictReader(lines)]
    assert repeats == [("4", "1"), ("4", "2")] * 2


def test_folds_give_each_hospitals_score_and_gain_out_of_fold(compare, tmp_path):
    asked = ("--methods", "simplecil,local", "--folds", "2", "--set", "save_case_scores=true")
    comparison = compare(*asked, "--json", "--to", "out")
    joined, alone = comparison["rows"]

    def balanced(row, site):
        files = (tmp_path / "cache" / "scores" / run / site / "stage-2.csv" for run in row["runs"])
        cases = [case for f in files for case in csv.DictReader(f.read_text().splitlines())]
        assert len({case["file"] for case in cases}) == 24
        return balanced_accuracy_score(*([case[k] for case in cases] for k in ("label", "answer")))

    ends = {site: [balanced(row, site) for row in (alone, joined)] for site in ("north", "south")}
    before, after = np.mean(list(ends.values()), axis=0)
    assert comparison["score"] == "site_mean_balanced"
    assert joined["scores"]["site_mean_balanced"]["mean"] == pytest.approx(after)
    assert joined["scores"]["worst_site_balanced"]["mean"] == min(e[1] for e in ends.values())
    assert (joined["gain"]["over"], alone["gain"]) == ("local", None)
    test = alone["against_first"]
    assert (test["difference"], test["over"]) == (pytest.approx(before - after), "patients")
    assert test["interval"] == pytest.approx([-e for e in joined["gain"]["mean"]["interval"][::-1]])
    text = " ".join(tables.as_text(comparison).split())
    lines = csv.DictReader((tmp_path / "out" / "comparison-hospitals.csv").read_text().splitlines())
    for (site, (was, now)), line in zip(ends.items(), lines, strict=False):
        gain = joined["gain"]["sites"][site]
        assert (gain["difference"], gain["paired"]) == (pytest.approx(now - was), True)
        assert f"{site} {100 * was:.1f} {100 * now:.1f} " in text
        assert (line["site"], float(line["gain_low"])) == (site, gain["interval"][0])
    tuning = compare(*asked, "--validation", "--json")
    assert tuning["score"] == "validation_site_mean_balanced"
    assert [(row["hospitals"], row["gain"]) for row in tuning["rows"]] == [(None, None)] * 2


@pytest.mark.slow
def test_screening_is_compared_where_a_run_has_a_threshold(compare, pair, workspace):
    asked = ("--methods", "simplecil,finetune", "--seeds", "2", "--set", "positive=pale")
    asked += ("--score", "patient_specificity")
    assert "has no threshold" in compare(*asked).out
    write_site(pair / "west", {"pale": 60, "grey": 30}, "2022")
    comparison = compare(*asked, "--json")
    for row in comparison["rows"]:
        reports = [build_report(Workspace(workspace), run) for run in row["runs"]]
        counts = [report["details"]["pooled"]["screening"] for report in reports]
        found = [1 - each["missed"] / each["positive"] for each in counts]
        cleared = [1 - each["false_alarms"] / each["negative"] for each in counts]
        assert row["scores"]["patient_sensitivity"]["values"] == pytest.approx(found)
        assert row["scores"]["patient_specificity"]["values"] == pytest.approx(cleared)
    assert comparison["rows"][1]["against_first"]["n"] == 2
    assert "has no threshold" not in tables.as_text(comparison)
    assert re.search("Sensitivity +Specificity", tables.as_text(comparison))


def test_rows_that_are_split_by_image_are_named(compare, tmp_path):
    asked = ("--methods", "simplecil", "--seeds", "1", "--vary", "split.by=patient,image")
    text = compare(*asked, "--to", "out").out
    assert "split.by=image (split by image)" in text
    assert "split.by=patient (split" not in text
    assert "In 'simplecil, split.by=image': LEAKY" in text
    assert b"(split by image)" in (tmp_path / "out" / "comparison-scores.svg").read_bytes()
    for name in ("comparison.csv", "comparison-runs.csv"):
        lines = (tmp_path / "out" / name).read_text(encoding="utf-8").splitlines()
        assert [line["split_by_image"] for line in csv.DictReader(lines)] == ["0", "1"]


@pytest.mark.slow
def test_files_replace_only_those_of_the_same_comparison(compare, pair, tmp_path):
    asked, out = ("--methods", "simplecil", "--to", "out", "--seeds"), tmp_path / "out"
    out.mkdir()
    (out / "comparison.md").write_text("My notes")
    assert "holds comparison.md" in compare(*asked, "1", "--dry-run", code=2).err
    (out / "comparison.md").rename(out / "notes.md")
    compare(*asked, "1")
    compare(*asked, "2")
    for other in (["1"], ["2", "--validation"], ["2", "--set", "split.test=0.3"]):
        assert "another comparison" in compare(*asked, *other, code=2).err
    compare(*asked, "2", "--orders", "chronological,reverse", "--dry-run")
    table = pair / "north" / "labels.csv"
    original = table.read_bytes()
    table.write_bytes(original.replace(b",pale,", b",grey,", 1))
    assert "another comparison" in compare(*asked, "2", code=2).err
    table.write_bytes(original)
    (out / "comparison.tex").write_text("Edited for the paper")
    assert "holds comparison.tex," in compare(*asked, "2", code=2).err
    assert len(json.loads((out / "comparison.json").read_text())["rows"][0]["runs"]) == 2
    assert (out / "notes.md").read_text() == "My notes"


def test_published_figures_stand_beside_an_order_of_the_papers_data_set(compare, pair, workspace):
    (pair / "federation.toml").write_text('name = "Office-Home"')
    asked = ("--study", "orders", "--methods", "simplecil", "--set", "split.by=image")
    text = compare(*asked, "--seeds", "1").out
    assert re.search(r"from site 2 .* 73\.1 +78\.4\n", text)
    assert "not reproduced" in text
    assert "LEAKY" in text
    assert build_report(Workspace(workspace))["order"] == ["south", "north"]


def test_names_stay_text_in_every_format():
    score = {"mean": 0.5, "deviation": None, "values": [0.5]}
    label = r"=a|<b>_c & \input{d}" + "\n[1e3]"
    row = {
        "label": label,
        "runs": ["r"],
        "scores": {"final_accuracy": score},
        "split_by_image": False,
        "mark": None,
        "costs": dict.fromkeys(COSTS),
        "learning_rates": [None],
    }
    comparison = {
        "federation": "100%",
        "synthetic": False,
        "study": None,
        "search": None,
        "validation": False,
        "score": "final_accuracy",
        "notes": [],
        "rows": [
            row
            | {"against_first": None, "published": {}, "series": label, "privacy": guarantee({})}
        ],
    }
    markdown, latex = (
        re.sub(" +", " ", write(comparison)) for write in (tables.as_markdown, tables.as_latex)
    )
    assert r"| =a\|\<b\>\_c \& \\input{d} \[1e3\] | 1 | 50.0 |" in markdown
    assert r"=a$|$\ensuremath{<}b\ensuremath{>}\_c \& \textbackslash{}input\{d\}" in latex
    assert r"\{d\} {[}1e3{]} & 1 & 50.0 \\" in latex
    assert r"\caption{100\%: test scores. Mean $\pm$ " in latex
    assert f'"\'{label}"' in spreadsheets.as_csv(comparison)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to compare"),
        (["--study", "fusoin"], "Did you mean 'fusion'"),
        (["--methods", "routed,ridge.py:Rigde"], "Did you mean 'Ridge'"),
        (["--methods", "absent.py:Ridge"], "absent.py: No such file"),
        (["--methods", "ridge.py"], "Name its class too"),
        (["--seeds", "5-2"], "--seeds needs"),
        (["--vary", "train.epoch=1,2"], "Did you mean 'train.epochs'"),
        (["--vary", "train.epochs=1,0"], "train.epochs is 0"),
        (["--vary", "seed=1,2"], "Give --seeds"),
        (["--study", "fusion", "--vary", "fusion.schedule=step"], "Leave it out of --vary"),
        (["--study", "fusion", "--set", "fusion.schedule=step"], "Leave it out of --set"),
        (["--study", "fusion", "--methods", "simplecil"], "changes nothing"),
        (["--methods", "simplecil", "--set", "train.epochs=9"], "acts on no row"),
        (["--methods", "simplecil", "--vary", "train.learning_rate=1,2"], "acts on no row"),
        (["--methods", "fedavg", "--orders", "listed,reverse"], "acts on no row"),
        (["--folds", "2", "--set", "split.test=0.3"], "acts on no row"),
        (["--seeds", "2", "--set", "split.folds=3"], "Give --folds"),
        (["--seeds", "2", "--set", "positive=palle", "--dry-run"], "Did you mean 'pale'"),
        (["--seeds", "2", "--vary", "router.block=2,17"], "router.block is 17"),
        (["--seeds", "2", "--set", "absence.deadline=5"], "would do nothing"),
        (["--seeds", "2", "--validation", "--score", "forgetting"], "no score here"),
        (["--seeds", "2", "--score", "patient_auroc"], "Name the malignant classes"),
        (["--seeds", "2", "--devices", "cpu,tpu"], "no device 'tpu'"),
        (["--search", "1"], "2 to 20 factors"),
        (["--search", "1,nan"], "2 to 20 factors"),
        (["--search", "0,1"], "2 to 20 factors"),
        (["--methods", "routed,", "local"], "'local' belongs to no option"),
        (["--search", "--vary", "train.learning_rate=1,2"], "Leave that out of --vary"),
        (["--search", "--methods", "simplecil"], "None of these methods has a train.learning_rate"),
        (["--search", "--set", "privacy.epsilon=8"], "nothing to choose by"),
        (["--search", "--set", "split.validation=0.0"], "needs validation cases"),
        (["--seeds", "2", "--to", "ridge.py/out"], "Cannot write to"),
    ],
)
def test_bad_input_is_refused_before_any_run(compare, ridge, workspace, arguments, message):
    assert message in compare(*arguments, code=2).err
    assert not workspace.exists()


@pytest.mark.slow
def test_two_devices_give_what_one_does(compare, tmp_path):
    asked = ("--methods", "finetune", "--seeds", "3", "--json")
    one, two = (
        compare(*asked, "--devices", devices, "--workspace", tmp_path / devices)["rows"][0]
        for devices in ("cpu", "cpu,cpu")
    )
    assert one["scores"]["validation_log_loss"] == two["scores"]["validation_log_loss"]


@pytest.mark.slow
def test_no_worker_outlives_a_comparison_that_is_killed(pair, tiny, workspace):
    flags = ["--data", pair, "--seeds", "2", *set_flags(tiny | {"train.epochs": 100_000})]
    with start_python("-m", "fedsim", "compare", *flags, "--devices", "cpu,cpu") as process:
        while len(Workspace(workspace).run_ids()) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.5)
        process.kill()
        process.communicate(timeout=60)  # Returns once every worker has closed the pipes too.
    assert {run["status"] for run in list_runs(Workspace(workspace))} == {"interrupted"}


def test_only_the_user_chooses_code_to_run(command, simulate, pair, ridge, tmp_path, monkeypatch):
    report = simulate(pair, method="ridge.py:Ridge")
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert command("export", "--to", "model").code == 0
    image = pair / "south" / "images" / "023.png"
    trusted = shutil.copy(ridge, tmp_path / "trusted.py")
    ridge.write_text("open('ran', 'w').close()\n1 / 0\n")
    assert "FEDSIM_METHOD_FILE" in command("predict", "model", image).err
    assert "names code to run" in command("repeat", "report.json", "--data", pair).err
    (pair / "federation.toml").write_text('[settings]\nmethod = "ridge.py:Ridge"')
    assert "names code to run" in command("run", "--data", pair).err
    assert not (tmp_path / "ran").exists()
    (pair / "federation.toml").unlink()
    broken = command("run", "--data", pair, "--method", "ridge.py:Ridge")
    assert (broken.code, "line 2: ZeroDivisionError" in broken.err) == (2, True)
    monkeypatch.setenv("FEDSIM_METHOD_FILE", str(trusted))
    assert json.loads(command("predict", "model", image, "--json").out)[0]["label"] == "red"
