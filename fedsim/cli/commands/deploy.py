"""`fedsim deploy`: the commands of whoever runs the server."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsim.cli.options import FederationArgument, JsonOption, gather, set_option
from fedsim.errors import InputError
from fedsim.hosting.console import (
    fedsim_command,
    new_table,
    note,
    plain_console,
    print_json,
    print_whole,
    quote,
)
from fedsim.io.names import lies_in

_Folder = Annotated[Path, Argument(metavar="DIR", help="The deployment's folder.")]
_Site = Annotated[str, Argument(metavar="SITE", help="The site's name.")]
_Set = Annotated[list[str] | None, set_option("A setting for every run.")]
_OwnKeys = Annotated[
    bool,
    Option(
        "--own-keys/--make-keys",
        help="Each hospital makes its own key. If you run the sites yourself, have them made here.",
    ),
]


def compose(
    data: FederationArgument,
    to: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("fedsim-compose"),
    assignments: _Set = None,
    whole_folders: Annotated[
        bool,
        Option(
            "--whole-folders",
            help="If a site's files are too many to mount singly, let it see those beside them.",
        ),
    ] = False,
) -> None:
    """Write a Docker Compose project, with one container for each site."""
    from server.deploy.setup.compose import write_project

    options = gather(assignments, data=_outside(data, to))
    views = write_project(options, to, whole_folders=whole_folders)
    for site, view in views.items():
        if view.foreign:
            note(f"Site '{site}' can also read files that are not its own: {view.foreign:,}.")
    print(f"Wrote {to} for {len(views)} sites, and copied no image. Start it with:")
    print(f"  {quote('docker', 'compose', '-f', str(to / 'compose.yaml'), 'up', '--build')}")


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder for the deployment.")],
    address: Annotated[str, Option(metavar="HOST:PORT", help="What the hospitals will dial.")],
    sites: Annotated[
        list[str] | None, Option("--site", metavar="NAME", help="A hospital. Repeatable.")
    ] = None,
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="In place of --site: check a federation, and take its sites and settings.",
        ),
    ] = None,
    assignments: _Set = None,
    own_keys: _OwnKeys = True,
    control_port: Annotated[
        int, Option(min=1, max=65535, metavar="N", help="The SuperLink's port, on loopback.")
    ] = 8000,
) -> None:
    """Write the server's certificates, and a kit for each hospital."""
    from server.deploy.setup.enrolment import initialise
    from server.deploy.setup.plan import Plan

    if bool(sites) == bool(data):
        raise InputError("Name the hospitals either with --site, once for each, or with --data.")
    options = gather(assignments, data=data and _outside(data, folder))
    if data:
        plan = Plan.of_federation(options)
    else:
        plan = Plan.of_names(folder.resolve().name, sites or [], options.values)
    kits = initialise(folder, plan, address, control_port, with_keys=not own_keys)
    for site, kit in kits.items():
        print(f"{site}: {kit}")
    print(_how_to_enrol(folder, "SITE") if own_keys else "Each kit holds its site's private key.")
    if not any(key in plan.settings for key in ("privacy.classes", "privacy.exact_counts")):
        print("""A run will need the list of classes, as in --set 'privacy.classes=["a", "b"]'.""")
    print(f"Start the server with: {fedsim_command('deploy', 'serve', str(folder))}")


def add(
    folder: _Folder,
    site: _Site,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="What 'fedsim site key' printed at the site.")
    ] = None,
    own_keys: _OwnKeys = True,
) -> None:
    """Let a site in, or change its key. A running server follows at once."""
    from server.deploy.setup.deployment import Deployment
    from server.deploy.setup.enrolment import add_site

    if key and not own_keys:
        raise InputError("Give either --key or --make-keys.")
    deployment = Deployment.open(folder)
    if kit := add_site(deployment, site, key, with_key=not own_keys):
        print(f"{site}: {kit}")
    if fingerprint := deployment.read().fingerprint(site):
        print(f"{site} has the key {fingerprint}.")
    else:
        print(_how_to_enrol(folder, site))


def remove(folder: _Folder, site: _Site) -> None:
    """Shut a site out. A running server follows at once."""
    from server.deploy.setup.deployment import Deployment
    from server.deploy.setup.enrolment import remove_site

    remove_site(Deployment.open(folder), site)
    print(f"{site} is shut out. What it has sent stays in the workspace.")


def serve(
    folder: _Folder,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Default: every interface, on the port that sites dial."),
    ] = None,
) -> None:
    """Run the SuperLink, with only its fleet routes open to the network."""
    from fedsim.hosting.processes import log_to_stderr
    from server.deploy.link import service
    from server.deploy.setup.deployment import Deployment

    log_to_stderr("server")
    service.serve(Deployment.open(folder), listen)


def status(folder: _Folder, as_json: JsonOption = False) -> None:
    """Show each site's key, and whether it is connected."""
    from server.deploy.link.control import Control, ControlError
    from server.deploy.setup.deployment import Deployment

    deployment = Deployment.open(folder)
    record = deployment.read()
    try:
        online = {node.site for node in Control.of(deployment).nodes() if node.online}
    except ControlError as error:
        error.add_note("Start it with 'fedsim deploy serve', on this machine.")
        raise
    keys = {site: record.fingerprint(site) for site in record.sites}
    if as_json:
        print_json({"sites": {s: {"connected": s in online, "key": k} for s, k in keys.items()}})
    else:
        rows = ([s, "yes" if s in online else "no", key or "none yet"] for s, key in keys.items())
        print_whole(plain_console(), new_table(["site", "connected", "key"], [], rows))


def _how_to_enrol(folder: Path, site: str) -> str:
    return (
        "Send each kit to its hospital, which makes its key and returns the public half:\n"
        "  fedsim site key KIT > site.pub\n"
        "Enter that with:\n"
        f"  {fedsim_command('deploy', 'add', str(folder), site, '--key', 'site.pub')}"
    )


def _outside(data: Path, output: Path) -> Path:
    """The federation's absolute path, unless the output would land in it."""
    data = data.expanduser().resolve()
    if lies_in(output.expanduser().resolve(), data):
        raise InputError(f"{output} lies in {data}, where it would count as a site. Name another.")
    return data
