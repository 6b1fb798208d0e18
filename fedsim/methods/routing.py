"""The router of a method whose every stage leaves one site's `router` moments."""

from collections.abc import Sequence

from fedsim.heads.router import Router
from fedsim.methods.base import Contribution
from fedsim.statistics.moments import Moments, from_reply
from fedsim.tensors import Tensors, prefixed, section


def styles_of(contributions: Sequence[Contribution]) -> list[Moments]:
    return [from_reply(section("router", part.tensors), [part.cases]) for part in contributions]


def solved_router(router: Router, contributions: Sequence[Contribution]) -> Tensors:
    groups = [part.group for part in contributions]
    return prefixed("router", router.solve(styles_of(contributions), groups))
