"""Take a site's requests from the server and hand over its replies, in Flower's fleet protocol.

It stands in for Flower's SuperNode, which fetches the code that comes with a run, listens on a
port, and drops a message without a word when the network fails. It leans on Flower's internals.

No message is lost unnoticed. Each call is made again until it is answered, and a site that has to
give up joins anew, which tells the server to ask again.
"""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supernode.fleet_http_client import FleetHttpClient

_RequestT = TypeVar("_RequestT")
_ResponseT = TypeVar("_ResponseT")

_RETRY_SECONDS = 1
_WAIT_SECONDS = 0.2
# Less than the server waits for the rest of a reply, so that we never take a dropped one for sent.
_PATIENCE_SECONDS = OBJECT_PUSH_SESSION_TTL_SECONDS - 45


class LostError(Exception):
    """A request or a reply may be lost. The site must join anew."""


class RunEndedError(Exception):
    """The run that a message belongs to is over."""


class Exchange:
    def __init__(self, fleet: FleetHttpClient, node: int) -> None:
        self._fleet, self._node = fleet, Node(node_id=node)

    def receive(self) -> Message | None:
        """The next request, if there is one."""
        offer = _call(self._fleet.PullMessages, fleet_pb2.PullMessagesRequest(node=self._node))
        if not offer.messages_list:
            return None
        metadata, tree = offer.messages_list[0].metadata, offer.message_object_trees[0]
        # The root first: the gateway offers a request again and again until that is asked for.
        names = [part.object_id for part in objects.iterate_object_tree(tree)][::-1]
        parts = {name: self._pull(metadata, name) for name in dict.fromkeys(names)}
        receipt = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=metadata.run_id, message_object_id=tree.object_id
        )
        _call(self._fleet.ConfirmMessageReceived, receipt)
        try:
            message = inflate_object_from_contents(tree.object_id, parts)
        except (KeyError, ValueError, TypeError):
            message = None
        if not isinstance(message, Message):
            raise LostError("The server has sent something that is no request.")
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message

    def send(self, reply: Message) -> None:
        reply.metadata.__dict__["_message_id"] = reply.object_id
        with objects.no_object_id_recompute():
            announcement = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            upload = _call(self._fleet.PushMessages, announcement)
            # After an announcement that arrived twice, the parts may be awaited in a session that
            # we have not heard of. Without a session's id, the server looks for that one.
            missing = set(upload.objects_to_push)
            sessions = [upload.session_id, ""] if missing else [""]
            for name, part in objects.get_all_nested_objects(reply).items():
                if name in missing or not missing:
                    self._push(reply.metadata.run_id, name, part.deflate(), sessions)

    def _pull(self, metadata: message_pb2.Metadata, name: str) -> bytes:
        request = message_pb2.PullObjectRequest(
            node=self._node, run_id=metadata.run_id, object_id=name
        )
        while not (part := _call(self._fleet.PullObject, request)).object_available:
            if not part.object_found or time.time() > metadata.created_at + metadata.ttl:
                raise LostError("A part of a request is missing.")
            time.sleep(_WAIT_SECONDS)
        return part.object_content

    def _push(self, run: int, name: str, content: bytes, sessions: list[str]) -> None:
        """A part that no session takes has arrived before, or is not wanted any more."""
        for session in sessions:
            request = message_pb2.PushObjectRequest(
                node=self._node,
                run_id=run,
                object_id=name,
                object_content=content,
                session_id=session,
            )
            if _call(self._fleet.PushObject, request).stored:
                return


def _call(method: Callable[[_RequestT], _ResponseT], request: _RequestT) -> _ResponseT:
    deadline, warned = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return method(request)
        except httpx.HTTPStatusError as error:
            if (status := error.response.status_code) == httpx.codes.FORBIDDEN:
                raise RunEndedError from error
            raise LostError(f"The server answers with HTTP status {status}.") from error
        except (httpx.HTTPError, ValueError) as error:
            cause = f"The connection to the server has failed ({str(error) or repr(error)})."
            if time.monotonic() > deadline:
                raise LostError(cause) from error
            if not warned:
                logging.getLogger("sites").warning("%s Trying again.", cause)
                warned = True
        time.sleep(_RETRY_SECONDS)
