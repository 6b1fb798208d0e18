"""Who trains in which stage of a run, worked out from its record."""

from dataclasses import dataclass
from typing import Self

from fedsim.protocol import Description, Scope
from server.store.tables import Run


@dataclass(frozen=True)
class Plan:
    sites: dict[str, Description]
    """In the schedule's order, without those that stayed away before they had taught."""
    joint: bool
    absent: frozenset[str]
    """Those that are asked nothing more."""
    every: int

    @classmethod
    def of(cls, run: Run) -> Self:
        dropped = {gap.site for gap in run.gaps if not gap.taught}
        return cls(
            sites={
                row.name: Description.model_validate(row.description)
                for row in run.sites
                if row.name not in dropped
            },
            joint=run.settings.get("schedule") == "joint",
            absent=frozenset(gap.site for gap in run.gaps),
            every=run.settings.get("evaluation", {}).get("every", 1),
        )

    @property
    def stages(self) -> range:
        return range(1, 1 + (bool(self.sites) if self.joint else len(self.sites)))

    def joined(self, stage: int) -> list[str]:
        """The sites that have taught by the end of `stage`."""
        return list(self.sites)[: None if self.joint and stage else stage]

    def teachers(self, stage: int) -> list[str]:
        return self.joined(stage)[len(self.joined(stage - 1)) :]

    def scores_all(self, stage: int) -> bool:
        """Otherwise only the stage's own site calibrates and tests."""
        return stage % self.every == 0 or stage in (1, len(self.stages))

    def calibrators(self, stage: int) -> list[str]:
        return self.joined(stage) if self.scores_all(stage) else self.teachers(stage)

    def testers(self, stage: int) -> list[str]:
        return list(self.sites) if self.scores_all(stage) else self.teachers(stage)

    def present(self, sites: list[str]) -> list[str]:
        return [site for site in sites if site not in self.absent]

    def scope(self, stage: int) -> Scope:
        sites = [self.sites[name] for name in self.joined(stage)]
        return Scope(
            sites=[site.site for site in sites],
            groups=[site.group or site.site for site in sites],
            classes=list(dict.fromkeys(label for site in sites for label in site.taught)),
        )

    def title(self, stage: int) -> str:
        if self.joint:
            return "All sites together"
        return f"Stage {stage} of {len(self.stages)}, {self.teachers(stage)[0]}"
