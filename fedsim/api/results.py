"""A run's report, and the functions that read a workspace."""

from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedsim.api.arguments import File, Json, open_workspace, to_path
from fedsim.errors import InputError, first_few, suggest
from fedsim.hosting.console import note

if TYPE_CHECKING:
    from pandas import DataFrame
    from rich.console import Console

    from server.store import Workspace

_PAGE = '<pre style="font-family: monospace; line-height: 1.25; white-space: pre">{code}</pre>'


class Report(dict[str, Any]):
    """The dictionary that `fedsim report --json` prints. A notebook shows it as that command does.

    In its data frames, shares run from 0 to 1 and an undefined score is NaN. The columns ending
    in `_low` and `_high` are 95% intervals.
    """

    _workspace: Path | None = None

    @classmethod
    def of(cls, store: "Workspace", run: str | None) -> Self:
        from server.reporting.reports import build_report

        report = cls(build_report(store, run))
        report._workspace = store.folder
        return report

    def by_site(self) -> "DataFrame":
        """The latest model's scores on each site's test cases."""
        rows = {
            name: self._chief_first(self._latest(name)) for name in self["order"] if self["stages"]
        }
        return _frame(rows, ["site"])

    def by_class(self, site: str | None = None) -> "DataFrame":
        """Its scores for each class, structure or finding: at one `site`, or over all so far."""
        from fedsim.tasks import TASKS

        if site is not None and site not in self["order"]:
            raise InputError(f"This run has no site '{site}'. {suggest(site, self['order'])}")
        rows = TASKS[self["task"]].rows
        return _frame(self._latest(site)[rows.key] if self["stages"] else {}, [rows.noun.lower()])

    def by_stage(self) -> "DataFrame":
        """Each site's scores after each stage, from 1. `joined` says whether it had taught yet."""
        from server.reporting.reports import first_turn

        rows = {
            (number, name): {"joined": first_turn(self, name) <= number} | self._chief_first(scores)
            for number, stage in enumerate(self["stages"], start=1)
            for name, scores in stage["sites"].items()
            if stage["scored"]
        }
        return _frame(rows, ["stage", "site"])

    def by_subgroup(self) -> "DataFrame":
        """The latest model's scores in each group of the setting `subgroups` that can be shown."""
        columns = self["details"]["pooled"]["subgroups"] if self["stages"] else {}
        rows = {
            (column, name): scores
            for column, each in columns.items()
            for name, scores in each["groups"].items()
        }
        return _frame(rows, ["column", "group"])

    def _latest(self, site: str | None) -> Json:
        parts = self["stages"][-1], self["details"]
        brief, more = (part["pooled"] if site is None else part["sites"][site] for part in parts)
        intervals = brief.get("intervals", {}) | more.get("intervals", {})
        return {**brief, **more, "intervals": intervals}

    def _chief_first(self, scores: Json) -> Json:
        """Those that the report shows beside a site."""
        from fedsim.tasks import TASKS

        chief = "n", *TASKS[self["task"]].shown
        return {key: scores[key] for key in chief if key in scores} | scores

    def _printed(self) -> "Console":
        from rich.console import Console

        from server.terminal.tables import print_report

        console = Console(
            file=StringIO(),
            record=True,
            width=100,
            force_jupyter=False,
            markup=False,
            emoji=False,
            highlight=False,
        )
        print_report(self, open_workspace(self._workspace), console)
        return console

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format=_PAGE)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(self._printed().export_text().strip())


def _frame(rows: Mapping[Any, Json], names: list[str]) -> "DataFrame":
    import pandas as pd

    index = (
        pd.MultiIndex.from_tuples(rows, names=names)
        if names[1:]
        else pd.Index([*rows], name=names[0])
    )
    return pd.DataFrame([_columns(scores) for scores in rows.values()], index)


def _columns(scores: Json) -> Json:
    """Every single value, whatever the task calls it."""
    nan, columns, intervals = float("nan"), dict[str, Any](), scores.get("intervals") or {}
    for key, value in scores.items():
        if key == "screening":
            columns |= {f"{key}_{name}": each for name, each in _columns(value or {}).items()}
        elif not isinstance(value, dict | list | tuple):
            columns[key] = nan if value is None else value
            if key in intervals:
                columns[f"{key}_low"], columns[f"{key}_high"] = intervals[key] or (nan, nan)
    return columns


def report(
    run: str | None = None, *, workspace: File | None = None, html: File | None = None
) -> Report:
    """The results of a run, by default the latest. `html` is a file to write them to as well."""
    store = open_workspace(workspace)
    found = Report.of(store, run)
    if html is not None:
        from dashboard.render.document import write_report

        write_report(store, found["run"], to_path(html))
    return found


def runs(*, workspace: File | None = None) -> list[Json]:
    """The head of each run's report, oldest first."""
    from server.reporting.reports import list_runs

    return list_runs(open_workspace(workspace))


def delete_run(run: str, *, workspace: File | None = None) -> None:
    """Remove a run for good, without asking: its model, its scores and all that the sites sent."""
    from server.runs.launch import delete

    if not run:  # Elsewhere that means the latest.
        raise InputError("Name the run to delete, as fedsim.runs() lists it.")
    store = open_workspace(workspace)
    gone = delete(store, run, lambda _question: True)
    note(after_deleting(store, gone.id, deployed=bool(gone.options.get("superlink"))))


def after_deleting(store: "Workspace", run: str, *, deployed: bool) -> str:
    """What is left of it."""
    lines = [
        f"Run {run} is deleted. Its exports are not. Nor are the features, splits and tables in "
        "the sites' caches, which 'fedsim cache --erase-patient-data' erases."
    ]
    if deployed:
        lines += [
            "It ran on a SuperLink, so each site may still have its list of cases and scores."
        ]
    if heirs := store.children(run):
        lines += [f"Runs that were made from it keep their own copy: {first_few(heirs, 20)}."]
    return "\n".join(lines)
