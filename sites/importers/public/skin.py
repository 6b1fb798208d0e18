"""The seven sources of skin images that the DK-DDIL paper takes in turn, with no image twice.

No source names its patients, so lesions stand for them, where it names those.
"""

from collections.abc import Mapping
from pathlib import Path

from fedsim.errors import InputError
from fedsim.text import read_text
from sites.catalogue.values.dates import parse_date
from sites.importers.download import (
    PICTURES,
    Download,
    folder_and_stem,
    outside_mask_folder,
    pick,
    stem,
)
from sites.importers.plan import DK_DDIL, Entry, Plan, convention

_PAPER = {
    "PH2": 200,
    "MSK": 2_903,
    "derm7pt": 962,
    "HAM10000": 10_015,
    "BCN": 12_413,
    "other-ISIC": 6_191,
    "MILK10k": 5_290,
}
_PH2 = ("PH2_dataset.txt", "PH2_dataset.xlsx")
_ISIC_TRAINING, _ISIC_TEST = "ISIC_2019_Training_GroundTruth.csv", "ISIC_2019_Test_GroundTruth.csv"
_DERM7PT = "meta/meta.csv"
_HAM = ("HAM10000_metadata.csv", "HAM10000_metadata.tab", "HAM10000_metadata")
_BCN = "bcn_20k_train.csv"
_MILK = "MILK10k_Training_GroundTruth.csv"
_TABLES = (*_PH2, _ISIC_TRAINING, _DERM7PT, _HAM[0], _BCN, _ISIC_TEST, _MILK)
_LESION_PREFIXES = {"HAM": "HAM10000", "BCN": "BCN"}

_CLASSES = {
    "naevus": ("nv",),
    "melanoma": ("mel",),
    "benign keratosis": ("bkl", "seborrheic keratosis", "lentigo"),
    "basal cell carcinoma": ("bcc",),
    "dermatofibroma": ("df",),
    "vascular lesion": ("vasc",),
    "actinic keratosis": ("ak", "akiec"),
    "squamous cell carcinoma": ("scc", "sccka"),
    "other benign": ("ben_oth",),
    "other malignant": ("mal_oth",),
    "inflammatory or infectious": ("inf",),
}
_BY_SPELLING = {word: name for name, words in _CLASSES.items() for word in (name, *words)}

_PH2_ENCODING = "latin-1"
_PH2_KINDS = {"0": "common nevus", "1": "atypical nevus", "2": "melanoma"}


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
            if row.label:
                plan.add(site, row)
            else:
                plan.left_out[f"of {site} whose diagnosis fits no class"] += 1
    _warn_of_leaks(plan, sites)
    return plan


def _listed(download: Download, plan: Plan) -> dict[str, list[Entry]]:
    pictures = download.index(
        PICTURES, where=lambda file: outside_mask_folder(file) or "_segmentation" in file.name
    )
    in_isic: dict[str, list[Entry]] = {"MSK": [], "HAM10000": [], "BCN": []}
    for row in _isic(download, pictures, _ISIC_TRAINING):
        # Only the prefix of the lesion's id tells the site.
        in_isic[_LESION_PREFIXES.get(row.patient_id[:3].upper(), "MSK")].append(row)
    own_ham, own_bcn = _ham10000(download, pictures), _bcn20000(download, pictures)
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
        "PH2": _ph2(download, pictures),
        "MSK": in_isic["MSK"],
        "derm7pt": _derm7pt(download),
        "HAM10000": ham,
        "BCN": bcn,
        "other-ISIC": _isic(download, pictures, _ISIC_TEST),
        "MILK10k": _milk10k(download, pictures),
    }


def _fuller(preferred: list[Entry], other: list[Entry]) -> list[Entry]:
    """The listing with more of its images present."""
    return max(preferred, other, key=lambda rows: (sum(bool(r.file) for r in rows), bool(rows)))


def _warn_of_leaks(plan: Plan, sites: dict[str, list[Entry]]) -> None:
    for site, rows in sites.items():
        if loose := sum(bool(row.file and row.label and not row.patient_id) for row in rows):
            plan.notes.append(
                f"Images of {site} that name no lesion: {loose:,}. Each is split by image."
            )
    if plan.sites["HAM10000"] and plan.sites["MILK10k"]:
        plan.notes.append(
            "MILK10k shows some lesions of HAM10000 under other ids. No table says which, "
            "so they are kept."
        )


def _diagnosis(text: str) -> str:
    """The class, or '' for what fits none, such as UNK or 'miscellaneous'."""
    text = text.lower()
    if text.startswith("melanoma"):
        return "melanoma"
    return "naevus" if text.endswith("nevus") else _BY_SPELLING.get(text, "")


def _one_hot_diagnosis(row: Mapping[str, str]) -> str:
    """Only columns named for a class count: ground truths also hold weights of 1.0."""
    marked = [name for name, cell in row.items() if cell in ("1", "1.0") and name in _BY_SPELLING]
    return _BY_SPELLING[marked[0]] if len(marked) == 1 else ""


def _ph2(download: Download, pictures: dict[str, Path]) -> list[Entry]:
    """200 lesions, each a naevus or a melanoma."""
    if not (table := download.find(*_PH2)):
        return []
    kinds = (_ph2_text if table.suffix.lower() == ".txt" else _ph2_workbook)(download, table)
    if not kinds:
        raise InputError(f"{table} has no row for an image such as IMD002. Download it again.")
    return [
        Entry(
            pictures.get(stem(name)),
            _diagnosis(kind),
            "",
            mask=pictures.get(f"{stem(name)}_lesion"),
            extras={"subtype": kind},
            name=name,
        )
        for name, kind in kinds
    ]


