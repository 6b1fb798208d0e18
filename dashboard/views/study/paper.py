"""The page for a paper's authors, and what is left for them to write."""

from dashboard.blocks import Blocks, Heading, Lead, Note, Notice, Table
from dashboard.reading import is_alone, joined
from dashboard.views.study import cases, patients, risks
from dashboard.wording import listed
from server.reporting.reports import Report

TITLE = "For a paper"

_UNKNOWN = {
    "Purpose": "The clinical question, the intended users, and the model's place in care.",
    "Setting": "The study's design, the kind of hospitals, and when enrolment began and ended.",
    "Eligibility": "Who could be included, how they were found, and who was excluded beforehand.",
    "Images": "Scanners, protocols, and how the images were de-identified.",
    "Reference standard": "How the truth was established, by whom, with what tools, whether "
    "blinded, and how far readers agreed.",
    "Sample size": "Why there are this many patients, and whether that is enough.",
    "Choices": "Every other setting or model that was tried, and whether test results guided any.",
    "Errors": "A review of the images that the model got wrong.",
    "Limits": "Likely biases, and where the results may not hold.",
    "Ethics": "Approval, consent, and the involvement of patients and the public.",
    "Openness": "Registration, the protocol, funding, conflicts of interest, and access to data.",
}


def study(report: Report) -> Blocks:
    yield Lead(
        "These figures are for a paper that follows the reporting guideline TRIPOD+AI or CLAIM. "
        "Both also ask for much that no run can know, which is listed at the end."
    )
    yield from cases.flow(report)
    yield from cases.each_hospital(report)
    scores, details = report["stages"][-1]["pooled"], report["details"]["pooled"]
    if scores["n"]:
        whose = "each hospital's own model" if is_alone(report) else "the latest model"
        tested = [name for name in joined(report) if report["stages"][-1]["sites"][name]["n"]]
        sets = f"sets of {listed(tested)} together" if tested[1:] else f"set of {listed(tested)}"
        yield Lead(f"What follows is of {whose}, on the test {sets}.")
        yield from results(report, scores, details)
    else:
        yield Notice("info", "The latest model has no results for all hospitals together.")
    yield from risks.at_each_hospital(report)
    yield from _left_to_write(report)


def results(report: Report, scores: Report, details: Report) -> Blocks:
    yield from patients.beside_images(report, scores, details)
    yield from risks.worth(report, scores, details)


def _left_to_write(report: Report) -> Blocks:
    columns = report["settings"]["subgroups"]
    known = (
        f"Only results by {listed(columns)} were asked for." if columns else "No column was named."
    )
    unknown = _UNKNOWN | {
        "Patients and fairness": "Age, sex and other traits in each part of the data, and which "
        f"groups may be served worse. {known}",
        "External validation": "How the model does at a hospital that never taught it. Held-back "
        "patients of its own hospitals are an internal test. 'fedsim validate' leaves out each "
        "hospital in turn.",
    }
    yield Heading("What the authors must write")
    yield Table("authors", ["Topic", "What the run cannot know"], list(unknown.items()))
    yield Note(
        "This is a reminder, and not either checklist: take the items and their numbers from the "
        "edition that your journal asks for. For the methods, 'fedsim report --json' has every "
        "setting and the software's versions."
    )
