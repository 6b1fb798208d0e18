"""What each hospital sent to the server, who else received it, and what it kept back."""

from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Heading, Lead, Note, Notice, Sentences, Size, Table
from dashboard.reading import hospitals, task_of
from dashboard.wording import counted, listed
from fedsim.methods.registry import METHODS, POOLING
from server.reporting.reports import Report

# By a word that occurs in the report's kinds.
_MEANINGS = {
    "Weights": "the numbers inside the model that the hospital's training changed",
    "Gradients": "the direction in which its cases would change the model",
    "Averages": "the typical case of each diagnosis, as a list of numbers and not a picture",
    "Statistics": "the mean and spread of what the model measures in the images",
    "Unfinished turn": "all that its rounds of training have sent so far",
    "Validation sums": "how well various settings did on cases held back from training",
    "Test counts": "how many answers were right and wrong, and how sure, from which these pages "
    "are made",
}
_LEFT_OUT = {
    "unlabelled": "without a label",
    "unmatched": "that matched no image",
    "unreadable": "that could not be read",
    "copies": "whose patient has a picture on another side of the split",
    "removed": "that the hospital has since taken out of its data",
}


def account(report: Report) -> Blocks:
    if not report["sites"]:
        yield Lead("The server has nothing on record from any hospital.")
        return
    yield Sentences(list(_in_short(report)))
    yield from _bytes(report)
    yield from _text(report)
    yield Heading("Withheld")
    if lines := [line for name in report["order"] for line in _withheld(report, name)]:
        yield Sentences(lines)
    else:
        yield Lead("No hospital has withheld a diagnosis or a subgroup for too few patients.")
    left_out = [
        f"At {name}: {counted(count, 'record')} {_LEFT_OUT.get(reason, f'({reason})')}."
        for name, site in report["sites"].items()
        for reason, count in site["left_out"].items()
        if count
    ]
    if left_out:
        yield Heading("Not used")
        yield Sentences(left_out)
        yield Note("At the hospital, 'fedsim check' names those that are still in its data.")


def _in_short(report: Report) -> Iterator[str]:
    if report["method"] in POOLING:
        yield "As a yardstick, this method pools all hospitals' images. The table leaves them out."
    elif report["method"] in METHODS:
        yield "No image, file name, patient id or list of cases left any hospital."
    else:
        yield "This method is not one of fedsim's. Only its code shows what its numbers hold."
    yield (
        "The server gets the numbers of the first table, and the names and dates of the second, "
        "as the hospital wrote them."
    )
    if len(report["sites"]) > 1:
        kinds = {kind for site in report["sites"].values() for kind in site["sent"]}
        passed = sorted(kind for kind in kinds if kind.endswith(("weights", "averages")))
        held = f"their {listed(passed)}, as sent or blended" if passed else "what they taught"
        yield (
            f"Every hospital receives the model that is made from what the others sent. It holds "
            f"{held}, and the names of the hospitals and their diagnoses."
        )
    yield (
        "None of this is anonymous. Whoever holds the sums or the model, and a patient's image, "
        "may be able to tell whether it was learnt from. A tiny count can describe one patient."
    )


def _bytes(report: Report) -> Blocks:
    sites = report["sites"]
    kinds = list(dict.fromkeys(kind for site in sites.values() for kind in site["sent"]))
    yield Heading("Sent to the server")
    rows: list[list[Cell]] = []
    for name, hospital in hospitals(report).items():
        sent = sites[name]["sent"]
        sizes = (Size(sent[kind]) if kind in sent else None for kind in kinds)
        rows.append([hospital, *sizes, Size(sum(sent.values()))])
    titles = (kind[:1].upper() + kind[1:] for kind in kinds)
    yield Table("sent", ["Hospital", *titles, "In all"], rows)
    used = (word for word in _MEANINGS if any(word.lower() in kind for kind in kinds))
    yield Note("\n".join(f"{word}: {_MEANINGS[word]}." for word in used))
    yield Note(
        "These are the replies that the server kept. Those that were lost, refused or sent again "
        "are only in a hospital's own ledger ('fedsim site ledger')."
    )
    gone = [gap["site"] for gap in report["gaps"]]
    if change := report["change"]:
        gone += [change["site"], *change["traces"]]
    uncounted = [f"the tests and validation of run {report['parent']}"] if change else []
    if gone := [name for name in dict.fromkeys(gone) if name not in sites]:
        uncounted.append(f"whatever {listed(gone, most=30)} sent before leaving")
    if uncounted:
        yield Notice("info", f"Not counted here: {'; '.join(uncounted)}.")


def _text(report: Report) -> Blocks:
    columns = report["settings"]["subgroups"]

    def row(name: str) -> list[Cell]:
        site, found = report["sites"][name], _subgroups(report, name)
        values = (", ".join(found[c]["groups"]) if c in found else "" for c in columns)
        names = [value or None for value in values]
        return [site["joined"], site["group"], ", ".join(site["classes"]), *names]

    classes = task_of(report).words.things
    yield Heading("Sent as text")
    yield Table(
        "text",
        ["Hospital", "Date", "Group", classes, *(f"Values of '{column}'" for column in columns)],
        [[hospital, *row(name)] for name, hospital in hospitals(report).items()],
    )
    yield Note(
        "Unless the hospital gave a date, it is the first of the month of its earliest image (in "
        "runs up to fedsim 0.3, the very day); two dates are sent if day and month cannot be told "
        "apart. Each also sends fingerprints of its data and weights, the versions of its "
        "software, the kinds of its images, whether they are synthetic, which splits its table "
        "gives, why records were left out, the CT window of its files if that is far from the "
        "default one, and its rule for choosing a series if it has one (for a number, the "
        "description of the series that it picked)."
    )


def _subgroups(report: Report, name: str) -> Report:
    return report["details"]["sites"][name]["subgroups"] if report["details"] else {}


def _withheld(report: Report, name: str) -> list[str]:
    site = report["sites"][name]
    lines = [
        f"{name} reported no '{column}' subgroup for {counted(found['withheld'], 'test case')}: "
        "it was not recorded, or telling it could reveal a small group of patients."
        for column, found in _subgroups(report, name).items()
        if found["withheld"]
    ]
    if site["withheld"]:
        lines.append(
            f"{name} teaches the model nothing about {listed(site['withheld'], 'or', most=30)}: it "
            f"has under {site['min_class_size']} patients to learn from. Its counts were still "
            "sent."
        )
    return lines
