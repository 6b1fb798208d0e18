"""The rules that make a label mean the same at every site."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import permutations

from fedsim.admission.refusal import Refusal, Sites
from fedsim.admission.vocabulary import (
    codes_among_names,
    is_unnamed,
    may_be_cancer,
    means_any_cancer,
    nearly_identical,
)
from fedsim.errors import first_few, suggest
from fedsim.protocol import SOLE_STRUCTURE
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS, task_for

MOST_CLASSES = 400
"""A reply holds some kilobytes of counts for each, and has only so much room."""
_BETWEEN_FINDINGS = re.compile(r"""[ '"]*[|;,\[\]][ '"]*""")


def label_refusals(sites: Sites, newcomers: Sites, settings: Settings) -> Iterator[Refusal]:
    labels = {label for site in sites.values() for label in site.classes}
    if TASKS[settings.task].has_masks:
        yield from [*_structures(sites, labels)] or _mask_values(sites, newcomers)
        return
    if TASKS[settings.task].has_findings:
        yield from _findings(labels)
        yield from _codes(sites, newcomers)
        return
    yield from _classes(labels)
    yield from _lists(newcomers, labels, settings)
    named = [*_codes(sites, newcomers)] or [*_named_classes(settings, labels)]
    yield from named or _unknown_classes(sites, newcomers, settings)


def grade_refusals(labels: Collection[str], settings: Settings) -> Iterator[Refusal]:
    """Every class needs its place in the order, be it one that only the public list has."""
    if not TASKS[settings.task].has_grades:
        return
    # One grade alone is no order, as where a list was typed without its brackets.
    grades = settings.grades if settings.grades[1:] else ()
    unplaced = sorted({*labels, *settings.privacy.classes} - {*grades}, key=_by_number)
    example = shlex.quote(f"grades={json.dumps(unplaced, ensure_ascii=False)}")
    if unplaced and not grades:
        yield Refusal(
            "settings",
            f"The task {settings.task} needs the order of the grades. Put them from the lowest to "
            f"the highest, which fedsim cannot tell, in --set {example}.",
        )
    elif unplaced:
        yield Refusal(
            "classes",
            f"grades does not name {first_few(map(repr, unplaced), 12)}. Put each in its place "
            f"among {first_few(settings.grades, 12)}; or, if it is another name for one of them, "
            "say so under [aliases] in federation.toml.",
        )


def _by_number(label: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), label)


def list_refusals(sites: Sites, settings: Settings) -> Iterator[Refusal]:
    """A public list that does not fit would spend the sites' budgets on nothing."""
    listed = {*settings.privacy.classes} if settings.privacy.guarded else set()
    absent = listed - {label for site in sites.values() for label in site.classes}
    for name, site in sites.items() if listed else ():
        unlisted = sorted(site.classes.keys() - listed)
        alike = [
            (one, other) for one in unlisted for other in absent if nearly_identical(one, other)
        ]
        if alike:
            text = "privacy.classes names '{1}'. Did you mean '{0}'?".format(*alike[0])
            yield Refusal("classes", f"{text} Correct the list, or give an alias.", (name,))
        elif unlisted and listed.isdisjoint(site.classes):
            text = (
                f"privacy.classes names none of the classes at {name}: {first_few(unlisted, 12)}."
            )
            yield Refusal("classes", f"{text} Correct the list, or give aliases.", (name,))
    for label in sorted({*settings.positive, *settings.negative} - listed) if listed else ():
        text = f"positive or negative names '{label}', which privacy.classes lacks."
        yield Refusal("settings", f"{text} {suggest(label, listed)}")
    # A list does not show which site sets one cancer apart from another.
    if doubtful := [*filter(may_be_cancer, undeclared(listed, (), settings))]:
        yield Refusal("classes", undeclared_advice("the listed sites", doubtful, settings))


def too_many_classes(where: str, labels: Collection[str]) -> str:
    return (
        f"{where} has {len(labels):,} classes ({first_few(sorted(labels), 3)}), and a model learns "
        f"{MOST_CLASSES} at most. Check that the labels are read from the right column or folders, "
        "or join classes under [aliases] in federation.toml."
    )


def undeclared(labels: Collection[str], known: Collection[str], settings: Settings) -> list[str]:
    """Those that a model of the `known` classes could count neither as cancer nor as none."""
    said = {*known, *settings.positive, *settings.negative}
    return sorted({*labels} - said) if settings.positive else []


def undeclared_advice(site: str, labels: list[str], settings: Settings) -> str:
    def listed(names: Collection[str]) -> str:
        return json.dumps([*names, *labels], ensure_ascii=False)

    return (
        f"Nothing says whether {first_few(repr(label) for label in labels)} at {site} is "
        "malignant, and cancers must not count as healthy. If it is another name for a class, "
        "say so under [aliases] in federation.toml. Otherwise name it, as in "
        f"--set {shlex.quote(f'positive={listed(settings.positive)}')} or "
        f"--set {shlex.quote(f'negative={listed(settings.negative)}')}."
    )


