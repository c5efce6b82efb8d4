"""The base class of the exported networks: input validation, top-k selection, fusing and saving."""

import json
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .blocks import ConvBNAct
from .settings import MAX_STRIDE, SETTINGS_FILE, Settings

RawOutputs = dict[str, Tensor]  # each of shape (batch, anchors, ...)

WEIGHTS_FILE = "weights.safetensors"

_MAX_STORED_PIXELS = 2**22  # in eval mode, a larger batch recomputes its activations in the backward pass
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue, from ITU-R BT.601


class DetectionModel(nn.Module):
    """A detector that returns a fixed number of candidates per image. Subclasses define `raw` and `_decode_boxes`.

    Attributes:
        settings: The content of export.json.
        classes: The class names, by class ID.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.classes = settings["classes"]

    def forward(self, images: Tensor | None = None, infrared: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the top k candidates by descending score, before any threshold or NMS.

        Args:
            images: Floats in 0..1 of shape (batch, 3, height, width), where height and width are multiples of 32.
            infrared: The same with one channel, for a network with two modalities.

        Returns:
            Boxes of shape (batch, k, 4 or 5) in input pixels, scores (batch, k) and class IDs (batch, k).
        """
        batch = self._collect_inputs(images, infrared)[0]
        batch_size, _, height, width = batch.shape
        is_large_batch = batch_size > 1 and batch_size * height * width > _MAX_STORED_PIXELS
        if torch.is_grad_enabled() and not self.training and is_large_batch:
            return self._forward_with_checkpointing(images, infrared, batch_size)

        outputs = self.raw(images, infrared)
        best_logits, class_ids = outputs["class_logits"].float().max(dim=-1)
        candidate_count = min(self.settings["candidates"], best_logits.shape[1])
        top_logits, anchor_indices = best_logits.topk(candidate_count)
        anchors = self.anchors(height, width).to(batch.device)[anchor_indices]
        boxes = self._decode_boxes(outputs, anchor_indices, centers=anchors[..., :2], strides=anchors[..., 2:])
        return boxes, top_logits.sigmoid(), class_ids.gather(1, anchor_indices)

    def raw(self, images: Tensor | None = None, infrared: Tensor | None = None) -> RawOutputs:
        """Returns the head's outputs for each anchor, from which a loss can be computed."""
        raise NotImplementedError

    def anchors(self, height: int, width: int) -> Tensor:
        """Returns each anchor's x, y and stride in pixels, as (anchors, 3), ordered by level, row and column."""
        level_anchors = []
        for stride in self.settings["network"]["strides"]:
            row_centers = torch.arange(stride / 2, height, stride)
            column_centers = torch.arange(stride / 2, width, stride)
            y, x = torch.meshgrid(row_centers, column_centers, indexing="ij")
            level_anchors.append(torch.stack([x, y, torch.full_like(x, stride)], dim=-1).flatten(0, 1))
        return torch.cat(level_anchors)

    def fuse(self) -> Self:
        """Folds BatchNorm into the convolutions in place, and returns the network in eval mode."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, ConvBNAct):
                module.fuse()
        return self

    def save(self, folder: str | Path) -> None:
        """Writes the weights and the settings into the directory `folder`, for `load` and the `sgf` command."""
        if any(isinstance(module, ConvBNAct) and module.is_fused for module in self.modules()):
            raise ValueError("A fused network has no BatchNorm layers, so it cannot be saved. Save it before fuse().")
        directory = Path(folder)
        directory.mkdir(parents=True, exist_ok=True)
        # The only integer tensors are BatchNorm's batch counters, which Flax does not have.
        state_dict = self.state_dict()
        tensors = {name: tensor.contiguous() for name, tensor in state_dict.items() if tensor.is_floating_point()}
        temporary_path = directory / f".{WEIGHTS_FILE}"
        save_file(tensors, temporary_path)
        temporary_path.replace(directory / WEIGHTS_FILE)
        (directory / SETTINGS_FILE).write_text(json.dumps(self.settings, indent=2) + "\n")

    def _decode_boxes(self, outputs: RawOutputs, anchor_indices: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
        """Returns the boxes at `anchor_indices` (batch, k), given their `centers` (batch, k, 2) and `strides`."""
        raise NotImplementedError

    def _forward_with_checkpointing(
        self, images: Tensor | None, infrared: Tensor | None, batch_size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs one batch element at a time, so that autograd does not store the activations of all tiles at once."""
        outputs = []
        for index in range(batch_size):
            inputs = [None if batch is None else batch[index : index + 1] for batch in (images, infrared)]
            outputs.append(checkpoint(self.forward, *inputs, use_reentrant=False))
        boxes, scores, class_ids = zip(*outputs, strict=True)
        return torch.cat(boxes), torch.cat(scores), torch.cat(class_ids)

    def _collect_inputs(self, images: Tensor | None, infrared: Tensor | None) -> list[Tensor]:
        """Validates the inputs, and returns one three-channel batch for each of the network's modalities."""
        modalities = self.settings["cameras"]
        batches = [torch.as_tensor(batch) for batch in (images, infrared) if batch is not None]
        has_optional_modality_missing = len(batches) == 1 and self.settings["takes_one_camera"]
        if len(batches) != len(modalities) and not has_optional_modality_missing:
            raise ValueError(f"This network takes {' and '.join(modalities)}, but got {len(batches)} inputs.")
        for batch in batches:
            _check_input(batch)
        if has_optional_modality_missing:
            zeros = torch.zeros_like(batches[0])  # as modality dropout sets it during training
            batches = [zeros, *batches] if images is None else [*batches, zeros]
        if modalities[-1] == "infrared" and batches[-1].shape[1] == 3:
            batches[-1] = _convert_to_grayscale(batches[-1])
        return [batch.expand(-1, 3, -1, -1) for batch in batches]


def gather_anchors(values: Tensor, anchor_indices: Tensor) -> Tensor:
    """Returns the rows of `values` (batch, anchors, n) at `anchor_indices` (batch, k), as float32 (batch, k, n)."""
    return values.gather(1, anchor_indices[..., None].expand(-1, -1, values.shape[2])).float()


def _check_input(batch: Tensor) -> None:
    if batch.ndim != 4 or not batch.is_floating_point() or batch.shape[2] % MAX_STRIDE or batch.shape[3] % MAX_STRIDE:
        raise ValueError(
            f"An input has dtype {batch.dtype} and shape {tuple(batch.shape)}, but must be floating-point of shape "
            f"(batch, channels, height, width), with height and width multiples of {MAX_STRIDE}. Use `prepare`."
        )


def _convert_to_grayscale(batch: Tensor) -> Tensor:
    return (batch * batch.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(dim=1, keepdim=True)
