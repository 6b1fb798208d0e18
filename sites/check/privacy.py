"""What a run would spend of the sites' privacy budgets, and what they should know beforehand."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fedsim.errors import InputError
from fedsim.settings.sections import DEFAULT_EPSILON, PrivacySettings
from sites.check.findings import Findings
from sites.client.kit import Kit
from sites.gate import Admission, Problem
from sites.privacy import outlook
from sites.privacy.account import Account
from sites.privacy.describing import unlisted
from sites.privacy.policy import Policy


def check_privacy(
    findings: Findings, admission: Admission, run: PrivacySettings, kit: Kit | None, keys: set[str]
) -> None:
    """A kit has its own account. A federation is told what deploying it would mean.

    `keys` are the settings that were given.
    """
    if kit:
        try:
            spending = outlook.spending(kit.account(), run)
        except InputError as error:
            findings.problems.append(Problem("privacy", str(error), stops=True))
            return
        if spending["refused"]:
            findings.problems.append(Problem("privacy", spending["statement"], stops=True))
        if run.guarded and not run.classes:
            findings.problems.append(Problem("privacy", outlook.NO_CLASS_LIST))
            findings.needs.append("--set privacy.classes=[...]")
    else:
        deployed = {"epsilon": DEFAULT_EPSILON, "exact_counts": False}
        unsaid = {name: value for name, value in deployed.items() if f"privacy.{name}" not in keys}
        with TemporaryDirectory() as empty:
            account = Account(Path(empty), Policy())
            spending = outlook.spending_by_default(account, run.model_copy(update=unsaid))
    cautions = outlook.cautions(admission.manifests) if spending["epsilon"] else []
    findings.privacy = spending | {"cautions": cautions}
    if run.epsilon is not None:
        findings.problems += [Problem("privacy", text) for text in cautions]
    for site in findings.sites if run.classes else ():
        manifest = admission.manifests.get(site.spec.name)
        if manifest and (text := unlisted(manifest, run.classes)):
            site.warn("classes", text)
