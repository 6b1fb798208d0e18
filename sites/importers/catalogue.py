"""The data sets that can be imported, by their public names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedsim.errors import InputError, first_few, suggest
from fedsim.text import known_encoding
from sites.importers import cutting
from sites.importers.download import Download
from sites.importers.plan import Plan
from sites.importers.public import breast, cardiac, chest, cyst_x, fetal, nnunet, office_home, skin

Importer = Callable[[Download], Plan]

_IMPORTERS: dict[str, Importer] = {
    "cyst-x": cyst_x.read,
    "skin": skin.read,
    "fetal-planes": fetal.fetal_planes,
    "fpus23": fetal.fpus23,
    "busi": breast.busi,
    "bus-bra": breast.bus_bra,
    "bus-uclm": breast.bus_uclm,
    "acdc": cardiac.acdc,
    "mm-whs": cardiac.mm_whs,
    "office-home": office_home.read,
    "chexpert": chest.chexpert,
    "nih": chest.nih,
    "nnunet": nnunet.read,
    "decathlon": nnunet.read,
}
_WITH_CHANNELS = ("nnunet", "decathlon")
_VARIANTS: dict[str, Mapping[str, Importer]] = {
    "cyst-x": cyst_x.VARIANTS,
    "fpus23": fetal.FPUS23_VARIANTS,
}

DATASETS = (*_IMPORTERS, "site")


@dataclass(frozen=True)
class Options:
    variant: str | None
    by_column: str | None
    by_tag: str | None
    cut_dates: list[str]
    deal: int | None
    encoding: str | None = None
    task: str | None = None


def plan_import(dataset: str, source: Path, options: Options) -> Plan:
    name = dataset.lower().replace("_", "-").replace("nnu-net", "nnunet")
    if name not in DATASETS:
        raise InputError(f"Unknown data set '{dataset}'. {suggest(name, DATASETS)}")
    if options.variant is not None and name not in (varied := (*_VARIANTS, *_WITH_CHANNELS)):
        raise InputError(f"--variant is for {', '.join(varied)}, not {name}. Leave it out.")
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Unpack the download and give its folder.")
    try:
        known_encoding(options.encoding or "utf-8")
    except ValueError as error:
        raise InputError(f"--encoding: {error}.") from None
    cut = options.by_column, options.by_tag, options.cut_dates, options.deal
    if name == "site":
        return cutting.read(source, *cut, options.encoding, options.task)
    if options.task:
        raise InputError(f"--task is for site, not {name}. Leave it out.")
    if cut != (None, None, [], None):
        raise InputError(
            f"--by-column, --by-tag, --cut-date and --deal are not for {name}. Import it without "
            "them, then split one of its sites with: fedsim import site"
        )
    read, variants = _IMPORTERS[name], _VARIANTS.get(name, {})
    if name in _WITH_CHANNELS:
        read = partial(nnunet.read, channel=options.variant)
    elif (variant := options.variant) is not None:
        if variant.lower() not in variants:
            raise InputError(f"{name} has no variant '{variant}'. {suggest(variant, variants)}")
        read = variants[variant.lower()]
    plan = read(download := Download(source, options.encoding))
    plan.notes += download.notes
    if any(plan.sites.values()):
        return plan
    if plan.not_found:
        raise download.lacks(f"the images of {plan.name} ({first_few(plan.not_found, 3)})")
    reasons = "".join(f" Left out {count} {why}." for why, count in plan.left_out.items())
    raise InputError(f"{source} has no usable case of {plan.name}.{reasons} Download it again.")
