"""Ask sites through a Flower `Grid`, and let only well-formed replies through.

A request whose answer is lost is sent again until the deadline. That is safe: a site works from the
state before the step, and only the answer to the latest copy counts.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from pydantic import TypeAdapter, ValidationError

from fedsim import protocol
from fedsim.errors import RunError, first_few
from fedsim.tensors import Shapes, Tensors, check_tensors
from server.errors import AbsentError, failure_error, refusal

HeaderT = TypeVar("HeaderT", bound=protocol.Header)
DescriptionT = TypeVar("DescriptionT", bound=protocol.Description)

_POLL_SECONDS = 0.3
# A request outlives the deadline a little, so that it is the deadline that names a site.
_LEEWAY_SECONDS = 10
_LOST = (
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
)
_CRASHES = 3
_FAILURES: TypeAdapter[protocol.Failure] = TypeAdapter(protocol.Failure | protocol.OverBudget)


class Reply(NamedTuple, Generic[HeaderT]):
    header: HeaderT
    tensors: Tensors
    size: int
    """In bytes."""


class Messenger:
    def __init__(
        self,
        grid: Grid,
        deadline: float,
        note: Callable[[str], None],
        check: Callable[[], None],
        stated: Callable[[str, protocol.Statement], None] = lambda _site, _statement: None,
    ) -> None:
        """A site has `deadline` seconds for each answer. `check` may raise to end a wait.

        `stated` gets what a deployed site's ledger says, with every reply, even a refused one.
        """
        self._stated = stated
        self._grid, self._deadline, self._note, self._check = grid, deadline, note, check
        self._nodes: _Nodes | None = None

    def discover(
        self,
        request: protocol.Opening,
        sites: Sequence[str],
        heard: Callable[[str], None],
        reply_type: type[DescriptionT],
    ) -> dict[str, DescriptionT]:
        """Each site's description of itself. A run begins with this."""
        self._nodes = self._nodes or _Nodes(self._grid, request, reply_type)

        def hear(site: str, said: protocol.Description) -> None:
            if said.site != site:
                raise refusal(site, f"it has the key of '{site}' but says '{said.site}'")
            heard(site)

        replies = self.ask(sites, request, {}, reply_type, {}, hear)
        return {site: reply.header for site, reply in replies.items()}

    def ask(
        self,
        sites: Sequence[str],
        request: protocol.Request,
        tensors: Tensors,
        reply_type: type[HeaderT],
        shapes: Shapes,
        hear: Callable[[str, HeaderT], None] = lambda _site, _header: None,
    ) -> dict[str, Reply[HeaderT]]:
        """The replies in order of site name. `hear` gets each good one as it comes in.

        All the failures are raised at once, at the end.
        """
        replies, failures = {}, []
        for site, message in self._answers(sites, request.kind, _pack(request, tensors)):
            if statement := _statement(site, message):
                self._stated(site, statement)
            reply = _unpack(site, message, reply_type, shapes)
            if isinstance(reply, protocol.Failure):
                failures.append(reply.model_copy(update={"site": site}))
            else:
                hear(site, reply.header)
                replies[site] = reply
        if failures:
            raise failure_error(sorted(failures, key=lambda failure: failure.site))
        if absent := set(sites) - replies.keys():
            raise AbsentError(list(absent))
        return dict(sorted(replies.items()))

    def _answers(
        self, sites: Sequence[str], kind: str, content: RecordDict
    ) -> Iterator[tuple[str, Message]]:
        """One message from each site that answers in time."""
        assert self._nodes is not None, "discover comes first"
        deadline, waiting = time.monotonic() + self._deadline, list(sites)
        sent: dict[str, tuple[Node, str]] = {}
        crashes: Counter[str] = Counter()
        announced: set[str] = set()
        while waiting:
            self._check()
            # Told before pulling, which can take minutes if a site dies in mid-upload.
            last_chance = time.monotonic() > deadline
            online = self._nodes.find(waiting)
            if away := set(waiting) - online.keys() - announced:
                announced |= away
                self._note(f"Waiting for {first_few(sorted(away))} to connect.")
            if due := [s for s, node in online.items() if s not in sent or sent[s][0] != node]:
                ttl = max(deadline - time.monotonic(), 0) + _LEEWAY_SECONDS
                messages = [Message(content, online[site].id, kind, ttl=ttl) for site in due]
                for site, pushed in zip(due, self._grid.push_messages(messages), strict=True):
                    if pushed:  # Else the node has just been unregistered.
                        sent[site] = online[site], pushed
            asked = {pushed: site for site, (_, pushed) in sent.items()}
            for message in self._grid.pull_messages(list(asked)) if asked else ():
                if (sender := asked.pop(message.metadata.reply_to_message_id, None)) is None:
                    continue
                del sent[sender]
                code = message.error.code if message.has_error() else None
                crashed = code == ErrorCode.CLIENT_APP_CRASHED
                crashes[sender] += crashed
                if code not in _LOST and (not crashed or crashes[sender] == _CRASHES):
                    waiting.remove(sender)
                    yield sender, message
            if not waiting or last_chance:
                return
            time.sleep(_POLL_SECONDS)


