"""Depthwise convolution with a large kernel, as a product of spectra.

The input and the kernel are transformed by a discrete Fourier transform (DFT) along the rows and then the columns,
multiplied, and transformed back. Each DFT is a small real matrix product. A complex array is stored as its real part
followed by its imaginary part, along axis 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from sgf_jax.ops.array_types import DepthwiseKernel, FeatureMap, Kernel
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.separable import transform_rows

_Spectrum = Float[Array, "b 2*frequencies w c"]


class _DftMatrices(NamedTuple):
    """The transforms along one axis."""

    input: np.ndarray
    kernel: np.ndarray
    inverse: np.ndarray


def spectral_depthwise_conv2d(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """Returns the convolution of `x` with a depthwise `kernel`, at a cost that barely grows with the kernel's size.

    `stride` must be 1. A k x 1 or 1 x k kernel is transformed along its long axis only.
    """
    assert stride == 1
    return _conv2d(x, kernel[:, :, 0])


def _conv2d(x: FeatureMap, kernel: DepthwiseKernel) -> FeatureMap:
    kernel_height, kernel_width, _ = kernel.shape
    if kernel_height == 1:
        return _conv2d(x.swapaxes(1, 2), kernel.swapaxes(0, 1)).swapaxes(1, 2)
    row_dft = _build_dft_matrices(x.shape[1], kernel_height, is_real=True)
    input_spectrum = transform_rows(row_dft.input, x)
    kernel_spectrum = transform_rows(row_dft.kernel, kernel[None])
    if kernel_width == 1:
        output_spectrum = _multiply_spectra(input_spectrum, kernel_spectrum)
    else:
        column_dft = _build_dft_matrices(x.shape[2], kernel_width, is_real=False)
        input_spectrum = transform_rows(column_dft.input, _transpose_spectrum(input_spectrum))
        kernel_spectrum = transform_rows(column_dft.kernel, _transpose_spectrum(kernel_spectrum))
        product = _multiply_spectra(input_spectrum, kernel_spectrum)
        output_spectrum = _transpose_spectrum(transform_rows(column_dft.inverse, product))
    return transform_rows(row_dft.inverse, output_spectrum).astype(x.dtype)


def _build_dft_matrices(pixel_count: int, tap_count: int, *, is_real: bool) -> _DftMatrices:
    """Returns the transforms for an axis on which the input has `pixel_count` pixels and the kernel `tap_count` taps.

    Args:
        pixel_count: The input's length.
        tap_count: The kernel's length.
        is_real: Whether the input, the kernel and the output are real, so that half of the frequencies suffice.
    """
    radius = tap_count // 2
    period = pixel_count + radius  # the shortest at which circular convolution does not wrap around into the output
    frequencies = np.arange(period // 2 + 1 if is_real else period)
    input_dft = np.exp(-2j * np.pi / period * np.outer(frequencies, np.arange(pixel_count)))
    # The kernel is centered, and flipped for cross-correlation.
    kernel_dft = np.exp(-2j * np.pi / period * np.outer(frequencies, radius - np.arange(tap_count)))
    inverse_dft = input_dft.conj().T / period
    if not is_real:
        return _DftMatrices(*(_convert_to_real_matrix(dft) for dft in (input_dft, kernel_dft, inverse_dft)))
    # All frequencies but 0 and the Nyquist frequency also stand for their omitted complex conjugates.
    multiplicities = np.where(2 * frequencies % period > 0, 2, 1)
    return _DftMatrices(
        input=_convert_to_real_matrix(input_dft)[:, :pixel_count],
        kernel=_convert_to_real_matrix(kernel_dft)[:, :tap_count],
        inverse=_convert_to_real_matrix(inverse_dft * multiplicities)[:pixel_count],
    )


def _convert_to_real_matrix(matrix: Complex[np.ndarray, "m n"]) -> Float[np.ndarray, "2*m 2*n"]:
    """Returns the real matrix that has the same effect on a real part stacked above an imaginary part."""
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def _transpose_spectrum(spectrum: _Spectrum) -> Float[Array, "b 2*w frequencies c"]:
    """Swaps the rows and the columns of both the real and the imaginary part."""
    batch_size, stacked_height, width, channel_count = spectrum.shape
    parts = spectrum.reshape(batch_size, 2, stacked_height // 2, width, channel_count)
    return parts.swapaxes(2, 3).reshape(batch_size, 2 * width, -1, channel_count)


def _multiply_spectra(input_spectrum: _Spectrum, kernel_spectrum: Float[Array, "1 2*frequencies w c"]) -> _Spectrum:
    input_real, input_imaginary = jnp.split(input_spectrum, 2, axis=1)
    kernel_real, kernel_imaginary = jnp.split(kernel_spectrum, 2, axis=1)
    # Broadcasting over the batch behind a barrier gives XLA a simpler gradient.
    batched_shape = (len(input_real), *kernel_real.shape[1:])
    kernel_real = insert_fusion_barrier(jnp.broadcast_to(kernel_real, batched_shape))
    kernel_imaginary = insert_fusion_barrier(jnp.broadcast_to(kernel_imaginary, batched_shape))
    real = input_real * kernel_real - input_imaginary * kernel_imaginary
    imaginary = input_real * kernel_imaginary + input_imaginary * kernel_real
    return jnp.concatenate(insert_fusion_barrier([real, imaginary]), axis=1)
