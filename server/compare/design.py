"""Work out a comparison's rows and the settings of every run in them, before any is started."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, get_args

from fedsim.admission import idle_absence
from fedsim.errors import InputError, suggest
from fedsim.methods.own import anchor_method
from fedsim.methods.registry import METHODS, POOLING, PRIVATE, learnt_as, method_name, method_type
from fedsim.methods.resolving import acting, resolve_settings
from fedsim.settings.files import flatten, parse_assignment
from fedsim.settings.sections import Schedule, Settings
from server.compare.studies import EPSILON, PAIRING, Study, Values, find_study
from server.planning.options import Options
from server.reporting.hospitals import ALONE

RATE = "train.learning_rate"
FACTORS = "0.3,1,3"
_MOST_SEEDS, _MOST_FACTORS = 1000, 20
_OWN_OPTIONS = {
    "method": "--methods",
    "seed": "--seeds",
    "split.fold": "--folds",
    "split.folds": "--folds",
}
_ORDERS = get_args(Schedule)
YARDSTICKS = (ALONE, *POOLING)
"""They run without noise, whatever the other rows have."""


@dataclass(frozen=True)
class Request:
    """What to compare, as it was typed."""

    study: str | None
    methods: str | None
    orders: str | None
    varied: Sequence[str]
    seeds: str | None
    folds: int | None
    score: str | None
    validation: bool
    search: str | None = None
    """The factors for each row's learning rate."""

    def __post_init__(self) -> None:
        rows = self.study, self.methods, self.orders, self.varied
        if not any((*rows, self.seeds, self.folds, self.search)):
            raise InputError(
                "Say what to compare, as in --methods routed,local, --vary train.epochs=2,6 "
                "or --study baselines."
            )
        if self.factors and RATE in dict(map(_parse_varied, self.varied)):
            raise InputError(f"--search chooses {RATE} itself. Leave that out of --vary.")

    @property
    def factors(self) -> list[float]:
        """Rising. Empty without a search."""
        if self.search is None:
            return []
        try:
            factors = sorted({float(item) for item in _items(self.search)})
        except ValueError:
            factors = []
        if not (1 < len(factors) <= _MOST_FACTORS and all(1e-6 <= f <= 1e6 for f in factors)):
            raise InputError(
                f"--search needs 2 to {_MOST_FACTORS} factors from 1e-6 to 1e6, as in --search "
                f"{FACTORS}, but got '{self.search}'."
            )
        return factors


class Row(NamedTuple):
    label: str
    variant: str | None
    """Its name in a study: empty for the method as it is, None if the user varied it further."""
    runs: list[Settings]
    given: set[str]
    """The user's settings that reach it."""
    series: str
    """Its label without its epsilon."""
    last: tuple[str, ...] | None = None
    """In an external validation: the sites that wait until all the others have had their turn."""
    factor: float | None = None
    """In a search: what its learning rate was multiplied by."""


def design(request: Request, options: Options, given: Mapping[str, Any], sites: int) -> list[Row]:
    """`given` are the federation's own settings. A setting goes to the rows on which it acts."""
    usual = Study((given.get("method", Settings().method),))
    study = find_study(request.study) if request.study else usual
    varied = dict(map(_parse_varied, request.varied))
    _refuse_reserved([*options.values, *varied])
    base, preset = {**given, **study.values, **options.values}, options.preset or "default"
    epsilons = {str(each).lower() for each in (base.get(EPSILON), *varied.get(EPSILON, ()))}
    noisy = request.study == "privacy" or bool(epsilons - {"none", "inf"})
    base = (PAIRING if noisy else {}) | base
    task = str(base.get("task", Settings().task))
    methods = [anchor_method(name) for name in _items(request.methods or "")]
    able = (m for m in study.methods if not noisy or m in (*PRIVATE, *YARDSTICKS))
    methods = methods or [m for m in able if learnt_as(task) in METHODS.get(m, ())]
    orders: list[Values] = [{"schedule": order} for order in _orders(request.orders)] or [{}]
    extras = [dict(zip(varied, each, strict=True)) for each in product(*varied.values())]
    asked = [*base.items(), *((key, value) for key in varied for value in varied[key])]
    asked += [item for order in orders for item in order.items()]
    rows: list[Row] = []
    acted: set[str] = set()
    studied = False
    for method in methods or study.methods:
        own, turns = base | {"method": method}, sites if method_type(method, task).sequential else 0
        plainest = resolve_settings(_acting(own, preset, turns), preset)
        variants = study.variants(flatten(plainest.model_dump()), turns)
        repeats = _repeats(request.seeds, request.folds or plainest.split.folds)
        for key in [*varied, *options.values]:
            if all(key in each for each in variants.values()):
                flag = "--vary" if key in varied else "--set and --config"
                raise InputError(
                    f"The study '{request.study}' sets '{key}'. Leave it out of {flag}."
                )
        kept = set()
        for (name, variant), order, extra in product(variants.items(), orders, extras):
            values = _acting(own | order | extra | variant | repeats[0], preset, turns)
            acted |= values.keys()
            runs = [resolve_settings(values | repeat, preset) for repeat in repeats]
            if any(runs == row.runs for row in rows):
                continue
            order, extra = ({k: v for k, v in it.items() if k in values} for it in (order, extra))
            words = [method_name(method), name]
            words += order.values() if orders[1:] and "schedule" not in variant else ()
            words += [f"{k}={_shown(value)}" for k, value in extra.items() if k not in variant]
            label, plain = ", ".join(filter(None, words)), name == next(iter(variants))
            is_epsilon = {name if EPSILON in variant else "", f"{EPSILON}={extra.get(EPSILON)}"}
            series = ", ".join(word for word in words if word and word not in is_epsilon)
            known_as = None if extra or order else "" if plain else name
            rows.append(Row(label, known_as, runs, values.keys() & dict(asked), series))
            kept.add(name)
        studied |= len(kept) > 1
    if noisy and not any(row.runs[0].privacy.epsilon for row in rows):
        raise InputError(
            "None of these methods has a private form, so none can have an epsilon. Add one of "
            f"{', '.join(PRIVATE)} to --methods."
        )
    _refuse_idle([(key, value) for key, value in asked if key not in acted], rows)
    if study.variants is not usual.variants and not studied:
        raise InputError(
            f"The study '{request.study}' changes nothing in these methods, with these settings "
            "and sites. Choose another study, or other --methods."
        )
    if len({row.label for row in rows}) < len(rows):
        raise InputError("Two of the methods have the same name. Rename the class of one.")
    if len({row.runs[0].task for row in rows}) > 1:
        raise InputError("Scores of two tasks cannot be compared. Choose one with --task.")
    return rows


