"""Check a whole federation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedsim.config import Settings
from fedsim.errors import InputError
from fedsim.overrides import resolve_settings
from sites.check import across
from sites.check.findings import Findings, Problem
from sites.check.within import check_site
from sites.federation import FILE_NAME, read_federation


def check_federation(
    folder: Path, progress: Callable[[str], object] = str, given: dict[str, Any] | None = None
) -> Findings:
    """Nothing in the data makes this raise. `progress` gets each site's name in turn.

    `given` are settings that overrule the federation's own.
    """
    findings, settings = Findings(), Settings()
    try:
        federation = read_federation(folder)
    except InputError as error:
        return Findings(problems=[Problem("federation", str(error), stops=True)])
    try:
        if federation.settings:  # Resolving them loads the method, and torch with it.
            settings = resolve_settings(federation.settings)
    except InputError as error:
        findings.problems.append(Problem("settings", f"{folder / FILE_NAME}: {error}", stops=True))
    if given:
        settings = resolve_settings(({} if findings.problems else federation.settings) | given)
    for spec in federation.sites:
        progress(spec.name)
        findings.sites.append(check_site(spec, settings))
    across.check_dimensions(findings.sites)
    across.check_duplicates(findings.sites)
    across.check_patients(findings.sites)
    across.check_class_names(findings.sites)
    if settings.schedule == "chronological" and not federation.ordered and federation.sites[1:]:
        across.check_chronology(findings.sites)
    # After any other error the classes may be incomplete.
    if not any(problem.stops for problem in findings.all_problems):
        texts = across.check_classes(findings.sites, settings.task)
        findings.problems += [Problem("classes", text, stops=True) for text in texts]
    return findings
