"""Gather a comparison's finished runs into one record, with what a reader must know of them."""

from collections.abc import Mapping, Sequence

from fedsim.errors import first_few
from fedsim.metrics.screening import FEWEST_POSITIVES
from fedsim.privacy.guarantee import guarantee
from server.compare.design import YARDSTICKS, Request, Row
from server.compare.results import costs, tables
from server.compare.results.analysis import correct, curve, score_names, side_by_side
from server.compare.results.by_hospital import add_hospitals
from server.compare.results.published import published
from server.compare.search import Search, criterion, trains
from server.planning.schedules import Roster
from server.reporting import caveats
from server.reporting.hospitals import ALONE
from server.reporting.reports import Report, build_report
from server.store import Workspace

_FORMAT = 1


def gather(
    workspace: Workspace,
    request: Request,
    roster: Roster,
    rows: Sequence[Row],
    search: Search,
    score: str,
) -> Report:
    study, validation = request.study, request.validation
    groups: dict[str, list[Report]] = {row.label: [] for row in rows}
    trained, searches = {row.label: trains(row.runs[0]) for row in rows}, search.record()
    for job in (job for job in search.standing() if job.finished):
        report = build_report(workspace, job.run)
        costs.complete(report, workspace, trains=trained[job.row])
        report["fingerprints"]["split"] = job.split
        groups[job.row].append(report)
    task, (data_set, papers) = rows[0].runs[0].task, published(roster.name, study)
    names = score_names([row.runs[0] for row in rows], validation)
    table = side_by_side(groups, score, names)
    for row, entry in zip(rows, table, strict=True):
        method = row.runs[0].method
        figures = {} if row.variant is None else papers.get((method, row.variant), {})
        entry |= {"method": method, "series": row.series}
        entry |= {"mark": costs.mark_of(row.runs[0]), "costs": costs.costs_of(groups[row.label])}
        entry["learning_rates"] = [
            report["settings"]["train"]["learning_rate"] if trained[row.label] else None
            for report in groups[row.label]
        ]
        entry["searches"] = searches.get(row.label, [])
        entry["privacy"] = guarantee(row.runs[0].model_dump())
        entry["split_by_image"] = any(report["split_by_image"] for report in groups[row.label])
        entry["published"] = {name: figures[name] for name in names if name in figures}
        entry["curve"] = [] if validation else curve(groups[row.label])
    reports = [report for group in groups.values() for report in group]
    failed = search.failed()
    on_sites = add_hospitals(workspace, table, groups, rows, None if validation else score)
    correct(table)
    searched = {"factors": request.factors, "score": f"validation_{criterion(task)}"}
    notes = _on_privacy(rows, table) + _on_runs(rows, table, failed, score)
    notes += (_on_search(table, searched, validation) if request.factors else []) + on_sites
    notes += [] if validation else _on_test_scores(table, score, study) + _on_screening(reports)
    notes += _on_data(groups)
    if any(entry["published"] for entry in table):
        notes.append(
            f"Published figures are the paper's, on its '{data_set}' data with its own "
            "backbone, settings and split. They were not reproduced here."
        )
    return {
        "format": _FORMAT,
        "federation": roster.name,
        "synthetic": roster.synthetic,
        "task": task,
        "study": study,
        "validation": validation,
        "score": score,
        "folds": rows[0].runs[0].split.folds,
        "search": searched if request.factors else None,
        "rows": table,
        "failed": failed,
        "notes": notes,
    }


def _on_privacy(rows: Sequence[Row], table: list[Report]) -> list[str]:
    stated = [entry["privacy"] for entry in table]
    noisy = [each for each in stated if each["epsilon"] is not None]
    notes = [stated[0]["statement"]]
    if len({each["statement"] for each in stated}) > 1:
        deltas = " or ".join(dict.fromkeys(f"{each['delta']:g}" for each in noisy))
        notes = [
            f"A row with an epsilon has differential privacy for each patient, at delta {deltas}. "
            "The lower the epsilon, the less its model can show about a patient."
            + " The other rows have no privacy guarantee."
            * (len(noisy) < len(stated))
        ]
    for method in dict.fromkeys(entry["method"] for entry in table) if noisy else ():
        if method in YARDSTICKS:
            why = "it shares no model" if method == ALONE else "it shows the ceiling"
            notes.append(f"The method '{method}' ran without noise, as {why}.")
    alike = {(row.runs[0].privacy.exact_counts, row.runs[0].split.version) for row in rows}
    if noisy and alike == {(True, 3)}:
        notes.append(
            "So that rows pair, all have privacy.exact_counts=true and split.version=3. A "
            "guarantee covers one run's model, and not these exact scores."
        )
    elif noisy and any(each["exact_counts"] for each in noisy):
        notes.append("A guarantee covers one run's model, and no exact scores.")
    for entry in (entry for entry in table if not entry["privacy"]["exact_counts"]):
        notes.append(entry["privacy"]["counts"])
        if any(each["exact_counts"] for each in stated):
            notes[-1] = f"In '{entry['label']}': {notes[-1]}"
    return list(dict.fromkeys(notes))


