"""`DetectionModel`, the only interface through which the trainer and `Detector` use a network, and its data types.

An axis named `box` holds x1, y1, x2, y2 for axis-aligned boxes. For rotated boxes, it holds the center's x and y, the
long side, the short side, and the long side's angle in radians. All coordinates are in the pixels of the network's
input.
"""

import abc
import collections
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from sgf_jax.boxes.overlap import apply_nms
from sgf_jax.boxes.voting import MAX_SCORE_GAIN, vote_on_boxes
from sgf_jax.ops.backend import get_compiler_options
from sgf_jax.structures import CHANNELS, ImageSize, Modality

Scalar = Float[Array, ""]
Variables = dict[str, Any]  # Flax's collections: params and batch_stats

# The prefix of a parameter group that is frozen until the second stage of training.
SECOND_STAGE_PREFIX = "second_stage_"
# NMS gets this many candidates per detection that it may keep, since several anchors detect each object.
CANDIDATES_PER_DETECTION = 5
# In single-label output, two boxes of different classes with a higher IoU are duplicates of one object.
CROSS_CLASS_IOU_THRESHOLD = 0.6

_MAX_STRIDE = 32  # of pyramid level 5


class Targets(NamedTuple):
    """A batch's ground truth, padded to fixed numbers of objects and regions.

    Attributes:
        boxes: The objects' boxes.
        labels: The objects' class IDs.
        valid: False for padding objects.
        ignored_regions: Regions as x1, y1, x2, y2 that are not trained as background. Padding regions are all zeros.
    """

    boxes: Float[Array | np.ndarray, "b objects box"]
    labels: Int[Array | np.ndarray, "b objects"]
    valid: Bool[Array | np.ndarray, "b objects"]
    ignored_regions: Float[Array | np.ndarray, "b regions 4"]


