"""The report's section about one run: precision and recall, the confusion matrix, and the worst images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sgf_jax.datasets.split import Split
from sgf_jax.evaluation.error_analysis import ErrorAnalysis, PrecisionRecallCurve
from sgf_jax.reports.charts import Line, draw_chart, get_palette_color
from sgf_jax.reports.worst_images import WorstImage, find_worst_images
from sgf_jax.schema.defaults import DEFAULT_THRESHOLD

_MAX_CLASS_COUNT = 20  # in a chart or the confusion matrix
_BLACK = "#000000"


class ClassRow(NamedTuple):
    """One class's row in the table of precision and recall, which is also the chart's legend."""

    name: str
    color: str
    ground_truth_count: int
    precision: float
    recall: float


class Diagnostics(NamedTuple):
    """What page.html shows of one run's errors, at the score threshold `threshold`."""

    threshold: float
    is_threshold_suggested: bool  # false if there is no true positive, in which case `threshold` is the default
    precision: float
    recall: float
    overall_line: Line  # the precision-recall curve of all classes pooled
    precision_recall_chart: str  # a data URL
    threshold_chart: str  # a data URL
    class_rows: list[ClassRow]
    confusion_names: list[str]  # of the matrix's rows and columns, without the last one, which is the background
    confusion_matrix: list[list[int]]
    worst_images: list[WorstImage]


def compute_diagnostics(split: Split, error_analysis: ErrorAnalysis) -> Diagnostics:
    """Returns the diagnostics at the score threshold that maximizes F1."""
    suggested_threshold = error_analysis.suggest_threshold()
    threshold = suggested_threshold or DEFAULT_THRESHOLD
    class_names = error_analysis.class_names
    matrix = error_analysis.compute_confusion_matrix(threshold)
    ground_truth_counts = matrix.sum(axis=1)[:-1]
    box_counts = ground_truth_counts + matrix.sum(axis=0)[:-1]  # ground truth and detections

    # Of the classes that occur, those with the most ground truth are shown, and detections break ties.
    occurring_count = int(np.count_nonzero(box_counts))
    ranked_class_ids = np.lexsort((-box_counts, -ground_truth_counts))
    shown_class_ids = sorted(ranked_class_ids[: min(occurring_count, _MAX_CLASS_COUNT)].tolist())
    confusion_names = [class_names[class_id] for class_id in shown_class_ids]
    if occurring_count > len(shown_class_ids):
        confusion_names.append("other classes")

    class_rows = []
    class_lines = []
    annotated_class_ids = [class_id for class_id in shown_class_ids if ground_truth_counts[class_id] > 0]
    for index, class_id in enumerate(annotated_class_ids):
        curve = error_analysis.compute_curve(class_id)
        color = get_palette_color(index)
        precision, recall = curve.get_operating_point(threshold)
        class_rows.append(ClassRow(class_names[class_id], color, int(ground_truth_counts[class_id]), precision, recall))
        class_lines.append(_create_line(curve, color, threshold))

    curve = error_analysis.compute_curve()
    precision, recall = curve.get_operating_point(threshold)
    overall_line = _create_line(curve, _BLACK, threshold)
    threshold_lines = [
        Line(curve.thresholds, curve.precision, color=get_palette_color(0)),
        Line(curve.thresholds, curve.recall, color=get_palette_color(1)),
        Line(curve.thresholds, curve.f1, color=_BLACK),
    ]
    return Diagnostics(
        threshold=threshold,
        is_threshold_suggested=suggested_threshold is not None,
        precision=precision,
        recall=recall,
        overall_line=overall_line,
        precision_recall_chart=draw_precision_recall_chart([*class_lines, overall_line]),
        threshold_chart=draw_chart(threshold_lines, x_label="threshold", y_label="", unit_axes=True),
        class_rows=class_rows,
        confusion_names=confusion_names,
        confusion_matrix=_merge_other_classes(matrix, shown_class_ids, background_index=len(confusion_names)).tolist(),
        worst_images=find_worst_images(split, error_analysis, threshold),
    )


def draw_precision_recall_chart(lines: Sequence[Line]) -> str:
    """Returns a chart of precision against recall, as a data URL."""
    return draw_chart(lines, x_label="recall", y_label="precision", unit_axes=True)


def _create_line(curve: PrecisionRecallCurve, color: str, threshold: float) -> Line:
    precision, recall = curve.get_operating_point(threshold)
    return Line(x=curve.recall, y=curve.precision, color=color, marked_point=(recall, precision))


def _merge_other_classes(
    matrix: Int[np.ndarray, "n n"], shown_class_ids: Sequence[int], background_index: int
) -> Int[np.ndarray, "m m"]:
    """Returns a confusion matrix in which all classes but `shown_class_ids` share the next row and column."""
    merged_indices = np.full(len(matrix), len(shown_class_ids))
    merged_indices[list(shown_class_ids)] = range(len(shown_class_ids))
    merged_indices[-1] = background_index
    one_hot = np.eye(background_index + 1, dtype=int)[merged_indices]
    return one_hot.T @ matrix @ one_hot
