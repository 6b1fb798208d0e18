"""Costs and marks, in every table and figure."""

import csv
import re

import pytest

from server.compare.results import costs, tables
from server.compare.results.figures import figures
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from tests.helpers import artefact, write_site


@pytest.mark.slow
def test_every_format_has_the_costs_and_the_marks(compare, pair, workspace, tmp_path, monkeypatch):
    write_site(pair / "west", {"pale": 8, "grey": 8}, "2022")
    monkeypatch.setattr(costs, "KEEPING", ("simplecil",))
    asked = ("--methods", "finetune,simplecil,local,pooled", "--set", "evaluation.every=99")
    result = compare(*asked, "--seeds", "1", "--json", "--to", "out")
    files = {f.name: f.read_text("utf-8") for f in (tmp_path / "out").glob("*[!f]")}
    row = result["rows"][0]
    report = build_report(Workspace(workspace), row["runs"][0])
    stored = sum(tensor.numel() for tensor in artefact(workspace, report["run"]).values())
    lora, sent = 2 * 4 * 2 * 8 * 24, sum(sum(s["sent"].values()) for s in report["sites"].values())
    expected = [lora, stored, sent, round(sum(report["seconds"]), 3)]
    assert [*row["costs"].values()] == expected
    assert result["rows"][1]["costs"]["trainable_parameters"] == 0
    first = next(csv.DictReader(files["comparison.csv"].splitlines()))
    assert [float(first[name]) for name in costs.COSTS] == expected
    for name in ("txt", "md", "tex"):
        line = rf"finetune\W+{lora:,}\W+{stored:,}\W+{sent / 1e6:.2f} "
        assert re.search(line, files[f"comparison.{name}"])

    marks = dict(zip(("simplecil", "pooled", "local"), costs.MARKS, strict=True))
    assert {row["label"]: row["mark"] for row in result["rows"]} == marks | {"finetune": None}
    for name in ("", "-runs", "-hospitals", "-classes"):
        lines = csv.DictReader(files[f"comparison{name}.csv"].splitlines())
        assert {line["row"]: line["mark"] for line in lines} == marks | {"finetune": ""}
    for name in (".txt", ".md", "-scores.svg", "-stages.svg"):
        text = files[f"comparison{name}"]
        assert all(words in text for words in ("simplecil †", "pooled ‡", "local §", "† Keeps"))
    assert r"simplecil $\dagger$" in files["comparison.tex"]
    assert files["comparison.tex"].isascii()
    assert "only on the stages with a score" in files["comparison.txt"]

    rows = [row | {"label": f"{row['label']}{n}"} for n in range(7) for row in result["rows"]]
    many = result | {"rows": [row | {"against_first": rows[1]["against_first"]} for row in rows]}
    text = tables.as_text(many)
    assert (text.count("\nsimplecil6 † "), text.count("Gain o")) == (5, 1)
    floats = tables.as_latex(many).split(r"\begin{table*}")[1:]
    assert all(each.count(r"\\") <= 41 and r"$\dagger$ Keeps" in each for each in floats)
    assert figures(many)["stages.svg"].decode().count(">pooled6 ‡<") == 1


def test_the_run_that_filled_the_cache_does_not_set_the_time():
    summary = dict.fromkeys(costs.COSTS, 1)
    runs = [{"summary": summary, "seconds": seconds} for seconds in ([90, 40], [2, 3], [3, 3])]
    assert [costs.costs_of(runs[:count])["seconds"] for count in (0, 2, 3)] == [None, 5, 6]