def _structures(sites: Sites, labels: set[str]) -> Iterator[Refusal]:
    if SOLE_STRUCTURE in labels and len(labels) > 1:
        sole = [name for name, site in sites.items() if SOLE_STRUCTURE in site.classes]
        yield Refusal(
            "classes",
            f"The masks at {first_few(sole)} hold one structure, and those elsewhere hold "
            f"{first_few(sorted(labels - {SOLE_STRUCTURE}))}. Say which values are the same "
            "structure, under [structures] in federation.toml, as in lesion = [1, 255].",
        )


def _mask_values(sites: Sites, newcomers: Sites) -> Iterator[Refusal]:
    """Structures match by name, and one that has none is called by its value."""
    for name, site in sites.items():
        values = set(filter(is_unnamed, site.classes))
        for other in sites.values() if values else ():
            if values.isdisjoint(other.classes) and {name, other.site} & newcomers.keys():
                yield Refusal(
                    "classes",
                    f"The masks at {name} hold the values {first_few(sorted(values))}, and those "
                    f"at {other.site} hold {first_few(other.classes)}. Say which structure each "
                    "value is, under [structures] in federation.toml, as in liver = [1, 128].",
                    (name,),
                )
                break


def _classes(labels: set[str]) -> Iterator[Refusal]:
    if len(labels) == 1:
        yield Refusal(
            "classes",
            f"Every case has the label '{min(labels)}', so there is nothing to tell apart. "
            "Check the label column, or the class folders.",
        )
    if len(labels) > MOST_CLASSES:
        yield Refusal("classes", too_many_classes("The federation", labels))


def _lists(newcomers: Sites, labels: set[str], settings: Settings) -> Iterator[Refusal]:
    """Labels that list several findings, where each mix of them would become a class."""
    parts = {label: {*filter(None, _BETWEEN_FINDINGS.split(label))} for label in labels}
    uses = Counter(part for own in parts.values() for part in own)

    def lists(label: str) -> bool:
        if "|" in label:
            return any(uses[part] > 1 for part in parts[label])
        return len(parts[label]) > 1 and parts[label] <= labels

    for name, site in newcomers.items():
        if mixes := sorted(filter(lists, site.classes.keys() - {*settings.grades})):
            task = task_for("findings").name
            yield Refusal(
                "classes",
                f"Labels at {name} seem to list several findings, such as '{mixes[0]}', and each "
                f'mix would become a class. Give --task {task}, or put task = "{task}" under '
                "[settings] in federation.toml. If each is one class, give it a plain name under "
                "[aliases] there.",
                (name,),
            )


def _findings(labels: set[str]) -> Iterator[Refusal]:
    if len(labels) > MOST_CLASSES:
        yield Refusal("classes", too_many_classes("The federation", labels))


def _codes(sites: Sites, newcomers: Sites) -> Iterator[Refusal]:
    coded = {}
    for site, other in permutations(sites.values(), 2):
        apart = site.group and other.group and site.group != other.group
        meet = not apart and {site.site, other.site} & newcomers.keys()
        if meet and (codes := codes_among_names(site.classes, other.classes)):
            coded[site.site] = (
                f"{site.site} has the codes {first_few(codes)} where {other.site} has names, such "
                f"as {first_few(other.classes, 3)}. Say what each code means, under "
                f'[sites.{site.site}.aliases] in federation.toml, as in "{codes[0]}" = "its name".'
            )
    yield from (Refusal("classes", text, (name,)) for name, text in coded.items())


def _named_classes(settings: Settings, labels: set[str]) -> Iterator[Refusal]:
    positive, negative = set(settings.positive), set(settings.negative)
    for key, names in (("positive", positive), ("negative", negative)):
        for name in sorted(names - labels):
            yield Refusal(
                "settings",
                f"{key} names '{name}', which is no class. {suggest(name, labels)} "
                f"""Several go in a list: --set '{key}=["a", "b"]'.""",
            )
    if both := sorted(positive & negative):
        yield Refusal("settings", f"Both positive and negative name {first_few(both)}. Choose one.")
    if positive and labels <= positive:
        yield Refusal("settings", "positive names every class. Leave out those not malignant.")


def _unknown_classes(sites: Sites, newcomers: Sites, settings: Settings) -> Iterator[Refusal]:
    known = {
        label for name, site in sites.items() if name not in newcomers for label in site.classes
    }
    if not known:
        # A site that calls cancer what the run calls it means something else by its other names.
        fluent = [site for site in sites.values() if site.classes.keys() & settings.positive]
        known = {label for site in fluent for label in site.classes}
        # Even so, a cancer is negative only if all of them set it apart from a particular one.
        apart = {one for one in known if all(one in site.classes for site in fluent)}
        if any(map(means_any_cancer, settings.positive)):
            apart = set()
        known -= {one for one in known - apart if may_be_cancer(one)}
        known -= {one for one in known for name in settings.positive if nearly_identical(one, name)}
    for name, site in newcomers.items():
        if unknown := undeclared(site.classes, known, settings):
            yield Refusal("classes", undeclared_advice(name, unknown, settings), (name,))
