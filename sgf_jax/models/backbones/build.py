"""The table of SGFNet's backbones.

To add one, subclass `PyramidBackbone` in a new module, add a row to `BACKBONES`, and list the row's name among the
choices of `SGFNetConfig.backbone`, which is validated without importing JAX.
"""

from collections.abc import Callable

from sgf_jax.models.backbones.interface import PyramidBackbone
from sgf_jax.models.backbones.resnet import ResNet
from sgf_jax.models.sffnet.backbone import Backbone
from sgf_jax.schema.sgfnet import SGFNetConfig

# By the value of `model.backbone`: a function from the `model` section and the Flax module name to the backbone.
BACKBONES: dict[str, Callable[[SGFNetConfig, str], PyramidBackbone]] = {
    "resnet18": lambda config, name: ResNet("resnet18", pretrained=bool(config.backbone_weights), name=name),
    "resnet50": lambda config, name: ResNet("resnet50", pretrained=bool(config.backbone_weights), name=name),
    "sffnet": lambda config, name: Backbone(config.sffnet_backbone, name=name),
}


def build_backbone(config: SGFNetConfig, *, name: str) -> PyramidBackbone:
    """Returns the backbone that `config.backbone` selects, as a Flax module called `name`."""
    return BACKBONES[config.backbone](config, name)
