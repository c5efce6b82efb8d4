"""Spectrum scaling on half of the spectrum, which is computed from the small maps and inverted by `irfft2`."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import insert_fusion_barrier
from sgf_jax.ops.resampling import LazyUpsampledMaps
from sgf_jax.ops.separable import upsample_and_filter


def scale_spectrum(x: LazyUpsampledMaps, gain: FeatureMap, threshold: float) -> FeatureMap:
    """Returns `real(ifft2(X * (|X| >= threshold) * gain))`, where X is the unnormalized `fft2` of each channel of `x`.

    The real part depends only on the even part of the gain, (gain(u, v) + gain(-u, -v)) / 2. With that gain, the scaled
    spectrum is Hermitian, so half of it suffices.
    """
    half_width = x.width // 2 + 1
    half_gain = gain[:, :, :half_width]
    mirrored_gain = _negate_frequencies(gain, axis=2, count=half_width)
    mirrored_gain = _negate_frequencies(mirrored_gain, axis=1, count=x.height)
    even_gain = (half_gain + mirrored_gain) / 2
    real, imaginary = _compute_half_spectrum(x)
    masked_gain = jnp.where(real**2 + imaginary**2 >= threshold**2, even_gain, 0)
    # The FFT runs over the last two axes, so it takes NCHW.
    scaled_real = jnp.moveaxis(insert_fusion_barrier(real * masked_gain), 3, 1)
    scaled_imaginary = jnp.moveaxis(insert_fusion_barrier(imaginary * masked_gain), 3, 1)
    output = jnp.fft.irfft2(lax.complex(scaled_real, scaled_imaginary), s=(x.height, x.width))
    return jnp.moveaxis(output, 1, 3)


def _compute_half_spectrum(x: LazyUpsampledMaps) -> list[Float[Array, "b h half_width c"]]:
    """Returns the real and the imaginary part of `rfft2(x)`, by transforming the interpolation matrices.

    The column matrices must be real, so their real and imaginary parts are two terms, and the rows carry the factor i.
    """

    def build_row_terms(matrix: np.ndarray) -> list[np.ndarray]:
        spectrum = np.fft.fft(matrix, axis=0)
        return [spectrum, spectrum * 1j]

    def build_column_terms(matrix: np.ndarray) -> list[np.ndarray]:
        spectrum = np.fft.rfft(matrix, axis=0)
        return [spectrum.real, spectrum.imag]

    return upsample_and_filter(
        x.maps, x.height, x.width, build_row_terms=build_row_terms, build_column_terms=build_column_terms
    )


def _negate_frequencies(spectrum: FeatureMap, *, axis: int, count: int) -> FeatureMap:
    """Returns `spectrum[-k]` along `axis`, for k in `range(count)`.

    It adds two padded slices, which XLA fuses into one loop. It would not fuse the concatenation in `jnp.roll`.
    """
    length = spectrum.shape[axis]
    zero_frequency = lax.slice_in_dim(spectrum, 0, 1, axis=axis)
    negative_frequencies = jnp.flip(lax.slice_in_dim(spectrum, length - count + 1, length, axis=axis), axis)
    padded_zero_frequency = _pad_axis(zero_frequency, axis, before=0, after=count - 1)
    return padded_zero_frequency + _pad_axis(negative_frequencies, axis, before=1, after=0)


def _pad_axis(x: FeatureMap, axis: int, *, before: int, after: int) -> FeatureMap:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (before, after)
    return jnp.pad(x, padding)
