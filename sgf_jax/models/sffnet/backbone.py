"""SFFNet's backbone: YOLOv10's, with MDDC as the inner block of each C2f."""

import functools
import pkgutil
from collections.abc import Callable

import flax.linen as nn

from sgf_jax.errors import UserError
from sgf_jax.models.backbones.interface import BACKBONE_LEVELS, FeaturePyramid, Images, PyramidBackbone
from sgf_jax.models.blocks import CIB, PSA, SPPF, Bottleneck, C2f, ConvBNAct, SCDown
from sgf_jax.models.sffnet.mddc import MDDC
from sgf_jax.schema.sffnet import NOMINAL_REPEATS, BackboneConfig


class Backbone(PyramidBackbone):
    """A stem and four stages, each a downsampling layer and a C2f. The last stage ends with SPPF and PSA."""

    config: BackboneConfig

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> FeaturePyramid:
        """Returns the outputs of the four stages, C2 to C5."""
        config = self.config
        x = ConvBNAct(config.get_channel_count(level=1), kernel_size=3, stride=2, name="stem")(images, train=train)
        features = {}
        for level, nominal_repeats in zip(BACKBONE_LEVELS, NOMINAL_REPEATS, strict=True):
            channel_count = config.get_channel_count(level)
            if level <= 3:
                x = ConvBNAct(channel_count, kernel_size=3, stride=2, name=f"down{level}")(x, train=train)
            else:
                x = SCDown(channel_count, name=f"down{level}")(x, train=train)
            stage = C2f(
                channel_count,
                block_count=config.scale_repeats(nominal_repeats),
                create_block=_get_block_factory(config, level),
                name=f"c{level}",
            )
            x = stage(x, train=train)
            features[level] = x
        x = SPPF(name="sppf")(x, train=train)
        features[5] = PSA(name="psa")(x, train=train)
        return features


def _get_block_factory(config: BackboneConfig, level: int) -> Callable[..., nn.Module]:
    """Returns the constructor of the inner block that `config.block` selects for the stage at `level`."""
    if config.block == "mddc":
        return functools.partial(MDDC, config)
    if config.block != "plain":
        return _import_block_class(config.block)
    if level == 5 and config.compact_c5:
        return CIB
    return functools.partial(Bottleneck, residual=True)


def _import_block_class(class_path: str) -> type[nn.Module]:
    """Returns the user's Flax module that `class_path` names as `module:Class`."""
    message = f"model.block is {class_path!r}, but must be mddc, plain, or a Flax module on PYTHONPATH as module:Class"
    try:
        block_class = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{message} ({error}).") from error
    if not (isinstance(block_class, type) and issubclass(block_class, nn.Module)):
        raise UserError(f"{message}.")
    return block_class
