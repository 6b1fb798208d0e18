"""DCRM-ViT's variant with learnable domain tokens, in place of its router and modulation.

Its supplement gives no count of tokens, and does not say how an image gets its domain's. In ours
every image gets them all, and its attention chooses. The adapter is a LoRA, whose rank makes it as
large as `dcrm-vit` for the paper's two domains.
"""

from collections.abc import Sequence

import torch
from pydantic import Field

from fedsim.adapters.modulation import ModulatedSettings, new_modulation
from fedsim.adapters.rank_masked import AdapterSettings
from fedsim.backbone import BlockDelta
from fedsim.methods.base import Contribution, Returns
from fedsim.methods.baselines.lora import Finetune, LoraSection, LoraSettings
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section
from fedsim.tensors import Tensors


class MatchedLora(LoraSection):
    rank: int | None = Field(None, ge=1, le=1024)  # type: ignore[assignment]


class TokenSettings(Section):
    count: int = Field(8, ge=1, le=256)


class DomainTokenSettings(LoraSettings):
    lora: MatchedLora = MatchedLora()
    tokens: TokenSettings = TokenSettings()


class DomainTokens(Finetune[DomainTokenSettings]):
    settings_type, joint = DomainTokenSettings, True

    def __init__(self, settings: DomainTokenSettings, shape: BackboneShape) -> None:
        rank = settings.lora.rank or _matching_rank(shape, settings.tokens.count)
        # As is usual, the scale falls with the rank. Otherwise so wide a LoRA does not learn.
        scale = settings.lora.scale * LoraSection().rank / rank
        lora = settings.lora.model_copy(update={"rank": rank, "scale": scale})
        super().__init__(settings.model_copy(update={"lora": lora}), shape)

    def new_adapter(self) -> Tensors:
        shape = (1, self.settings.tokens.count, self.shape.width)
        tokens = 0.02 * torch.randn(shape, generator=self.generator("tokens"))
        return super().new_adapter() | {"tokens": tokens}

    def deltas(self, tensors: Tensors) -> list[BlockDelta]:
        first, *rest = super().deltas(tensors)
        return [first._replace(prompts=tensors["adapter.tokens"]), *rest]

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        return returns.mean(returns.replies) if returns.replies[1:] else returns.replies[0]


def _matching_rank(shape: BackboneShape, tokens: int) -> int:
    theirs = new_modulation(shape, ModulatedSettings(), 2, torch.Generator())
    numbers = sum(tensor.numel() for tensor in theirs.values()) - tokens * shape.width
    most = AdapterSettings.model_json_schema()["properties"]["max_rank"]["maximum"]
    return int(min(max(1, round(numbers / (8 * shape.top_blocks * shape.width))), most))