def _ph2_text(download: Download, table: Path) -> list[tuple[str, str]]:
    lines = read_text(table, download.encoding or _PH2_ENCODING).splitlines()
    rows = [[cell.strip() for cell in line.replace("||", "|").split("|")[1:]] for line in lines]
    return [
        (row[0], _PH2_KINDS.get(row[2], "")) for row in rows if len(row) > 2 and row[0][:3] == "IMD"
    ]


def _ph2_workbook(download: Download, table: Path) -> list[tuple[str, str]]:
    found = []
    for row in download.rows(table, "image name", *_PH2_KINDS.values()):
        if row["image name"].startswith("IMD"):
            marked = [kind for kind in _PH2_KINDS.values() if row[kind].lower() == "x"]
            found.append((row["image name"], marked[0] if len(marked) == 1 else ""))
    return found


def _derm7pt(download: Download) -> list[Entry]:
    """The dermoscopic image of each case, without its clinical photograph."""
    # Other sources may bring a meta.csv too, so its folder is part of what is looked for.
    if not (table := download.index((".csv",), key=folder_and_stem).get(_DERM7PT)):
        return []
    images = download.index(PICTURES, near=table, key=folder_and_stem)
    return [
        Entry(
            images.get(folder_and_stem(Path("meta/images", row["derm"].replace("\\", "/")))),
            _diagnosis(row["diagnosis"]),
            row["case_num"],
            extras=pick(row, sex="sex", body_site="location", subtype="diagnosis"),
            name=row["derm"],
        )
        for row in download.rows(table, "case_num", "diagnosis", "derm")
    ]


def _ham10000(download: Download, pictures: dict[str, Path]) -> list[Entry]:
    if not (table := download.find(*_HAM)):
        return []
    return [
        Entry(
            pictures.get(stem(row["image_id"])),
            _diagnosis(row["dx"]),
            row["lesion_id"],
            mask=pictures.get(f"{stem(row['image_id'])}_segmentation"),
            extras=pick(row, age="age", body_site="localization", sex="sex", origin="dataset"),
            name=row["image_id"],
        )
        for row in download.rows(table, "lesion_id", "image_id", "dx")
    ]


def _bcn20000(download: Download, pictures: dict[str, Path]) -> list[Entry]:
    """Only its training set has diagnoses."""
    if not (table := download.find(_BCN)):
        return []
    return [
        Entry(
            pictures.get(stem(row["bcn_filename"])),
            _diagnosis(row["diagnosis"]),
            row["lesion_id"],
            acquired=_day(row.get("capture_date", "")),
            extras=pick(row, age="age_approx", body_site="anatom_site_general", sex="sex"),
            name=row["bcn_filename"],
        )
        for row in download.rows(table, "bcn_filename", "diagnosis", "lesion_id")
    ]


def _day(text: str) -> str:
    """Blank if it is no date: the order of sites is given, so a run can do without it."""
    try:
        return parse_date(text).isoformat()
    except ValueError:
        return ""


def _milk10k(download: Download, pictures: dict[str, Path]) -> list[Entry]:
    """The dermoscopic image of each lesion, without its clinical close-up."""
    if not (truth := download.find(_MILK)):
        return []
    metadata = download.require("MILK10k_Training_Metadata.csv", "metadata.csv")
    labels = {
        row["lesion_id"]: _one_hot_diagnosis(row) for row in download.rows(truth, "lesion_id")
    }
    return [
        Entry(
            pictures.get(stem(row["isic_id"])),
            labels.get(row["lesion_id"], ""),
            row["lesion_id"],
            extras=pick(
                row, age="age_approx", body_site="site", sex="sex", skin_tone="skin_tone_class"
            ),
            name=row["isic_id"],
        )
        for row in download.rows(metadata, "lesion_id", "image_type", "isic_id")
        if row["image_type"].lower() == "dermoscopic"
    ]


def _isic(download: Download, pictures: dict[str, Path], table: str) -> list[Entry]:
    """ISIC 2019. Its training set holds MSK, HAM10000 and BCN; its test set is 'Others'."""
    if not (truth := download.find(table)):
        return []
    name, is_training = table.replace("GroundTruth.csv", "Metadata"), table == _ISIC_TRAINING
    # Edited copies circulate under longer names.
    copies = download.index((".csv",), where=lambda file: file.name.startswith(name))
    metadata = download.find(f"{name}.csv", *copies)
    if is_training and not metadata:
        raise download.lacks(f"{name}.csv, which tells the sites apart")
    needed = ("image", "lesion_id") if is_training else ("image",)
    rows = download.rows(metadata, *needed) if metadata else []
    about = {_plain(row["image"]): row for row in rows}
    entries = []
    for row in download.rows(truth, "image", "mel", "nv"):
        facts = about.get(key := _plain(row["image"]), {})
        extras = pick(facts, age="age_approx", body_site="anatom_site_general")
        entry = Entry(
            pictures.get(stem(row["image"])) or pictures.get(key),
            _one_hot_diagnosis(row),
            facts.get("lesion_id", ""),
            mask=pictures.get(f"{key}_segmentation"),
            extras=extras | {"sex": facts.get("sex") or facts.get("gender", "")},
            name=row["image"],
        )
        entries.append(entry)
    return entries


def _plain(name: str) -> str:
    return stem(name).removesuffix("_downsampled")
