"""Flower's `Grid` inside one process: no daemon, no port, no Ray."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from flwr.app import Context, Message, Metadata, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run

# Private to Flower, but no `Message` can be made without it. Keep it to this module.
from flwr.supercore.task_identity import TaskIdentity

_RUN_ID = _SERVER_NODE = _TASK_ID = 1


def run_locally(server: ServerApp, client: ClientApp, nodes: Mapping[str, UserConfig]) -> None:
    """Run `server` on this thread, against one node for each name and node config."""
    TaskIdentity.run_id, TaskIdentity.task_id = _RUN_ID, _TASK_ID
    TaskIdentity.node_id = _SERVER_NODE
    server(LocalGrid(client, nodes), Context(_RUN_ID, _SERVER_NODE, {}, RecordDict(), {}))


class LocalGrid(Grid):
    """A node works when its reply is pulled. Nodes share what they are sent, and only read it.

    Those whose config names the same `device` work one at a time, and the others side by side.
    """

    def __init__(self, client: ClientApp, nodes: Mapping[str, UserConfig]) -> None:
        self._client = client
        self._nodes = dict(enumerate(nodes.items(), start=_SERVER_NODE + 1))
        self._run = Run.create_empty(_RUN_ID)
        self._waiting: dict[str, Message] = {}
        self._ids = map(str, itertools.count(1))

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._nodes)

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node, name=name) for node, (name, _) in self._nodes.items()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {next(self._ids): message for message in messages}
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        messages = [_delivered(self._waiting.pop(each), each) for each in message_ids]
        devices = [self._config(message).get("device") for message in messages]
        if len({*devices}) > 1:
            return iter(self._side_by_side(messages, devices))
        return map(self._answer, messages)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))

    def _config(self, message: Message) -> UserConfig:
        return self._nodes[message.metadata.dst_node_id][1]

    def _answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        return self._client(
            message, Context(_RUN_ID, node, self._config(message), RecordDict(), {})
        )

    def _side_by_side(
        self, messages: Sequence[Message], devices: Sequence[object]
    ) -> list[Message]:
        """An interruption waits for the work that has begun, and begins no more."""
        threads = {device: ThreadPoolExecutor(1) for device in {*devices}}
        try:
            asked = zip(devices, messages, strict=True)
            replies = [threads[device].submit(self._answer, message) for device, message in asked]
            return [reply.result() for reply in replies]
        finally:
            for wait, thread in itertools.product((False, True), threads.values()):
                thread.shutdown(wait, cancel_futures=True)


def _delivered(message: Message, message_id: str) -> Message:
    sent = message.metadata
    metadata = Metadata(
        run_id=_RUN_ID,
        message_id=message_id,
        src_node_id=_SERVER_NODE,
        dst_node_id=sent.dst_node_id,
        reply_to_message_id="",
        group_id=sent.group_id,
        created_at=sent.created_at,
        ttl=sent.ttl,
        message_type=sent.message_type,
    )
    return Message(content=message.content, metadata=metadata)  # type: ignore[call-overload, no-any-return]
