"""`routed` under differential privacy, where few parameters can be learnt.

Each site sends its centre, and a linear head on its centred frozen features, both with noise:

    p      = softmax(-distance to each site's centre)
    logits = sum_d p_d * (mean head, in which d's own counts twice)(features - centre_d)

No site starts from another's, so their order does not matter and any can withdraw for nothing.
The adapters are trained afterwards, at home: see `home`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize, one_hot, pad

from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.heads.decoder import shrunk
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Inheritance,
    Method,
    Model,
    Prediction,
    Predictor,
    SettingsT,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.methods.returning import averaged, by_class, into_own, summed
from fedsim.methods.routed.classes import Routed, RoutedSettings
from fedsim.methods.routed.home import HOME, finished_predictor
from fedsim.methods.routed.masks import RoutedMasks, RoutedMaskSettings
from fedsim.privacy.patients import Labelled, Patients
from fedsim.statistics.effects import log_priors
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tensors import Shapes, Tensors, moved, section
from fedsim.training.loop import RoundResult
from fedsim.training.noisy import noisy_centre, noisy_descent

_CENTRE_SHARE = 0.1
_SIZE_POWER = 0.7
"""A site's head counts as its patients to this power."""
_SITES_APART = 0.5
"""The squared distance of a site's true centre from the mean of all, in spreads."""
_SHARPNESS, _UNFAMILIAR = 40.0, 2.0
_HEAVIEST_CLASS, _BACKGROUND_WEIGHT, _CONSTANT = 4.0, 3.0, 0.5


class _Part(NamedTuple):
    vectors: Tensor
    targets: Tensor


def _combined(old: Contribution, new: Contribution) -> Contribution:
    """Each batch has other patients and noise of its own, so their mean has less of it."""
    both, share = summed(old, new), new.cases / (old.cases + new.cases)
    tensors = averaged(old, new, "router") | {"head": by_class(old, new, "head", both.classes)}
    doubts = (part.tensors["router.spread"][1] for part in (old, new))
    tensors["router.spread"][1] = (1 - share) ** 2 * next(doubts) + share**2 * next(doubts)
    return replace(both, tensors=tensors)


