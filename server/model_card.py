"""A model card in Markdown: what an exported model is, what was measured, and its limits."""

import re
from collections.abc import Iterable, Sequence

from fedsim.export import Export
from fedsim.model.familiarity import THRESHOLD
from server.lineage import origin
from server.reports import Report
from server.terminal.wording import percent

_SCORES = {
    "classification": {"Accuracy": "accuracy", "Balanced accuracy": "balanced_accuracy"},
    "segmentation": {"Dice": "dice", "False alarms": "false_alarm_rate"},
}


def model_card(export: Export, report: Report) -> str:
    sections = [_about(export, report), _results(report), _limits(export, report)]
    return "\n\n".join(block for section in sections for block in section) + "\n"


def _about(export: Export, report: Report) -> list[str]:
    own = export.manifest
    kind = "3D volumes" if own.is_volume else "2D images"
    task = "Outlines {} in {}" if report["task"] == "segmentation" else "Sorts {1} into {0}"
    return [
        f"# Model of {_text(report['federation'])}",
        task.format(_names(own.classes), kind) + ". **For research, not for diagnosis.**",
        _table(
            ["Made by", f"fedsim {own.version}"],
            [
                ["Run", f"{own.run}, begun {report['created'][:10]}"],
                ["Method", "{method}, schedule {schedule}, seed {seed}".format_map(own.settings)],
                ["Backbone", f"{_text(own.backbone.name)} ({own.backbone.fingerprint[:12]})"],
                ["Sites, in order", _names(own.sites)],
            ],
        ),
        '```python\nimport fedsim\nfedsim.load_model("THIS FOLDER").predict("image.png")\n```',
    ]


def _results(report: Report) -> list[str]:
    last, scores = report["stages"][-1], _SCORES[report["task"]]
    cells = {_text(name): cell for name, cell in last["sites"].items()}
    rows = [
        [name, str(cell["n"]), *(_score(cell, key) for key in (*scores.values(), "unfamiliar"))]
        for name, cell in (cells | {"**All sites**": last["pooled"]}).items()
    ]
    return [
        "## Measured results",
        "In %, on each site's test cases, which steered no choice.",
        _table(["Site", "Test cases", *scores, "Flagged as unfamiliar"], rows),
    ]


def _limits(export: Export, report: Report) -> list[str]:
    limits = [
        "The results hold for these sites. Before use anywhere else, measure them there with "
        "`fedsim evaluate`.",
        "The model knows only the classes above, and gives an answer for any image.",
        "An image that resembles no site is flagged as unfamiliar. One that is not flagged may "
        "still be of a kind that the model has never seen."
        if THRESHOLD in export.tensors
        else "This model cannot tell that an image is unfamiliar.",
        "The folder holds no image and no site's scatter matrix. It does hold trained weights "
        "and means over patients, and there is no differential privacy.",
        "The backbone's weights are not in this folder, and have a licence of their own.",
    ]
    if report["synthetic"]:
        limits.insert(0, "**It learnt from synthetic images**, so it says nothing about patients.")
    for name, site in report["sites"].items():
        if site["withheld"]:
            limits.append(f"{_text(name)} had too few cases to teach {_names(site['withheld'])}.")
    limits += map(_text, origin(report))
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _score(cell: Report, key: str) -> str:
    return percent(cell[key])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(_text, names))


def _text(name: str) -> str:
    """So that a name shows as it is, and makes no link, tag or column."""
    return re.sub(r"[\\`*\[\]<>|&~$#:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name)
