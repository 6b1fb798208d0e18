"""Keep a deployment's server up: the SuperLink on loopback, and the gateway in front of it.

The SuperLink keeps nothing on disk. Keys come from deployment.toml and runs from the workspace,
so one that has died is simply replaced.
"""

import logging
import socket
import time
from contextlib import closing
from subprocess import Popen
from typing import NoReturn

import tomli_w

from fedsim.errors import InputError, RunError
from fedsim.processes import LOOPBACK, service_folder, tethered
from fedsim.wire import split_address
from server.deploy import certificates
from server.deploy.control import Control, ControlError
from server.deploy.deployment import Deployment, Record
from server.deploy.gateway import Gateway, open_gateway

_POLL_SECONDS = 1
_GRACE_SECONDS = 2
_FAILED_STARTS = 3
_log = logging.getLogger("server")


def serve(deployment: Deployment, listen: str | None) -> NoReturn:
    record = deployment.read()
    host, port = split_address(record.address)
    listen = listen or (f"[::]:{port}" if ":" in host else f"0.0.0.0:{port}")
    with service_folder(deployment.state, f"The deployment in {deployment.folder}"):
        control_address = f"{LOOPBACK}:{record.control_port}"
        _listen(control_address, "control_port in deployment.toml").close()
        public = _listen(listen, "--listen")
        deployment.issue_certificate(record)
        _describe_for_flwr(deployment, record)
        with open_gateway(public, deployment.folder, record.control_port) as gateway:
            _log.info("Listening on %s for sites that dial %s.", listen, record.address)
            watch, failed = _Watch(deployment, record, gateway), 0
            while failed < _FAILED_STARTS:
                with (
                    tethered(
                        "flower-superlink",
                        _arguments(deployment, record),
                        deployment.state,
                        _GRACE_SECONDS,
                        FEDSIM_DEPLOYMENT=str(deployment.folder),
                    ) as superlink,
                    # Closed first: a SuperLink that is stopping waits for open connections.
                    closing(Control(control_address, deployment.authority)) as control,
                ):
                    failed = 0 if watch.follow(superlink, control) else failed + 1
                _log.warning("The SuperLink has ended.")
    raise RunError("The SuperLink does not start. Its own messages are above.")


class _Watch:
    """Keeps the SuperLink's keys those of deployment.toml, and logs who comes and goes."""

    def __init__(self, deployment: Deployment, record: Record, gateway: Gateway) -> None:
        self._deployment, self._gateway = deployment, gateway
        self._alive = deployment.state / "alive"
        self._keys, self._complaint = record.registered(), ""

    def follow(self, superlink: Popen[bytes], control: Control) -> bool:
        """Until it ends, or has to. Returns whether it had come up."""
        registered: dict[bytes, str] | None = None
        withdrawn: set[bytes] = set()
        online: set[str] = set()
        while superlink.poll() is None:
            keys = self._current_keys()
            withdrawn |= {key for key, site in (registered or {}).items() if keys.get(key) != site}
            if withdrawn & keys.keys():
                break  # A SuperLink never takes a key for a second time.
            try:
                if keys != registered:
                    control.register_only(keys)
                    self._gateway.admit(registered := keys)
                    _log.info("Ready. Sites with a key: %d.", len(keys))
                before, online = online, {n.site for n in control.nodes() if n.online}
                for site in sorted(before ^ online):
                    _log.info("'%s' has %s.", site, "joined" if site in online else "left")
                self._alive.touch()
            except ControlError:
                pass  # Starting, or about to end.
            time.sleep(_POLL_SECONDS)
        self._gateway.admit(None)
        self._alive.unlink(missing_ok=True)
        return registered is not None

    def _current_keys(self) -> dict[bytes, str]:
        try:
            self._keys, self._complaint = self._deployment.read().registered(), ""
        except InputError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                _log.error("%s Until that is mended, the keys stay as they were.", error)
        return self._keys


def _listen(address: str, option: str) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {address}: {error}. Change {option}.") from error


def _arguments(deployment: Deployment, record: Record) -> list[object]:
    return [
        *("--host", LOOPBACK, "--port", record.control_port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", deployment.authority),
        *("--ssl-certfile", deployment.folder / certificates.CERTIFICATE),
        *("--ssl-keyfile", deployment.folder / certificates.KEY),
    ]


def _describe_for_flwr(deployment: Deployment, record: Record) -> None:
    """With FLWR_HOME at the state folder, Flower's own commands then find this SuperLink."""
    connection = {
        "address": f"{LOOPBACK}:{record.control_port}",
        "root-certificates": str(deployment.authority),
    }
    content = tomli_w.dumps({"superlink": {"default": "fedsim", "fedsim": connection}})
    (deployment.state / "config.toml").write_text(content, encoding="utf-8")
