"""Ready-made comparisons, most of which repeat the papers' own on any federation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from fedsim.errors import InputError, suggest
from fedsim.methods.registry import METHODS

Values = dict[str, Any]
Variants = dict[str, Values]
"""By name. The others are tested against the first."""

EPSILON = "privacy.epsilon"
PAIRING: Values = {"privacy.exact_counts": True, "split.version": 3}
"""With these, rows that have noise and rows that have none are scored on the same cases, alike."""

_TERMS = {
    "positive": ("contrast.positive",),
    "negative": ("contrast.negative_intra", "contrast.negative_cross"),
    "intra": ("contrast.intra",),
}


@dataclass(frozen=True)
class Study:
    methods: tuple[str, ...]
    """Those that it runs unless others are named."""
    variants: Callable[[Values, int], Variants] = lambda _settings, _turns: {"": {}}
    """From a method's flat settings and the number of turns, 0 if its sites take none."""
    values: Values = field(default_factory=dict)
    """For all of its runs, unless the user says otherwise."""


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise InputError(f"Unknown study '{name}'. {suggest(name, STUDIES)}")
    return STUDIES[name]


def _fusion(_settings: Values, _turns: int) -> Variants:
    schedules = ("cosine", "linear", "exponential", "step")
    return {name: {"fusion.enabled": True, "fusion.schedule": name} for name in schedules}


def _only(terms: tuple[str, ...]) -> Values:
    return {key: 0.0 for term, keys in _TERMS.items() if term not in terms for key in keys}


def _switched_on(settings: Values) -> Values:
    """The paper's weights, for a method that has DCL off."""
    weights = _only(())
    return {} if any(map(settings.get, weights)) else dict.fromkeys(weights, 1.0)


def _contrast(settings: Values, _turns: int) -> Variants:
    full = _switched_on(settings)
    some = {" + ".join(kept): _only(kept) for n in (2, 1) for kept in combinations(_TERMS, n)}
    variants = {"all terms": {}, **some, "no term": _only(())}
    return {name: full | values for name, values in variants.items()}


def _orders(_settings: Values, turns: int) -> Variants:
    rotated = {f"from site {shift + 1}": {"rotation": shift} for shift in range(turns)}
    return (rotated or {"": {}}) | ({"reverse": {"schedule": "reverse"}} if turns > 2 else {})


def _components(settings: Values, _turns: int) -> Variants:
    masks = {"adapter.min_rank": settings.get("adapter.max_rank"), "adapter.sparsity": 0.0}
    fusion, contrast = {"fusion.enabled": False}, _only(())
    added, warm = _switched_on(settings), settings.get("fusion.warm_start")
    return {
        "full": {},
        "without rank masks": masks,
        "without MKI": fusion,
        **({"with DCL": added} if added else {"without DCL": contrast}),
        "without all three": masks | fusion | contrast,
        **({"without the warm start": {"fusion.warm_start": False}} if warm else {}),
    }


def _dcrm_vit(_settings: Values, _turns: int) -> Variants:
    return {
        "full": {},
        "without modulation": {"modulation.enabled": False},
        "without router": {"router.kind": "uniform"},
        "without synthesiser": {"synthesiser.enabled": False},
        "without meta-learning": {"meta.enabled": False},
        "without attention bias": {"attention_bias.enabled": False},
        "without rescaling": {"modulation.rescale": False},
    }


def _privacy(_settings: Values, _turns: int) -> Variants:
    noisy = {f"epsilon {epsilon}": {EPSILON: epsilon} for epsilon in (16, 8, 4, 2, 1)}
    return {"no noise": {EPSILON: "none"}, **noisy}


STUDIES = {
    "baselines": Study(tuple(METHODS)),
    "components": Study(("dk-ddil",), _components),
    "fusion": Study(("dk-ddil",), _fusion),
    "contrast": Study(("dk-ddil",), _contrast),
    "orders": Study(("dk-ddil",), _orders),
    "dcrm-vit": Study(("dcrm-vit",), _dcrm_vit, {"schedule": "joint"}),
    "privacy": Study(("routed",), _privacy, PAIRING),
}
