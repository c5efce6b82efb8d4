"""Filtering in the frequency domain."""

import jax.numpy as jnp

from sgf_jax.ops.array_types import FeatureMap
from sgf_jax.ops.backend import get_implementation
from sgf_jax.ops.cpu import spectral as cpu
from sgf_jax.ops.resampling import LazyUpsampledMaps


def scale_spectrum(x: LazyUpsampledMaps, gain: FeatureMap, *, threshold: float) -> FeatureMap:
    """Returns `real(ifft2(X * (|X| >= threshold) * gain))`, where X is the unnormalized `fft2` of each channel of `x`.

    Args:
        x: The feature map, which is transformed in float32.
        gain: A real factor for each frequency, in the layout of `fft2`.
        threshold: The magnitude below which a frequency is removed.
    """
    implementation = get_implementation("spectrum_scaling", reference=_reference_scale_spectrum, cpu=cpu.scale_spectrum)
    return implementation(x, gain, threshold)


def _reference_scale_spectrum(x: LazyUpsampledMaps, gain: FeatureMap, threshold: float) -> FeatureMap:
    spectrum = jnp.fft.fft2(x.materialize(), axes=(1, 2))
    keep_mask = spectrum.real**2 + spectrum.imag**2 >= threshold**2
    return jnp.fft.ifft2(jnp.where(keep_mask, spectrum, 0) * gain, axes=(1, 2)).real
