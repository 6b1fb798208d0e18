"""The `fedsim deploy` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from fedsim.cli.options import JsonOption
from fedsim.errors import InputError

app = Typer(
    help="Run a federation in containers, or across real hospitals.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

FolderArgument = Annotated[Path, Argument(metavar="DIR", help="The deployment's folder.")]
SiteArgument = Annotated[str, Argument(metavar="SITE", help="The site's name.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting for every run. Repeatable."),
]
KeysOption = Annotated[
    bool,
    Option(
        "--own-keys/--make-keys",
        help="Each hospital makes its own key. If you run the sites yourself, have them made here.",
    ),
]


@app.command()
def compose(
    data: Annotated[
        Path, Argument(metavar="DIR", help="A federation: one sub-folder for each site.")
    ],
    to: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("fedsim-compose"),
    assignments: SetOption = None,
) -> None:
    """Write a Docker Compose project, with one container for each site."""
    from server.deploy.setup.compose import write_project
    from server.planning.options import Options
    from server.reporting.wording import quote

    plan = write_project(Options(data=_outside(data, to), values=_settings(assignments)), to)
    print(f"Wrote {to} for {len(plan.specs)} sites. Start it with:")
    print(f"  {quote('docker', 'compose', '-f', str(to / 'compose.yaml'), 'up', '--build')}")


@app.command()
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
    assignments: SetOption = None,
    own_keys: KeysOption = True,
    control_port: Annotated[
        int, Option(min=1, max=65535, metavar="N", help="The SuperLink's port, on loopback.")
    ] = 8000,
) -> None:
    """Write the server's certificates, and a kit for each hospital."""
    from server.deploy.setup.enrolment import initialise
    from server.deploy.setup.plan import Plan
    from server.planning.options import Options
    from server.reporting.wording import fedsim_command

    if bool(sites) == bool(data):
        raise InputError("Name the hospitals either with --site, once for each, or with --data.")
    if data:
        options = Options(data=_outside(data, folder), values=_settings(assignments))
        plan = Plan.of_federation(options)
        plan.check_data(options)
    else:
        plan = Plan.of_names(folder.resolve().name, sites or [], _settings(assignments))
    kits = initialise(folder, plan, address, control_port, with_keys=not own_keys)
    for site, kit in kits.items():
        print(f"{site}: {kit}")
    print(_how_to_enrol(folder, "SITE") if own_keys else "Each kit holds its site's private key.")
    print(f"Start the server with: {fedsim_command('deploy', 'serve', str(folder))}")


@app.command()
def add(
    folder: FolderArgument,
    site: SiteArgument,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="What 'fedsim site key' printed at the site.")
    ] = None,
    own_keys: KeysOption = True,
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


@app.command()
def remove(folder: FolderArgument, site: SiteArgument) -> None:
    """Shut a site out. A running server follows at once."""
    from server.deploy.setup.deployment import Deployment
    from server.deploy.setup.enrolment import remove_site

    remove_site(Deployment.open(folder), site)
    print(f"{site} is shut out. What it has sent stays in the workspace.")


@app.command()
def serve(
    folder: FolderArgument,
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


@app.command()
def status(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Show each site's key, and whether it is connected."""
    from fedsim.hosting.console import new_table, plain_console, print_json, print_whole
    from server.deploy.link.control import Control, ControlError
    from server.deploy.setup.deployment import Deployment

    deployment = Deployment.open(folder)
    record = deployment.read()
    try:
        online = {node.site for node in Control.of(deployment).nodes() if node.online}
    except ControlError as error:
        error.add_note("Start it with 'fedsim deploy serve', on this machine.")
        raise
    sites = {s: {"connected": s in online, "key": record.fingerprint(s)} for s in record.sites}
    if as_json:
        print_json({"sites": sites})
        return
    table = new_table(["site", "connected", "key"], [])
    for site in sites:
        table.add_row(
            site, "yes" if site in online else "no", record.fingerprint(site) or "none yet"
        )
    print_whole(plain_console(), table)


def _how_to_enrol(folder: Path, site: str) -> str:
    from server.reporting.wording import fedsim_command

    return (
        "Send each kit to its hospital, which makes its key and returns the public half:\n"
        "  fedsim site key KIT > site.pub\n"
        "Enter that with:\n"
        f"  {fedsim_command('deploy', 'add', str(folder), site, '--key', 'site.pub')}"
    )


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    from fedsim.methods.own import anchor_method
    from fedsim.settings.files import anchor_backbone, parse_assignment

    values = anchor_backbone(dict(map(parse_assignment, assignments or [])), Path())
    if isinstance(values.get("method"), str):
        values["method"] = anchor_method(values["method"])
    return values


def _outside(data: Path, output: Path) -> Path:
    """The federation's absolute path, unless the output would land in it."""
    data = data.expanduser().resolve()
    if output.expanduser().resolve().is_relative_to(data):
        raise InputError(f"{output} lies in {data}, where it would count as a site. Name another.")
    return data
