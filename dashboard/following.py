"""Which run a viewer is shown, as runs come and go."""

from dataclasses import dataclass, field

from dashboard.runs import Runs


@dataclass
class Following:
    """One viewer's memory. The run on the screen is never swapped without a word."""

    known: set[str]
    """The runs that are no news."""
    default: str | None = None
    """What is shown while the address names no run."""
    untrained: set[str] = field(default_factory=set)
    """Those last seen without any result. Such a run is deleted if its input is refused."""
    refused: str | None = None
    """A run that went in that way while it was shown, until the next one starts."""

    def pick(self, runs: Runs, asked: str | None) -> str | None:
        """The run to show, which may not exist. None if there is none yet."""
        wanted = asked or self.default
        if wanted in self.untrained - runs.entries.keys():
            self.refused, self.default, wanted = wanted, None, None
        if self.refused and (news := self.news(runs)):
            self.refused = None
            wanted = wanted or news[0]
        self.untrained = {run for run, entry in runs.entries.items() if not entry.evaluations}
        if wanted is None:
            wanted = runs.default()
        if not self.refused and wanted != asked:
            self.default = wanted
        self.known |= {wanted} if wanted else set()
        return wanted

    def news(self, runs: Runs) -> list[str]:
        """Newest first."""
        return [run for run in runs.entries if run not in self.known]
