"""`sgf demo`: generates a small data set, trains on it, and evaluates the model, all in a few minutes."""

from pathlib import Path

from sgf_jax.console import get_logger
from sgf_jax.datasets.builder import write_records
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.scenes import create_generated_source
from sgf_jax.datasets.split import Split, read_split
from sgf_jax.evaluation.scores import Scores
from sgf_jax.inference.detector import Detector
from sgf_jax.inference.evaluate import validate
from sgf_jax.outputs import OutputDirectory
from sgf_jax.runs.directory import RunDirectory
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.trust import get_custom_code
from sgf_jax.training.loop import train

logger = get_logger(__name__)

_SCENE_COUNTS = {"train": 600, "val": 40, "test": 100}  # the number of generated scenes per split
_DRAWN_SCENE_COUNT = 8


def run_demo(config: ExperimentConfig, workdir: Path) -> Scores:
    """Trains a model in `workdir`, and returns its scores on the test split.

    The test split is used neither for training nor for choosing the best checkpoint. The data set is written to
    `workdir/scenes`, and some test images with their detections to `workdir/pictures`.
    """
    data_directory = workdir / "scenes"
    if not data_directory.exists():
        RunDirectory(workdir).check_unused()
        _generate_dataset(config, data_directory)
    train(config, data_directory, workdir)
    detector = Detector.load(workdir, overrides=get_custom_code(config))
    test_split = Dataset(data_directory).open_split("test")
    _draw_detections(detector, test_split, workdir / "pictures")
    return validate(detector, test_split)


def _generate_dataset(config: ExperimentConfig, data_directory: Path) -> None:
    source = create_generated_source(_SCENE_COUNTS, size=config.eval.image_size, paired=config.network == "sgfnet")
    splits = [read_split(source, split_name, config.data) for split_name in _SCENE_COUNTS]
    write_records(splits, data_directory)


def _draw_detections(detector: Detector, split: Split, output_path: Path) -> None:
    """Saves the first scenes of `split` with their detections, as one PNG file per scene and modality."""
    with OutputDirectory(output_path, command="demo") as output_directory:
        output_directory.archive_results()
        for index in range(_DRAWN_SCENE_COUNT):
            record = split[index]
            images = {modality: record.images[modality] for modality in detector.model.modalities}
            prepared_image = detector.prepare_image(images)
            record_name, detections = next(detector.detect_prepared([(record.name, prepared_image)]))
            for modality in detections.images:
                image_path = output_directory.reserve_unique_path(f"{Path(record_name).stem}_{modality}", ".png")
                detections.draw(modality).save(image_path)
    logger.info("Test images with their detections are in %s", output_path)
