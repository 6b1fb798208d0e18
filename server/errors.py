"""Errors about a site, as the server can word them: from a code and a count."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedsim.errors import FedsimError, InputError, RunError, first_few
from fedsim.protocol import Failure, OverBudget

_SENTENCES = {
    "bad_input": "found {count} in its input.",
    "data_changed": "no longer has the data that this run began with. "
    "Put the data back and resume, or start a new run.",
    "state_lost": "keeps losing its training state. Check that its cache folder persists.",
    "diverged": "computed values that are not finite. "
    "Start a new run with a lower train.learning_rate or adapter.scale.",
    "out_of_memory": "ran out of memory. Free some, or resume on another --device; or start a new "
    "run with a lower train.batch_size, image.size or backbone.top_blocks.",
    "bad_request": "refused the request as malformed. Install the same fedsim everywhere.",
    "not_allowed": "does not allow a model or a column that this run names. "
    "Have it listed under [models] or subgroups in that site's site.toml.",
    "held_back": "held back a reply that was not as declared. Its own log says how. If the method "
    "is your own, make its train return what its reply_shapes says, and start a new run.",
    "needs_noise": "has a privacy budget, and refuses a run without noise. Give the run a "
    "privacy.epsilon. Only the hospital can lift its budget, under [privacy] in its site.toml.",
    "exact_counts": "does not send exact counts. Leave privacy.exact_counts out. Only the hospital "
    "can allow them, under [privacy] in its site.toml.",
    "over_budget": "has too little of its privacy budget left for this run. {advice} Only the "
    "hospital can raise it, under [privacy] in its site.toml.",
    "spent": "has spent this run's epsilon on its patients, and cannot train or score them again.",
    "account": "has no sound record of what it has spent on this run, and so sends nothing. "
    "Its own log says what to restore.",
    "secure_sum": "refused a secure sum that could have shown one site's numbers. "
    "Resume with the sites that took part before.",
    "internal": "met an unexpected error.",
}

_OF_THE_POLICY = ("needs_noise", "exact_counts", "over_budget", "spent")

OLDER_READING = (
    "This run is of fedsim 0.2, which took placeholders for patient ids and let blank images in. "
    "If the data has such, the run's split cannot be made again: start a new run."
)


class StateLostError(RunError):
    """The site cannot go on from the round before, so its stage must start again."""


class SiteInputError(InputError):
    """Only the site itself knows what is wrong."""


class AbsentError(RunError):
    """Sites stayed away past the deadline."""

    def __init__(self, sites: Sequence[str]) -> None:
        self.sites = sorted(sites)
        super().__init__(
            f"No answer from {first_few(self.sites)} within absence.deadline. Start the node and "
            "resume, or resume with --set absence.policy=skip to go on without it."
        )


class DivergedError(RunError):
    """Training blew up, and would do so again on resuming."""


def failure_error(failures: Sequence[Failure]) -> FedsimError:
    message = "\n".join(
        f"Site '{each.site}' "
        + _SENTENCES[each.code].format(count=_problems(each.count), advice=_on_the_budget(each))
        for each in failures
    )
    codes = {failure.code for failure in failures}
    if codes <= {"bad_input", "data_changed", "not_allowed", *_OF_THE_POLICY}:
        return SiteInputError(message) if "bad_input" in codes else InputError(message)
    if "diverged" in codes:
        return DivergedError(message)
    return StateLostError(message) if codes == {"state_lost"} else RunError(message)


def can_resume(reason: str | None) -> bool:
    """Of a run's stored error. One that diverged would do so again."""
    return _SENTENCES["diverged"] not in (reason or "")


def refusal(site: str, reason: object) -> RunError:
    return RunError(
        f"The reply of site '{site}' was refused: {reason}. Nothing of it was kept. "
        "Check that site's installation, then resume."
    )


@contextmanager
def refusing(site: str) -> Iterator[None]:
    """Turns a ValueError into the `refusal` of this site's reply."""
    try:
        yield
    except ValueError as error:
        raise refusal(site, error) from error


def _on_the_budget(failure: Failure) -> str:
    if isinstance(failure, OverBudget) and failure.left:
        return f"It could take part with --set privacy.epsilon={failure.left:g}."
    return "Nothing is left."


def _problems(count: int) -> str:
    return "a problem" if count == 1 else f"{count} problems"
