"""Hold what sites say against what they said before, and against each other."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedsim import protocol
from fedsim.errors import InputError, first_few
from fedsim.metrics.classification import support

Descriptions = Mapping[str, protocol.Description]

_SOFTWARE = {
    "version": "version of fedsim",
    "weights": "set of backbone weights",
    "preprocessing": "preprocessing",
    "shape": "backbone",
}


def check_federation(sites: Descriptions, min_class_size: int) -> None:
    """Refuse, before any training, sites that cannot learn together."""
    for field, words in _SOFTWARE.items():
        values = {name: getattr(site.software, field) for name, site in sites.items()}
        usual = Counter(values.values()).most_common(1)[0][0]
        if odd := [name for name, value in values.items() if value != usual]:
            raise InputError(
                f"There is another {words} at {first_few(odd)} than at the other sites. "
                "Install the same everywhere."
            )
    if volumes := [name for name, site in sites.items() if site.is_volume]:
        flat = [name for name in sites if name not in volumes]
        if flat:
            raise InputError(
                f"One model cannot learn from both 2D images (at {first_few(flat)}) and 3D volumes "
                f"(at {first_few(volumes)}). Make a federation of each kind."
            )
    if small := [n for n, site in sites.items() if not protocol.taught(site.train, min_class_size)]:
        counts = first_few(f"'{name}' ({sum(sites[name].train.values())})" for name in small)
        raise InputError(
            f"Too few training cases at {counts}: a site needs at least {min_class_size} in one "
            "class, or what it sends would describe single patients. Add cases, leave the site "
            "out, or accept that with --set min_class_size=1."
        )
    if len(labels := {label for site in sites.values() for label in site.classes}) < 2:
        raise InputError(
            f"Every case has the label '{labels.pop()}', so there is nothing to tell apart. "
            "Check with 'fedsim check' that the labels are read as you meant."
        )


def check_unchanged(before: Descriptions, now: Descriptions) -> None:
    """Refuse to resume with other weights or preprocessing. Sites check their data themselves."""
    for name, site in before.items():
        for field in ("weights", "preprocessing", "shape"):
            if getattr(site.software, field) != getattr(now[name].software, field):
                raise InputError(
                    f"Site '{name}' has another {_SOFTWARE[field]} than this run began with. "
                    "Put the old one back, or start a new run."
                )


def check_sums(reply: protocol.CalibrationSums, expected: Sequence[int], candidates: int) -> None:
    """Raise ValueError unless the sums cover the `expected` cases of each class."""
    if len(reply.log_loss) != candidates:
        raise ValueError(f"it scores {len(reply.log_loss)} candidates in place of {candidates}")
    if reply.cases != list(expected):
        raise ValueError("it does not count the validation cases that the site described")


def check_evaluation(
    reply: protocol.Evaluation, site: protocol.Description, request: protocol.Evaluate
) -> None:
    """Raise ValueError unless each test case has one answer that the model can give."""
    if support(reply.confusion) != site.test or sum(reply.routed.values()) != sum(
        site.test.values()
    ):
        raise ValueError("it does not count the test cases that the site described")
    answers = {answer for row in reply.confusion.values() for answer in row}
    if not (answers <= set(request.classes) and set(reply.routed) <= set(request.sites)):
        raise ValueError("it names a class or a site that the model does not know")
