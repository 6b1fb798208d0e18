"""Which node speaks for which site, as nodes come and go."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.protocol import Describe


class Node(NamedTuple):
    id: int
    since: str
    """When it joined. One that has joined anew has lost what it was sent before."""


class Nodes:
    """A site is the node whose key is registered under its name.

    Only on a SuperLink without keys do nodes lack names. Those are asked, and taken at their word.
    """

    def __init__(
        self, grid: Grid, question: RecordDict, claim: Callable[[Message], str | None]
    ) -> None:
        self._grid, self._question, self._claim = grid, question, claim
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
            for sent in self._grid.push_messages([Message(self._question, node.id, Describe.kind)]):
                self._open[sent] = node.id
        for reply in self._grid.pull_messages(list(self._open)) if self._open else ():
            asked = self._open.pop(reply.metadata.reply_to_message_id, None)
            if asked is not None and (site := self._claim(reply)):
                self._claims[asked] = site
