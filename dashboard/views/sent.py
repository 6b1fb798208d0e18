"""What each hospital sent to the server, and what it kept back."""

from dashboard.blocks import Blocks, Cell, Heading, Lead, Note, Notice, Sentences, Size, Table
from dashboard.colours import hospitals
from dashboard.wording import counted, listed
from server.reports import Report

# By a word that occurs in the report's kinds.
_MEANINGS = {
    "Weights": "the numbers inside the model that the hospital's training changed",
    "Gradients": "the direction in which its cases would change the model",
    "Averages": "the typical case of each diagnosis, as a list of numbers and not a picture",
    "Statistics": "the mean and spread of what the model measures in the images",
    "Validation sums": "how well various settings did on cases held back from training",
    "Test counts": "how many answers were right and wrong, from which these pages are made",
}
_LEFT_OUT = {
    "unlabelled": "had no diagnosis",
    "unmatched": "matched no image",
    "unreadable": "could not be read",
}


def account(report: Report) -> Blocks:
    sites = report["sites"]
    kinds = list(dict.fromkeys(kind for site in sites.values() for kind in site["sent"]))
    yield Sentences(
        [
            "This method pools every hospital's images, as a yardstick. The table leaves them out."
            if report["method"] == "pooled"
            else "No image, file name, patient id or list of cases left any hospital. Only model "
            "weights, sums and counts did.",
            "These are not anonymous. Whoever holds the sums and a patient's image may be able to "
            "tell whether the model learnt from it, and a tiny count can describe one patient.",
        ]
    )
    yield Heading("Sent to the server")
    rows: list[list[Cell]] = []
    for name, hospital in hospitals(report).items():
        sent = sites[name]["sent"]
        sizes = (Size(sent[kind]) if kind in sent else None for kind in kinds)
        rows.append([hospital, *sizes, Size(sum(sent.values()))])
    yield Table(
        "sent", ["Hospital", *(kind[:1].upper() + kind[1:] for kind in kinds), "In all"], rows
    )
    used = (word for word in _MEANINGS if any(word.lower() in kind for kind in kinds))
    yield Note("\n".join(f"{word}: {_MEANINGS[word]}." for word in used))
    gone = [gap["site"] for gap in report["gaps"]]
    if change := report["change"]:
        gone += [change["site"], *change["traces"]]
    if gone := [name for name in dict.fromkeys(gone) if name not in sites]:
        names = listed(gone, most=30)
        yield Notice("info", f"Not counted here: whatever {names} sent before leaving.")
    yield Heading("Withheld")
    if lines := [line for name in report["order"] for line in _withheld(report, name)]:
        yield Sentences(lines)
    else:
        yield Lead(
            "No hospital had to withhold a diagnosis or a subgroup for having too few cases."
        )
    left_out = [
        f"At {name}, {counted(count, 'record')} {_LEFT_OUT.get(reason, f'were {reason}')}."
        for name, site in sites.items()
        for reason, count in site["left_out"].items()
    ]
    if left_out:
        yield Heading("Not used")
        yield Sentences(left_out)
        yield Note("At the hospital, 'fedsim check' names them.")


def _withheld(report: Report, name: str) -> list[str]:
    site, details = report["sites"][name], report["details"]["sites"][name]
    lines = [
        f"{name} reported no '{column}' subgroup for {counted(found['withheld'], 'test case')}: "
        "it was not recorded, or the group was so small that it could reveal a patient."
        for column, found in details["subgroups"].items()
        if found["withheld"]
    ]
    if site["withheld"]:
        lines.append(
            f"{name} taught the model nothing about {listed(site['withheld'], 'or', most=30)}: it "
            f"had under {site['min_class_size']} cases to learn from. Its counts were still sent."
        )
    return lines
