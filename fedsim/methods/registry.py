"""Every method by name."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fedsim import plugins
from fedsim.errors import InputError, suggest
from fedsim.methods.own import code_fingerprint, load_method, own_method
from fedsim.tasks import DEFAULT_TASK, TASKS

if TYPE_CHECKING:
    from fedsim.methods.base import Method
    from fedsim.protocol import BackboneShape
    from fedsim.settings.sections import Settings

_READ_OUT = ("classification", "segmentation", "multilabel")
METHODS = {
    "routed": {
        "classification": "routed.classes:Routed",
        "segmentation": "routed.masks:RoutedMasks",
        "multilabel": "routed.findings:RoutedFindings",
    },
    "dk-ddil": {"classification": "dk_ddil.method:DkDdil"},
    "dcrm-vit": dict.fromkeys(("classification", "segmentation"), "dcrm_vit.method:DcrmVit"),
    "simplecil": {"classification": "baselines.simplecil:SimpleCil"},
    "ranpac": {"classification": "baselines.ranpac:RanPac"},
    "finetune": dict.fromkeys(_READ_OUT, "baselines.lora:Finetune"),
    "fedavg": dict.fromkeys(_READ_OUT, "baselines.lora:FedAvg"),
    "fedprox": dict.fromkeys(_READ_OUT, "baselines.lora:FedProx"),
    "l2p": {"classification": "baselines.prompts.l2p:L2p"},
    "dualprompt": {"classification": "baselines.prompts.dualprompt:DualPrompt"},
    "coda-prompt": {"classification": "baselines.prompts.coda:CodaPrompt"},
    "domain-tokens": {"classification": "baselines.prompts.domain_tokens:DomainTokens"},
    "adaptformer": {"classification": "baselines.experts.adaptformer:AdaptFormer"},
    "aper": {"classification": "baselines.experts.aper:Aper"},
    "ease": {"classification": "baselines.experts.ease:Ease"},
    "mos": {"classification": "baselines.experts.mos:Mos"},
    "cl-lora": {"classification": "baselines.experts.cl_lora:ClLora"},
    "lwf": {"classification": "baselines.retraining.lwf:Lwf"},
    "ewc": {"classification": "baselines.retraining.ewc:Ewc"},
    "duct": {"classification": "baselines.retraining.duct:Duct"},
    "dgr": {"classification": "baselines.retraining.dgr:Dgr"},
    "tip-adapter": {"classification": "baselines.tip_adapter:TipAdapter"},
    "local": {
        "classification": "baselines.bounds:Local",
        "segmentation": "baselines.bounds:LocalMasks",
        "multilabel": "baselines.bounds:LocalFindings",
    },
    "pooled": {
        "classification": "baselines.bounds:Pooled",
        "segmentation": "baselines.bounds:PooledMasks",
        "multilabel": "baselines.bounds:PooledFindings",
    },
    "pooled-full": {"classification": "baselines.full:PooledFull"},
}
"""For each task that a method can do, its class. See also `Task.learnt_as`."""

PRIVATE = {
    "routed": {
        "classification": "routed.private:PrivateClasses",
        "segmentation": "routed.private:PrivateMasks",
        "multilabel": "routed.private_findings:PrivateFindings",
    },
    **{name: METHODS[name] for name in ("simplecil", "finetune", "fedavg", "fedprox")},
}
"""The methods that can learn with noise, and the classes that then run."""

POOLING = ("pooled", "pooled-full")
"""The methods that bring the sites' images together."""

KEEPING = ("dgr", "tip-adapter")
"""The methods that send single cases, as images or features. Only a simulation runs them."""

CAVEATS = {
    "local": "The method 'local' is told which site each image comes from. No other method is.",
    "dgr": "The method 'dgr' breaks the rules: it passes training images on from site to site, as "
    "the backbone's tokens.",
    "tip-adapter": "The method 'tip-adapter' breaks the rules: its model holds the features and "
    "labels of single training images.",
} | {
    name: f"The method '{name}' breaks the rules: it brings all sites' training images "
    "together, to show the ceiling."
    for name in POOLING
}
"""To be shown wherever the method's scores are."""


def learnt_as(task: str) -> str:
    if task not in TASKS:
        raise InputError(f"Unknown task '{task}'. {suggest(task, TASKS)}")
    return TASKS[task].learnt_as


def method_type(name: str, task: str = DEFAULT_TASK.name) -> "type[Method[Any]]":
    kind = learnt_as(task)
    if own := own_method(name):
        found = load_method(*own)
        if found.task not in (task, kind):
            raise InputError(f"The method '{own[1]}' does no {task}. Give --task {found.task}.")
        return found
    if name not in METHODS:
        advice = f"Name its class too: {name}:MyMethod." if name.endswith(".py") else ""
        if (offered := plugins.PREFIX + name) in plugins.installed("method"):
            advice = f"Did you mean '{offered}'?"
        raise InputError(f"Unknown method '{name}'. {advice or suggest(name, METHODS)}")
    if kind not in METHODS[name]:
        able = ", ".join(other for other, tasks in METHODS.items() if kind in tasks)
        raise InputError(f"The method '{name}' does no {task}. Choose from: {able}.")
    return _built_in(METHODS[name][kind], kind)


def private_type(name: str, task: str) -> "type[Method[Any]]":
    kind = learnt_as(task)
    able = ", ".join(other for other, tasks in PRIVATE.items() if kind in tasks)
    if name in POOLING:
        raise InputError(
            f"The method '{name}' has no private form: it brings all images together, which only a "
            f"simulation without privacy.epsilon may do. Choose from: {able}."
        )
    if name in KEEPING:
        raise InputError(
            f"The method '{name}' has no private form: it sends single cases. Only a simulation "
            f"without privacy.epsilon may use it. Choose from: {able}."
        )
    if kind not in PRIVATE.get(name, {}):
        raise InputError(
            f"The method '{method_name(name)}' has no private form, so it cannot run with "
            f"privacy.epsilon. Choose from: {able}. Or give --set privacy.epsilon=none, which a "
            "deployed hospital must allow in its site.toml."
        )
    return _built_in(PRIVATE[name][kind], kind)


def refuse_keeping(name: str) -> None:
    """Wherever something would leave the simulation."""
    if name in KEEPING:
        raise InputError(f"{CAVEATS[name]} Only a simulation may use it. Choose another method.")


def running_type(settings: "Settings") -> "type[Method[Any]]":
    """The class that a run with these settings uses."""
    find = method_type if settings.privacy.epsilon is None else private_type
    return find(settings.method, settings.task)


@cache
def _built_in(path: str, task: str) -> "type[Method[Any]]":
    method: type[Method[Any]] = resolve_name(f"{__package__}.{path}")
    return method.for_task(task)


def method_name(name: str) -> str:
    """For tables: a user's own method goes by its class."""
    return own[1] if (own := own_method(name)) else name


def method_fingerprint(name: str, *, imports: bool = True) -> str | None:
    """Of a user's own method and the files that it `imports`. Others go by fedsim's version."""
    return code_fingerprint(own, imports=imports) if (own := own_method(name)) else None


def build_method(settings: "Settings", shape: "BackboneShape") -> "Method[Any]":
    return running_type(settings)(settings, shape)
