"""Set a deployment up, and let sites in and out. Each site gets a kit: a folder to join with."""

import difflib
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedsim.errors import InputError, suggest
from fedsim.hosting import keys
from fedsim.hosting.addresses import split_address
from fedsim.hosting.sources import deployed, planned
from fedsim.io.files import write_atomically
from fedsim.methods.own import own_method
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.sections import DEFAULT_DELTA, DEFAULT_EPSILON, Settings
from fedsim.text import read_text
from server.deploy.setup import certificates
from server.deploy.setup.deployment import FILE_NAME, Deployment, Record
from server.deploy.setup.plan import Plan, check_name, models_of, slug

_PREFACE = """\
# This site's own configuration. Read it before you join: all that it lists is allowed.
#   subgroups   the columns of your table that a run may score by.
#   [privacy]   the budget for each patient, over all runs together. No run can change it.
#   [site]      path: the images. min_class_size: a class of fewer patients enters no sum.
#   [models]    what a run may name = where this site finds it, on the hub or in a folder.
#   [settings]  what the federation plans to use. No run goes by them.

"""


def initialise(
    folder: Path, plan: Plan, address: str, control_port: int, *, with_keys: bool
) -> dict[str, Path]:
    """Write a new deployment, with the kits in it. Returns each site's kit."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not empty. Name a new folder; to let a site into a deployment that "
            "exists, use 'fedsim deploy add'."
        )
    kits = {site: folder / "kits" / name for site, name in plan.slugs().items()}
    plan = plan.model_copy(update={"models": _without_code(plan.models)})
    create(Deployment(folder), plan, address, control_port, kits, {}, with_keys=with_keys)
    return kits


def create(
    deployment: Deployment,
    plan: Plan,
    address: str,
    control_port: int,
    kits: Mapping[str, Path],
    kit_options: Mapping[str, Any],
    *,
    with_keys: bool,
) -> None:
    """deployment.toml is written last, so a set-up that has one is complete."""
    try:
        port = split_address(address)[1]
    except ValueError as error:
        raise InputError(f"--address: {error}.") from error
    if port == control_port:
        raise InputError(f"Port {port} is for control. Choose another, or move --control-port.")
    about = plan.roster.model_dump(include={"name", "ordered", "synthetic"})
    table = {"format": 1, "address": address, "control_port": control_port}
    record = deployment.validate(about | table | {"settings": plan.settings})
    deployment.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # It is another user's, or on a disk without permissions.
        deployment.folder.chmod(0o700)
    certificates.create_authority(deployment.folder)
    deployment.issue_certificate(record)
    sites, settings = {}, resolve_settings(planned(deployed(record.settings)))
    for site, kit in kits.items():
        _write_kit(kit, deployment, record, settings, plan.specs[site], plan.models, kit_options)
        sites[site] = keys.create_key(kit / "site.key") if with_keys else ""
    deployment.write(record.model_copy(update={"sites": sites}))


def add_site(
    deployment: Deployment, site: str, key_file: Path | None, *, with_key: bool
) -> Path | None:
    """Let a site in, or give it another key. Returns the kit, if the site is new."""
    check_name(site)
    line = _read_public_key(key_file) if key_file else ""
    with deployment.changing() as record:
        if site in record.sites and not line:
            flag = " --replace" if record.sites[site] else ""
            raise InputError(
                f"'{site}' is a site already, and has its kit. To give it a key, run 'fedsim site "
                f"key KIT{flag} > site.pub' on that kit, then this with only --key site.pub."
            )
        awaited = [name for name, key in record.sites.items() if not key]
        if line and site not in record.sites and (meant := _nearest(site, awaited)):
            raise InputError(
                f"There is no site '{site}'. Did you mean '{meant}', which has no key yet? "
                "To let a new site of that name in, add it without --key first."
            )
        deployment.validate(dict(record) | {"sites": record.sites | {site: line}})
        kit = None
        if site not in record.sites:
            kits = deployment.folder / "kits"
            kit = kits / slug(site, [path.name for path in kits.glob("*")])
            settings = resolve_settings(planned(deployed(record.settings)))
            models = _without_code(models_of(settings))
            _write_kit(kit, deployment, record, settings, {"name": site}, models, {})
            line = keys.create_key(kit / "site.key") if with_key else line
        deployment.write(record.model_copy(update={"sites": record.sites | {site: line}}))
    return kit


def remove_site(deployment: Deployment, site: str) -> None:
    with deployment.changing() as record:
        if site not in record.sites:
            hint = suggest(site, record.sites) if record.sites else ""
            raise InputError(f"{deployment.folder / FILE_NAME} has no site '{site}'. {hint}")
        rest = {name: key for name, key in record.sites.items() if name != site}
        deployment.write(record.model_copy(update={"sites": rest}))


def _nearest(site: str, names: list[str]) -> str | None:
    """Also the name that a kit's folder stands for."""
    slugs = {slug(name): name for name in names}
    return next((slugs[s] for s in difflib.get_close_matches(slug(site), slugs, 1, 0.75)), None)


def _without_code(models: Mapping[str, str]) -> dict[str, str]:
    """To list a method's file is to run it, and that is for the hospital to decide."""
    return {name: source for name, source in models.items() if not own_method(name)}


def _read_public_key(path: Path) -> str:
    text = read_text(path.expanduser())
    try:
        return keys.public_line(keys.parse_public_key(text))
    except ValueError as error:
        raise InputError(
            f"{path} cannot be used: {error}. Ask the site for what 'fedsim site key' prints."
        ) from error


def _write_kit(
    kit: Path,
    deployment: Deployment,
    record: Record,
    settings: Settings,
    spec: Mapping[str, Any],
    models: Mapping[str, str],
    options: Mapping[str, Any],
) -> None:
    kit.mkdir(mode=0o700, parents=True, exist_ok=True)
    shutil.copyfile(deployment.authority, kit / certificates.AUTHORITY)
    floor = settings.min_class_size
    table = {
        "format": 1,
        "server": record.address,
        "privacy": {"epsilon": DEFAULT_EPSILON, "delta": DEFAULT_DELTA},
        **options,
        "subgroups": settings.subgroups,
        "site": {"name": spec["name"], "path": "data", "min_class_size": floor, **spec},
        "models": models,
        "settings": record.settings,
    }
    write_atomically(kit / "site.toml", (_PREFACE + tomli_w.dumps(table)).encode())