class PrivateRouted(Method[SettingsT]):
    """A head is [classes, cells, width + 1], and answers for each cell of each of a case's rows."""

    inherits: ClassVar[Inheritance] = "nothing"
    rounds, adds_up = 1, True
    at_home: ClassVar[type[Method[Any]]]
    """What a site trains on its exact data, with the same settings, to finish the model."""
    _in_memory: ClassVar[bool]
    _most_steps: ClassVar[int]
    _constant: ClassVar[float]
    """An input of this value gives the head a bias."""

    @property
    @abstractmethod
    def _row(self) -> tuple[int, int]:
        """Its cells, and its width."""

    @abstractmethod
    def vectors(self, frozen: Frozen) -> Tensor:
        """[n, rows, width], each of length 1."""

    @abstractmethod
    def _targets(self, targets: Tensor, classes: int) -> Tensor:
        """[n, rows, classes, cells], between 0 and 1."""

    @abstractmethod
    def _residuals(self, turn: Turn) -> Callable[[Tensor, Tensor], Tensor]:
        """From logits and `_targets` to the gradient of each case's loss in those logits."""

    @abstractmethod
    def _answers(self, logits: Tensor, frozen: Frozen) -> Tensor:
        """From logits [n, rows, classes, cells] to those of the task: [n, channels, ...]."""

    def _mixed(self, tensors: Tensors, weights: Tensor) -> Tensor:
        """One head for each row of `weights` [k, sites]. A site has a say on what it teaches."""
        says = normalize(weights[:, :, None] * (tensors["counts"] > 0), p=1, dim=1)
        return torch.einsum("ksc,sc...->kc...", says, tensors["heads"])

    def train(self, *_: object, **__: object) -> RoundResult:
        raise NotImplementedError("it learns only with noise")

    def train_privately(
        self, turn: Turn, backbone: Backbone, patients: Patients[Labelled], received: Tensors
    ) -> Tensors:
        def part(labelled: Labelled) -> _Part:
            frozen, targets = labelled
            return _Part(
                self.vectors(frozen).cpu(), self._targets(targets.cpu(), len(turn.classes))
            )

        parts, residuals = patients.mapped(part, keep=self._in_memory), self._residuals(turn)
        centre = noisy_centre(
            parts, lambda part: part.vectors.mean(1), self._row[1], turn.cases, _CENTRE_SHARE
        )

        def gradient(head: Tensor, part: _Part) -> Tensor:
            inputs = self._inputs(part.vectors, centre.mean).flatten(0, 1)
            logits = (inputs @ head.flatten(0, 1).T).view_as(part.targets)
            errors = residuals(logits, part.targets).view(len(inputs), -1)
            return errors.T @ inputs / len(part.targets)

        shape = self.reply_shapes(turn)["head"]
        head = noisy_descent(
            parts, gradient, shape, turn.cases, 1 - _CENTRE_SHARE, self._most_steps
        )
        spread = torch.tensor([centre.spread, centre.doubt])
        return {"head": head, "router.centre": centre.mean, "router.spread": spread}

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        return {"router.centre": self.vectors(frozen).mean(1)}

    def reply_shapes(self, turn: Turn) -> Shapes:
        cells, width = self._row
        head = (len(turn.classes), cells, width + 1)
        return {"head": head, "router.centre": (width,), "router.spread": (2,)}

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        if (reply["router.spread"] <= 0).any():
            raise ValueError("its spread is not above 0")

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new, _combined)

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        count = contribution.tensors["head"].numel()
        return {"trainable_parameters": count, "active_parameters": count}

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes, (cells, width) = label_space(contributions), self._row
        heads = torch.zeros(len(contributions), len(classes), cells, width + 1)
        counts = torch.zeros(heads.shape[:2])
        for index, part in enumerate(contributions):
            places = places_of(part.classes, classes)
            heads[index, places] = part.tensors["head"]
            counts[index, places] = torch.tensor(part.counts).float()
        sizes = torch.tensor([float(part.cases) for part in contributions])
        centres = torch.stack([part.tensors["router.centre"] for part in contributions])
        spreads, doubts = torch.stack([part.tensors["router.spread"] for part in contributions]).T
        # Noise falls with the square of a site's size. A small site's centre is mostly the others'.
        sureness = normalize(sizes.square(), p=1, dim=0)
        spread = sureness @ spreads
        trust = 1 / (1 + doubts / (_SITES_APART * spread))
        return grid_tensors(grid) | {
            "heads": heads,
            "counts": counts,
            "sizes": sizes,
            "centres": (sureness @ centres).lerp(centres, trust[:, None]),
            "doubts": trust.square() * doubts,
            "spread": spread[None],
            THRESHOLD: torch.tensor([_UNFAMILIAR]),
        }

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        if home := section(HOME, tensors):
            return self._finished(backbone, model, tensors, home)
        sizes, centres = tensors["sizes"], tensors["centres"]
        heads = self._mixed(tensors, sizes**_SIZE_POWER * (1 + torch.eye(len(sizes)).to(sizes)))

        def predict(frozen: Frozen) -> Prediction:
            vectors = self.vectors(frozen)
            squares = (vectors.mean(1, keepdim=True) - centres).square().sum(2)
            sites = (_SHARPNESS * (tensors["doubts"] - squares) / tensors["spread"]).softmax(1)
            each = [self._logits(vectors, *own) for own in zip(centres, heads, strict=True)]
            logits = self._answers(torch.einsum("ns,sn...->n...", sites, torch.stack(each)), frozen)
            probabilities = self._probabilities(logits, sites, tensors)
            return Prediction(probabilities, sites, squares.amin(1) / tensors["spread"])

        return predict

    def borrowed(self, model: Model, site: str, cases: Cases) -> Tensors:
        """Site, at home: the others' head, and its own exact centre to read it from."""
        tensors = model.tensors
        others = tensors["sizes"] * torch.tensor([name != site for name in model.scope.sites])
        batches = cases.batches(self.settings.train.batch_size)
        centre = sum(self.vectors(frozen).mean(1).sum(0).cpu() for frozen, _ in batches)
        return {
            "head": self._mixed(tensors, others[None] ** _SIZE_POWER)[0],
            "known": (others @ tensors["counts"] > 0).float(),
            "centre": torch.as_tensor(centre) / len(cases),
        }

    @abstractmethod
    def _probabilities(self, logits: Tensor, sites: Tensor, tensors: Tensors) -> Tensor:
        """[candidates, n, channels, ...]."""

    def _finished(
        self, backbone: Backbone, model: Model, tensors: Tensors, home: Tensors
    ) -> Predictor:
        def evidence(frozen: Frozen) -> Tensor:
            logits = self._logits(self.vectors(frozen), tensors["centre"], tensors["head"])
            return self._answers(logits, frozen)

        own = self.at_home(self.settings, self.shape)
        return finished_predictor(own, backbone, model.scope, home, evidence, tensors["known"])

    def _inputs(self, vectors: Tensor, centre: Tensor) -> Tensor:
        return pad(normalize(vectors - centre, dim=2), (0, 1), value=self._constant)

    def _logits(self, vectors: Tensor, centre: Tensor, head: Tensor) -> Tensor:
        return torch.einsum("nrf,kcf->nrkc", self._inputs(vectors, centre), head)


