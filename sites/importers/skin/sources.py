"""Whichever of the seven sources are there, in the paper's order and with no image twice."""

from sites.importers.download import PICTURES, Download, outside_mask_folder
from sites.importers.plan import DK_DDIL, Entry, Plan, convention
from sites.importers.skin import bcn20000, derm7pt, ham10000, isic, milk10k, ph2
from sites.importers.skin.listing import Listed

_PAPER = {
    "PH2": 200,
    "MSK": 2_903,
    "derm7pt": 962,
    "HAM10000": 10_015,
    "BCN": 12_413,
    "other-ISIC": 6_191,
    "MILK10k": 5_290,
}
_TABLES = (
    *ph2.TABLES,
    isic.TRAINING,
    derm7pt.TABLE,
    ham10000.TABLES[0],
    bcn20000.TABLE,
    isic.TEST,
    milk10k.TABLE,
)


def read(download: Download) -> Plan:
    plan = Plan(
        "Skin",
        convention("it is the DK-DDIL paper's, and the images' dates do not establish it"),
        groups="lesions",
    )
    plan.expect(DK_DDIL, _PAPER)
    sites = _listed(download, plan)
    if not any(sites.values()):
        raise download.lacks(f"any of {', '.join(_TABLES)}")
    for site, rows in sites.items():
        for row in rows:
            if not row.label:
                plan.left_out[f"of {site} whose diagnosis fits no class"] += 1
            elif not row.image:
                plan.not_found.append(row.name)
            else:
                entry = Entry(
                    row.image, row.label, row.lesion, row.mask, row.acquired, extras=row.extras
                )
                plan.add(site, entry)
    _warn_of_leaks(plan, sites)
    return plan


def _listed(download: Download, plan: Plan) -> dict[str, list[Listed]]:
    pictures = download.index(
        PICTURES, where=lambda file: outside_mask_folder(file) or "_segmentation" in file.name
    )
    in_isic = isic.read_training(download, pictures)
    own_ham, own_bcn = ham10000.read(download, pictures), bcn20000.read(download, pictures)
    # ISIC 2019 tells apart two classes that HAM10000 joins, whereas BCN20000 adds dates.
    ham = _fuller(in_isic["HAM10000"], own_ham)
    bcn = _fuller(own_bcn, in_isic["BCN"])
    for site, own, kept in (("HAM10000", own_ham, ham), ("BCN", own_bcn, bcn)):
        if own and in_isic[site]:
            table = "its own table" if kept is own else "the table of ISIC 2019"
            plan.notes.append(f"{site} is also part of ISIC 2019. It is read once, by {table}.")
    if ham and ham is own_ham:
        plan.notes.append(
            "HAM10000's akiec counts as actinic keratosis. The tables of ISIC 2019, which the "
            "paper used, move 197 of these images to squamous cell carcinoma."
        )
    return {
        "PH2": ph2.read(download, pictures),
        "MSK": in_isic["MSK"],
        "derm7pt": derm7pt.read(download),
        "HAM10000": ham,
        "BCN": bcn,
        "other-ISIC": isic.read_test(download, pictures),
        "MILK10k": milk10k.read(download, pictures),
    }


def _fuller(preferred: list[Listed], other: list[Listed]) -> list[Listed]:
    """The listing with more of its images present."""
    return max(preferred, other, key=lambda rows: (sum(bool(r.image) for r in rows), bool(rows)))


def _warn_of_leaks(plan: Plan, sites: dict[str, list[Listed]]) -> None:
    for site, rows in sites.items():
        if loose := sum(bool(row.image and row.label and not row.lesion) for row in rows):
            plan.notes.append(
                f"Images of {site} that name no lesion: {loose:,}. Each is split by image."
            )
    if plan.sites["HAM10000"] and plan.sites["MILK10k"]:
        plan.notes.append(
            "MILK10k shows some lesions of HAM10000 under other ids. No table says which, "
            "so they are kept."
        )
