"""Keep a site joined to its server: run its SuperNode, and start it again whenever it ends."""

import logging
import math
import secrets
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from subprocess import Popen
from typing import NoReturn

from flwr.app import Context, Message

from fedsim.files import write_atomically
from fedsim.keys import write_secret
from fedsim.processes import LOOPBACK, free_port, service_folder, tethered
from sites.node.connection import Connection
from sites.node.executor import Executor, TaskDroppedError
from sites.node.kit import Kit
from sites.node.worker import Workers

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 6  # With signing off, within the 10 that Docker allows.
_log = logging.getLogger("sites")


class Service:
    def __init__(self, kit: Kit, node_config: Mapping[str, str]) -> None:
        self._kit, self._node_config = kit, node_config
        self._connection = Connection(kit)
        self._node_file = kit.state / "node-id"
        self._alive = kit.state / "alive"

    def run(self, patience: float) -> NoReturn:
        """The server has `patience` seconds to answer at first, and after that for ever."""
        with service_folder(self._kit.state, f"The site of {self._kit.folder}"):
            node = self._join(patience)
            workers = Workers()
            try:
                while True:
                    self._attend(workers)
                    self._alive.unlink(missing_ok=True)
                    time.sleep(1)
                    node = self._join(math.inf)
            finally:
                # A SuperNode that is stopped as it joins, or is slow to end, does not sign off.
                # If we cannot either, the file lets the next start do it.
                if self._connection.sign_off(node):
                    self._node_file.unlink(missing_ok=True)

    def _join(self, patience: float) -> int:
        earlier = int(self._node_file.read_text("ascii")) if self._node_file.exists() else None
        node = self._connection.wait(patience, earlier)
        write_atomically(self._node_file, str(node).encode())
        _log.info("Joining %s as '%s'.", self._kit.server, self._kit.site.name)
        return node

    def _attend(self, workers: Workers) -> None:
        """Until the SuperNode ends, or has to."""
        kit, port = self._kit, free_port()
        # Without the secret, any user of this machine could take the site's messages.
        secret, secret_file = secrets.token_bytes(32), kit.state / "secret"
        write_secret(secret_file, secret)
        arguments = [
            *("--superlink", kit.server, "--root-certificates", kit.authority),
            *("--auth-supernode-private-key", kit.key, "--host", LOOPBACK, "--port", port),
            *("--isolation", "process", "--superexec-auth-secret-file", secret_file),
        ]
        with (
            tethered("flower-supernode", arguments, kit.state, _GRACE_SECONDS) as supernode,
            closing(Executor(port, secret, self._connection.run_has_ended)) as executor,
        ):
            try:
                while supernode.poll() is None:
                    if executor.step(partial(self._answer, workers, supernode)):
                        self._alive.touch()
                    time.sleep(_POLL_SECONDS)
            except TaskDroppedError as error:
                _log.warning("%s", error)

    def _answer(
        self, workers: Workers, supernode: Popen[bytes], message: Message, context: Context
    ) -> Message | None:
        def wanted() -> bool:
            self._alive.touch()
            return (
                supernode.poll() is None
                and time.time() < message.metadata.created_at + message.metadata.ttl
                and not self._connection.run_has_ended(context.node_id, context.run_id)
            )

        _log.info("Asked for %r.", message.metadata.message_type[:40])
        # Not through the SuperNode's --node-config, which cannot carry every path.
        context.node_config = dict(self._node_config)
        return workers.answer(message, context, wanted)
