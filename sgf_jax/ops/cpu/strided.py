"""3 x 3 and 7 x 7 convolution at stride 2, whose input gradient needs no dilated convolution."""

import jax
import jax.numpy as jnp
from jax import lax

from sgf_jax.ops.array_types import CONV_DIMENSION_NUMBERS, FeatureMap, Kernel, OutputFeatureMap
from sgf_jax.ops.collectives import mark_device_varying

# A 3 x 3 stem with at most these channel counts does not fill a vector register with one pixel.
_MAX_NARROW_STEM_INPUT_CHANNELS = 4
_MAX_NARROW_STEM_OUTPUT_CHANNELS = 32


def strided_conv2d(x: FeatureMap, kernel: Kernel, stride: int) -> OutputFeatureMap:
    """Returns the convolution of `x` with an ungrouped 3 x 3 or 7 x 7 `kernel`. `stride` must be 2."""
    assert stride == 2
    return _conv2d(x, mark_device_varying(kernel))


@jax.custom_vjp
def _conv2d(x: FeatureMap, kernel: Kernel) -> OutputFeatureMap:
    kernel_size, _, input_channel_count, output_channel_count = kernel.shape
    is_narrow_stem = (
        kernel_size == 3
        and input_channel_count <= _MAX_NARROW_STEM_INPUT_CHANNELS
        and output_channel_count <= _MAX_NARROW_STEM_OUTPUT_CHANNELS
    )
    if is_narrow_stem and x.shape[2] % 4 == 0:
        return _convolve_packed_pixels(x, kernel)
    return _convolve_directly(x, kernel)


def _convolve_directly(x: FeatureMap, kernel: Kernel) -> OutputFeatureMap:
    radius = len(kernel) // 2
    return lax.conv_general_dilated(
        x, kernel, window_strides=(2, 2), padding=[(radius, radius)] * 2, dimension_numbers=CONV_DIMENSION_NUMBERS
    )


def _convolve_packed_pixels(x: FeatureMap, kernel: Kernel) -> OutputFeatureMap:
    """Packs four adjacent input pixels into the channels of one, from which two adjacent output pixels are computed.

    The kernel is zero-padded to eight columns, which are two packed pixels, once for each of the two outputs.
    """
    batch_size, height, width, channel_count = x.shape
    shifted_kernels = [jnp.pad(kernel, ((0, 0), (3 + shift, 2 - shift), (0, 0), (0, 0))) for shift in (0, 2)]
    packed_input = x.reshape(batch_size, height, width // 4, 4 * channel_count)
    packed_kernel = jnp.concatenate(shifted_kernels, axis=-1).reshape(3, 2, 4 * channel_count, -1)
    packed_output = lax.conv_general_dilated(
        packed_input,
        packed_kernel,
        window_strides=(2, 1),
        padding=[(1, 1), (1, 0)],
        dimension_numbers=CONV_DIMENSION_NUMBERS,
    )
    return packed_output.reshape(batch_size, -1, width // 2, kernel.shape[-1])


def _convolve_forward(x: FeatureMap, kernel: Kernel) -> tuple[OutputFeatureMap, tuple[FeatureMap, Kernel]]:
    return _conv2d(x, kernel), (x, kernel)


def _convolve_backward(residuals: tuple[FeatureMap, Kernel], gradient: OutputFeatureMap) -> tuple[FeatureMap, Kernel]:
    x, kernel = residuals
    _, kernel_vjp = jax.vjp(lambda kernel: _convolve_directly(x, kernel), kernel)
    (kernel_gradient,) = kernel_vjp(gradient)
    input_gradient = _compute_padded_input_gradient(gradient, kernel)
    return input_gradient[:, : x.shape[1], : x.shape[2]], kernel_gradient


def _compute_padded_input_gradient(gradient: OutputFeatureMap, kernel: Kernel) -> FeatureMap:
    """Returns the input's gradient, with the height and the width rounded up to even numbers.

    This is the sub-pixel form of a transposed convolution. The four pixels of each 2 x 2 input cell depend on the same
    window of outputs, through the four polyphase components of the kernel. One stride-1 convolution computes all four
    as channels, and a pixel shuffle moves them to their positions.
    """
    batch_size, height, width, channel_count = gradient.shape
    window_size = len(kernel) // 2 + 1
    padded_kernel = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0)))
    # Axes: window row, row phase, window column, column phase, input channel, output channel.
    phases = padded_kernel.reshape(window_size, 2, window_size, 2, -1, channel_count)
    flipped_phases = phases[::-1, :, ::-1]
    cell_kernel = flipped_phases.transpose(0, 2, 5, 1, 3, 4).reshape(window_size, window_size, channel_count, -1)
    cells = lax.conv_general_dilated(
        gradient,
        cell_kernel,
        window_strides=(1, 1),
        padding=[(window_size // 2 - 1, window_size // 2)] * 2,
        dimension_numbers=CONV_DIMENSION_NUMBERS,
    )
    cell_rows = cells.reshape(batch_size, height, width, 2, -1).swapaxes(2, 3)
    return cell_rows.reshape(batch_size, 2 * height, 2 * width, -1)


_conv2d.defvjp(_convolve_forward, _convolve_backward)