class BoxPredictions(NamedTuple):
    """The predicted boxes, scores and class IDs of one image or of a batch, sorted by descending score."""

    boxes: Float[Array | np.ndarray, "*b k box"]
    scores: Float[Array | np.ndarray, "*b k"]
    labels: Int[Array | np.ndarray, "*b k"]

    def select(self, index: Any) -> "BoxPredictions":
        """Returns the predictions at `index`, which is any NumPy index into the leading axes."""
        return BoxPredictions(boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def apply_nms(
        self,
        iou_threshold: float,
        max_detections: int,
        multi_label: bool,
        *,
        threshold: float = 0.0,
        box_voting: bool = False,
    ) -> "BoxPredictions":
        """Returns one image's detections after non-maximum suppression (NMS), which runs on the host.

        Args:
            iou_threshold: A kept box suppresses the boxes of its class that have a higher IoU with it.
            max_detections: The largest number of boxes to keep.
            multi_label: Whether an object may be detected under several classes. If not, a kept box also suppresses
                boxes of other classes, above the larger of `CROSS_CLASS_IOU_THRESHOLD` and `iou_threshold`.
            threshold: The lowest score to return. With box voting, it applies to the scores after voting.
            box_voting: Whether the suppressed candidates refine the kept boxes and their scores.
        """
        boxes, scores, labels = map(np.asarray, self)
        # Voting can raise a score above the threshold, by a factor of at most MAX_SCORE_GAIN.
        min_candidate_score = threshold / MAX_SCORE_GAIN if box_voting else threshold
        candidate_count = np.count_nonzero(scores >= min_candidate_score)
        keep_indices = apply_nms(
            boxes[:candidate_count],
            labels[:candidate_count],
            iou_threshold=iou_threshold,
            cross_class_iou_threshold=1.0 if multi_label else max(CROSS_CLASS_IOU_THRESHOLD, iou_threshold),
            max_detections=max_detections,
        )
        if not box_voting:
            return self.select(keep_indices)
        voted_boxes, voted_scores = vote_on_boxes(boxes, scores, labels, keep_indices, iou_threshold=iou_threshold)
        detections = BoxPredictions(boxes=voted_boxes, scores=voted_scores, labels=labels[keep_indices])
        detections = detections.select(np.argsort(-voted_scores, kind="stable"))
        return detections.select(detections.scores >= threshold)


class Explanation(NamedTuple):
    """Heat maps of a network's intermediate features for one image.

    Attributes:
        maps: The heat maps by title, each at its own resolution. It is an OrderedDict because JAX sorts a plain dict.
        scores: The highest score of any class on any pyramid level, at stride 8.
        angles: The predicted box angle in radians at stride 8, or None for axis-aligned boxes.
    """

    maps: collections.OrderedDict[str, Float[Array, "_h _w"]]
    scores: Float[Array, "h w"]
    angles: Float[Array, "h w"] | None = None


class DetectionModel(abc.ABC):
    """A Flax module together with its loss, its decoder and its parameter groups. It holds no weights.

    Subclasses must be hashable, so that a model can be a static argument of `jax.jit`.

    Attributes:
        module: Maps uint8 NHWC images to the outputs that `compute_loss` and `decode_boxes` take. For a training
            step, apply it with `train=True` and `mutable="batch_stats"`.
        rotated: Whether boxes are rotated, with five coordinates, or axis-aligned, with four.
    """

    module: nn.Module
    rotated = False

    @property
    def training_only_modules(self) -> Collection[str]:
        """The names of the submodules that a deployed network does not need."""
        return ()

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The input's modalities, in the order in which their channels are concatenated."""
        return ("rgb",)

    @property
    def input_channels(self) -> int:
        """The number of input channels of all modalities together."""
        return sum(CHANNELS[modality] for modality in self.modalities)

    @abc.abstractmethod
    def compute_loss(self, outputs: Any, targets: Targets, size: ImageSize) -> tuple[Scalar, dict[str, Scalar]]:
        """Returns the loss to differentiate and the metrics to log, both reduced over all devices.

        Args:
            outputs: The result of `module` on this device's shard of the batch.
            targets: The ground truth of the same shard.
            size: The size of the input images.
        """

    @abc.abstractmethod
    def decode_boxes(self, outputs: Any, size: ImageSize, max_detections: int, *, multi_label: bool) -> BoxPredictions:
        """Returns a fixed number of candidates per image, enough to leave `max_detections` after `apply_nms`.

        Args:
            outputs: The result of `module`.
            size: The size of the input images.
            max_detections: The largest number of detections that an image may finally have.
            multi_label: Whether a box may be repeated under several classes, as evaluation expects. If not, each box
                has only its best class.
        """

    @abc.abstractmethod
    def apply_nms(
        self, candidates: BoxPredictions, max_detections: int, *, multi_label: bool, threshold: float = 0.0
    ) -> BoxPredictions:
        """Returns one image's detections that score at least `threshold`. It runs on the host.

        `candidates` must be all that `decode_boxes` returned for the image, since those below the threshold take part
        in box voting.
        """

    @abc.abstractmethod
    def explain(self, variables: Variables, image: UInt8[Array, "1 h w c"]) -> Explanation:
        """Returns heat maps of the intermediate features that the paper's figures show."""

    @abc.abstractmethod
    def is_class_output(self, path: tuple[str, ...]) -> bool:
        """Returns whether the last axis of the parameter at `path`, inside `params`, has one entry per class."""

    def get_parameter_group(self, path: tuple[str, ...]) -> str:
        """Returns the optimizer group of the parameter at `path`, inside `params`.

        The groups are `kernel`, which has weight decay, `bias`, which has its own warm-up, and `gain` for all other
        parameters. A subclass may prefix a group with `SECOND_STAGE_PREFIX`.
        """
        parameter_name = path[-1]
        return parameter_name if parameter_name in ("kernel", "bias") else "gain"

    def create_training_variables(self, seed: int) -> Variables:
        """Returns the variables that training starts from, including any pretrained weights."""
        return initialize_variables(self, seed)


def initialize_variables(model: DetectionModel, seed: int) -> Variables:
    """Returns the variables that the module's initializers give, without any pretrained weights."""
    return _build_initializer(model)(seed)


@functools.cache
def get_abstract_variables(model: DetectionModel) -> Variables:
    """Returns the variables' shapes and dtypes. The result is cached, so it must not be modified."""
    return _build_initializer(model).eval_shape(0)


def check_input_size(images: UInt8[Array, "b h w c"]) -> None:
    """Raises a `ValueError` unless the images' sides are multiples of the coarsest pyramid level's stride."""
    size = ImageSize.from_shape(images.shape)
    if size.height % _MAX_STRIDE or size.width % _MAX_STRIDE:
        raise ValueError(
            f"The height and width of images must be multiples of {_MAX_STRIDE}, but are {size.height} and "
            f"{size.width}. Pad the images."
        )


@functools.cache
def _build_initializer(model: DetectionModel) -> Any:
    """Returns a jitted function from a seed to the model's variables."""

    def initialize(seed: Int[Array, ""]) -> Variables:
        # No variable's shape depends on the image size, so the smallest valid image is enough.
        images = jnp.zeros((1, _MAX_STRIDE, _MAX_STRIDE, model.input_channels), jnp.uint8)
        return dict(model.module.init(jax.random.key(seed, impl="rbg"), images, train=True))

    return jax.jit(initialize, compiler_options=get_compiler_options(runs_once=True))
