"""ResNet-18 and ResNet-50, with the stride on a bottleneck's 3 x 3 convolution, as in torchvision and timm."""

import functools
from typing import NamedTuple, override

import flax.linen as nn
import numpy as np

from sgf_jax.models.backbones.imagenet import load_resnet_variables
from sgf_jax.models.backbones.interface import BACKBONE_LEVELS, FeaturePyramid, Images, PyramidBackbone
from sgf_jax.models.blocks import ConvBNAct, FeatureMap, OutputFeatureMap
from sgf_jax.models.detection_model import Variables
from sgf_jax.ops.filters import max_pool
from sgf_jax.ops.remat import maybe_remat
from sgf_jax.schema.sgfnet import RESNET_DEPTHS

# The RGB statistics with which the pretrained weights' inputs were normalized.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

_BASE_WIDTH = 64  # the channels of the stem and the first stage; each later stage doubles them
_BOTTLENECK_EXPANSION = 4


class _ConvShape(NamedTuple):
    features: int
    kernel_size: int
    stride: int = 1


class ResNet(PyramidBackbone):
    """A ResNet without its classifier.

    Attributes:
        architecture: `resnet18` or `resnet50`.
        pretrained: Whether BatchNorm's running statistics are ImageNet's, and so stay frozen in training.
    """

    architecture: str
    pretrained: bool

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> FeaturePyramid:
        """Returns the outputs of the four stages, C2 to C5."""
        x = ((images - IMAGENET_MEAN) / IMAGENET_STD).astype(images.dtype)
        stem = ConvBNAct(
            _BASE_WIDTH, kernel_size=7, stride=2, activation=False, pretrained=self.pretrained, name="unit1"
        )
        x = max_pool(nn.relu(stem(x, train=train)), size=3, stride=2)
        features = {}
        for stage_index, level in enumerate(BACKBONE_LEVELS):
            width = _BASE_WIDTH * 2**stage_index
            for block_index in range(RESNET_DEPTHS[self.architecture][stage_index]):
                # The max-pool has already downsampled the first stage's input.
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                block = _Block(
                    conv_shapes=self._get_conv_shapes(width, stride),
                    stride=stride,
                    pretrained=self.pretrained,
                    name=f"layer{stage_index + 1}_{block_index}",
                )
                x = block(x, train=train)
            features[level] = x
        return features

    @override
    @nn.nowrap
    def load_pretrained_variables(self, source: str, abstract_variables: Variables) -> Variables:
        return load_resnet_variables(source, abstract_variables)

    @nn.nowrap
    def _get_conv_shapes(self, width: int, stride: int) -> tuple[_ConvShape, ...]:
        """Returns the convolutions of ResNet-18's basic block, or of ResNet-50's bottleneck block."""
        if self.architecture == "resnet18":
            return (_ConvShape(width, kernel_size=3, stride=stride), _ConvShape(width, kernel_size=3))
        return (
            _ConvShape(width, kernel_size=1),
            _ConvShape(width, kernel_size=3, stride=stride),
            _ConvShape(_BOTTLENECK_EXPANSION * width, kernel_size=1),
        )


class _Block(nn.Module):
    """A residual block, whose shortcut is a 1 x 1 convolution where the block changes its input's shape."""

    conv_shapes: tuple[_ConvShape, ...]
    stride: int
    pretrained: bool

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> OutputFeatureMap:
        create_conv_bn = functools.partial(ConvBNAct, activation=False, pretrained=self.pretrained)
        y = x
        for index, shape in enumerate(self.conv_shapes):
            if index > 0:
                y = nn.relu(y)
            name = f"unit{index + 1}"
            y = create_conv_bn(shape.features, kernel_size=shape.kernel_size, stride=shape.stride, name=name)(
                y, train=train
            )
        shortcut = x
        if y.shape != x.shape:
            shortcut = create_conv_bn(y.shape[-1], stride=self.stride, name="downsample")(x, train=train)
        return nn.relu(shortcut + y)
