"""A model card in Markdown: what an exported model is, what was measured, and its limits."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from fedsim.io.export import Export
from fedsim.io.paths import last_names
from fedsim.methods.registry import method_name
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tasks import METRICS, TASKS
from server.planning.lineage import origin
from server.reporting.hospitals import WORST
from server.reporting.reports import Report
from server.reporting.wording import (
    about,
    answered,
    cells_of,
    count_text,
    counted_title,
    fold_name,
    is_estimated,
    known_scores,
    lowest_sites,
    percent,
    remarks,
    rows_of,
    titles_of,
    with_interval,
)


def model_card(export: Export, report: Report) -> str:
    sections = [_about(export, report), _results(report), _limits(export, report)]
    return "\n\n".join(block for section in sections for block in section) + "\n"


def _about(export: Export, report: Report) -> list[str]:
    own, run = export.manifest, export.settings
    kind = "3D volumes" if own.is_volume else "2D images"
    does = TASKS[run.task].words.does.format(names=_names([*run.grades] or own.classes), input=kind)
    fold = fold_name(report)
    file = "scan.nii.gz" if own.is_volume else "image.png"
    backbone = _text(last_names(own.backbone.name))
    return [
        f"# Model of {_text(report['federation'])}" + (f", {fold}" if fold else ""),
        f"{does}. **For research, not for diagnosis.**",
        report["privacy"]["statement"],
        _table(
            ["Made by", f"fedsim {own.version}"],
            [
                ["Run", f"{own.run}, begun {report['created'][:10]}"],
                ["Method", f"{_text(method_name(run.method))}, schedule {run.schedule}"],
                ["Seed", str(run.seed)],
                ["Backbone", f"{backbone} ({own.backbone.fingerprint[:12]})"],
                ["Sites" if run.schedule == "joint" else "Sites, in order", _names(own.sites)],
                *_taught_input(export),
            ],
        ),
        f'```python\nimport fedsim\n\nfedsim.load_model("THIS FOLDER").predict("{file}")\n```',
    ]


def _taught_input(export: Export) -> Iterator[list[str]]:
    files, image = export.manifest.files, export.settings.image
    yield ["Modality", _names(files.modalities if files else []) or "not recorded"]
    if image.modality == "CT" and not image.use_file_window:
        window = image.window and "centre {:g}, width {:g}".format(*image.window)
        yield ["CT window", window or "soft tissue"]
    if rules := [
        f"{rule} at {site}" for site, rule in (files.series if files else {}).items() if rule
    ]:
        yield ["Series", _names(rules)]
    if (region := export.settings.region).by:
        yield ["Region", f"needs a {region.by} for each image; margin {region.margin:g}"]
    if export.settings.by_case:
        yield ["Cases", "one answer for the images that share a case_id"]
    yield ["Preprocessing", f"version {image.version}"]


def _results(report: Report) -> list[str]:
    last, task = report["stages"][-1], TASKS[report["task"]]
    first, *others = ((METRICS[key].title, key) for key in known_scores(report, task.shown))
    baseline = METRICS[task.headline].baseline
    scores = dict([first, *[("Always one answer", baseline)] * bool(baseline), *others])
    scores |= {} if is_estimated(report) else {"Unfamiliar": "unfamiliar"}
    sites = {_text(name): cell for name, cell in last["sites"].items()}
    pooled = last["pooled"] | report["details"]["pooled"]
    blocks = [
        "## Measured results",
        "In %, on test cases, which steered no choice"
        + (", **split by image**." if report["split_by_image"] else ".")
        + (" In brackets are 95% intervals." if any(pooled["intervals"].values()) else ""),
        *filter(None, [report["privacy"]["counts"]]),
        *_headline(report),
        _scores(report, "Site", sites | {"**All sites**": pooled}, scores),
    ]
    columns = rows_of(report).columns
    cases, keys = columns[0], [c.key for c in columns if c.key in METRICS]
    each = {_text(name): row | {"n": row[cases.key]} for name, row in pooled[task.rows.key].items()}
    blocks.append(_scores(report, task.rows.noun, each, {METRICS[key].title: key for key in keys}))
    blocks += map(_text, remarks(report, pooled))
    for rows in task.further(pooled):
        lines = ([_text(name), *cells] for name, *cells in cells_of(report, rows, pooled))
        blocks += [f"**{rows.heading}.** {rows.note}", _table([rows.noun, *titles_of(rows)], lines)]
    if (screening := pooled.get("screening")) and screening["threshold"] is not None:
        positive = " or ".join(map(_text, report["settings"]["positive"]))
        count = about if is_estimated(report) else str
        missed, ill, alarms, well = (
            count(screening[key]) for key in ("missed", "positive", "false_alarms", "negative")
        )
        errors = f"with {alarms} false alarms among {well} negative"
        if is_estimated(report):
            errors = f"and flagged {alarms} of {well} negative"
        blocks.append(
            f"Flagging once the probability of {positive} reaches {screening['threshold']:.4g} in "
            f"any {answered(report)} missed {missed} of {ill} positive {screening['unit']}, "
            f"{errors}. That threshold was chosen on validation cases."
        )
    return blocks


def _headline(report: Report) -> Iterator[str]:
    task, last = TASKS[report["task"]], report["stages"][-1]["pooled"]
    if not (task.site_means and (worst := report["summary"][WORST])):
        return
    metric, judged = METRICS[task.headline], last["sites_judged"]
    where = f"as the mean of {judged} sites" if judged > 1 else f"at {_text(worst['site'])}"
    sites = _names(lowest_sites(report))
    lowest = sites and f" It is lowest at {sites}: {percent(worst['score'])}."
    yield (
        f"**{metric.title} within a site is {with_interval(last, task.headline)}**, {where}. "
        f"Always giving one answer scores {percent(last[metric.baseline])}.{lowest}"
    )


def _limits(export: Export, report: Report) -> list[str]:
    limits = [
        "The results hold for these sites. Before use anywhere else, measure them there with "
        "`fedsim evaluate`. Once it is in use, `fedsim monitor` looks for changes.",
        f"The model knows only {_names(export.manifest.classes)}, and answers with no other.",
        "An image that lies far from every site's images is flagged as unfamiliar. One that is not "
        "flagged may still be of a kind that the model has never seen."
        if THRESHOLD in export.tensors
        else "This model cannot tell that an image is unfamiliar.",
        "The folder holds no image and no site's scatter matrix. It does hold what was learnt "
        "from patients, such as weights and means.",
        "The backbone's weights are not in this folder, and have a licence of their own.",
    ]
    if not export.manifest.is_volume and export.settings.image.frame == "middle":
        limits.append(
            "Every figure here comes from single frames. `fedsim predict` judges all "
            "the frames of a cine loop, so measure that with `fedsim evaluate`."
        )
    if export.manifest.prevalence:
        limits.append(
            "The probabilities fit a hospital's mix of classes only if you give `--site` or "
            "`--prevalence`. For that, the folder holds each site's mix of classes."
        )
    if report["synthetic"]:
        limits.insert(0, "**It learnt from synthetic images**, so it says nothing about patients.")
    for name, site in report["sites"].items():
        if site["withheld"]:
            withheld = _names(site["withheld"])
            limits.append(f"{_text(name)} had too few patients to teach {withheld}.")
    limits += map(_text, (*report["caveats"], *origin(report)))
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _scores(report: Report, kind: str, cells: dict[str, Report], columns: dict[str, str]) -> str:
    rows = [
        [
            name,
            count_text(report, cell["n"]),
            *(with_interval(cell, key) for key in columns.values()),
        ]
        for name, cell in cells.items()
    ]
    return _table([kind, f"Test {counted_title(report).lower()}", *columns], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Not padded, because one long cell would widen every row."""
    return tabulate(rows, header, "github", disable_numparse=True, stralign=None)


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(_text, names))


def _text(name: str) -> str:
    """So that a name shows as it is, and makes no link, tag or column."""
    return re.sub(r"[\\`*\[\]<>|&~$#:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name)
