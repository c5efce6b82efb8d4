"""The basic layers (`Conv`, `BatchNorm` and `ConvBNAct`), and the blocks that SFFNet inherits from YOLOv10.

Every module that contains a BatchNorm takes the keyword `train`, which selects the batch's statistics.

Feature maps are NHWC. Every `name=` string is a key in checkpoints and exports, and Flax derives each parameter's
random key from those names, so they must not change.
"""

import inspect
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgf_jax.ops.attention import dot_product_attention
from sgf_jax.ops.convolution import WeightedGroupInputs, conv2d
from sgf_jax.ops.filters import max_pool
from sgf_jax.ops.normalization import TORCH_EPSILON, batch_norm, normalize
from sgf_jax.ops.remat import maybe_remat

FeatureMap = Float[Array, "b h w c"]
OutputFeatureMap = Float[Array, "b h_out w_out c_out"]
Initializer = Callable[..., Array]

BATCH_NORM_MOMENTUM = 0.97  # YOLOv10's, which is 0.03 in PyTorch's convention
# PyTorch's default for convolutions: uniform within 1 / sqrt(fan-in).
UNIFORM_FAN_IN = nn.initializers.variance_scaling(scale=1 / 3, mode="fan_in", distribution="uniform")

# These are YOLOv10's.
_SPPF_POOL_COUNT = 3
_SPPF_POOL_SIZE = 5
_CHANNELS_PER_ATTENTION_HEAD = 64


