"""Training, prediction and scoring on users' own data sets."""

import json

import numpy as np
import pytest
from PIL import Image

from sgf_jax import Detector
from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.cli.main import run
from sgf_jax.datasets.readers import dronevehicle
from sgf_jax.datasets.scenes import generate_scene
from sgf_jax.formats.registry import WRITERS
from tests import layouts
from tests.layouts import format_table, write_file
from tests.samples import SFFNET, SGFNET, annotate_with_predictions, generate_scenes


def run_training(tiny_config, data, workdir, *flags):
    """Returns the last line of the run's metrics."""
    assert run(["train", *tiny_config.flags, f"--data={data}", f"--workdir={workdir}", *flags]) == 0
    return json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])


def write_unaligned_pairs(data, scenes):
    """The infrared camera sees x from 8 to 88 and y from 16 to 80 of the RGB image, at half its resolution."""
    for index, scene in enumerate(scenes):
        infrared = Image.fromarray(scene.infrared[16:80, 8:88, 0]).reduce(2)
        rows = np.column_stack([scene.class_ids, boxes_to_corners(scene.boxes).reshape(-1, 8) / 96])
        write_file(data / f"images/DJI_{index:04}_W.JPG", scene.rgb)
        write_file(data / f"images/DJI_{index:04}_T.JPG", np.asarray(infrared))
        write_file(data / f"labels/DJI_{index:04}_W.txt", format_table(rows))
    write_file(data / "data.yaml", f"train: images\nnames: {list(dronevehicle.CLASS_NAMES)}")


def test_every_prediction_format_gets_the_same_score(nonsaturated_run, visdrone, tmp_path, run_json_cli):
    data = annotate_with_predictions(nonsaturated_run, visdrone, tmp_path, formats=WRITERS)
    expected_ap = run_json_cli("score", tmp_path / "out", "--data", data)["AP"]
    assert expected_ap > 1
    for format_name in set(WRITERS) - {"yolo-labels"}:
        actual_ap = run_json_cli("score", tmp_path / "out" / format_name, "--data", data)["AP"]
        assert actual_ap == pytest.approx(expected_ap, abs=0.01)


@pytest.mark.slow
def test_alignment_is_stored_in_the_run_and_applied_in_prediction(sgfnet_run, tmp_path, capsys, run_json_cli):
    data = tmp_path / "data"
    workdir = tmp_path / "run"
    scenes = [scene for _, scene in generate_scenes("train", paired=True)]
    write_unaligned_pairs(data, scenes + scenes[:2])
    points_path = write_file(tmp_path / "points.csv", "8,16,0,0\n88,16,40,0\n88,80,40,32\n8,80,0,32")
    flags = ["--config.data.pairing=_W,_T", f"--config.data.alignment={points_path}"]
    last_metrics = run_training(SGFNET, data, workdir, *flags)
    assert "1 of the 10 training images are held out" in capsys.readouterr().err
    points_path.unlink()
    assert run_json_cli("eval", workdir, "--data", data)["AP"] == last_metrics["val/AP"]

    assert run(["predict", str(workdir), str(data / "images"), f"--out={tmp_path / 'out'}", "--threshold=0"]) == 0
    lines = [json.loads(line) for line in (tmp_path / "out/detections.jsonl").read_text().splitlines()]
    assert [(line["image"][-14:], line["width"]) for line in lines] == [(f"DJI_{i:04}_W.JPG", 96) for i in range(10)]

    detector = Detector.load(workdir)
    infrared_path = data / "images/DJI_0000_T.JPG"
    warped = detector(data / "images/DJI_0000_W.JPG", infrared=infrared_path).images["infrared"]
    assert np.abs(warped[18:78, 10:86] - scenes[0].infrared[18:78, 10:86].astype(int)).mean() < 6
    assert not warped[:14].any()

    # From infrared alone, the boxes are in the infrared image's pixels.
    infrared_detections = detector(infrared=infrared_path, threshold=0)
    warped_detections = Detector.load(workdir, {"data.alignment": ""})(infrared=warped, threshold=0)
    expected_centers = (warped_detections.boxes[:, :2] - (8, 16)) / 2
    is_visible = ((expected_centers >= 0) & (expected_centers <= (40, 32))).all(axis=1)
    assert infrared_detections.size == (40, 32)
    np.testing.assert_allclose(infrared_detections.boxes[:, :2], expected_centers[is_visible], atol=1e-3)


def test_sgfnet_refuses_axis_aligned_boxes(visdrone, tmp_path, run_failing_cli):
    message = run_failing_cli("train", *SGFNET.flags, "--data", visdrone, "--workdir", tmp_path)
    assert "has only axis-aligned boxes" in message


@pytest.mark.slow
def test_uavdt_validates_on_a_training_sequence_and_never_on_test(tmp_path, capsys, run_json_cli):
    data = tmp_path / "data"
    for sequence in ("M0101", "M0201", "M0202", "M0203"):
        rows = []
        for frame_number in range(1, 5):
            rng = np.random.default_rng([frame_number, int(sequence[1:])])
            scene = generate_scene(rng, size=96, paired=False)
            write_file(data / f"UAV-benchmark-M/{sequence}/img{frame_number:06}.jpg", scene.rgb)
            rows += [(frame_number, 1, *box[:2], 12, 12, 1, 1, 1) for box in scene.boxes.round()]
        write_file(data / f"GT/{sequence}_gt_whole.txt", format_table(rows, ","))
        write_file(data / f"GT/{sequence}_gt_ignore.txt", "1,1,0,0,20,20,1,-1,-1")
    assert np.isfinite(run_training(SFFNET, data, tmp_path / "run")["loss"])
    assert "4 of the 12 training images are held out, in whole sequences" in capsys.readouterr().err
    assert run_json_cli("eval", tmp_path / "run", "--data", data, "--split=test")["protocol"] == "uavdt"


@pytest.mark.slow
@pytest.mark.parametrize(("tiny_config", "protocol"), [(SFFNET, "coco"), (SGFNET, "dota")], ids=["sffnet", "sgfnet"])
@pytest.mark.parametrize("write_data", [layouts.write_dota, layouts.write_roboflow_yolo, layouts.write_cvat_coco])
def test_either_network_trains_on_records_of_rotated_rgb_data(
    tmp_path, run_json_cli, tiny_config, protocol, write_data
):
    write_data(tmp_path / "data", True)
    assert run(["prepare", str(tmp_path / "data"), f"--out={tmp_path / 'records'}"]) == 0
    assert np.isfinite(run_training(tiny_config, tmp_path / "records", tmp_path / "run")["loss"])
    assert run_json_cli("eval", tmp_path / "run", "--data", tmp_path / "data")["protocol"] == protocol