class OneRow(PrivateRouted[SettingsT]):
    """A case is one row: the class tokens of the middle, the third quarter and the end."""

    _in_memory, _most_steps = True, 200

    @property
    def _row(self) -> tuple[int, int]:
        return 1, 3 * self.shape.width

    def vectors(self, frozen: Frozen) -> Tensor:
        blocks = [max(1, quarters * self.shape.depth // 4) - 1 for quarters in (2, 3)]
        last = frozen.final[:, None, : self.shape.width]
        tokens = normalize(torch.cat([frozen.summaries[:, blocks], last], dim=1), dim=2)
        return tokens.flatten(1)[:, None] / math.sqrt(3)

    def candidates(self) -> list[Candidate]:
        return [{"temperature": 1.0}]

    def _answers(self, logits: Tensor, frozen: Frozen) -> Tensor:
        return logits[:, 0, :, 0]


class PrivateClasses(OneRow[RoutedSettings]):
    settings_type, at_home = RoutedSettings, Routed
    _constant = 0.0

    def _targets(self, targets: Tensor, classes: int) -> Tensor:
        return one_hot(targets, classes).float()[:, None, :, None]

    def _residuals(self, turn: Turn) -> Callable[[Tensor, Tensor], Tensor]:
        counts = torch.tensor(turn.counts).float()[:, None]
        weights = (counts.mean() / counts).clamp(max=_HEAVIEST_CLASS)
        if not self.settings.train.balance_classes:
            weights = torch.ones_like(weights)
        # What the weights leave of the site's own mix of classes stays out of the head.
        priors = (counts * weights).log()
        return lambda logits, truth: (
            ((logits + priors).softmax(2) - truth) * (truth * weights).sum(2, keepdim=True)
        )

    def _mixed(self, tensors: Tensors, weights: Tensor) -> Tensor:
        # What all of a site's classes have in common is noise, and would tell against the rest.
        heads, taught = tensors["heads"], (tensors["counts"] > 0).float()[:, :, None, None]
        heads = (heads - heads.sum(1, keepdim=True) / taught.sum(1, keepdim=True)) * taught
        return torch.einsum("ks,s...->k...", normalize(weights, p=1), heads)

    def _probabilities(self, logits: Tensor, sites: Tensor, tensors: Tensors) -> Tensor:
        counts = tensors["counts"]
        priors = log_priors(counts) if self.settings.train.balance_classes else counts.log1p()
        return ((logits + sites @ priors) / tensors["grid.temperature"][:, None, None]).softmax(2)


class PrivateMasks(PrivateRouted[RoutedMaskSettings]):
    """A case has a row for each of the trunk's patches, with two cells along each of its sides."""

    settings_type, at_home = RoutedMaskSettings, RoutedMasks
    _in_memory, _most_steps, _constant = False, 24, _CONSTANT

    @property
    def frozen_blocks(self) -> int | None:
        return self.at_home(self.settings, self.shape).frozen_blocks

    @property
    def _row(self) -> tuple[int, int]:
        return 2 ** len(self.shape.grid), self.shape.width

    def vectors(self, frozen: Frozen) -> Tensor:
        tokens, patches = frozen.tokens, math.prod(self.shape.grid) // frozen.tokens.shape[1]
        return normalize(tokens[:, :, -patches:].flatten(1, 2), dim=2)

    def candidates(self) -> list[Candidate]:
        """Structures are weighted up in the loss, and so their logits need taking down."""
        return [{"offset": offset} for offset in (1.0, 0.0, 2.0)]

    def _targets(self, targets: Tensor, classes: int) -> Tensor:
        grid, numbers = self.shape.grid, torch.arange(1, 1 + classes)
        planes = targets[:, None] == numbers.view(-1, *[1] * len(grid))
        cells = shrunk(planes.float(), [2 * side for side in grid])
        cells = cells.view(*cells.shape[:2], *(n for side in grid for n in (side, 2)))
        return cells.permute(self._order).reshape(len(targets), -1, classes, self._row[0])

    def _residuals(self, turn: Turn) -> Callable[[Tensor, Tensor], Tensor]:
        def residuals(logits: Tensor, truth: Tensor) -> Tensor:
            inside, outside = (
                side / side.sum((1, 3), keepdim=True).clamp(min=1) for side in (truth, 1 - truth)
            )
            return _BACKGROUND_WEIGHT * outside * logits.sigmoid() - inside * (-logits).sigmoid()

        return lambda logits, truth: residuals(logits, truth) * math.sqrt(self._row[0])

    def _answers(self, logits: Tensor, frozen: Frozen) -> Tensor:
        grid, (n, _, classes, _) = self.shape.grid, logits.shape
        back = sorted(range(len(self._order)), key=self._order.__getitem__)
        cells = logits.reshape(n, *grid, classes, *[2] * len(grid)).permute(back)
        cells = cells.reshape(n, classes, *(2 * side for side in grid))
        mode = "bilinear" if len(grid) == 2 else "trilinear"
        planes = interpolate(cells, frozen.pixels.shape[2:], mode=mode)
        return torch.cat([torch.zeros_like(planes[:, :1]), planes], dim=1)

    def _probabilities(self, logits: Tensor, sites: Tensor, tensors: Tensors) -> Tensor:
        each = logits.expand(len(tensors["grid.offset"]), *logits.shape).clone()
        each[:, :, 0] = tensors["grid.offset"].view(-1, *[1] * (logits.ndim - 1))
        return each.softmax(2)

    @property
    def _order(self) -> list[int]:
        """From [n, classes, side, 2, side, 2, ...] to [n, *sides, classes, *twos]."""
        end = 2 + 2 * len(self.shape.grid)
        return [0, *range(2, end, 2), 1, *range(3, end, 2)]
