"""A comparison under the DK-DDIL paper's conditions, with a list of those that it cannot meet."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedsim.errors import InputError, suggest
from fedsim.hosting.console import plain_console
from fedsim.methods.registry import METHODS
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.compare.comparison import Comparison, print_plan
from server.compare.design import Request, Row, design
from server.compare.results.published import published
from server.embedded import Embedded
from server.planning.options import Options
from server.reporting.reports import Report
from server.store import Workspace

PAPER, _SEEDS = "dk-ddil", 5
_WEIGHTS = "timm/vit_base_patch16_224.augreg_in21k"
_RECIPE = {"schedule": "listed", "split.by": "image", "split.validation": 0.0, "min_class_size": 1}
_DGR = {"dgr.stored": 500}
"""Beside ViT-B's weights, a message has no room for the paper's 2,000 images."""


class _DataSet(NamedTuple):
    importer: str
    cases: dict[str, int]
    """In the paper's order, under the names that `fedsim import` gives the sites."""
    values: dict[str, Any]
    differences: tuple[str, ...]


_STRATIFIED = (
    "Split: 4:1 as in the paper, but each seed draws its own, which meets that share in a class "
    "only roughly. So the test images are others."
)
DATA_SETS = {
    "Office-Home": _DataSet(
        "office-home",
        {"Art": 2_427, "Clipart": 4_365, "Product": 4_439, "Real-World": 4_357},
        {"split.test": 0.3, "split.seed": 1993, "image.fit": "crop"},
        (
            "Split: the paper's text says 4:1, but its code and scores point to one split of "
            "70:30. This takes the latter with a draw of its own, so the test images are others.",
            "Input: the authors resize to 256 pixels, take the middle 224 and normalise as for "
            "ImageNet. This takes the whole middle square, and the backbone's own normalisation.",
            "Ranks: the paper's text has up to 128 with a penalty of 1, as has the recipe here. "
            "Its released configuration has 64 and 0.01.",
        ),
    ),
    "Skin": _DataSet(
        "skin",
        {"PH2": 200, "MSK": 2_903, "derm7pt": 962, "HAM10000": 10_015, "BCN": 12_413}
        | {"other-ISIC": 6_191, "MILK10k": 5_290},
        {"split.test": 0.2},
        (_STRATIFIED,),
    ),
    "Cyst-X T1": _DataSet(
        "cyst-x",
        {"NYU": 150, "MCF": 134, "NU": 186, "AHN": 16, "MCA": 24, "IU": 74, "EMC": 78},
        {"split.test": 0.2},
        (
            _STRATIFIED,
            "Volumes: the paper puts a new 3D patch embedding in place of the backbone's. The "
            "recipe here derives one from the backbone's, and does not train it.",
            "Order: the paper's text begins with NYU, as does the recipe here. Its released "
            "configuration swaps NYU and NU.",
        ),
    ),
}
"""By the name that `fedsim import` gives the federation."""


class Reproduction:
    def __init__(
        self,
        options: Options,
        workspace: Workspace,
        *,
        methods: str | None = None,
        seeds: str | None = None,
        devices: str = "auto",
        to: Path | None = None,
    ) -> None:
        """Refuses bad input, and starts no run. `methods` come beside the paper's own."""
        roster = Embedded.open(options).roster
        self.name, data_set = roster.name, _data_set(roster.name)
        if options.values.keys() & {"split.folds", "split.fold"}:
            raise InputError("The paper has no folds. For those, use 'fedsim compare --folds'.")
        self._figures = published(self.name, None)[1]
        if methods == "all":
            methods = ",".join(name for name in METHODS if (name, "") in self._figures)
        named, seeds = f"{PAPER},{methods or ''}", seeds or str(_SEEDS)
        request = Request(None, named, None, (), seeds, None, "final_accuracy", validation=False)
        fitting = _DGR if "dgr" in map(str.strip, named.split(",")) else {}
        values = _RECIPE | data_set.values | fitting
        own = options.model_copy(update={"values": values, "preset": "paper"})
        asked = own.model_copy(update={"values": own.values | options.values})
        self._comparison = comparison = Comparison(request, asked, workspace, devices, to)
        self.folder, rows = comparison.folder, comparison.rows
        self._changed = _changed(design(request, own, {}, len(roster.sites)), rows)
        cases = comparison.search.opening()[0].cases
        held = {site: sum(cases[site].values()) for site in roster.sites}
        self._differences = [*_on_data(data_set, held), *_on_recipe(data_set, rows)]

    def plan(self) -> Report:
        return {"paper": self._paper(), "runs": self._comparison.plan()}

    def finish(self) -> Report:
        """A comparison's record, with the `paper`."""
        result, paper = self._comparison.finish(), self._paper()
        if labels := [f"'{row['label']}'" for row in result["rows"] if not row["published"]]:
            result["notes"].append(f"fedsim has no published figure for {', '.join(labels)} here.")
        return result | {"paper": paper, "notes": [*result["notes"], *_sentences(paper)]}

    def _paper(self) -> Report:
        lists = {"differences": self._differences, "changed": self._changed}
        return {"name": PAPER, "data_set": self.name, **lists}


