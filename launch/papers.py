"""The tables of the SFFNet and SGFNet papers: each row's config overrides and published values.

A table's key is the network's name and the table's number in its paper.
"""

import functools
from typing import Any

from sgf_jax.launch.paper_table import FieldValues, PaperTable, TableRow, create_rows_for_field

_create_visdrone_table = functools.partial(PaperTable, config="sffnet:s,paper", split="val", protocol="coco")
_create_dronevehicle_table = functools.partial(PaperTable, config="sgfnet:r50,paper", split="test", protocol="dota")

_SFFNET_METRICS = ("AP", "AP50", "AP75", "APs")
_SFFNET_METRICS_BY_SCALE = {
    "n": (26.7, 45.4, 26.8, 19.8),
    "s": (31.6, 52.8, 32.3, 25.3),
    "m": (35.3, 57.5, 36.6, 28.0),
    "b": (35.9, 58.2, 37.3, 28.6),
    "l": (36.1, 58.5, 37.8, 28.9),
    "x": (36.8, 59.3, 38.5, 29.6),
}
# SFFNet's baseline is YOLOv10.
_BASELINE_BLOCK: dict[str, Any] = {"model.block": "plain"}
_BASELINE_NECK: dict[str, Any] = {"model.neck": "yolov10"}

_MAP50 = "AP50_instance_weighted"  # what the SGFNet paper calls mAP@0.5
_AP50_BY_CLASS = {"car": 84.5, "truck": 79.2, "bus": 80.1, "van": 78.3, "freight car": 74.2}
_ANGLE_ERROR_BY_CLASS = {"car": 6.8, "truck": 5.2, "bus": 4.5, "van": 5.8, "freight car": 4.0}
_MAP50_BY_IMAGE_QUALITY = {1.0: 82.0, 0.5: 79.3, 0.1: 71.2}
_SGFNET_EPOCHS = 60
# The values are mAP@0.5 and the angle error.
_METRICS_BY_FIRST_STAGE_EPOCHS = {0: (80.3, 7.5), 5: (81.5, 6.6), 10: (82.0, 6.2), 15: (81.8, 6.3), 20: (81.5, 6.4)}


def _select_deie_parts(*enabled_parts: str) -> FieldValues:
    """Returns the overrides for SFFNet with the baseline's neck, and with only `enabled_parts` of DEIE."""
    all_parts = ("frequency", "spatial", "edge_strength")
    return _BASELINE_NECK | {f"model.deie_parts.{part}": part in enabled_parts for part in all_parts}


def _select_sgfnet_modules(*enabled_modules: str) -> FieldValues:
    """Returns the overrides for SGFNet with only `enabled_modules`."""
    return {f"model.{module}": module in enabled_modules for module in ("fdm", "sgm", "agc")}


def _create_attention_row(*, layers: int, heads: int, width: int, published_map50: float) -> TableRow:
    pyramid_width = 256
    overrides = {
        "model.attention.layers": layers,
        "model.attention.heads": heads,
        # The default, 0, selects the pyramid's width. Keeping it lets other tables share the run.
        "model.attention.width": 0 if width == pyramid_width else width,
    }
    return TableRow(f"{layers} layers, {heads} heads, width {width}", [published_map50], overrides)


