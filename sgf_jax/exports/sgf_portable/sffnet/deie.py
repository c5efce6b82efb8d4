"""Dual-domain edge information extraction (DEIE), equations 4 to 14."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..blocks import ConvBNAct
from ..ops import box_mean
from ..settings import Settings
from ..spectral import scale_spectrum


class DEIE(nn.Module):
    """A weighted sum of the input, its spatial high-pass features and its sharpened spectrum.

    Each of MDDC's pooled branches has an independent DEIE, on its slice of the channels.

    Args:
        channels: The channel count of all branches together.
        branch_count: The number of pooled branches.
        settings: The switches `spatial`, `frequency` and `edge_strength`, and the constants of `sharpen_spectrum`.
    """

    def __init__(self, channels: int, branch_count: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.uses_edge_strength = settings["frequency"] and settings["edge_strength"]
        if settings["spatial"] or self.uses_edge_strength:
            self.high = ConvBNAct(channels, channels, groups=branch_count, activation=False)
        self.weights = nn.Parameter(torch.ones(count_terms(settings), branch_count))

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        terms = [x]
        if self.settings["spatial"] or self.uses_edge_strength:
            high_pass = self.high(x - box_mean(x)).sigmoid()  # equation 4
        if self.settings["spatial"]:
            terms.append(high_pass)
        if self.settings["frequency"]:
            edge_strength = compute_edge_strength(high_pass) if self.uses_edge_strength else 0 * x
            terms.append(sharpen_spectrum(x, edge_strength, self.settings))
        weighted_terms = apply_term_weights(terms, self.weights)
        return sum(weighted_terms[1:], start=weighted_terms[0])


def count_terms(settings: Settings) -> int:
    """Returns the number of terms that DEIE combines: the input, and one for each enabled domain."""
    return 1 + int(settings["spatial"]) + int(settings["frequency"])


def compute_edge_strength(high_pass: Tensor) -> Tensor:
    """Returns the absolute difference between each value and its 3 x 3 mean, equation 10."""
    return (high_pass - box_mean(high_pass)).abs()


def sharpen_spectrum(x: Tensor, edge_strength: Tensor, settings: Settings) -> Tensor:
    """Returns the frequency branch's output, equations 6 to 13.

    In `settings`, `alpha` is the magnitude threshold (equation 8), `beta` is the weight of the edge strength
    (equation 11) and `gamma` is the sharpening factor (equation 13).
    """
    gain = (1 + settings["beta"] * edge_strength) * settings["gamma"]
    return scale_spectrum(x, gain, threshold=settings["alpha"])


def apply_term_weights(terms: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Returns each term with each branch's channels multiplied by `weights`, of shape (terms, branches)."""
    branch_channels = terms[0].shape[1] // weights.shape[1]
    channel_weights = weights[..., None].expand(-1, -1, branch_channels).flatten(1)
    return [term * term_weights[:, None, None] for term, term_weights in zip(terms, channel_weights, strict=True)]
