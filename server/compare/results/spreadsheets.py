"""A comparison as CSV files. Scores are fractions."""

from collections.abc import Iterator

from fedsim.io.spreadsheets import to_csv
from fedsim.tasks import TASKS
from server.compare.results.costs import COSTS
from server.compare.results.tables import chief_scores
from server.reporting.reports import Report
from server.reporting.wording import known_scores

_CONDITIONS = ("split_by_image", "epsilon", "delta", "estimated", "mark")
"""What a reader must know of a row, in every file."""


def as_csv(comparison: Report) -> str:
    """A line for each row, with every score."""
    rows, parts = comparison["rows"], ("mean", "deviation")
    names = list(rows[0]["scores"])
    header = ["row", "runs", *(f"{name}_{part}" for name in names for part in parts)]
    header += ["tested", "pairs", "difference", "low", "high", "p", "corrected_p"]
    header += [*_CONDITIONS, *COSTS, "learning_rates"]

    def cells(row: Report) -> list[str | float | None]:
        test = row["against_first"] or {}
        return [
            *(row["label"], len(row["runs"])),
            *(row["scores"][name][part] for name in names for part in parts),
            *(comparison["score"], test.get("n"), test.get("difference")),
            *(test.get("interval") or (None, None)),
            *(test.get("p"), test.get("corrected_p"), *_conditions(row)),
            *(row["costs"][name] for name in COSTS),
            " ".join(f"{rate:g}" for rate in row["learning_rates"] if rate),
        ]

    return to_csv(header, map(cells, rows))


def runs_csv(comparison: Report) -> str:
    names = list(comparison["rows"][0]["scores"])
    lines = (
        [
            *(row["label"], run),
            *(row["scores"][name]["values"][place] for name in names),
            *(row["seeds"][place], row["folds"][place], *_conditions(row)),
            row["learning_rates"][place],
        ]
        for row in comparison["rows"]
        for place, run in enumerate(row["runs"])
    )
    return to_csv(["row", "run", *names, "seed", "fold", *_CONDITIONS, "learning_rate"], lines)


def hospitals_csv(comparison: Report) -> str:
    """A line for each row and site. The site is blank in the line for their mean."""
    keys, ends = _site_columns(comparison), ("low", "high")
    header = ["row", "site", *(name for k in keys for name in (k, *(f"{k}_{e}" for e in ends)))]
    header += ["alone", "gain", *(f"gain_{end}" for end in ends), *_CONDITIONS]

    def cells(row: Report, site: str | None) -> Iterator[str | float | None]:
        scores, gain = _at(row["hospitals"], site), _at(row["gain"], site)
        yield from (row["label"], site)
        for key in keys:
            yield from (scores.get(key), *(scores["intervals"].get(key) or (None, None)))
        yield from (gain.get("before"), gain.get("difference"))
        yield from gain.get("interval") or (None, None)
        yield from _conditions(row)

    rows = (row for row in comparison["rows"] if row["hospitals"])
    return to_csv(header, ([*cells(r, s)] for r in rows for s in (*r["hospitals"]["sites"], None)))


def classes_csv(comparison: Report) -> str:
    """A line for each row, site and class."""
    keys = TASKS[comparison["task"]].rows.scores
    header = [name for key in keys for name in (key, f"{key}_low", f"{key}_high")]
    lines = (
        [row["label"], site, name]
        + [cell for key in keys for cell in (own[key], *(own["intervals"][key] or (None, None)))]
        + _conditions(row)
        for row in comparison["rows"]
        for site, scores in (row["hospitals"]["sites"] if row["hospitals"] else {}).items()
        for name, own in scores["classes"].items()
    )
    return to_csv(["row", "site", "class", *header, *_CONDITIONS], lines)


def tests_csv(comparison: Report) -> str:
    """With folds, a line for each difference from the first row at a site, or in their mean."""
    of_a_class = TASKS[comparison["task"]].rows.scores[0]

    def changes(found: Report) -> Iterator[tuple[str | None, str, str | None, Report]]:
        for key, own in found["scores"].items():
            for site, change in (*own["sites"].items(), (None, own["mean"])):
                yield site, key, None, change
        for site, own in found["classes"].items():
            for name, change in own.items():
                yield site, of_a_class, name, change

    header = ["row", "site", "score", "class", "first", "own", "difference", "low", "high"]
    lines = (
        [
            *(row["label"], site, key, name, *map(change.get, ("before", "after", "difference"))),
            *(change["interval"] or (None, None)),
            *(change["p"], change.get("corrected_p"), int(change["paired"])),
            *_conditions(row),
        ]
        for row in comparison["rows"]
        if row["at_sites"]
        for site, key, name, change in changes(row["at_sites"])
    )
    return to_csv([*header, "p", "corrected_p", "paired", *_CONDITIONS], lines)


def _conditions(row: Report) -> list[str | float | None]:
    stated = row["privacy"]
    privacy = stated["epsilon"], stated["delta"], int(not stated["exact_counts"])
    return [int(row["split_by_image"]), *privacy, row["mark"]]


def _at(part: Report | None, site: str | None) -> Report:
    found: Report = (part["sites"].get(site, {}) if site else part["mean"]) if part else {}
    return found


def _site_columns(comparison: Report) -> list[str]:
    """In a file, a score that could be known has its column even where no site has it."""
    keys = TASKS[comparison["task"]].within_sites[:2]
    known = max((known_scores(row, keys) for row in comparison["rows"]), key=len)
    return list(dict.fromkeys([*known, *chief_scores(comparison)]))
