"""Keep a site joined to its server, and answer its requests."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from flwr.app import Context, Message, RecordDict

from fedsim.hosting.processes import service_folder
from fedsim.io.files import write_atomically
from sites.client.kit import Kit
from sites.node.connection import Connection
from sites.node.exchange import Exchange, LostError, RunEndedError
from sites.node.worker import Workers

_POLL_SECONDS = 1
_log = logging.getLogger("sites")


class Service:
    def __init__(self, kit: Kit, node_config: Mapping[str, str]) -> None:
        self._kit, self._node_config = kit, node_config
        self._connection = Connection(kit)
        self._node_file = kit.state / "node-id"

    def run(self, patience: float) -> NoReturn:
        """The server has `patience` seconds to answer at first, and after that for ever."""
        with service_folder(self._kit.state, f"The site of {self._kit.folder}"):
            with suppress(OSError):  # A kit that was unpacked or copied may be open to all.
                self._kit.key.chmod(0o600)
            with suppress(FileNotFoundError, ValueError):
                self._connection.node = int(self._node_file.read_text("ascii"))
            try:
                self._join(patience)
                workers = Workers()
                while True:
                    try:
                        self._attend(workers)
                    except LostError as error:
                        _log.warning("%s", error)
                    time.sleep(_POLL_SECONDS)
                    self._join(math.inf)
            finally:
                # If we cannot sign off, the file lets the next start do it.
                if self._connection.sign_off():
                    self._node_file.unlink(missing_ok=True)

    def _join(self, patience: float) -> None:
        self._connection.join(patience)
        write_atomically(self._node_file, str(self._connection.node).encode())
        _log.info("Joining %s as '%s'.", self._kit.server, self._kit.site.name)

    def _attend(self, workers: Workers) -> NoReturn:
        exchange = Exchange(self._connection.transfers, self._connection.node)
        with self._connection.present((self._kit.state / "alive").touch):
            while True:
                try:
                    if (request := exchange.receive()) is None:
                        time.sleep(_POLL_SECONDS)
                    else:
                        exchange.send(self._answer(workers, request))
                except RunEndedError:
                    _log.info("The server no longer waits for this answer.")
                    time.sleep(_POLL_SECONDS)

    def _answer(self, workers: Workers, request: Message) -> Message:
        asked = request.metadata

        def wanted() -> bool:
            in_time = time.time() < asked.created_at + asked.ttl
            return in_time and not self._connection.run_has_ended(asked.run_id)

        _log.info("Asked for %r.", asked.message_type[:40])
        node, config = self._connection.node, self._node_config
        context = Context(asked.run_id, node, {**config}, RecordDict(), {})
        if (reply := workers.answer(request, context, wanted)) is None:
            raise RunEndedError
        return reply
