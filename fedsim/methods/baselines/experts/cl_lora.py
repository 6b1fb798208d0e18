"""CL-LoRA (He et al., 2025): a shared LoRA in the first half of the top, then each stage's own.

Both sit on Q and V. From the second stage on, the shared Down is frozen, and

    L = CE + orthogonality * mean |cos(own scales, each earlier stage's)| + distillation * KD

KD compares the head's answers after the shared half, under this stage's LoRA and the last one's.
Each row of the shared Up takes KD's gradient in proportion to its previous norm. The authors give
KD an optimiser step of its own. Ours adds the two gradients.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedsim.adapters.rank_masked import LowRank
from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.parts import cosine_logits, distilled
from fedsim.methods.baselines.staged import (
    COSINE_SCALE,
    MEANS,
    MOMENTUM,
    Past,
    Scorer,
    Staged,
    recipe,
)
from fedsim.settings.sections import Section, Settings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch

_DOWN, _UP = "adapter.shared.down", "adapter.shared.up"


class DualSettings(Section):
    rank: int = Field(8, ge=1, le=1024)
    orthogonality: float = Field(1e-4, ge=0)
    distillation: float = Field(5.0, ge=0)


class ClLoraSettings(Settings):
    cl_lora: DualSettings = DualSettings()


class ClLora(Staged[ClLoraSettings]):
    """Downs are [blocks, 2, r, d], Ups [blocks, 2, d, r], and scales [blocks, 2]."""

    settings_type, handed_on, for_the_server = ClLoraSettings, ("adapter.shared",), ("readout.",)
    recipe = recipe(0.03, 16, 30, decay=1e-4)

    def begin(self, turn: Turn, past: Past) -> Tensors:
        d, draws = self.shape.width, self.draws(turn, "adapter")
        top, half, r = self.shape.top_blocks, self.shape.top_blocks // 2, self.settings.cl_lora.rank
        down = torch.linalg.qr(torch.randn(top, 2, d, min(r, d), generator=draws)).Q.mT.contiguous()
        up = down.new_zeros(down.mT.shape)
        scales = 0.5 + torch.rand(top - half, 2, generator=draws)
        own = {"adapter.down": down[half:], "adapter.up": up[half:], "adapter.scales": scales}
        if half:
            own |= {_UP: up[:half]} | ({_DOWN: down[:half]} if turn.stage == 1 else {})
        return own | self.cosine_head(turn)

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy, weights = self.cross_entropy(lesson.cases), self.settings.cl_lora
        backbone = lesson.backbone

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            features = self.described(backbone, own, past, batch.inputs)
            loss = task = entropy(cosine_logits(features, own), batch.targets)
            if past.stages:
                earlier = torch.stack(past.each("adapter.scales")).flatten(1)
                alike = cosine(own["adapter.scales"].view(1, -1), earlier).abs().mean()
                loss = loss + weights.orthogonality * alike
            if past.shared:
                loss = loss + weights.distillation * drift(own, batch.inputs.tokens)
            return {"loss": loss, "cross_entropy": task}

        def drift(own: Tensors, tokens: Tensor) -> Tensor:
            def halfway(up: Tensor) -> Tensor:
                return cosine_logits(backbone.top(tokens, _deltas(past.shared[_DOWN], up)), own)

            with torch.no_grad():
                before, norms = (
                    halfway(past.shared[_UP]),
                    past.shared[_UP].norm(dim=3, keepdim=True),
                )
            shares = norms / norms.mean(2, keepdim=True).clamp(min=1e-12)
            fixed = own[_UP].detach()
            return distilled(halfway(fixed + shares * (own[_UP] - fixed)), before)

        return Objective(own, losses, momentum=MOMENTUM)

    def widths(self, turn: Turn) -> int:
        return 1

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        own = past.shared | own
        shared = _deltas(own[_DOWN], own[_UP]) if _UP in own else []
        scaled = own["adapter.up"] * own["adapter.scales"][..., None, None]
        return backbone.top(frozen.tokens, shared + _deltas(own["adapter.down"], scaled))

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        def score(frozen: Frozen) -> tuple[Tensor, None]:
            each = [
                cosine(self.described(backbone, s, past, frozen), s[MEANS]) for s in past.stages
            ]
            return COSINE_SCALE * torch.cat(each, dim=1), None

        return score


def _deltas(downs: Tensor, ups: Tensor) -> list[BlockDelta]:
    """Keys get rows of zeros."""
    return [
        BlockDelta(LowRank(down.flatten(0, 1), torch.block_diag(up[0], up[0][:, :0], up[1])))
        for down, up in zip(downs, ups, strict=True)
    ]
