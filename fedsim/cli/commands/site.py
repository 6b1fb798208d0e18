"""`fedsim site`: the commands of one hospital."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsim.cli.options import DEVICE
from fedsim.hosting.console import note, print_json

_Kit = Annotated[
    Path, Argument(metavar="KIT", help="The folder that the server's operator sent you.")
]


def serve(
    kit: _Kit,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="This site's images. Default: as in site.toml.")
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Where features are kept. It is patient data.")
    ] = None,
    device: Annotated[str | None, DEVICE] = None,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long to try to join at first.")
    ] = 60,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Test the connection; show what would leave and be spent.")
    ] = False,
) -> None:
    """Join the server, and answer its runs until stopped."""
    from fedsim.hosting.addresses import bypass_proxy_on_loopback
    from fedsim.hosting.processes import log_to_stderr
    from sites.cache.folder import cache_folder, in_use
    from sites.client.kit import Kit

    paths = {"kit": kit, "data": data, "cache": cache}
    config = {name: str(path.expanduser().resolve()) for name, path in paths.items() if path}
    config |= {"device": device} if device else {}
    opened = Kit.open(config)
    bypass_proxy_on_loopback()
    log_to_stderr("sites")
    with in_use(cache_folder(opened.cache)):
        if dry_run:
            from sites.node.rehearsal import rehearse

            rehearse(opened)
        else:
            from sites.node.service import Service

            Service(opened, config).run(wait)


def ledger(
    kit: _Kit,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Only this run.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every value.")] = False,
) -> None:
    """Show everything that this site has sent, and what that spent of its privacy budget."""
    from sites.client.kit import kit_folder
    from sites.node.sent import of_run, print_ledger, read_ledger

    entries = read_ledger(kit := kit_folder(kit), run)
    if as_json:
        print_json([entry.model_dump(mode="json") for entry in of_run(entries, run)])
    else:
        print_ledger(kit, entries, run)


def key(
    kit: _Kit,
    replace: Annotated[bool, Option("--replace", help="Discard the key that is there.")] = False,
) -> None:
    """Print the public half of this site's key, making a key if it has none."""
    from fedsim.hosting import keys
    from sites.client.kit import KEY_NAME, kit_folder

    kit = kit_folder(kit)
    if replace or not (kit / KEY_NAME).exists():
        keys.create_key(kit / KEY_NAME)
        note(f"Made {kit / KEY_NAME}. It never leaves this machine.")
    public = keys.read_private_key(kit / KEY_NAME).public_key()
    note(f"The public half, {keys.key_fingerprint(public)}, is for the server:")
    print(keys.public_line(public))
