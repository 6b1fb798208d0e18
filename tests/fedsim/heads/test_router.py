import pytest
import torch
from torch.testing import assert_close

from fedsim.heads.router import Router, RouterSettings
from fedsim.statistics.moments import from_reply
from fedsim.training.routing import solve_router
from tests.fedsim.teaching import everything, make_cases

GROUPS = ["medical", "natural", "medical"]


def route(backbone, **settings):
    """Ten new images of each of three sites, through a router made from their sums alone."""
    router = Router(RouterSettings(**settings), backbone.shape)
    sites = [make_cases(backbone, 3 * site, [0] * 70) for site in range(3)]
    sums = [router.measure(cases.subset(torch.arange(10, 70)), 16) for cases in sites]
    tensors = solve_router(router, [from_reply(each, [60]) for each in sums], GROUPS, seed=0)
    held_out = (everything(cases.subset(torch.arange(10))) for cases in sites)
    return [router.route(tensors, backbone, frozen) for frozen in held_out]


@pytest.mark.parametrize("kind", ["discriminant", "learned"])
def test_images_go_to_their_own_site(backbone, kind):
    for site, routed in enumerate(route(backbone, kind=kind)):
        assert routed.sites.argmax(1).tolist() == [site] * 10


@pytest.mark.parametrize("kind", ["discriminant", "learned"])
def test_a_groups_weight_is_shared_out_among_its_sites(backbone, kind):
    for site, routed in enumerate(route(backbone, kind=kind, by="group")):
        assert routed.sites.argmax(1).tolist() == [site] * 10
        assert_close(routed.domains[:, 0], routed.sites[:, 0] + routed.sites[:, 2])
        assert_close(routed.domains[:, 1], routed.sites[:, 1])


def test_the_uniform_router_ignores_the_image(backbone):
    assert_close(route(backbone, kind="uniform")[0].sites, torch.full((10, 3), 1 / 3))
