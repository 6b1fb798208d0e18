"""Ask sites for numbers of which the server learns only the sum. It holds only public keys."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedsim import protocol
from fedsim.privacy.curator import Floats
from fedsim.privacy.masking import opened
from fedsim.tensors import Shapes, Tensors
from server.transport.messenger import HeaderT, Messenger, Reply


@dataclass(frozen=True)
class SecureSums:
    messenger: Messenger
    keys: Mapping[str, str]
    """Each site's, from its offer."""
    opening: Callable[[list[str]], None]
    """Hears whose sum is about to be opened. None may be left out until the step is done."""

    def ask(
        self,
        sites: Sequence[str],
        request: protocol.StageRequest,
        tensors: Tensors,
        reply_type: type[HeaderT],
        shapes: Shapes,
    ) -> tuple[dict[str, Reply[HeaderT]], dict[str, Floats]]:
        """The replies, and the sum over the sites of their arrays of these `shapes`, if any."""
        if not (shapes and sites):
            return self.messenger.ask(sites, request, tensors, reply_type, {}), {}
        keys = {site: self.keys[site] for site in sites}
        summing = protocol.Summing(keys=keys, attempt=secrets.token_hex(32))
        length = sum(map(math.prod, shapes.values()))
        request = request.model_copy(update={"summing": summing})
        replies = self.messenger.ask(
            sites, request, tensors, reply_type, {protocol.WORDS: (length,)}
        )
        seeds = self._seeds(request, summing) if summing.hides else {}
        words = (reply.tensors[protocol.WORDS].numpy() for reply in replies.values())
        total = opened(words, (reply.header.seed for reply in seeds.values()), shapes)
        for site, seed in seeds.items():
            replies[site] = replies[site]._replace(size=replies[site].size + seed.size)
        return replies, total

    def _seeds(
        self, asked: protocol.Request, summing: protocol.Summing
    ) -> dict[str, Reply[protocol.Seed]]:
        common = {name: getattr(asked, name) for name in protocol.Request.model_fields}
        request = protocol.Unmask(**common, summing=summing)
        self.opening([*summing.keys])
        return self.messenger.ask([*summing.keys], request, {}, protocol.Seed, {})
