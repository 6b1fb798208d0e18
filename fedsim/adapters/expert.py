"""What steers the top for one site: DK-DDIL's adapter, and by choice two parts of DCRM-ViT.

The synthesiser scales each of the adapter's ranks for each image, by 1 + PSN(e). The attention
bias is one [t, t] matrix for each block. Both lie among the adapter's tensors, so they are
trained, frozen and mixed with it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsim.adapters.modulation import (
    BiasSettings,
    SynthesiserSettings,
    new_synthesiser,
    synthesise,
)
from fedsim.adapters.rank_masked import AdapterBank, AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone import BlockDelta, Frozen
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors, prefixed, section

Mixer = Callable[[Frozen, Tensor], list[BlockDelta]]


class ExpertSettings(Settings):
    adapter: AdapterSettings = AdapterSettings()
    synthesiser: SynthesiserSettings = SynthesiserSettings()
    attention_bias: BiasSettings = BiasSettings()


def new_expert(
    shape: BackboneShape, settings: ExpertSettings, generator: torch.Generator
) -> Tensors:
    """One that changes nothing yet."""
    expert = new_adapter(shape, settings.adapter, generator)
    if settings.synthesiser.enabled:
        gains = expert["scores"].shape
        synthesiser = new_synthesiser(2 * shape.width, gains, settings.synthesiser, generator)
        expert |= prefixed("synthesiser", synthesiser)
    if settings.attention_bias.enabled:
        expert["bias"] = torch.zeros(shape.top_blocks, shape.tokens, shape.tokens)
    return expert


def expert_deltas(expert: Tensors, settings: AdapterSettings, frozen: Frozen) -> list[BlockDelta]:
    deltas = adapter_deltas(expert, settings, _gains(expert, frozen))
    return _biased(deltas, expert["bias"][None]) if "bias" in expert else deltas


def mixer(experts: Sequence[Tensors], settings: AdapterSettings) -> Mixer:
    """A function from images and their weights [n, sites] to the deltas of one mixed pass."""
    bank = AdapterBank(experts, settings)
    biases = [expert["bias"] for expert in experts if "bias" in expert]

    def mix(frozen: Frozen, weights: Tensor) -> list[BlockDelta]:
        gains = [gain for expert in experts if (gain := _gains(expert, frozen)) is not None]
        deltas = bank.mix(weights, torch.stack(gains, dim=1) if gains else None)
        if not biases:
            return deltas
        return _biased(deltas, torch.tensordot(weights, torch.stack(biases), dims=1))

    return mix


def _gains(expert: Tensors, frozen: Frozen) -> Tensor | None:
    synthesiser = section("synthesiser", expert)
    return 1 + synthesise(synthesiser, frozen.final) if synthesiser else None


def _biased(deltas: list[BlockDelta], biases: Tensor) -> list[BlockDelta]:
    return [d._replace(bias=bias) for d, bias in zip(deltas, biases.unbind(1), strict=True)]
