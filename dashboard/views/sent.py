"""What each hospital sent to the server, who else received it, and what it kept back."""

from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Heading, Lead, Note, Notice, Sentences, Size, Table
from dashboard.reading import has_returns, hospitals, on_calendar, task_of
from dashboard.wording import MIDDLE_YEAR, in_cases, listed, unused, when
from fedsim.methods.registry import KEEPING, METHODS, POOLING
from server.reporting.reports import Report
from server.reporting.wording import has_fingerprints, has_noise, is_estimated, is_guarded

# By a word that occurs in the report's kinds.
_MEANINGS = {
    "Weights": "the numbers inside the model that the hospital's training changed",
    "Gradients": "the direction in which its cases would change the model",
    "Averages": "the typical case of each diagnosis, as a list of numbers and not a picture",
    "Statistics": "the mean and spread of what the model measures in the images",
    "Unfinished turn": "all that its rounds of training have sent so far",
    "Validation sums": "how well various settings did on cases held back from training",
    "Test counts": "how many answers were right and wrong, by case and by patient, and how sure, "
    "from which these pages are made",
}
_ESTIMATED = {"Test counts": "about how many patients got a right and a wrong answer"}
_OF_STRUCTURES = (
    "For each structure, test counts hold the summed Dice, the false outlines, and the lesions "
    "found, missed and falsely drawn."
)
# By the kinds of a ledger.
_MESSAGES = {
    "query.consent": "Its consent to the run: its name, software, kinds of files and budget left",
    "query.describe": "Its description: diagnoses, how many cases or patients, and a date",
    "train.align": "Statistics of its images, for use without training",
    "train.round": "What a round of training taught the model",
    "evaluate.calibrate": "Sums over cases held back from training, to choose the model's settings",
    "evaluate.test": "How many test answers were right and wrong, from which these pages are made",
    "evaluate.review": "Its score on cases held back from training, before and after an update",
    "query.unmask": "A random number that lets the server read a total over several hospitals",
    "failure": "A code that says why it refused or could not answer",
}


def account(report: Report) -> Blocks:
    if not (report["sites"] or report["ledgers"]):
        yield Lead("The server has nothing on record from any hospital.")
        return
    if not report["sites"]:  # A hospital that refuses a run has still answered.
        yield from _ledgers(report)
        return
    yield Sentences(list(_in_short(report)))
    yield from _ledgers(report)
    yield from _bytes(report)
    yield from _on_structures(report)
    yield from _uncounted(report)
    yield from _text(report)
    yield from _on_returning(report)
    yield Heading("Withheld")
    if lines := [line for name in report["order"] for line in _withheld(report, name)]:
        yield Sentences(lines)
    elif not is_guarded(report):
        yield Lead("No hospital has withheld a diagnosis or a subgroup for too few patients.")
    if is_guarded(report):
        yield Lead(
            "A hospital keeps quiet about a diagnosis that few of its patients have, and about "
            "records that it could not use. So the server cannot list all that was withheld."
        )
    left_out = [
        f"At {name}: {unused(report, reason, count)}."
        for name, site in report["sites"].items()
        for reason, count in site["left_out"].items()
        if count
    ]
    if left_out:
        yield Heading("Not used")
        yield Sentences(left_out)
    if left_out and not is_guarded(report):
        yield Note("At the hospital, 'fedsim check' names those that are still in its data.")


def _in_short(report: Report) -> Iterator[str]:
    if report["method"] in POOLING:
        yield "As a yardstick, this method pools all hospitals' images. The table leaves them out."
    elif report["method"] in KEEPING:
        yield (
            "This method sends single images or their features, each with its diagnosis, and "
            "other hospitals receive them."
        )
    elif report["method"] in METHODS:
        yield "No image, file name, patient id or list of cases left any hospital."
    else:
        yield "This method is not one of fedsim's. Only its code shows what its numbers hold."
    yield "The server gets the numbers of the first table, and the names and dates of the last" + (
        "." if is_guarded(report) else ", as the hospital wrote them."
    )
    if len(report["sites"]) > 1:
        kinds = {kind for site in report["sites"].values() for kind in site["sent"]}
        passed = sorted(kind for kind in kinds if kind.endswith(("weights", "averages")))
        held = f"their {listed(passed)}, as sent or blended" if passed else "what they taught"
        yield (
            f"Every hospital receives the model that is made from what the others sent. It holds "
            f"{held}, and the names of the hospitals and their diagnoses."
        )
    yield from _protection(report)