TABLES = {
    "sffnet-1": _create_visdrone_table(
        title="Model scales, on VisDrone",
        metric_names=_SFFNET_METRICS,
        rows=[
            TableRow(f"SFFNet-{scale.upper()}", published_values, config=f"sffnet:{scale},paper")
            for scale, published_values in _SFFNET_METRICS_BY_SCALE.items()
        ],
    ),
    "sffnet-3": PaperTable(
        title="SFFNet-X, on UAVDT",
        metric_names=_SFFNET_METRICS,
        rows=[TableRow("SFFNet-X", (20.6, 34.4, 21.9, 14.3), {"eval.image_size": 640})],
        config="sffnet:x,paper",
        split="test",
        protocol="uavdt",
    ),
    "sffnet-4": _create_visdrone_table(
        title="Module ablation, on VisDrone",
        metric_names=_SFFNET_METRICS,
        rows=[
            TableRow("I: the baseline", (27.2, 46.2, 27.5, 20.8), _BASELINE_BLOCK | _BASELINE_NECK),
            TableRow("II: MDDC without DEIE", (27.8, 47.1, 28.2, 20.9), _BASELINE_NECK | {"model.deie": False}),
            TableRow("III: MDDC", (28.1, 47.6, 28.4, 21.3), _BASELINE_NECK),
            TableRow("IV: SFPN without LDConv", (29.4, 49.6, 29.9, 22.9), _BASELINE_BLOCK | {"model.ldconv": False}),
            TableRow("V: SFPN", (31.3, 52.0, 31.8, 24.6), _BASELINE_BLOCK),
            TableRow("VI: all but DEIE", (31.3, 52.3, 31.9, 24.8), {"model.deie": False}),
            TableRow("VII: all but LDConv", (30.3, 50.8, 30.7, 24.0), {"model.ldconv": False}),
            TableRow("VIII: all but WPM", (28.9, 48.9, 29.3, 22.6), {"model.wpm": False}),
            TableRow("IX: all", _SFFNET_METRICS_BY_SCALE["s"]),
        ],
    ),
    "sffnet-5": _create_visdrone_table(
        title="DEIE ablation, on VisDrone",
        metric_names=("AP", "APs", "APm", "APl"),
        rows=[
            TableRow("the baseline", (27.2, 20.8, 35.6, 31.9), _BASELINE_BLOCK | _BASELINE_NECK),
            TableRow("frequency", (27.7, 21.1, 36.2, 32.1), _select_deie_parts("frequency")),
            TableRow("spatial", (27.5, 21.0, 36.0, 31.8), _select_deie_parts("spatial")),
            TableRow("both", (27.9, 21.2, 36.8, 32.3), _select_deie_parts("frequency", "spatial")),
            TableRow(
                "both, with edge strength",
                (28.1, 21.3, 37.2, 32.5),
                _select_deie_parts("frequency", "spatial", "edge_strength"),
            ),
        ],
    ),
    "sffnet-6": _create_visdrone_table(
        title="WPM's kernel size, on VisDrone",
        metric_names=_SFFNET_METRICS,
        rows=create_rows_for_field(
            "model.wpm_kernel",
            {
                3: (31.3, 52.1, 32.2, 25.0),
                7: (31.1, 51.8, 32.1, 24.8),
                15: (31.4, 52.4, 32.2, 25.0),
                31: _SFFNET_METRICS_BY_SCALE["s"],
                63: (31.7, 53.0, 32.4, 25.4),
            },
        ),
    ),
    "sgfnet-3": _create_dronevehicle_table(
        title="Both modalities, and each alone",
        metric_names=(_MAP50, "AP75_instance_weighted", "AP_instance_weighted", "angle_error", "AA5", "AA10", "AP50"),
        rows=[
            TableRow("both", (82.0, 58.5, 53.8, 6.2, 92.4, 96.8, 79.3)),
            *create_rows_for_field("model.modalities", {"rgb": (), "infrared": ()}),
        ],
    ),
    "sgfnet-4": _create_dronevehicle_table(
        title="Lighting conditions",
        metric_names=(_MAP50, "angle_error"),
        rows=[
            TableRow("all", (82.0, 6.2)),
            TableRow("day", (84.2, 5.8), metrics_section=("per_group", "day")),
            TableRow("night", (80.1, 6.5), metrics_section=("per_group", "night")),
            TableRow("twilight", (74.8, 8.1), metrics_section=("per_group", "twilight")),
        ],
    ),
    "sgfnet-5": _create_dronevehicle_table(
        title="AP50 per class",
        metric_names=("AP50",),
        rows=[
            TableRow(class_name, [ap50], metrics_section=("per_class", class_name))
            for class_name, ap50 in _AP50_BY_CLASS.items()
        ],
    ),
    "sgfnet-6": _create_dronevehicle_table(
        title="Angle error per class",
        metric_names=("angle_error",),
        rows=[
            TableRow(class_name, [angle_error], metrics_section=("per_class", class_name))
            for class_name, angle_error in _ANGLE_ERROR_BY_CLASS.items()
        ],
    ),
    "sgfnet-7": _create_dronevehicle_table(
        title="Module ablation",
        metric_names=(_MAP50, "angle_error", "phi"),
        rows=[
            TableRow("the baseline", (78.2, 9.8, 0.42), _select_sgfnet_modules()),
            TableRow("FDM", (79.5, 8.4, 0.87), _select_sgfnet_modules("fdm")),
            TableRow("SGM", (79.1, 8.9, 0.42), _select_sgfnet_modules("sgm")),
            TableRow("AGC", (78.9, 8.1, 0.42), _select_sgfnet_modules("agc")),
            TableRow("FDM and SGM", (81.2, 7.1, 0.87), _select_sgfnet_modules("fdm", "sgm")),
            TableRow("FDM and AGC", (80.1, 6.8, 0.87), _select_sgfnet_modules("fdm", "agc")),
            TableRow("SGM and AGC", (80.4, 7.5, 0.42), _select_sgfnet_modules("sgm", "agc")),
            TableRow("all", (82.0, 6.2, 0.87)),
        ],
    ),
    "sgfnet-8": _create_dronevehicle_table(
        title="SGM's mask strength",
        metric_names=(_MAP50, "angle_error"),
        rows=create_rows_for_field(
            "model.mask_strength",
            {0.0: (79.5, 8.4), 0.05: (80.8, 7.4), 0.1: (82.0, 6.2), 0.15: (81.6, 6.4), 0.2: (80.9, 6.8)},
        ),
    ),
    "sgfnet-9": _create_dronevehicle_table(
        title="Orthogonality threshold",
        metric_names=(_MAP50, "phi"),
        rows=create_rows_for_field(
            "model.loss.orthogonality_threshold",
            {0.7: (81.3, 0.78), 0.8: (81.7, 0.84), 0.85: (82.0, 0.87), 0.9: (81.5, 0.89)},
        ),
    ),
    "sgfnet-10": _create_dronevehicle_table(
        title="Angle loss weight",
        metric_names=(_MAP50, "angle_error", "AA5"),
        rows=create_rows_for_field(
            "model.loss.angle_gain",
            {
                0.5: (82.1, 7.8, 84.3),
                1.0: (82.0, 6.9, 89.1),
                1.5: (82.0, 6.2, 92.4),
                2.0: (81.7, 6.0, 93.1),
                2.5: (81.2, 5.8, 93.8),
            },
        ),
    ),
    "sgfnet-11": _create_dronevehicle_table(
        title="Length of the first training stage",
        metric_names=(_MAP50, "angle_error"),
        rows=[
            TableRow(
                f"{epochs} of {_SGFNET_EPOCHS} epochs",
                published_values,
                {"optimizer.first_stage_fraction": epochs / _SGFNET_EPOCHS},
            )
            for epochs, published_values in _METRICS_BY_FIRST_STAGE_EPOCHS.items()
        ],
    ),
    "sgfnet-13": _create_dronevehicle_table(
        title="Pyramid levels for SGM's mask",
        metric_names=(_MAP50, "angle_error"),
        rows=create_rows_for_field(
            "model.mask_source",
            {"p3": (80.1, 7.5), "p4": (81.0, 7.0), "p5": (82.0, 6.2), "p4+p5": (81.8, 6.4)},
        ),
    ),
    "sgfnet-14": _create_dronevehicle_table(
        title="FDM's filters",
        metric_names=(_MAP50, "phi"),
        rows=create_rows_for_field(
            "model.filters",
            {"sobel": (80.8, 0.79), "dog": (81.2, 0.81), "learned": (81.4, 0.83), "laplacian": (82.0, 0.87)},
        ),
    ),
    "sgfnet-15": _create_dronevehicle_table(
        title="FDM's transformer encoder",
        metric_names=(_MAP50,),
        rows=[
            _create_attention_row(layers=1, heads=2, width=128, published_map50=81.2),
            _create_attention_row(layers=1, heads=4, width=256, published_map50=81.5),
            _create_attention_row(layers=2, heads=4, width=256, published_map50=82.0),
            _create_attention_row(layers=4, heads=4, width=256, published_map50=82.1),
            _create_attention_row(layers=2, heads=8, width=256, published_map50=81.8),
        ],
    ),
    "sgfnet-degraded": _create_dronevehicle_table(
        title="Degraded images",
        metric_names=(_MAP50,),
        rows=[
            TableRow(f"{quality:.0%}", [map50], eval_overrides={"eval.quality": quality})
            for quality, map50 in _MAP50_BY_IMAGE_QUALITY.items()
        ],
    ),
}
