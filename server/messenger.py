"""Ask sites through a Flower `Grid`, and let only well-formed replies through."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError

from fedsim import protocol
from fedsim.errors import RunError, first_few
from fedsim.tensors import Shapes, Tensors, check_tensors
from server.errors import failure_error, refusal

HeaderT = TypeVar("HeaderT", bound=protocol.Header)

_POLL_SECONDS = 0.2


class Reply(NamedTuple, Generic[HeaderT]):
    header: HeaderT
    tensors: Tensors
    size: int
    """In bytes."""


class Messenger:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._nodes: dict[str, int] = {}

    def discover(
        self, request: protocol.Describe, sites: Sequence[str], heard: Callable[[str], None]
    ) -> dict[str, protocol.Description]:
        """Ask every node which site it is, as node ids mean nothing."""
        nodes = {
            node.node_id: node.name or f"node {node.node_id}" for node in self._grid.get_nodes()
        }
        described, self._nodes = {}, {}
        for node, reply in self._exchange(nodes, request, {}, protocol.Description, {}):
            site = reply.header.site
            if site in described:
                raise refusal(nodes[node], f"another node is the site '{site}' already")
            described[site], self._nodes[site] = reply.header, node
            heard(site)
        if missing := [site for site in sites if site not in described]:
            raise RunError(f"No node answers for {first_few(missing)}. Start it, then resume.")
        return {site: described[site] for site in sorted(sites)}

    def ask(
        self,
        sites: Sequence[str],
        request: protocol.Request,
        tensors: Tensors,
        reply_type: type[HeaderT],
        shapes: Shapes,
    ) -> dict[str, Reply[HeaderT]]:
        """The replies in order of site name, whatever order they came in."""
        nodes = {self._nodes[site]: site for site in sites}
        replies = self._exchange(nodes, request, tensors, reply_type, shapes)
        by_site = {nodes[node]: reply for node, reply in replies}
        return {site: by_site[site] for site in sorted(sites)}

    def _exchange(
        self,
        nodes: dict[int, str],
        request: protocol.Request,
        tensors: Tensors,
        reply_type: type[HeaderT],
        shapes: Shapes,
    ) -> Iterator[tuple[int, Reply[HeaderT]]]:
        """Yield the good replies, then raise for all the failures at once."""
        header = ConfigRecord({"json": request.model_dump_json()})
        content = RecordDict({"header": header, "tensors": ArrayRecord(tensors)})
        messages = [Message(content, node, request.kind) for node in nodes]
        pending = dict(zip(self._grid.push_messages(messages), nodes, strict=True))
        failures = []
        while pending:
            for message in self._grid.pull_messages(list(pending)):
                node = pending.pop(message.metadata.reply_to_message_id)
                reply = _unpack(nodes[node], message, reply_type, shapes)
                if isinstance(reply, protocol.Failure):
                    failures.append(reply)
                else:
                    yield node, reply
            if pending:
                time.sleep(_POLL_SECONDS)
        if failures:
            raise failure_error(sorted(failures, key=lambda failure: failure.site))


def _unpack(
    site: str, message: Message, reply_type: type[HeaderT], shapes: Shapes
) -> Reply[HeaderT] | protocol.Failure:
    if message.has_error():
        raise RunError(
            f"Site '{site}' did not answer (Flower's error {message.error.code}). "
            "Check its node, then resume."
        )
    records = message.content
    try:
        if "failure" in records.config_records:
            return protocol.Failure.model_validate_json(str(records["failure"]["json"]))
        text = str(records.config_records["header"]["json"])
        header = reply_type.model_validate_json(text)
        arrays = records.array_records["tensors"]
        tensors = dict(arrays.to_torch_state_dict())
        check_tensors(tensors, shapes)
    except ValidationError as error:
        finding = error.errors()[0]
        where = f"its {finding['loc'][0]}" if finding["loc"] else "its header"
        raise refusal(site, f"{where} is not valid ({finding['msg']})") from error
    except KeyError as error:
        raise refusal(site, "it is empty or incomplete") from error
    except (ValueError, TypeError, EOFError) as error:
        raise refusal(site, error) from error
    return Reply(header, tensors, len(text.encode()) + arrays.count_bytes())