def _on_runs(rows: Sequence[Row], table: list[Report], failed: list[str], score: str) -> list[str]:
    notes = []
    if failed:
        titles = first_few(f"'{title}'" for title in failed)
        notes.append(f"Runs that failed are left out, which may bias the means: {titles}.")
    if folds := rows[0].runs[0].split.folds:
        notes.append(f"Each seed is a {folds}-fold cross-validation, with one run for each fold.")
    unpaired = (row for row in table[1:] if row["runs"] and not row["against_first"]["n"])
    if table[0]["runs"] and (labels := first_few(f"'{row['label']}'" for row in unpaired)):
        notes.append(
            f"No run of {labels} pairs with one of the first row: that needs the same seed, the "
            "same split, and a score in both."
        )
    tests = [row["against_first"] for row in table[1:]]
    if any(test["n"] and test["p"] is None and test["over"] == "runs" for test in tests):
        notes.append("There is no test for one pair, or for pairs that all differ by as much.")
    scores = ((row["label"], row["scores"][score]) for row in table)
    lacking = (label for label, each in scores if None in each.get("by_seed", each["values"]))
    if labels := first_few(f"'{label}'" for label in lacking):
        notes.append(
            f"Runs of {labels} lack the {tables.in_words(score)}, and are not in its mean."
        )
    if any(point["mean"] is None for row in table for point in row["curve"]):
        notes.append("Averages over stages and forgetting rest only on the stages with a score.")
    if score == "seconds":
        notes.append(
            "A run that fills the feature cache counts that time too. To time methods, run again "
            "in a new --workspace."
        )
    return notes


def _on_search(table: list[Report], search: Report, validation: bool) -> list[str]:
    *lower, highest = factors = search["factors"]
    notes = [
        f"Each row tried {', '.join(f'{factor:g}' for factor in lower)} and {highest:g} times its "
        f"own learning rate. For each split, the rate with the best "
        f"{tables.in_words(search['score'])} after the last stage stands in the table."
        + " These scores made that choice, and so are a little too good."
        * validation
    ]
    if any(0 < len(row["searches"]) < len(row["runs"]) for row in table):
        notes[0] += " Seeds that share a split take the first one's choice."

    def rows_where(counts: Mapping[str, int]) -> str:
        return ", ".join(
            f"'{row['label']}' ({counts[row['label']]} of {len(row['searches'])})"
            for row in table
            if counts[row["label"]]
        )

    for end, factor in (("lowest", factors[0]), ("highest", highest)):
        chosen = {r["label"]: sum(s["factor"] == factor for s in r["searches"]) for r in table}
        if labels := rows_where(chosen):
            notes.append(
                f"The {end} rate won in these rows' searches, so one beyond it may be better "
                f"still: {labels}."
            )
    diverged = {
        row["label"]: sum(any(c["diverged"] for c in s["candidates"]) for s in row["searches"])
        for row in table
    }
    if labels := rows_where(diverged):
        notes.append(f"A rate diverged in these rows' searches, and so lost: {labels}.")
    if labels := ", ".join(f"'{row['label']}'" for row in table if not row["searches"]):
        notes.append(f"Without a learning rate, there was nothing to search for {labels}.")
    return notes


def _on_test_scores(table: list[Report], score: str, study: str | None) -> list[str]:
    notes = []
    if (largest := table[0]["scores"].get("majority_accuracy", {}).get("mean")) is not None:
        notes.append(
            f"On the first row's test cases, always answering the largest class has a final "
            f"accuracy of {largest:.1%}."
        )
    if (constant := table[0]["scores"].get("site_mean_constant", {}).get("mean")) is not None:
        notes.insert(0, f"One answer at each site has a balanced accuracy of {constant:.1%}.")
    for method in dict.fromkeys(row["method"] for row in table) if study == "orders" else ():
        means = (row["scores"][score]["mean"] for row in table if row["method"] == method)
        if len(defined := [mean for mean in means if mean is not None]) > 1:
            span = tables.scale_of(score) * (max(defined) - min(defined))
            notes.append(
                f"Across orders, the mean {tables.in_words(score)} of {method} spans {span:.1f}."
            )
    return notes


def _on_data(groups: Mapping[str, Sequence[Report]]) -> list[str]:
    """The runs' own caveats. One that holds for only some rows names them."""
    rows: dict[str, dict[str, None]] = {}
    for label, reports in groups.items():
        for kind in (caveats.on_split, caveats.on_loops):
            for sentence in (sentence for report in reports for sentence in kind(report)):
                rows.setdefault(sentence, {})[f"'{label}'"] = None
    every = sum(map(bool, groups.values()))
    notes = [
        sentence if len(labels) == every else f"In {', '.join(labels)}: {sentence}"
        for sentence, labels in rows.items()
    ]
    reports = [report for group in groups.values() for report in group]
    if any(copies := sorted({report["copies"] for report in reports})):
        span = str(copies[0]) + (f" to {copies[-1]}" if copies[1:] else "")
        notes.append(
            "Copies left out of a run with their patients' other images, as the same picture is "
            f"on another side of its split: {span}."
        )
    return [*notes, *dict.fromkeys(text for run in reports for text in caveats.on_method(run))]


def _on_screening(reports: Sequence[Report]) -> list[str]:
    notes = []
    for report in reports:
        if not (screening := report["details"]["pooled"].get("screening")):
            continue
        finds = "is set to find" if screening["estimated"] else "finds at least"
        notes.append(
            f"Sensitivity and specificity count {screening['unit']}, at a threshold that {finds} "
            f"{100 * screening['target_sensitivity']:.4g}% of those with "
            f"{' or '.join(report['settings']['positive'])} in a run's validation cases."
        )
        notes += caveats.on_negatives(report)
        if screening["threshold"] is None:
            notes.append(
                f"A run with under {FEWEST_POSITIVES} positive validation {screening['unit']}, "
                "or too rough a count of them, has no threshold, and is left out of those means."
            )
    return list(dict.fromkeys(notes))
