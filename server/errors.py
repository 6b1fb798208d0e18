"""Errors about a site, as the server can word them: from a code and a count."""

from collections.abc import Sequence

from fedsim.errors import FedsimError, InputError, RunError, first_few
from fedsim.protocol import Failure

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
    "internal": "met an unexpected error.",
}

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
        f"Site '{failure.site}' {_SENTENCES[failure.code].format(count=_problems(failure.count))}"
        for failure in failures
    )
    codes = {failure.code for failure in failures}
    if codes <= {"bad_input", "data_changed", "not_allowed"}:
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


def _problems(count: int) -> str:
    return "a problem" if count == 1 else f"{count} problems"
