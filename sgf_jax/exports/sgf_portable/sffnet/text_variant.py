"""DEIE and WPM as the paper's text describes them, which is `model.variant=text`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import ConvBNAct, create_conv
from ..ops import box_mean, concatenate_channels
from ..settings import Settings
from .deie import apply_term_weights, compute_edge_strength, count_terms, sharpen_spectrum
from .wpm import WPM


class TextDEIE(nn.Module):
    """Concatenates the weighted terms and mixes them with a 1 x 1 convolution, where `DEIE` adds them.

    It takes the arguments of `DEIE`, and `settings` also has `max_strength`, the cap on the edge strength.
    """

    def __init__(self, channels: int, branch_count: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.branch_count = branch_count
        self.uses_edge_strength = settings["frequency"] and settings["edge_strength"]
        if settings["spatial"] or self.uses_edge_strength:
            self.high = ConvBNAct(channels, channels, groups=branch_count)
        term_count = count_terms(settings)
        self.weights = nn.Parameter(torch.ones(term_count, branch_count))
        self.merge = ConvBNAct(term_count * channels, channels, groups=branch_count)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a map with the shape of `x`."""
        terms = [x]
        if self.settings["spatial"] or self.uses_edge_strength:
            high_pass = self.high(x - box_mean(x))  # equation 4
        if self.settings["spatial"]:
            terms.append(high_pass)
        if self.settings["frequency"]:
            edge_strength = compute_edge_strength(high_pass) if self.uses_edge_strength else 0 * x
            # With SiLU in place of a sigmoid, the edge strength is unbounded, and stacked blocks could overflow.
            edge_strength = edge_strength.clamp(max=self.settings["max_strength"])
            terms.append(sharpen_spectrum(x, edge_strength, self.settings))
        # The grouped convolution needs the channels ordered by branch, and then by term.
        branch_terms = [term.unflatten(1, (self.branch_count, -1)) for term in apply_term_weights(terms, self.weights)]
        return self.merge(torch.cat(branch_terms, dim=2).flatten(1, 2))


class TextWPM(WPM):
    """Concatenates the four depthwise convolutions and their input, where `WPM` adds them and applies a ReLU."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, kernel_size)
        branch_count = 1 + len(self.depthwise_convs)
        self.mix = create_conv(branch_count * self.wide_channels, self.wide_channels)

    def _aggregate_context(self, x: Tensor) -> Tensor:
        activated = F.gelu(self.prepare(x))
        return concatenate_channels(activated, *(conv(activated) for conv in self.depthwise_convs))
