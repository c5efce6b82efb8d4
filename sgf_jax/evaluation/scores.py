"""The result of an evaluation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

Metrics = dict[str, float | None]

# Columns of a table over the IoU thresholds 0.5, 0.55, ..., 0.95.
_IOU_50_COLUMN = 0
_IOU_75_COLUMN = 5


@dataclasses.dataclass(frozen=True)
class Scores:
    """A protocol's metrics in percent, except for `angle_error`, which is in degrees.

    A metric that is undefined for lack of ground truth is None. A class or subset with no ground truth is omitted.

    Attributes:
        protocol: The protocol's name.
        overall: The metrics of the entire split.
        per_class: The metrics by class name.
        per_size: The metrics by object size: small, medium and large.
        per_aspect: The metrics by range of the objects' aspect ratio.
        per_group: The metrics by user-defined group of images.
        images: The number of images in the split.
        objects: The number of ground-truth objects in the split.
        modalities: The modalities that the model received. Empty if the detections came from a file.
        trained_images: The names of the split's images that the model was trained on.
    """

    protocol: str
    overall: Metrics
    per_class: dict[str, Metrics]
    per_size: dict[str, Metrics] = dataclasses.field(default_factory=dict)
    per_aspect: dict[str, Metrics] = dataclasses.field(default_factory=dict)
    per_group: dict[str, Metrics] = dataclasses.field(default_factory=dict)
    images: int = 0
    objects: int = 0
    modalities: Sequence[str] = ()
    trained_images: Sequence[str] = ()

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as a JSON object, with the overall metrics at its top level."""
        fields = dataclasses.asdict(self)
        protocol = fields.pop("protocol")
        overall = fields.pop("overall")
        return {"protocol": protocol, **overall, **fields}

    def __str__(self) -> str:
        summary = ", ".join(f"{name} {self.overall[name] or 0:.2f}" for name in ("AP", "AP50", "AP75"))
        return f"{summary} ({self.protocol})"


def summarize_average_precisions(
    table: Float[np.ndarray, "classes thresholds"], weights: np.ndarray | None = None
) -> Metrics:
    """Returns AP, AP50 and AP75 in percent, as means over the classes, or None for each if there are no classes.

    Args:
        table: The average precision from 0 to 1, for each class and each IoU threshold 0.5, 0.55, ..., 0.95.
        weights: Each class's weight in the mean. By default, classes have equal weights.
    """
    if len(table) == 0:
        return {"AP": None, "AP50": None, "AP75": None}
    class_means = 100 * np.average(table, axis=0, weights=weights)
    return {
        "AP": float(class_means.mean()),
        "AP50": float(class_means[_IOU_50_COLUMN]),
        "AP75": float(class_means[_IOU_75_COLUMN]),
    }
