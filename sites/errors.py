"""Why a site cannot answer. These messages may name files, so only a code and a count leave."""

from collections.abc import Sequence

from fedsim.errors import InputError, RunError

_SHOWN = 10


class DataError(InputError):
    """One or more problems in a site's data."""

    def __init__(self, problems: str | Sequence[str], advice: str = "") -> None:
        self.problems = problems = [problems] if isinstance(problems, str) else list(problems)
        lines = self.problems[:_SHOWN]
        if len(problems) > _SHOWN:
            lines.append(
                f"... and {len(problems) - _SHOWN} more problems. `fedsim check` lists all."
            )
        lines += [advice] if advice else []
        super().__init__("\n".join(lines))


class DataChangedError(InputError):
    """The site's data is no longer what the run began with."""


class StateLostError(RunError):
    """What the round before left on the site's disk is gone."""