class Conv(nn.Module):
    """A 2D convolution with float32 parameters, which computes in its input's dtype.

    Each side is zero-padded by half the kernel size, as in PyTorch. At stride 2, that differs from `SAME` padding.

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's height and width, both odd.
        stride: The stride along both axes.
        groups: The number of channel groups. For a depthwise convolution, it is the number of channels.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer, or None for no bias.
    """

    features: int
    kernel_size: tuple[int, int] = (1, 1)
    stride: int = 1
    groups: int = 1
    kernel_init: Initializer = UNIFORM_FAN_IN
    bias_init: Initializer | None = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: FeatureMap | WeightedGroupInputs) -> OutputFeatureMap:
        """Returns `features` channels at 1 / `stride` of the input's resolution."""
        kernel_shape = (*self.kernel_size, x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", self.kernel_init, kernel_shape)
        y = conv2d(x, kernel, stride=self.stride)
        if self.bias_init is None:
            return y
        bias = self.param("bias", self.bias_init, (self.features,))
        return y + bias.astype(y.dtype)


class BatchNorm(nn.Module):
    """Batch normalization across all devices, with an optional fused SiLU.

    With `train`, it normalizes with the batch's statistics and updates the running statistics, so the collection
    `batch_stats` must be mutable. Otherwise it uses the running statistics.

    Attributes:
        activation: Whether to apply SiLU to the result.
        pretrained: Whether the running statistics are frozen. They are then used in training mode too, with the
            epsilon of the ImageNet weights (1e-5 instead of 1e-3).
        scale_init: The initial value of the learned scale.
    """

    activation: bool = False
    pretrained: bool = False
    scale_init: float = 1.0

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns the normalized map, in the dtype of `x`."""
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.constant(self.scale_init), shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        if self.pretrained:
            return normalize(
                x, mean.value, variance.value, scale, bias, activation=self.activation, epsilon=TORCH_EPSILON
            )
        if not train or self.is_initializing():
            return normalize(x, mean.value, variance.value, scale, bias, activation=self.activation)
        y, batch_mean, batch_variance = batch_norm(x, scale, bias, activation=self.activation)
        mean.value = BATCH_NORM_MOMENTUM * mean.value + (1 - BATCH_NORM_MOMENTUM) * batch_mean
        variance.value = BATCH_NORM_MOMENTUM * variance.value + (1 - BATCH_NORM_MOMENTUM) * batch_variance
        return y


class ConvBNAct(nn.Module):
    """A convolution without bias, followed by BatchNorm and SiLU. Build custom blocks for `model.block` from it.

    It takes an NHWC map, and computes in that map's dtype with float32 parameters. Each side is zero-padded by
    `kernel_size // 2`, so stride 1 preserves the height and width.

    With `train`, BatchNorm uses the batch's statistics, which span all devices.

    Its parameters are `conv/kernel`, `norm/scale` and `norm/bias`, and its running statistics are `norm/mean` and
    `norm/var`. Checkpoints store them under the module's name. Pass `name=`, because Flax's automatic names
    (`ConvBNAct_0`, `ConvBNAct_1`, ...) change when a layer is inserted.

    Example:
        ```python
        class Gate(nn.Module):
            @nn.compact
            def __call__(self, x, *, train):
                logits = ConvBNAct(x.shape[-1], kernel_size=3, activation=False, name="gate")(x, train=train)
                return x * nn.sigmoid(logits)
        ```

    Attributes:
        features: The number of output channels.
        kernel_size: The side length of the square kernel, an odd number.
        stride: The stride along both axes. 2 halves the height and width.
        groups: The number of channel groups, which must divide the input and output channels. For a depthwise
            convolution, it is the number of channels.
        activation: Whether to apply SiLU. Without it, the layer ends with BatchNorm.
        pretrained: Whether BatchNorm's running statistics are frozen, as in an ImageNet backbone.
        scale_init: The initial value of BatchNorm's scale. With 0, the initial output is zero, so a residual block
            that ends with this layer starts as the identity.
    """

    features: int
    kernel_size: int = 1
    stride: int = 1
    groups: int = 1
    activation: bool = True
    pretrained: bool = False
    scale_init: float = 1.0

    @nn.compact
    def __call__(self, x: FeatureMap | WeightedGroupInputs, *, train: bool) -> OutputFeatureMap:
        """Returns `features` channels at 1 / `stride` of the input's resolution."""
        conv = Conv(
            self.features,
            kernel_size=(self.kernel_size, self.kernel_size),
            stride=self.stride,
            groups=self.groups,
            bias_init=None,
            name="conv",
        )
        norm = BatchNorm(
            activation=self.activation, pretrained=self.pretrained, scale_init=self.scale_init, name="norm"
        )
        return norm(conv(x), train=train)


def apply_depthwise_conv(
    x: FeatureMap, *, train: bool, name: str, kernel_size: int = 3, stride: int = 1, activation: bool = True
) -> OutputFeatureMap:
    """Returns the output of a depthwise `ConvBNAct`, which becomes the submodule `name` of the calling module."""
    channel_count = x.shape[-1]
    layer = ConvBNAct(
        channel_count, kernel_size=kernel_size, stride=stride, groups=channel_count, activation=activation, name=name
    )
    return layer(x, train=train)


class Bottleneck(nn.Module):
    """Two 3 x 3 convolutions, with an optional residual connection. It is C2f's default inner block."""

    residual: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        y = ConvBNAct(channel_count, kernel_size=3, name="first")(x, train=train)
        y = ConvBNAct(channel_count, kernel_size=3, name="second")(y, train=train)
        return x + y if self.residual else y


class CIB(nn.Module):
    """The compact inverted block: a residual inverted bottleneck that mixes pixels only with depthwise convolutions."""

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        y = apply_depthwise_conv(x, name="first", train=train)
        y = ConvBNAct(2 * channel_count, name="expand")(y, train=train)
        wide_branch = apply_depthwise_conv(y, kernel_size=7, activation=False, name="wide", train=train)
        # This branch can be folded into the 7 x 7 kernel for inference, so `sgf info` does not count it.
        foldable_branch = apply_depthwise_conv(y, activation=False, name="foldable", train=train)
        y = ConvBNAct(channel_count, name="reduce")(nn.silu(wide_branch + foldable_branch), train=train)
        return x + apply_depthwise_conv(y, name="last", train=train)


class C2f(nn.Module):
    """A cross-stage partial block: a chain of inner blocks on half the channels, with all intermediate outputs merged.

    Attributes:
        features: The number of output channels.
        block_count: The number of inner blocks.
        create_block: Takes `name=` and returns an inner block, which must preserve its input's shape. A block without
            BatchNorm need not take `train`.
    """

    features: int
    block_count: int
    create_block: Callable[..., nn.Module] = Bottleneck

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> OutputFeatureMap:
        """Returns `features` channels at the input's resolution."""
        projected = ConvBNAct(self.features, name="split")(x, train=train)
        outputs = [projected]
        y = projected[..., self.features // 2 :]
        for index in range(self.block_count):
            block = self.create_block(name=f"inner{index}")
            takes_train = "train" in inspect.signature(block.__call__).parameters
            y = block(y, train=train) if takes_train else block(y)
            outputs.append(y)
        return ConvBNAct(self.features, name="merge")(jnp.concatenate(outputs, axis=-1), train=train)


class SCDown(nn.Module):
    """Spatial-channel decoupled downsampling: a 1 x 1 convolution, then a depthwise convolution of stride 2."""

    features: int

    @nn.compact
    @maybe_remat
    def __call__(self, x: FeatureMap, *, train: bool) -> OutputFeatureMap:
        """Returns `features` channels at half the input's resolution."""
        y = ConvBNAct(self.features, name="widen")(x, train=train)
        return apply_depthwise_conv(y, stride=2, activation=False, name="shrink", train=train)


class SPPF(nn.Module):
    """Fast spatial pyramid pooling, in which a chain of 5 x 5 max-pools gives windows of 5, 9 and 13 pixels."""

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        y = ConvBNAct(channel_count // 2, name="reduce")(x, train=train)
        outputs = [y]
        for _ in range(_SPPF_POOL_COUNT):
            y = max_pool(y, size=_SPPF_POOL_SIZE)
            outputs.append(y)
        return ConvBNAct(channel_count, name="merge")(jnp.concatenate(outputs, axis=-1), train=train)


class Attention(nn.Module):
    """Multi-head self-attention over all pixels, with a depthwise convolution of the values as positional encoding."""

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        batch_size, height, width, channel_count = x.shape
        # Queries and keys are half as wide as values, so each head needs an even number of channels.
        max_head_count = max(channel_count // _CHANNELS_PER_ATTENTION_HEAD, 1)
        head_count = max(count for count in range(1, max_head_count + 1) if channel_count % (2 * count) == 0)
        key_width = channel_count // head_count // 2

        qkv = ConvBNAct(2 * channel_count, activation=False, name="qkv")(x, train=train)
        qkv = qkv.reshape(batch_size, height * width, head_count, -1)
        query, key, value = jnp.split(qkv, [key_width, 2 * key_width], axis=-1)
        positional_encoding = apply_depthwise_conv(
            value.reshape(x.shape), activation=False, name="position", train=train
        )
        attended = dot_product_attention(query, key, value).reshape(x.shape)
        return ConvBNAct(channel_count, activation=False, name="project")(attended + positional_encoding, train=train)


class PSA(nn.Module):
    """Partial self-attention: a Transformer layer on half the channels."""

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        """Returns a map of the same shape as `x`."""
        channel_count = x.shape[-1]
        bypass, y = jnp.split(ConvBNAct(channel_count, name="split")(x, train=train), 2, axis=-1)
        y += Attention(name="attention")(y, train=train)
        hidden = ConvBNAct(channel_count, name="expand")(y, train=train)
        y += ConvBNAct(channel_count // 2, activation=False, name="reduce")(hidden, train=train)
        return ConvBNAct(channel_count, name="merge")(jnp.concatenate([bypass, y], axis=-1), train=train)
