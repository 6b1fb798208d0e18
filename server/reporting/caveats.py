"""Sentences that belong beside a run's scores, wherever they are shown."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedsim.errors import first_few
from fedsim.methods.registry import CAVEATS
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS
from fedsim.tasks import TASKS, Task
from server.reporting.wording import answered, is_guarded

_Report = Mapping[str, Any]


def caveats(report: _Report) -> list[str]:
    kinds = (on_method, on_split, on_fold, on_few, on_returns, on_copies, on_loops, on_negatives)
    return [sentence for kind in (*kinds, on_cases) for sentence in kind(report)]


def on_method(report: _Report) -> Iterator[str]:
    if report["method"] in CAVEATS:
        yield CAVEATS[report["method"]]


def on_split(report: _Report) -> Iterator[str]:
    unnamed = [
        f"{name} (many cases)"
        if is_guarded(report)
        else f"{name} ({site['without_patient_id']} of {site['cases']} cases)"
        for name, site in report["sites"].items()
        if site["without_patient_id"]
    ]
    if report["settings"].get("split", {}).get("by") == "image":
        yield (
            "LEAKY: split by image, as split.by asks, so a patient can be in both training and "
            "test. That inflates scores, which serve only to compare with tables made that way."
        )
    elif unnamed:
        yield (
            f"Split by image: there is no patient id at {first_few(unnamed)}. If a patient has "
            "several of those cases, the scores there are inflated and their intervals too narrow."
        )


def on_fold(report: _Report) -> Iterator[str]:
    if fold := report["fold"]:
        yield (
            f"This is fold {fold['number']} of {fold['of']} of a cross-validation. Its scores "
            "are those of that fold's test cases alone."
        )


def on_few(report: _Report) -> Iterator[str]:
    task = TASKS[report["task"]]
    if not (report["stages"] and task.site_means):
        return
    sites = {name: each for name, each in report["stages"][-1]["sites"].items() if each["n"]}
    units = {each["unit"] for each in sites.values()}
    mixed = f"patients or {answered(report)}s"
    yield from on_small(sites, task, units.pop() if len(units) == 1 else mixed)
    if uncounted := [name for name, each in sites.items() if each["too_few"] is None]:
        yield (
            f"This run has no count of each class's test patients at {first_few(uncounted, 20)}. "
            "So every class counts in the score there, and a rare one can swing it."
        )


def on_small(sites: _Report, task: Task, unit: str) -> Iterator[str]:
    """What the means over sites leave out, from each site's scores."""
    small = [name for name, each in sites.items() if each[task.headline] is None]
    rare = [
        f"{label} at {name} ({'about ' * each.get('estimated', False)}{n})"
        for name, each in sites.items()
        for label, n in (each["too_few"] or {}).items()
        if name not in small
    ]
    if rare:
        area = " and AUROC" * all(not each.get("estimated") for each in sites.values())
        yield (
            f"Left out of a site's balanced accuracy{area}, with under {FEWEST_OF_A_CLASS} "
            f"test {unit} there: {first_few(rare, 30)}."
        )
    if small:
        yield (
            f"Too small to judge, and not in the mean over sites: {first_few(small, 30)}. It takes "
            f"two classes with {FEWEST_OF_A_CLASS} test {unit} each."
        )


def on_returns(report: _Report) -> Iterator[str]:
    if again := [name for name in report["order"] if report.get("turns", []).count(name) > 1]:
        yield (
            f"More than one turn: {first_few(again)}. Changes since a site's own turn are counted "
            "from its first."
        )


def on_copies(report: _Report) -> Iterator[str]:
    if report["copies"]:
        counts = ((name, site["left_out"].get("copies")) for name, site in report["sites"].items())
        where = first_few(f"{n} at {name}" for name, n in counts if n)
        yield (
            "Copies left out with their patients' other images, as the same picture is on "
            f"another side of the split: {where}."
        )


def on_loops(report: _Report) -> Iterator[str]:
    counts = [
        f"{'many' if is_guarded(report) else site['loops']} at {name}"
        for name, site in report["sites"].items()
        if site["loops"]
    ]
    if counts:
        frame = report["settings"]["image"]["frame"]
        judged = "the mean of its frames" if frame == "mean" else f"its {frame} frame alone"
        yield f"A cine loop is judged by {judged}. Loops: {first_few(counts)}."


def on_cases(report: _Report) -> Iterator[str]:
    if kind := report["settings"].get("region", {}).get("by"):
        yield f"Each image was cropped to its {kind}, so the scores hold only where one is given."
    if report["settings"].get("by_case"):
        yield "The images that share a case_id get one answer, and count as one case."


def on_negatives(report: _Report) -> Iterator[str]:
    if not (report["details"] and (positive := report["settings"]["positive"])):
        return
    negative = first_few(report["negative"], 20) or "no class so far"
    yield f"Counted as positive: {', '.join(positive)}."
    yield f"Counted as negative: {negative}."
    tested = {label for site in report["details"]["sites"].values() for label in site["confusion"]}
    if neither := sorted(tested - {*positive, *report["negative"]}):
        yield (
            f"The model has not learnt {first_few(neither, 20)}, so those test cases count as "
            "neither. Name such a class in the setting 'positive' or 'negative' to count it."
        )