def _protection(report: Report) -> Iterator[str]:
    tiny = "A tiny count can describe one patient."
    if not has_noise(report):
        yield (
            "None of this is anonymous. Whoever holds the sums or the model, and a patient's "
            "image, may be able to tell whether it was learnt from. "
            + ("Counts of small groups are rounded or kept back." if is_guarded(report) else tiny)
        )
    else:
        parts = ["its description", "what it taught", "its validation sums"]
        noisy = listed(parts + ["its test counts"] * is_estimated(report))
        yield (
            f"Each hospital adds noise to {noisy} before they leave. The guarantee covers those "
            "together. It does not cover the run's list of diagnoses, the order of the hospitals "
            "in a simulation, or what kinds of files are common at a hospital."
        )
    if has_noise(report) and not is_estimated(report):
        yield f"The test counts and the fingerprints of the data leave without noise. {tiny}"
    if is_guarded(report):
        yield (
            "Validation sums are sent under masks, so the server learns only their total over the "
            "hospitals that have joined. That hides nothing of a hospital that takes part alone."
        )


def _ledgers(report: Report) -> Blocks:
    if not (ledgers := report["ledgers"]):
        return
    known = hospitals(report)
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(name for name in (*known, *ledgers) if name in ledgers):
        hospital, own = known.get(name, name), ledgers[name]
        messages, sizes, spent = own["messages"], own["bytes"], own["epsilon"]
        rows += [[hospital, k, n, sizes.get(k, 0), ""] for k, n in messages.items()]
        total = sum(messages.values()), sum(sizes.values())
        rows.append([hospital, "In all", *total, "no noise" if spent is None else spent])
    yield Heading("Sent to the server, by each hospital's own ledger")
    yield Table("ledgers", ["Hospital", "Kind", "Messages", "Bytes", "Epsilon spent"], rows)
    kinds = dict.fromkeys(kind for own in ledgers.values() for kind in own["messages"])
    yield Note("\n".join(f"{kind}: {_MESSAGES[kind]}." for kind in kinds if kind in _MESSAGES))
    yield Note(
        "These are the totals of 'fedsim site ledger' for this run, as of the hospital's last "
        "reply that reached the server. They include messages that were lost, refused or sent "
        "again. Epsilon is what the run has spent so far, together with any run that it comes from."
    )


def _bytes(report: Report) -> Blocks:
    sites = {name: own for name, own in report["sites"].items() if name not in report["ledgers"]}
    if not sites:
        return
    kinds = list(dict.fromkeys(kind for site in sites.values() for kind in site["sent"]))
    yield Heading("Sent to the server")
    rows: list[list[Cell]] = []
    for name, hospital in ((n, h) for n, h in hospitals(report).items() if n in sites):
        sent = sites[name]["sent"]
        sizes = (Size(sent[kind]) if kind in sent else None for kind in kinds)
        rows.append([hospital, *sizes, Size(sum(sent.values()))])
    titles = (kind[:1].upper() + kind[1:] for kind in kinds)
    yield Table("sent", ["Hospital", *titles, "In all"], rows)
    used = (word for word in _MEANINGS if any(word.lower() in kind for kind in kinds))
    meanings = _MEANINGS | (_ESTIMATED if is_estimated(report) else {})
    yield Note("\n".join(f"{word}: {meanings[word]}." for word in used))
    yield Note(
        "The server has no ledger from these hospitals, so it counts the replies that it kept. In "
        "a simulation there is no ledger, and nothing leaves the computer. A deployed hospital "
        f"sends more{', such as its consent' * is_guarded(report)}: its own ledger ('fedsim site "
        "ledger') also has what was lost, refused or sent again."
    )


def _on_structures(report: Report) -> Blocks:
    scores = (own for stage in report["stages"] for own in stage["sites"].values() if own["n"])
    rows = [row for own in scores for row in own.get("structures", {}).values()]
    if not any(row["lesions_found"] is not None for row in rows):
        return
    if is_estimated(report):
        more = (
            "A patient adds at most 1 to each, however many lesions they have. No volume is sent."
        )
    else:
        more = (
            "They also hold how unevenly the lesions are spread over patients and, where the "
            "images' spacing is known, the summed boundary distance. For 3D images they hold the "
            "sums of the true and the drawn millilitres and of their differences, but never for a "
            "subgroup, or for fewer patients than the hospital's min_class_size."
        )
    yield Note(f"{_OF_STRUCTURES} {more}")


