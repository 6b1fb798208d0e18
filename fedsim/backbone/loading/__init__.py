"""From a checkpoint of timm, transformers or open_clip, or from a plug-in, to a backbone."""

from safetensors import SafetensorError

from fedsim.backbone.base import Backbone
from fedsim.backbone.loading.cnns import cnn_backbone
from fedsim.backbone.loading.files import find_checkpoint
from fedsim.backbone.loading.from_open_clip import from_open_clip
from fedsim.backbone.loading.from_plugin import from_plugin
from fedsim.backbone.loading.from_timm import from_timm
from fedsim.backbone.loading.from_transformers import from_transformers
from fedsim.backbone.loading.vits import vit_backbone
from fedsim.errors import InputError
from fedsim.plugins import is_plugin
from fedsim.settings.sections import BackboneSettings, VolumeSettings

_READERS = {"timm": from_timm, "transformers": from_transformers, "open_clip": from_open_clip}
# timm asserts what it needs of a configuration.
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def load_backbone(settings: BackboneSettings, image_size: int, volume: VolumeSettings) -> Backbone:
    """The pretrained network for square images of `image_size` pixels. No weight may be missing."""
    if is_plugin(settings.name):
        return from_plugin(settings, image_size, volume)
    checkpoint = find_checkpoint(settings.name)
    try:
        built = _READERS[checkpoint.library](checkpoint, image_size, settings.version)
        if hasattr(built.network, "patch_embed"):
            return vit_backbone(checkpoint, built, settings, volume)
        return cnn_backbone(checkpoint, built, settings, image_size)
    except (SafetensorError, *_MISFITS) as error:
        cause = " ".join(str(error).split())[:200]
        advice = (
            " If the model's page passes further arguments to timm.create_model, add them to a "
            'copy of its config.json, under "model_args".'
        )
        raise InputError(
            f"The files of the backbone '{settings.name}' are damaged or do not belong together "
            f"({cause}). Download them again.{advice if checkpoint.library == 'timm' else ''}"
        ) from error
