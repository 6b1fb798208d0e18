"""Flower's `Grid` inside one process: no daemon, no port, no Ray."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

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
    """A node works when its reply is pulled. Nodes share what they are sent, and only read it."""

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
        for message_id in message_ids:
            message = _delivered(self._waiting.pop(message_id), message_id)
            node = message.metadata.dst_node_id
            yield self._client(
                message, Context(_RUN_ID, node, self._nodes[node][1], RecordDict(), {})
            )

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))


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
