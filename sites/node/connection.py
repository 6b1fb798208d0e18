"""A site's own calls to the server, beside those of its SuperNode. They carry no data."""

import logging
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim import keys
from fedsim.errors import FedsimError, InputError, RunError
from sites.node.kit import Kit

_RETRY_SECONDS = 2
_ANSWER_SECONDS = 10
_LAST_ANSWER_SECONDS = 3


class UnavailableError(RunError):
    """The server cannot be joined now, but may be later."""


class Connection:
    def __init__(self, kit: Kit) -> None:
        self._server, self._authority = kit.server, kit.authority
        key = keys.read_private_key(kit.key)
        self._public = key.public_key()
        try:
            trust = ssl.create_default_context(cafile=kit.authority)
            self._fleet, self._brisk_fleet = (
                FleetHttpClient(
                    f"https://{kit.server}",
                    interceptors=[NodeAuthHttpInterceptor(key, self._public)],
                    verify=trust,
                    timeout=seconds,
                )
                for seconds in (_ANSWER_SECONDS, _LAST_ANSWER_SECONDS)
            )
        except OSError as error:
            raise InputError(
                f"{kit.authority} is missing, or is no certificate. Copy it from the kit again."
            ) from error
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise InputError("HTTPS_PROXY cannot be used. Give it as http://HOST:PORT.") from error

    def test(self) -> int:
        """Join and leave again. Returns the id that the server has for this key."""
        # A signal interrupts only the main thread, which then waits until this one has left.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._join_and_leave).result()

    def _join_and_leave(self) -> int:
        request = ActivateNodeRequest(
            public_key=keys.public_pem(self._public), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        try:
            node = self._fleet.ActivateNode(request).node_id
        except httpx.HTTPStatusError as error:
            raise self._refusal(error.response) from error
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        self._leave(node)
        return node

    def wait(self, seconds: float, earlier_node: int | None) -> int:
        """`test` until it passes.

        A node that was killed counts as connected for another minute, and its key is refused.
        Only its own successor can know better, and says so for `earlier_node`.
        """
        deadline, reported = time.monotonic() + seconds, ""
        while True:
            if earlier_node is not None:
                self._leave(earlier_node)
            try:
                return self.test()
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise
                if reported != str(error):
                    reported = str(error)
                    logging.getLogger("sites").warning("%s Trying again.", error)
            time.sleep(_RETRY_SECONDS)

    def sign_off(self, node: int) -> bool:
        """Whether the server is known to count the node as gone. It does not wait long."""
        try:
            self._brisk_fleet.DeactivateNode(DeactivateNodeRequest(node_id=node))
        except httpx.HTTPStatusError as error:
            return error.response.status_code == httpx.codes.PRECONDITION_FAILED  # Gone already.
        except httpx.HTTPError:
            return False
        return True

    def run_has_ended(self, node: int, flower_run: int) -> bool:
        """False while the server cannot be asked: the run may well be going on."""
        try:
            self._fleet.GetRun(GetRunRequest(node=Node(node_id=node), run_id=flower_run))
        except httpx.HTTPStatusError as error:
            return error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
        except httpx.HTTPError:
            pass
        return False

    def _leave(self, node: int) -> None:
        with suppress(httpx.HTTPError):
            self._fleet.DeactivateNode(DeactivateNodeRequest(node_id=node))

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

    def _unreachable(self, error: httpx.HTTPError) -> FedsimError:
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
