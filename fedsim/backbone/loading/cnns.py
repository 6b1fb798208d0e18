"""Make a backbone of a CNN that has its weights."""

from itertools import pairwise
from typing import Any

import torch
from timm.models.convnext import ConvNeXt
from timm.models.resnet import ResNet
from timm.models.vgg import VGG
from torch import nn

from fedsim.backbone.cnn import CnnBackbone, Layers
from fedsim.backbone.loading.built import Built
from fedsim.backbone.loading.colours import normalisation
from fedsim.backbone.loading.files import Checkpoint, unsupported
from fedsim.errors import InputError
from fedsim.settings.sections import BackboneSettings

_STRIDE = 32


def cnn_backbone(
    checkpoint: Checkpoint, built: Built, settings: BackboneSettings, image_size: int
) -> CnnBackbone:
    if image_size < _STRIDE:
        raise InputError(
            f"image.size is {image_size}, but this backbone shrinks an image {_STRIDE} times. "
            "Use more, such as --set image.size=224."
        )
    colours = normalisation(checkpoint, built.network, built.channels, settings.version)
    layers, maps = _layers(built.network), []
    x = layers.stem(torch.zeros(1, built.channels, image_size, image_size))
    for block in layers.blocks:
        maps.append((x := block(x)).shape[1:])
    if layers.pool(x).shape != x.shape[:2]:
        raise unsupported(settings.name, "its pooling does not give one number for each channel")
    if maps.count(maps[-1]) == 1:  # Its last block shrinks the map, so the adapters follow it.
        layers.blocks.append(nn.Identity())
        maps.append(maps[-1])
    most = maps.count(maps[-1]) - 1
    if (top_blocks := settings.top_blocks or "all") == "all":
        top_blocks = most
    elif top_blocks > most:
        raise InputError(
            f"backbone.top_blocks is {top_blocks}, but only the last {most} of this CNN's blocks "
            "keep the size of its feature map, and can be adapted. Lower it, or give all."
        )
    digest = checkpoint.fingerprint()
    return CnnBackbone(layers, maps, top_blocks, digest, colours, settings.precision)


def _layers(net: Any) -> Layers:
    """A VGG's and CLIP's own heads have another width, so the mean takes their place."""
    mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    if isinstance(net, VGG):
        *parts, last_pool = net.features
        starts = [n for n, part in enumerate(parts) if isinstance(part, nn.Conv2d)]
        blocks: list[nn.Module] = [
            nn.Sequential(*parts[start:end]) for start, end in pairwise([*starts, len(parts)])
        ]
        return Layers(nn.Identity(), blocks, nn.Sequential(last_pool, mean))
    if isinstance(net, ConvNeXt):
        stages: Any = net.stages
        blocks = list(stages[0].blocks)
        for stage in stages[1:]:  # With the block before it, so that all of a stage keep its size.
            blocks[-1:] = [nn.Sequential(blocks[-1], stage.downsample), *stage.blocks]
        stem = nn.Sequential(net.stem, stages[0].downsample)
        return Layers(stem, blocks, nn.Sequential(net.norm_pre, net.head))
    blocks = [*net.layer1, *net.layer2, *net.layer3, *net.layer4]
    children = [*net.children()]
    stem = nn.Sequential(*children[: children.index(net.layer1)])
    return Layers(stem, blocks, net.global_pool if isinstance(net, ResNet) else mean)
