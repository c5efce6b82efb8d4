"""Filtering in the frequency domain: by FFT, or by matrix products for ONNX."""

import math

import torch
from torch import Tensor

Matrix = list[list[float]]  # built in Python, so that an ONNX file holds it as one constant

_HEADROOM = 16  # divides the spectrum, so that the largest bin times its gain does not overflow float16


def scale_spectrum(x: Tensor, gain: Tensor, threshold: float) -> Tensor:
    """Returns real(ifft2(X * (|X| >= threshold) * gain)), where X is the unnormalized spectrum of each channel.

    `x`, `gain` and the result have the shape (batch, channels, height, width).
    """
    if torch.onnx.is_in_onnx_export():
        return scale_spectrum_by_matmul(x, gain, threshold)
    spectrum = torch.view_as_real(torch.fft.rfft2(x.float()))
    keep_mask = spectrum.square().sum(dim=-1) >= threshold**2
    scaled_spectrum = spectrum * (keep_mask * _symmetrize_gain(gain.float()))[..., None]
    return torch.fft.irfft2(torch.view_as_complex(scaled_spectrum.contiguous()), s=x.shape[2:]).to(x.dtype)


def scale_spectrum_by_matmul(x: Tensor, gain: Tensor, threshold: float) -> Tensor:
    """Returns the same as `scale_spectrum`, with each discrete Fourier transform (DFT) as a real matrix product.

    It does not overflow in float16: the transforms are orthonormal, and values are clamped before they are squared.
    """
    height, width = x.shape[2:]
    half_width = width // 2 + 1
    cos_x, sin_x = _compute_dft_basis(width, frequency_count=half_width)
    dft_y = _compute_complex_dft_matrix(height)

    def create_constant(matrix: Matrix) -> Tensor:
        return torch.tensor(matrix, dtype=x.dtype)

    real = x @ create_constant(_transpose(_scale_rows(cos_x, [1 / _HEADROOM] * half_width)))
    imaginary = x @ create_constant(_transpose(_scale_rows(sin_x, [-1 / _HEADROOM] * half_width)))
    real, imaginary = (create_constant(dft_y) @ torch.cat([real, imaginary], dim=2)).chunk(2, dim=2)

    min_magnitude = threshold / _HEADROOM / math.sqrt(height * width)
    real_ratio = real.clamp(-2 * min_magnitude, 2 * min_magnitude) / min_magnitude
    imaginary_ratio = imaginary.clamp(-2 * min_magnitude, 2 * min_magnitude) / min_magnitude
    keep_mask = real_ratio * real_ratio + imaginary_ratio * imaginary_ratio >= 1
    masked_gain = keep_mask.to(x.dtype) * _symmetrize_gain(gain)
    scaled_spectrum = torch.cat([real * masked_gain, imaginary * masked_gain], dim=2)

    real, imaginary = (create_constant(_transpose(dft_y)) @ scaled_spectrum).chunk(2, dim=2)
    # Except at 0 and at the Nyquist frequency, a column also stands for its complex conjugate in the omitted half.
    multiplicities = [1 if 2 * frequency % width == 0 else 2 for frequency in range(half_width)]
    inverse_scales = [float(multiplicity * _HEADROOM) for multiplicity in multiplicities]
    inverse_cos_x = create_constant(_scale_rows(cos_x, inverse_scales))
    inverse_sin_x = create_constant(_scale_rows(sin_x, inverse_scales))
    return real @ inverse_cos_x - imaginary @ inverse_sin_x


def _symmetrize_gain(gain: Tensor) -> Tensor:
    """Returns the mean of gain(u, v) and gain(-u, -v), for the columns of the half spectrum.

    The real part of the inverse transform depends only on that mean, with which the half spectrum is sufficient.
    """
    width = gain.shape[3]
    mirrored = torch.cat([gain[..., :1], gain[..., width - width // 2 :].flip(3)], dim=3)
    mirrored = torch.cat([mirrored[:, :, :1], mirrored[:, :, 1:].flip(2)], dim=2)
    return (gain[..., : width // 2 + 1] + mirrored) / 2


def _compute_dft_basis(length: int, frequency_count: int) -> tuple[Matrix, Matrix]:
    """Returns the cosines and the sines of the orthonormal DFT, each of shape (frequency_count, length)."""
    cosines = [math.cos(math.tau * index / length) / math.sqrt(length) for index in range(length)]
    sines = [math.sin(math.tau * index / length) / math.sqrt(length) for index in range(length)]
    cos_rows = []
    sin_rows = []
    for frequency in range(frequency_count):
        phases = [frequency * index % length for index in range(length)]
        cos_rows.append([cosines[phase] for phase in phases])
        sin_rows.append([sines[phase] for phase in phases])
    return cos_rows, sin_rows


def _compute_complex_dft_matrix(length: int) -> Matrix:
    """Returns the block matrix [[cos, sin], [-sin, cos]], which transforms real parts stacked on imaginary parts."""
    cos_rows, sin_rows = _compute_dft_basis(length, frequency_count=length)
    negated_sin_rows = _scale_rows(sin_rows, [-1.0] * length)
    real_rows = [cos + sin for cos, sin in zip(cos_rows, sin_rows, strict=True)]
    imaginary_rows = [negated_sin + cos for negated_sin, cos in zip(negated_sin_rows, cos_rows, strict=True)]
    return real_rows + imaginary_rows


def _scale_rows(matrix: Matrix, scales: list[float]) -> Matrix:
    return [[value * scale for value in row] for row, scale in zip(matrix, scales, strict=True)]


def _transpose(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]
