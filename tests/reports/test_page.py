"""The HTML report, as Chromium renders it."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import sgf_jax
from tests.samples import annotate_with_predictions

# It has the special characters of HTML, Jinja and Matplotlib.
UNSAFE_TEXT = "<script>alert(1)</script> {{7*7}} $\\x$ \"é'"
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def open_page():
    """A function that opens a file in Chromium, and asserts that the page requests nothing else and logs nothing."""
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("needs chromium on PATH")
    events = []

    def record_request(request):
        if not request.url.startswith("data:"):
            events.append(request.url)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable_path, args=OFFLINE_FLAGS).new_page(offline=True)
        for event_name in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event_name, events.append)
        page.on("request", record_request)

        def load_file(path):
            page.goto(path.as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert events == [path.as_uri()]
            events.clear()
            return page

        yield load_file


def write_dataset_with_unsafe_names(run_directory, visdrone, root_directory, class_names):
    """Returns a YOLO data set whose file names contain HTML, labeled with every seventh prediction of the run."""
    source = annotate_with_predictions(run_directory, visdrone, root_directory, formats=["visdrone", "yolo"])
    dataset_directory = root_directory / "yolo"
    image_directory = dataset_directory / "images/val"
    label_directory = dataset_directory / "labels/val"
    image_directory.mkdir(parents=True)
    label_directory.mkdir(parents=True)
    for image_path in (source / "images").iterdir():
        shutil.copy(image_path, image_directory / f"<img src=x>{image_path.name}")
        rows = (root_directory / f"out/yolo/{image_path.stem}.txt").read_text().splitlines()[::7]
        rows_without_scores = [row.rpartition(" ")[0] + "\n" for row in rows]
        (label_directory / f"<img src=x>{image_path.stem}.txt").write_text("".join(rows_without_scores))
    (dataset_directory / "data.yaml").write_text(json.dumps({"val": "images/val", "names": class_names}))
    return dataset_directory


def test_report_compares_two_runs_and_escapes_names(nonsaturated_run, sffnet_run, visdrone, tmp_path, open_page):
    class_names = [f"{UNSAFE_TEXT}{class_id}" for class_id in range(10)]
    data = write_dataset_with_unsafe_names(nonsaturated_run, visdrone, tmp_path, class_names)
    runs = [shutil.copytree(nonsaturated_run, tmp_path / "<b>one"), shutil.copytree(sffnet_run, tmp_path / "two")]
    for run_directory in runs:
        metadata = json.loads((run_directory / "run.json").read_text())
        (run_directory / "run.json").write_text(json.dumps(metadata | {"classes": class_names}))

    page = open_page(sgf_jax.report(runs, data=data, out=tmp_path / "pages"))
    assert page.locator("script, b:not(.threshold), img[src=x]").count() == 0
    scores = sgf_jax.evaluate(runs[0], data)
    assert scores.overall["AP"] > 0
    run_name, _, _, ap_text, *_ = page.locator("#summary tr").nth(1).locator("th, td").all_inner_texts()
    assert run_name == str(runs[0])
    assert ap_text == f"{scores.overall['AP']:.1f}"
    assert set(scores.per_class) < set(page.locator("#by-class th").all_inner_texts())

    section = page.locator("section").first
    assert "<img src=x>0000" in section.locator(".worst-image").first.inner_text()
    assert section.locator("polygon.true-positive title").first.text_content().startswith(UNSAFE_TEXT)
    assert section.locator(".threshold").inner_text().startswith("--threshold 0.")
    assert section.locator("polygon.false-positive").first.is_visible()
    section.locator(".show-false-positives").uncheck()
    assert not section.locator("polygon.false-positive").first.is_visible()


@pytest.mark.slow
def test_sgfnet_report_finds_the_training_data_and_shows_both_modalities(sgfnet_run, tmp_path, open_page):
    page = open_page(sgf_jax.report(sgfnet_run, out=tmp_path / "a.html"))
    assert "5 images, under dota" in page.locator("#summary").inner_text()
    assert page.locator(".worst-image").first.locator("svg").count() == 2


def test_report_without_the_training_data_shows_the_curves(sffnet_run, tmp_path, open_page, run_failing_cli):
    run_directory = shutil.copytree(sffnet_run, tmp_path / "run")
    metadata_path = run_directory / "run.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["starts"][-1]["data"] = "missing"
    metadata_path.write_text(json.dumps(metadata))
    with (run_directory / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')  # a truncated line, as a killed process leaves

    for _ in range(2):  # the second call replaces the first report
        assert sgf_jax.report(run_directory) == run_directory / "report.html"
    page = open_page(run_directory / "report.html")
    assert "Its data was not found" in page.locator("#summary").inner_text()
    assert page.locator("img[alt='loss by step']").count() == 1
    assert "would be replaced" in run_failing_cli("report", run_directory, "--out", metadata_path)
    assert "has no run.json" in run_failing_cli("report", run_directory, tmp_path)
