"""Wording that the commands and the dashboard share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedsim.errors import first_few
from fedsim.hosting.console import fedsim_command
from fedsim.tasks import TASKS, Rows
from server.store import Workspace

_MISSING = {
    "not_recorded": "Not recorded at {}.",
    "too_few": "Recorded at {}, but in no row: the groups there are too small to send.",
    "partly": "Some cases at {} are in no row: they are blank, or would give a small group away.",
}
_NOT_TALLIED = ("auroc", "site_mean_auroc", "average_precision", "unfamiliar")


def has_noise(report: Mapping[str, Any]) -> bool:
    """Its sites then describe themselves in rough numbers of patients, and not of cases."""
    return report["privacy"]["epsilon"] is not None


def is_estimated(report: Mapping[str, Any]) -> bool:
    """Whether its test counts are rough numbers of patients."""
    return not report["privacy"]["exact_counts"]


def answered(report: Mapping[str, Any]) -> str:
    """What gets one answer."""
    return "case" if report["settings"].get("by_case") else "image"


def is_guarded(report: Mapping[str, Any]) -> bool:
    """Its sites then tell of no small group, nor how many of their cases are of a kind."""
    return has_noise(report) or is_estimated(report)


def has_fingerprints(report: Mapping[str, Any]) -> bool:
    """Otherwise they are tokens, which differ from run to run on the same data."""
    return not (has_noise(report) and is_estimated(report))


def known_scores(report: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Without those that estimated counts never give."""
    return [key for key in keys if not (is_estimated(report) and key in _NOT_TALLIED)]


def rows_of(report: Mapping[str, Any]) -> Rows:
    """The task's, with the columns that this run can fill."""
    rows = TASKS[report["task"]].rows
    known = known_scores(report, (column.key for column in rows.columns))
    columns = (column for column in rows.columns if column.key in known)
    titled = (c._replace(title=c.title.replace("Cases", counted_title(report))) for c in columns)
    return rows._replace(columns=tuple(titled))


def counted_title(report: Mapping[str, Any]) -> str:
    """Over a column of test counts."""
    return "Patients" if is_estimated(report) else "Cases"


def count_text(report: Mapping[str, Any], count: int) -> str:
    """A test count, for a narrow column."""
    return f"{'~' * is_estimated(report)}{count}"


def about(count: int) -> str:
    """An estimated count, for a sentence."""
    return f"about {count:,}" if count else "few or none"


def remarks(report: Mapping[str, Any], scores: Mapping[str, Any]) -> list[str]:
    task = TASKS[report["task"]]
    return (task.remarks_on_estimates if is_estimated(report) else task.remarks)(scores)


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:z.1f}"


def with_interval(scores: Mapping[str, Any], key: str) -> str:
    interval = scores["intervals"].get(key)
    bounds = f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else ""
    return percent(scores[key]) + bounds


def cells_of(report: Mapping[str, Any], rows: Rows, scores: Mapping[str, Any]) -> list[list[str]]:
    """A line for each of the `rows`, with its name first. Shares are in per cent."""
    forms: dict[str, Callable[[Mapping[str, Any], str], str]] = {
        "count": lambda row, key: count_text(report, row[key]),
        "score": lambda row, key: percent(row[key]),
        "interval": with_interval,
        "amount": lambda row, key: "-" if row[key] is None else f"{row[key]:.3f}",
    }
    return [
        [name, *(forms[form](row, key) for _, key, form in rows.columns)]
        for name, row in scores[rows.key].items()
    ]


def titles_of(rows: Rows) -> list[str]:
    """For `cells_of`, where the heading does not say that shares are in per cent."""
    return [title + ", %" * (form in ("score", "interval")) for title, _, form in rows.columns]


def headline_of(report: Mapping[str, Any]) -> str:
    """The score that leads: the task's headline, unless every site is too small to have it."""
    task = TASKS[report["task"]]
    scores = (each for stage in report["stages"] for each in stage["sites"].values())
    return task.headline if any(each[task.headline] is not None for each in scores) else task.main


def lowest_sites(report: Mapping[str, Any], among: Iterable[str] | None = None) -> list[str]:
    """Those with the lowest headline after the latest stage, unless no site has a higher one."""
    key, sites = TASKS[report["task"]].headline, report["stages"][-1]["sites"]
    ends = {name: end for name in among or sites if (end := sites[name][key]) is not None}
    lowest = [name for name, end in ends.items() if end < min(ends.values()) + 1e-9]
    return lowest if len(lowest) < len(ends) else []


def mean_title(scores: Mapping[str, Any]) -> str:
    """For a row of means over sites."""
    judged = scores["sites_judged"]
    return f"Mean of {judged} site{'s' * (judged != 1)}"


def federation_title(report: Mapping[str, Any]) -> str:
    name = report["federation"] or "Not begun"
    return f"{name} (synthetic data)" if report["synthetic"] else name


def fold_name(report: Mapping[str, Any]) -> str:
    """Empty unless the run is one of a cross-validation."""
    return "fold {number} of {of}".format_map(report["fold"]) if report["fold"] else ""


def by_image(report: Mapping[str, Any], sites: list[str] | None = None) -> str:
    """The label for a title over scores from these sites, by default all."""
    sites = report["order"] if sites is None else sites
    named = [name for name in sites if report["sites"][name]["split_by_image"]]
    where = "" if named == sites else f" at {first_few(named, 20)}"
    return f" (split by image{where})" if named else ""


def missing_from(subgroups: Mapping[str, Any]) -> list[str]:
    """Sentences on the sites whose test cases are in no row of a column's subgroups."""
    if subgroups["pending"]:
        return ["The hospitals count subgroups only at the end of the run."]
    named = ((text, subgroups[key]) for key, text in _MISSING.items())
    sentences = [text.format(first_few(sites, 20)) for text, sites in named if sites]
    if any(group["estimated"] for group in subgroups["groups"].values()):
        sentences.append("Small groups and unlisted values are in no row.")
    return sentences


def command_line(workspace: Workspace, *words: str) -> str:
    """A fedsim command about this workspace, ready to paste."""
    elsewhere = workspace.folder != Workspace().folder
    return fedsim_command(*words, *(["--workspace", str(workspace.folder)] if elsewhere else []))