def _uncounted(report: Report) -> Blocks:
    ledgers = report["ledgers"]
    sites = {*report["sites"], *ledgers}
    gone = [gap["site"] for gap in report["gaps"]]
    if change := report["change"]:
        gone += filter(None, [change["site"], *change["traces"]])
    earlier = "all that was sent in" if ledgers else "the tests and validation of"
    uncounted = [f"{earlier} run {report['parent']}"] if change else []
    if gone := [name for name in dict.fromkeys(gone) if name not in sites]:
        uncounted.append(f"whatever {listed(gone, most=30)} sent before leaving")
    if uncounted:
        yield Notice("info", f"Not counted here: {'; '.join(uncounted)}.")


def _text(report: Report) -> Blocks:
    # With estimated counts, the values are the run's own list.
    columns = () if is_estimated(report) else report["settings"]["subgroups"]

    def row(name: str) -> list[Cell]:
        site, found = report["sites"][name], _subgroups(report, name)
        values = (", ".join(found[c]["groups"]) if c in found else "" for c in columns)
        names = [value or None for value in values]
        date = when(site["joined"]) or None if is_guarded(report) else site["joined"]
        return [date, site["group"], ", ".join(site["classes"]), *names]

    classes = task_of(report).words.things
    yield Heading("Sent as text")
    yield Table(
        "text",
        ["Hospital", "Date", "Group", classes, *(f"Values of '{column}'" for column in columns)],
        [[hospital, *row(name)] for name, hospital in hospitals(report).items()],
    )
    if report["settings"].get("by_case") and not has_noise(report):
        yield Note("A hospital that joins images into cases also counts its training images.")
    if is_guarded(report):
        chance = ", so noise can add or hide one" * has_noise(report)
        data = "data and " * has_fingerprints(report)
        yield Note(
            f"{MIDDLE_YEAR} {classes} are those on the run's list that the hospital's counts "
            f"show{chance}. Each also sends fingerprints of its {data}weights, the versions of its "
            "software, the common kinds of its images, whether they are synthetic, whether many "
            "lack a patient id, which subgroup columns its table fills, the CT window "
            "of its files if that is far from the default one, and its rule for choosing a series."
        )
        return
    yield Note(
        "Unless the hospital gave a date, it is the first of the month of its earliest image (in "
        "runs up to fedsim 0.3, the very day); two dates are sent if day and month cannot be told "
        "apart. Each also sends fingerprints of its data and weights, the versions of its "
        "software, the kinds of its images, whether they are synthetic, which splits its table "
        "gives, why records were left out, the CT window of its files if that is far from the "
        "default one, and its rule for choosing a series if it has one (for a number, the "
        "description of the series that it picked)."
    )


def _on_returning(report: Report) -> Blocks:
    changes = [each["change"] for each in report["lineage"] if each["change"]]
    if has_returns(report) or on_calendar(report) or any(c["action"] == "update" for c in changes):
        news = " At an update, it tells how many cases are new, changed or gone."
        yield Note(
            "A hospital also counts each of its batches by diagnosis, and in a run by the calendar "
            f"names its period.{news * (not is_guarded(report))}"
        )
    if any(change.get("erased") for change in changes):
        yield Note("Of an erased patient, it tells only the first batch that they bore on.")


def _subgroups(report: Report, name: str) -> Report:
    return report["details"]["sites"][name]["subgroups"] if report["details"] else {}


def _withheld(report: Report, name: str) -> list[str]:
    site = report["sites"][name]
    scores = report["stages"][-1]["sites"][name] if report["stages"] else {}
    lines = [
        f"{name} reported no '{column}' subgroup for "
        f"{in_cases(found['withheld'], scores, 'test case')}: it was not recorded, or telling it "
        "could reveal a small group of patients."
        for column, found in _subgroups(report, name).items()
        if found["withheld"]
    ]
    if site["withheld"]:
        lines.append(
            f"{name} teaches the model nothing about {listed(site['withheld'], 'or', most=30)}: it "
            f"has under {site['min_class_size']} patients to learn from."
            + " Its counts were still sent."
            * (not is_guarded(report))
        )
    return lines