def check_paper(name: str) -> None:
    if name != PAPER:
        raise InputError(f"There is no recipe for the paper '{name}'. {suggest(name, [PAPER])}")


def print_reproduction_plan(plan: Report) -> None:
    print_plan(plan["runs"])
    plain_console().print("", *_sentences(plan["paper"]), sep="\n")


def _data_set(name: str) -> _DataSet:
    if name not in DATA_SETS:
        raise InputError(
            f"The federation '{name}' is none of the paper's: {', '.join(DATA_SETS)}. Give --data "
            "a folder that 'fedsim import' made of one of those, under the name that it gave. For "
            "the paper's recipe on other data, use 'fedsim compare --preset paper'."
        )
    return DATA_SETS[name]


def _sentences(paper: Report) -> list[str]:
    changed = ", ".join(f"{key}={value}" for key, value in paper["changed"].items())
    return [
        "No match with the paper is claimed. These conditions differ from its own:",
        *paper["differences"],
        *[f"Your settings changed the recipe: {changed}."] * bool(changed),
    ]


def _changed(recipe: Sequence[Row], rows: Sequence[Row]) -> dict[str, Any]:
    """By --set, --config or federation.toml."""

    def values(row: Row) -> dict[str, Any]:
        return flatten(row.runs[0].model_dump(mode="json"))

    return {
        key: value
        for before, row in zip(map(values, recipe), rows, strict=True)
        for key, value in values(row).items()
        if key in row.given and value != before[key]
    }


def _on_data(data_set: _DataSet, held: Mapping[str, int]) -> Iterator[str]:
    paper = data_set.cases
    counts = ((site, held.get(site, 0), paper.get(site, 0)) for site in {**paper, **held})
    if unlike := [f"{site} {own:,} ({theirs:,})" for site, own, theirs in counts if own != theirs]:
        yield f"Cases, with the paper's in brackets: {', '.join(unlike)}."
    if [site for site in held if site in paper] != [site for site in paper if site in held]:
        yield f"Order: federation.toml has {', '.join(held)}, and the paper {', '.join(paper)}."


def _on_recipe(data_set: _DataSet, rows: Sequence[Row]) -> Iterator[str]:
    settings: Settings = rows[0].runs[0]
    if len(rows[0].runs) != _SEEDS:
        yield f"Seeds: {len(rows[0].runs)}, and in the paper {_SEEDS}."
    if settings.backbone.name != _WEIGHTS:
        yield (
            f"Weights: {settings.backbone.name}, where the authors' log of Office-Home names "
            f"{_WEIGHTS}."
        )
    yield "Augmentation: none, as each image's features are computed once. The paper augments."
    yield from data_set.differences
    ours = "the one with the lowest validation loss"
    if not settings.split.validation:
        ours = "the last, as no case is held out for validation"
    yield f"Epoch: the authors keep the one with the lowest training loss, and this {ours}."
    yield (
        "Adapter: the recipe follows the paper's equations, with a constant in the scale. The "
        "authors' code has a fixed scale, normalises the input, and fuses the other factor."
    )
    for own in (row.runs[0].model_dump() for row in rows):
        if own["method"] == "dgr" and (stored := own["dgr"]["stored"]) < 2_000:
            yield (
                f"Stored images: dgr keeps {stored:,}, and in its paper 2,000. Beside ViT-B's "
                "weights, so many do not fit in a message."
            )
    if rows[1:]:
        yield (
            "Baselines: the settings behind the paper's rows are unconfirmed, and these are "
            "fedsim's own versions."
            + " Without validation cases, one that would choose a setting takes its first."
            * (not settings.split.validation)
        )