class Node(NamedTuple):
    id: int
    since: str
    """When it joined. One that has joined anew has lost what it was sent before."""


class _Nodes:
    """Which node speaks for a site, as they come and go: the one whose key bears its name.

    Only on a SuperLink without keys do nodes lack names. Those are asked, and taken at their word.
    """

    def __init__(
        self, grid: Grid, question: protocol.Opening, reply_type: type[protocol.Description]
    ) -> None:
        self._grid, self._question, self._reply_type = grid, question, reply_type
        self._asked: set[Node] = set()
        self._open: dict[str, int] = {}
        self._claims: dict[int, str] = {}

    def find(self, sites: Collection[str]) -> dict[str, Node]:
        """Those of the sites that are connected now."""
        listed = {Node(n.node_id, n.last_activated_at): n.name for n in self._grid.get_nodes()}
        found = {name: node for node, name in listed.items() if name}
        nameless = {node.id: node for node, name in listed.items() if not name}
        if nameless and not found:
            self._identify(nameless.values())
            # The first to claim a name keeps it for as long as it stays.
            for node, site in self._claims.items():
                if node in nameless:
                    found.setdefault(site, nameless[node])
        return {site: found[site] for site in sites if site in found}

    def _identify(self, nodes: Collection[Node]) -> None:
        for node in set(nodes) - self._asked:
            self._asked.add(node)
            question = Message(_pack(self._question, {}), node.id, self._question.kind)
            for sent in self._grid.push_messages([question]):
                self._open[sent] = node.id
        for reply in self._grid.pull_messages(list(self._open)) if self._open else ():
            asked = self._open.pop(reply.metadata.reply_to_message_id, None)
            if asked is not None and (site := _claimed_site(reply, self._reply_type)):
                self._claims[asked] = site


def _pack(request: protocol.Request, tensors: Tensors) -> RecordDict:
    text, arrays = request.model_dump_json(), ArrayRecord(tensors)
    try:
        protocol.checked_size(text, arrays.count_bytes())
    except ValueError as error:
        raise RunError(f"A request cannot be sent: {error}. Choose a smaller model.") from error
    return RecordDict({"header": ConfigRecord({"json": text}), "tensors": arrays})


def _statement(site: str, message: Message) -> protocol.Statement | None:
    records = message.content.config_records.values() if message.has_content() else ()
    text = next((record["ledger"] for record in records if "ledger" in record), None)
    try:
        return None if text is None else protocol.Statement.model_validate_json(str(text))
    except ValidationError as error:
        raise refusal(site, "the totals of its ledger are not valid") from error


def _claimed_site(message: Message, reply_type: type[protocol.Description]) -> str | None:
    try:
        reply = _unpack("", message, reply_type, {})
    except RunError:
        return None
    return reply.site if isinstance(reply, protocol.Failure) else reply.header.site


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
        name = "failure" if "failure" in records.config_records else "header"
        text, arrays = str(records.config_records[name]["json"]), records.array_records["tensors"]
        size = protocol.checked_size(text, arrays.count_bytes())
        if name == "failure":
            return _FAILURES.validate_json(text)
        header = reply_type.model_validate_json(text)
        tensors = dict(arrays.to_torch_state_dict())
        check_tensors(tensors, shapes, masked=protocol.WORDS in shapes)
    except ValidationError as error:
        finding = error.errors()[0]
        where = f"its {finding['loc'][0]}" if finding["loc"] else "its header"
        if finding["type"] == "extra_forbidden":  # Its name is the site's text, of any length.
            where = "its header"
        raise refusal(site, f"{where} is not valid ({finding['msg']})") from error
    except KeyError as error:
        raise refusal(site, "it is empty or incomplete") from error
    except (ValueError, TypeError, EOFError, MemoryError) as error:
        raise refusal(site, error) from error
    return Reply(header, tensors, size)
