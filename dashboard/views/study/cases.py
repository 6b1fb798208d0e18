"""Whose records were found, left out, learnt from and tested."""

from collections import Counter
from collections.abc import Sequence

from dashboard.blocks import Blocks, Box, Cell, Count, Flow, Heading, Note, Notice, Table
from dashboard.reading import has_returns, hospitals, joined, task_of
from dashboard.wording import counted, in_units, listed, unused
from server.reporting.reports import Report
from server.reporting.wording import has_noise, is_guarded

_SPLITS = {"train": "Training", "validation": "Validation", "test": "Test"}
_USES = {
    "train": "to teach the model",
    "validation": "to choose its settings",
    "test": "only to score it",
}


def flow(report: Report) -> Blocks:
    names, rough = report["order"], is_guarded(report)
    sites = [report["sites"][name] for name in names]
    left_out = sum((Counter(site["left_out"]) for site in sites), Counter[str]())
    cases, where = _sum(sites, "cases"), counted(len(names), "hospital")
    noun = "patient" if has_noise(report) else "case"

    def size(number: int) -> str:
        return f"{'about ' * rough}{counted(number, noun)}"

    def part(split: str) -> Box:
        lines = [_USES[split]]
        if split == "train" and (unlearnt := sum(map(_unlearnt, sites))):
            gone = ", or they have been taken out" * has_returns(report)
            lines.append(
                f"{unlearnt:,} not used: too few patients there have their diagnosis{gone}"
            )
        if split == "test" and not rough:
            lines += _test_patients(report)
        return Box(f"{_SPLITS[split]}: {size(sum(s['splits'][split] for s in sites))}", lines)

    reasons = [unused(report, reason, n) for reason, n in left_out.items()]
    found = Box(f"{counted(cases + left_out.total(), 'record')} at {where}")
    yield Heading("From records to test cases")
    yield Flow(
        Box(f"The records of {where}") if rough else found,
        Box("Left out", [*reasons, "the hospitals do not tell of other reasons"])
        if rough
        else Box(f"Left out: {left_out.total():,}", reasons),
        Box(f"Included: {size(cases)}", [] if rough else [_whose(sites)]),
        [part(split) for split in _SPLITS],
    )
    yield Note(f"{_how_split(report)} Whatever was left out before fedsim saw it is not counted.")
    if waiting := [name for name in names if name not in joined(report)]:
        yield Notice("info", f"Counted here, but not yet learnt from: {listed(waiting, most=30)}.")


def each_hospital(report: Report) -> Blocks:
    rough, words = is_guarded(report), task_of(report).words
    classes = sorted({label for site in report["sites"].values() for label in site["classes"]})

    def cell(number: int, note: str = "") -> Cell:
        return Count(number, note, rough) if rough or note else number

    def whole(site: Report) -> list[Cell]:
        kinds = ", ".join(site["modalities"]) or None
        reasons = "; ".join(unused(report, why, n) for why, n in site["left_out"].items() if n)
        lost = [] if rough else [cell(sum(site["left_out"].values()), reasons)]
        included = cell(site["cases"], "" if rough else _whose([site]))
        return [*lost, included, *(cell(site["splits"][split]) for split in _SPLITS), kinds]

    known, sites = hospitals(report), report["sites"]
    size = "Patients" if has_noise(report) else "Cases"
    header = ["Hospital", *["Left out"] * (not rough), size, *_SPLITS.values(), "Kinds of image"]
    rows = [[hospital, *whole(sites[name])] for name, hospital in known.items()]
    told = len(header) - (not any(site["modalities"] for site in sites.values()))
    yield Heading("Each hospital's cases")
    yield Table("flow", header[:told], [row[:told] for row in rows])
    by_class = [
        [hospital, title, *(cell(sites[name]["classes_by_split"][s].get(c, 0)) for c in classes)]
        for name, hospital in known.items()
        for s, title in _SPLITS.items()
    ]
    yield Heading(f"{size} by {words.thing}")
    yield Table("cases", ["Hospital", "Part", *classes], by_class)
    several = not task_of(report).has_one_class
    notes = {
        f"One may count under several {words.things.lower()}, or none.": several,
        "The hospitals added noise to these counts.": has_noise(report),
        "Small groups are left out, so a 0 may be a few.": rough,
    }
    if any(notes.values()):
        yield Note(" ".join(note for note, holds in notes.items() if holds))


def _sum(sites: Sequence[Report], key: str) -> int:
    return int(sum(site[key] for site in sites))


def _unlearnt(site: Report) -> int:
    return int(site["splits"]["train"] - site["training_cases"])


def _whose(sites: Sequence[Report]) -> str:
    cases, unnamed = _sum(sites, "cases"), _sum(sites, "without_patient_id")
    whose = f"from {counted(_sum(sites, 'patients'), 'patient')}"
    if 0 < unnamed < cases:
        return f"{cases - unnamed:,} {whose}, and {unnamed:,} without a patient id"
    return "without patient ids" if unnamed else whose


def _test_patients(report: Report) -> list[str]:
    """Only the hospitals' test counts tell, so each must have sent them."""
    last, sites = report["stages"][-1], report["sites"]
    if last["pooled"]["n"] != sum(site["splits"]["test"] for site in sites.values()):
        return []
    named = last["pooled"]["n"] and last["pooled"]["unit"] == "patients"
    return [f"from {in_units(last['pooled']['units'], last['pooled'])}"] if named else []


def _how_split(report: Report) -> str:
    sites = report["sites"]
    by_image = [name for name in report["order"] if sites[name]["split_by_image"]]
    where = f"At {listed(by_image, most=30)}, a patient's images can be in several parts."
    sentences = [where if by_image else "All images under one patient id are in the same part."]
    if given := [name for name in report["order"] if "test" in sites[name]["given_splits"]]:
        sentences.append(f"The test cases were chosen by the hospital at {listed(given, most=30)}.")
    if any(stage["added_by"] for stage in report["stages"]):
        sentences.append("Training cases that an update found deleted still count.")
    return " ".join(sentences)
