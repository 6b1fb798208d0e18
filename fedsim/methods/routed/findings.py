"""`routed` for several findings. It answers as for classes, but for each finding by itself.

A site teaches a finding from the cases in which it is known. A site that does not record one has
no say on it, and gets the others' picture of it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedsim.adapters.expert import expert_deltas, mixer
from fedsim.adapters.rank_masked import sparsity_loss
from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.heads.router import Router, RouterSettings
from fedsim.heads.shared import ADAPTED, BlockSettings, Head, HeadSettings
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Predictor,
    Turn,
    grid_tensors,
    label_space,
    moments_by_site,
    places_of,
)
from fedsim.methods.dk_ddil.fused import FusedMethod, FusedSettings
from fedsim.methods.returning import averaged, into_alike, owners_of
from fedsim.methods.routed.answer import BySite, routed_predictor
from fedsim.methods.routed.classes import Routed, with_summed_scatters
from fedsim.protocol import BackboneShape
from fedsim.statistics.moments import Moments, as_reply, check_moments, measure, pool
from fedsim.statistics.sides import hidden_among, solve_sides
from fedsim.tasks.findings.readout import FindingReadout, sides_of
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, snapshot
from fedsim.training.loop import Lesson, Objective, RoundResult, fit
from fedsim.training.optimiser import Batch
from fedsim.training.routing import solve_router

_COUNTS, _CASES = "sides.counts", "sides.cases"
_ROUTER = "router"
_FEWEST_IN_A_DIFFERENCE = 3
"""To ask for more would often cost a rare finding all its cases."""


class RoutedFindingSettings(FusedSettings):
    router: RouterSettings = RouterSettings()
    head: BlockSettings = BlockSettings()

    @property
    def reads_summaries(self) -> bool:
        return True


class _ByFinding(BySite):
    def solved(
        self, contributions: Sequence[Contribution], trusts: Sequence[float]
    ) -> tuple[dict[str, list[Tensors]], Tensor]:
        classes = label_space(contributions)
        counts, solutions = _among(contributions, _COUNTS, classes), {}
        for name in self._head.parts:
            each = enumerate(moments_by_site(contributions, name))
            sites = pool(own.placed(torch.tensor([at]), len(counts)) for at, own in each)
            means = _among(contributions, f"sides.{name}", classes)
            solutions[name] = solve_sides(sites, counts, means, trusts)
        return solutions, torch.zeros(counts.shape[:2])

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class RoutedFindings(FusedMethod[RoutedFindingSettings]):
    """For each of the head's parts a site sends its moments, and under `sides` the means of the
    cases without and with each finding. All have an axis for `sites_in` first."""

    settings_type = RoutedFindingSettings
    tuned_settings: ClassVar[dict[str, Any]] = Routed.tuned_settings

    def __init__(self, settings: RoutedFindingSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router, self._readout = (
            Router(settings.router, shape),
            FindingReadout(settings, shape),
        )
        self._head = Head(HeadSettings(blocks=settings.head.blocks), shape)
        may_lean = settings.fusion.warm_start and not (self.told_site or self.pools)
        self._answer = _ByFinding(self._head, may_lean=may_lean)

    @property
    def styled_blocks(self) -> set[int] | None:
        return {self._router.block, *self._head.blocks}

    def sites_in(self, turn: Turn) -> int:
        return len(turn.scope.sites) if self.pools else 1

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        """Beside the adapter it trains a classifier, which stays at the site."""
        backbone, settings = lesson.backbone, self.settings.adapter
        adapter = section("adapter", lesson.start())
        rows = lesson.state["rows"] if lesson.state else self._first_rows(adapter, lesson)
        parameters = adapter | {"rows": rows.to(backbone.device, copy=True)}
        loss = self._readout.loss(lesson.cases)

        def logits(tensors: Tensors, frozen: Frozen) -> Tensor:
            deltas = expert_deltas(tensors, settings, frozen)
            return self._readout.logits(tensors, backbone, frozen, deltas)

        def losses(tensors: Tensors, batch: Batch[Frozen]) -> Tensors:
            entropy = loss(logits(tensors, batch.inputs), batch.targets)
            sparsity = sparsity_loss(tensors["scores"], settings)
            return {"loss": entropy + sparsity, "cross_entropy": entropy, "sparsity": sparsity}

        def validation_loss(held: Cases) -> float:
            own = self._readout.loss(held)
            totals = held.each(lambda f, truth: own(logits(parameters, f), truth) * len(truth))
            return float(torch.stack([*totals]).sum()) / len(held)

        objective = Objective(parameters, losses, validation_loss, unsent=("rows",))
        trained, figures, state = fit(objective, lesson)
        reply = prefixed("adapter", trained)
        if self.is_last(turn):
            sent = moved(reply, backbone.device)
            reply |= _sums(
                lesson.cases,
                self.sites_in(turn),
                min(self.settings.min_class_size, _FEWEST_IN_A_DIFFERENCE),
                lambda frozen: self.summed_features(backbone, sent, {}, frozen),
            )
        return RoundResult(reply, figures, state | snapshot({"rows": parameters["rows"]}))

    @torch.no_grad()
    def _first_rows(self, adapter: Tensors, lesson: Lesson) -> Tensor:
        """From the mean of the cases without a finding to that of those with it; 0 halfway."""
        backbone, share = lesson.backbone, self.settings.train.patch_share

        def total(frozen: Frozen, truth: Tensor) -> Tensor:
            frozen = backbone.thinned(frozen, share, lesson.generator)
            top = backbone.top(frozen.tokens, expert_deltas(adapter, self.settings.adapter, frozen))
            return torch.einsum("nks,nf->ksf", sides_of(truth), normalize(top))

        counts = sides_of(lesson.cases.labels).sum(0).clamp(min=1)
        means = torch.stack([*lesson.cases.each(total)]).sum(0).cpu() / counts[..., None]
        rows = normalize(means[:, 1] - means[:, 0])
        return torch.cat([rows, -(rows * means.mean(1)).sum(1, keepdim=True)], dim=1)

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        deltas = expert_deltas(section("adapter", sent), self.settings.adapter, frozen)
        own = {_ROUTER: self._router.style(frozen)} | self._head.unadapted(frozen)
        return own | {ADAPTED: normalize(backbone.top(frozen.tokens, deltas))}

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes, sites = super().reply_shapes(turn), self.sites_in(turn)
        if self.is_last(turn):
            sides = (sites, len(turn.classes), 2)
            shapes |= self._router.reply_shapes(_ROUTER, sites) | self._head.reply_shapes(sites)
            shapes |= {f"sides.{name}": (*sides, f) for name, f in self._head.parts.items()}
            shapes |= {_COUNTS: sides, _CASES: (sites,)}
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        for name in (_ROUTER, *self._head.parts):
            check_moments(reply, name)
        if _COUNTS in reply:
            counts = reply[_COUNTS]
            too_many = (counts.sum(2) > reply[_CASES][:, None]).any()
            if too_many or (counts < 0).any():
                raise ValueError("its findings' counts cannot have come from its cases")

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_alike(earlier, new, self.combined)

    def combined(self, old: Contribution, new: Contribution) -> Contribution:
        both, classes = (old, new), sorted({*old.classes, *new.classes})
        counts = _among(both, _COUNTS, classes)
        shares = (counts / counts.sum(0).clamp(min=1))[..., None]
        tensors = averaged(old, new, "adapter") | {_COUNTS: counts.sum(0, keepdim=True)}
        tensors[_CASES] = old.tensors[_CASES] + new.tensors[_CASES]
        for name in (_ROUTER, *self._head.parts):
            _, means, scatter = pool(moments_by_site(both, name))
            tensors |= prefixed(name, {"means": means.float(), "scatter": scatter})
        for key in (f"sides.{name}" for name in self._head.parts):
            tensors[key] = (shares * _among(both, key, classes)).sum(0, keepdim=True)
        sizes, cases = counts.sum(0)[:, 1].long().tolist(), old.cases + new.cases
        return replace(new, classes=classes, counts=sizes, cases=cases, tensors=tensors)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        return with_summed_scatters(contributions, self._head, self._router)

    def candidates(self) -> list[Candidate]:
        return self._answer.candidates()

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        parts = [*_by_site(*contributions)] if self.pools else contributions
        styles, groups = moments_by_site(parts, _ROUTER), [part.group for part in parts]
        tensors = prefixed(_ROUTER, solve_router(self._router, styles, groups, self.settings.seed))
        for index, part in enumerate(parts):
            tensors |= prefixed(f"site.{index}.adapter", section("adapter", part.tensors))
        return tensors | grid_tensors(grid) | owners_of(parts) | self._answer.solve(parts, grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        adapters = [section("adapter", site) for site in numbered("site", tensors)]
        mix = mixer(adapters, self.settings.adapter)
        return routed_predictor(backbone, model.scope, tensors, self._router, mix, self._answer)


@torch.no_grad()
def _sums(cases: Cases, sites: int, fewest: int, features: Callable[[Frozen], Tensors]) -> Tensors:
    at_site, done = one_hot(cases.origins(), sites), 0
    members = at_site[:, :, None, None] * sides_of(cases.labels)[:, None]
    kept = hidden_among(torch.cat([at_site, members.flatten(1)], dim=1), fewest)
    if not kept.any():  # Then only their total may leave.
        kept, members = ~kept, torch.zeros_like(members)
    cases, members = cases.subset(kept.nonzero()[:, 0]), members[kept]
    origins = cases.origins()
    counts, moments, sums = members.sum(0), dict[str, Moments](), dict[str, Tensor]()
    for batch in cases.each(lambda frozen, _: features(frozen)):
        rows = slice(done, done := done + len(batch[_ROUTER]))
        for name, own in moved(batch, torch.device("cpu")).items():
            more = measure(own, origins[rows], sites)
            moments[name] = pool([moments[name], more]) if name in moments else more
            sums[name] = sums.get(name, 0) + torch.einsum("n...,nf->...f", members[rows], own)
    reply = {_COUNTS: counts, _CASES: origins.bincount(minlength=sites).float()}
    for name, own_moments in moments.items():
        reply |= prefixed(name, as_reply(own_moments))
    del sums[_ROUTER]
    return reply | {f"sides.{k}": own / counts.clamp(min=1)[..., None] for k, own in sums.items()}


def _among(parts: Sequence[Contribution], key: str, classes: list[str]) -> Tensor:
    """[parts, classes, ...], with 0 for a finding that a part does not teach."""
    shape = (len(parts), len(classes), *parts[0].tensors[key].shape[2:])
    every = torch.zeros(shape)
    for row, part in zip(every, parts, strict=True):
        row[places_of(part.classes, classes)] = part.tensors[key][0]
    return every


def _by_site(pooled: Contribution) -> Iterator[Contribution]:
    """As if each site had sent the one adapter and its own means, and the first all scatters."""
    for site, cases in enumerate(pooled.tensors[_CASES].long().tolist()):
        tensors = dict(pooled.tensors)
        for name, tensor in pooled.tensors.items():
            if name.endswith(".means") or name.startswith("sides."):
                tensors[name] = tensor[site : site + 1]
            elif name.endswith(".scatter") and site:
                tensors[name] = tensor.new_zeros(())
        yield replace(pooled, group=str(site), cases=cases, tensors=tensors)