def _acting(values: Values, preset: str, turns: int) -> Values:
    """Those that act on their method. Where sites take no turns, there is no order to choose."""
    if values["method"] in YARDSTICKS:
        unused = "privacy." if values["method"] in POOLING else EPSILON
        values = {key: value for key, value in values.items() if not key.startswith(unused)}
    keys = acting(values, preset) - (set() if turns else {"schedule"})
    return {key: value for key, value in values.items() if key in keys}


def _refuse_reserved(keys: Sequence[str]) -> None:
    for key in keys:
        if key in _OWN_OPTIONS:
            raise InputError(f"A comparison sets '{key}' itself. Give {_OWN_OPTIONS[key]}.")
        if key.startswith("absence."):
            raise InputError(idle_absence(key))


def _refuse_idle(idle: list[tuple[str, Any]], rows: Sequence[Row]) -> None:
    """Settings that act on no row get the refusal of a single run."""
    records = [flatten(row.runs[0].model_dump()) for row in rows]
    for key, value in idle:
        if not (record := next((record for record in records if key in record), None)):
            known = {name for each in records for name in each}
            raise InputError(f"None of these methods has a setting '{key}'. {suggest(key, known)}")
        keys = acting(record)
        try:
            resolve_settings({name: record[name] for name in keys} | {key: value})
        except InputError as error:
            raise InputError(f"'{key}' acts on no row of this comparison. {error}") from None


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _orders(text: str | None) -> list[str]:
    orders = _items(text or "")
    for order in (order for order in orders if order not in _ORDERS):
        raise InputError(f"--orders names '{order}', no schedule. {suggest(order, _ORDERS)}")
    return orders


def _repeats(typed: str | None, count: int | None) -> list[Values]:
    seeds = _seeds(typed or ("1" if count else "3"))
    folds = [{"split.folds": count, "split.fold": k + 1} for k in range(count or 0)]
    return [{"seed": seed} | fold for seed in seeds for fold in folds or [{}]]


def _seeds(text: str) -> list[int]:
    """How many, counted from 0; or a list such as 0,1,5-7."""
    seeds: Sequence[int] = []
    if re.fullmatch(r"[0-9]{1,4}", text):
        seeds = range(int(text))
    elif all(spans := [re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", i) for i in _items(text)]):
        ranges = (range(int(span[1]), 1 + int(span[2] or span[1])) for span in spans if span)
        seeds = list(dict.fromkeys(seed for each in ranges for seed in each[: _MOST_SEEDS + 1]))
    if not 0 < len(seeds) <= _MOST_SEEDS:
        raise InputError(
            f"--seeds needs a count from 1 to {_MOST_SEEDS}, or a list such as 0,1,2 or 5-9, "
            f"but got '{text}'."
        )
    return list(seeds)


def _parse_varied(text: str) -> tuple[str, list[Any]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    if not (key and _items(listed)):
        raise InputError(f"--vary needs KEY=A,B, as in --vary train.epochs=2,6, but got '{text}'.")
    try:
        return key, tomllib.loads(f"values = [{listed}]")["values"]
    except tomllib.TOMLDecodeError:
        return key, [parse_assignment(f"{key}={item}")[1] for item in _items(listed)]


def _shown(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
