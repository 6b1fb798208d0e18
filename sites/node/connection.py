"""How a site joins its server, stays and leaves. These calls carry no data."""

import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    HEARTBEAT_MIN_INTERVAL,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
)
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.errors import FedsimError, InputError, RunError
from fedsim.hosting import keys
from sites.client.kit import Kit

_RETRY_SECONDS = 2
_BEAT_SECONDS = 5
_TRANSFER_SECONDS = 30
_ANSWER_SECONDS = 10
_LAST_ANSWER_SECONDS = 3  # Twice this is within the 10 that Docker allows for stopping.


class UnavailableError(RunError):
    """The server cannot be joined now, but may be later."""


class Connection:
    def __init__(self, kit: Kit) -> None:
        self.node = 0
        """The id that the server last had for this key, if it is known."""
        self._server, self._authority = kit.server, kit.authority
        key = keys.read_private_key(kit.key)
        self._public = key.public_key()
        try:
            trust = ssl.create_default_context(cafile=kit.authority)
            self.transfers, self._fleet, self._brisk_fleet = (
                FleetHttpClient(
                    f"https://{kit.server}",
                    interceptors=[NodeAuthHttpInterceptor(key, self._public)],
                    verify=trust,
                    timeout=seconds,
                )
                for seconds in (_TRANSFER_SECONDS, _ANSWER_SECONDS, _LAST_ANSWER_SECONDS)
            )
        except OSError as error:
            raise InputError(
                f"{kit.authority} is missing, or is no certificate. Copy it from the kit again."
            ) from error
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise InputError("HTTPS_PROXY cannot be used. Give it as http://HOST:PORT.") from error

    def test(self) -> None:
        """Join and leave again."""
        try:
            self.join(0)
        finally:
            self.sign_off()

    def join(self, patience: float) -> None:
        """Try for so many seconds. The server then asks again for whatever it was waiting for.

        A node that was killed or cut off counts as connected for another minute, and its key is
        refused. Only its own successor can know better, and signs it off first.
        """
        deadline, reported = time.monotonic() + patience, ""
        while True:
            self._leave(self._fleet)
            try:
                # A signal interrupts only the main thread, which then waits for the node's id.
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(self._activate).result()
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise
                if reported != str(error):
                    reported = str(error)
                    logging.getLogger("sites").warning("%s Trying again.", error)
            time.sleep(_RETRY_SECONDS)

    @contextmanager
    def present(self, heard: Callable[[], None]) -> Iterator[None]:
        """Tell the server that the node is there, however long its work takes."""
        done = threading.Event()
        beat = SendNodeHeartbeatRequest(
            node=Node(node_id=self.node), heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )

        def keep_beating() -> None:
            while not done.is_set():
                with suppress(httpx.HTTPError, ValueError, OSError):
                    self._fleet.SendNodeHeartbeat(beat)
                    heard()
                done.wait(_BEAT_SECONDS)

        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_LAST_ANSWER_SECONDS)

    def sign_off(self) -> bool:
        """Whether the server is known to count the node as gone. It does not wait long."""
        return self._leave(self._brisk_fleet)

    def run_has_ended(self, flower_run: int) -> bool:
        """False while the server cannot be asked: the run may well be going on."""
        try:
            self._fleet.GetRun(GetRunRequest(node=Node(node_id=self.node), run_id=flower_run))
        except httpx.HTTPStatusError as error:
            return error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
        except (httpx.HTTPError, ValueError):
            pass
        return False

    def _activate(self) -> None:
        request = ActivateNodeRequest(
            public_key=keys.public_pem(self._public), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        try:
            self.node = self._fleet.ActivateNode(request).node_id
        except httpx.HTTPStatusError as error:
            raise self._refusal(error.response) from error
        except (httpx.HTTPError, ValueError) as error:
            raise self._unreachable(error) from error

    def _leave(self, fleet: FleetHttpClient) -> bool:
        try:
            if self.node:
                fleet.DeactivateNode(DeactivateNodeRequest(node_id=self.node))
        except httpx.HTTPStatusError as error:
            return error.response.status_code == httpx.codes.PRECONDITION_FAILED  # Gone already.
        except (httpx.HTTPError, ValueError):
            return False
        return True

    def _refusal(self, response: httpx.Response) -> FedsimError:
        if response.status_code == httpx.codes.PRECONDITION_FAILED:
            return UnavailableError(
                f"{self._server} has a node with this key already. "
                "Stop that one; if it was killed, its place is free after a minute."
            )
        if response.status_code != httpx.codes.UNAUTHORIZED:
            return UnavailableError(
                f"{self._server} answers with HTTP status {response.status_code}. "
                "Ask its operator whether 'fedsim deploy serve' is running."
            )
        with suppress(ValueError):
            there = parsedate_to_datetime(response.headers.get("date", ""))
            ahead = (datetime.now(UTC) - there).total_seconds()
            if not -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE:
                return InputError(
                    f"This machine's clock differs from that of {self._server} by "
                    f"{abs(ahead):.0f} seconds, so its signatures are refused. Set both by NTP."
                )
        return InputError(
            f"{self._server} does not know this site's key, {keys.key_fingerprint(self._public)}. "
            "Send its operator the line that 'fedsim site key' prints."
        )

    def _unreachable(self, error: Exception) -> FedsimError:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return InputError(
                f"{self._server} shows a certificate that {self._authority} does not vouch for. "
                "Check the address and the clock. Behind a proxy that inspects TLS, have this "
                "address exempted."
            )
        return UnavailableError(
            f"Cannot reach {self._server} ({str(error) or type(error).__name__}). "
            "Check the address, the firewall and HTTPS_PROXY, and that the server is running."
        )
