"""Runs the commands and the Python examples of each manual page in order, and checks the pages' links."""

import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from sgf_jax.cli.main import run
from sgf_jax.datasets.dataset import Dataset
from sgf_jax.datasets.readers.visdrone import CLASS_NAMES
from sgf_jax.schema.fields import flatten_fields
from sgf_jax.training import loop
from tests.layouts import write_file
from tests.samples import SFFNET, SGFNET
from tests.videos import generate_gray_frames, write_video

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(
    r"^```python\n(?P<python>(?s:.*?))^```|^(?:    )?sgf (?P<command>[^[\n]*)$", flags=re.MULTILINE
)
# The commands of the performance page are full-size benchmarks, and the changelog shows fragments.
PAGES_WITH_EXAMPLES = [
    page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text()) and page.stem not in ("performance", "CHANGELOG")
]
# The run of the pairs page must be trained on its own cameras, and the other three pages export a model.
FAST_PAGES = [page for page in PAGES_WITH_EXAMPLES if page.stem not in ("pairs", "export", "python", "README")]
EXAMPLE_MODULES = ("model", "sgf_portable", "my_reader", "my_blocks")


def convert_visdrone_to_yolo(visdrone, root):
    for split_name in ("train", "val"):
        for record in Dataset(visdrone).read_annotations(split_name):
            corners = record.annotations.corners / 96
            centers = corners.mean(axis=1)
            sizes = corners[:, 2] - corners[:, 0]
            rows = [
                f"{class_id} {x} {y} {width} {height}\n"
                for class_id, (x, y), (width, height) in zip(record.annotations.class_ids, centers, sizes, strict=True)
            ]
            write_file(root / f"images/{split_name}/{record.name}", record.images["rgb"].read_bytes())
            write_file(root / f"labels/{split_name}/{Path(record.name).stem}.txt", "".join(rows))
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {list(CLASS_NAMES)}")


@pytest.fixture
def example_directory(tmp_path, monkeypatch, visdrone, dronevehicle, nonsaturated_run, sgfnet_run):
    """The working directory, with every file that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    convert_visdrone_to_yolo(visdrone, Path("DATA"))
    source_directories = {
        "VisDrone": visdrone,
        "DroneVehicle": dronevehicle,
        "MY_DATA": "DATA",
        "photos": "DATA/images/val",
        "RUN": nonsaturated_run,
        "OTHER_RUN": nonsaturated_run,
        "runs/visdrone": nonsaturated_run,
        "PAIRS_RUN": sgfnet_run,
    }
    for name, source in source_directories.items():
        shutil.copytree(source, name)

    image = Image.open("photos/00000.jpg")
    for name in ("frame.jpg", "rgb/0001.jpg", "thermal/0001.jpg", "cards/1/a.JPG", "SHEEP/herd/a.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        image.save(name)
    image.resize((400, 400)).save("map.tif")
    for name in ("flight.mp4", "flight_thermal.mp4"):
        write_video(tmp_path / name, generate_gray_frames(2, (96, 96)))
    for directory in ("PAIRS", "card/DCIM"):
        write_file(Path(directory, "DJI_0001_W.JPG"), Path("frame.jpg").read_bytes())
        image.resize((48, 48)).save(Path(directory, "DJI_0001_T.JPG"))
    write_file(Path("PAIRS/DJI_0001_W.txt"), "0 0.5 0.3 0.7 0.5 0.6 0.6 0.4 0.4")
    write_file(Path("PAIRS/data.yaml"), "train: .\nnames: [car]")
    write_file(Path("points.csv"), "0,0,0,0\n96,0,48,0\n96,96,48,48\n0,96,0,48")
    write_file(Path("SHEEP/herd/a.csv"), "1,2,30,40\n5,5,9,9")
    yield tmp_path
    for name in list(sys.modules):
        if name.partition(".")[0] in EXAMPLE_MODULES:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("page", "trains"),
    [
        *(pytest.param(page, False, id=f"{page.stem}-stored") for page in FAST_PAGES),
        *(pytest.param(page, True, id=f"{page.stem}-trained", marks=pytest.mark.slow) for page in PAGES_WITH_EXAMPLES),
    ],
)
def test_examples_run(page, trains, example_directory, monkeypatch, nonsaturated_run, sgfnet_run, run_json_cli):
    original_train = loop.train

    def train_tiny_model(config, data, workdir, init, overridden_fields):
        """Replaces the example's config, which has been validated by now, by a tiny one or by its stored run."""
        tiny_config, stored_run = (SFFNET, nonsaturated_run) if config.network == "sffnet" else (SGFNET, sgfnet_run)
        if trains or config.data.pairing:
            changes = flatten_fields(config.data, prefix="data.") | {"train.zoom": config.train.zoom}
            original_train(tiny_config.load_config(**changes), data, workdir, init)
        else:
            assert Dataset(data, config.data).open_split("train").summary.object_count
            shutil.copytree(stored_run, workdir)

    monkeypatch.setattr(loop, "train", train_tiny_model)
    namespace = {}
    for example in EXAMPLE_PATTERN.finditer(page.read_text()):
        code = example["python"]
        if code is None:
            argv = shlex.split(example["command"], comments=True)
            if argv[0] == "launch":
                argv.insert(2, "--dry-run")
            assert run(argv) == 0, example["command"]
        elif file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code)
            importlib.invalidate_caches()
        else:
            monkeypatch.syspath_prepend(example_directory / "exported")
            exec(code, namespace)
    if Path("my_reader.py").exists():
        split = run_json_cli("inspect", "SHEEP", "--config.data.reader=my_reader")["splits"]["train"]
        assert (split["images"], split["objects"]) == (1, 2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
