"""Keep a deployment's server up: the SuperLink on loopback, and the gateway in front of it.

The SuperLink keeps nothing on disk. Keys come from deployment.toml and runs from the workspace,
so one that has died is simply replaced.
"""

import logging
import secrets
import socket
import time
from contextlib import closing
from subprocess import Popen
from typing import NoReturn

from fedsim.errors import InputError, RunError
from fedsim.hosting.addresses import LOOPBACK, split_address
from fedsim.hosting.processes import service_folder, tethered
from fedsim.io.files import write_atomically
from server.deploy.link.control import Control, ControlError, describe_for_flwr
from server.deploy.link.executor import Executor
from server.deploy.link.gateway import Gateway, open_gateway
from server.deploy.setup import certificates
from server.deploy.setup.deployment import Deployment, Record

_SUPERLINK = "server.deploy.link.superlink:main"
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
        credential = secrets.token_hex(32)
        write_atomically(deployment.credential, credential.encode(), secret=True)
        describe_for_flwr(deployment, control_address, credential)
        with open_gateway(public, deployment.folder, record.control_port, credential) as gateway:
            _log.info("Listening on %s for sites that dial %s.", listen, record.address)
            watch, failed = _Watch(deployment, record, gateway), 0
            arguments = _arguments(deployment, record)
            while failed < _FAILED_STARTS:
                with (
                    tethered(_SUPERLINK, arguments, deployment.state, _GRACE_SECONDS) as superlink,
                    # Closed first: a SuperLink that is stopping waits for open connections.
                    closing(
                        Control(control_address, deployment.authority, deployment.credential)
                    ) as control,
                    closing(Executor(deployment, control_address, credential)) as executor,
                ):
                    failed = 0 if watch.follow(superlink, control, executor) else failed + 1
                _log.warning("The SuperLink has ended.")
    raise RunError("The SuperLink does not start. Its own messages are above.")


class _Watch:
    """Keeps the SuperLink's keys those of deployment.toml, starts its runs, and logs who joins."""

    def __init__(self, deployment: Deployment, record: Record, gateway: Gateway) -> None:
        self._deployment, self._gateway = deployment, gateway
        self._alive = deployment.state / "alive"
        self._keys, self._complaint = record.registered(), ""

    def follow(self, superlink: Popen[bytes], control: Control, executor: Executor) -> bool:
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
                executor.step()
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
        listening = socket.create_server((host, port), family=family)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {address}: {error}. Change {option}.") from error
    # Connections inherit it. Else each of a message's many answers waits 40 ms for its last piece.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listening


def _arguments(deployment: Deployment, record: Record) -> list[object]:
    return [
        *("--host", LOOPBACK, "--port", record.control_port, "--enable-supernode-auth"),
        *("--isolation", "process", "--superexec-auth-secret-file", deployment.credential),
        *("--ssl-ca-certfile", deployment.authority),
        *("--ssl-certfile", deployment.folder / certificates.CERTIFICATE),
        *("--ssl-keyfile", deployment.folder / certificates.KEY),
    ]
