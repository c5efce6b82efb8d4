"""metrics.jsonl and the TensorBoard events.

Both are written synchronously, because a background writer that fails on a full disk would block training.
"""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from sgf_jax.console import get_logger
from sgf_jax.runs.directory import EVENTS_DIRECTORY, METRICS_FILE, RunDirectory, write_text_atomically

logger = get_logger(__name__)


class MetricsWriter:
    """Appends to both logs of a run that starts or resumes after `start_step`.

    Later steps are going to be repeated, so their existing entries are discarded.
    """

    def __init__(self, directory: RunDirectory, start_step: int) -> None:
        self._directory = directory
        self._has_warned = False
        self._metrics_path = directory.fetch(METRICS_FILE)
        _truncate_metrics(self._metrics_path, last_step=start_step)
        events_directory = directory.path / EVENTS_DIRECTORY
        events_directory.mkdir(exist_ok=True)
        self._events_writer = EventsWriter(str(events_directory / "events"))
        # This event makes TensorBoard discard earlier events from its step on.
        self._write_event(start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Logs one step's metrics. A failed write is only a warning."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items() if value is not None]
        try:
            with self._metrics_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
            self._write_event(step, summary=Summary(value=values))
        except OSError as error:
            # Ending the run here would lose the steps since the last checkpoint.
            if not self._has_warned:
                logger.warning(f"The logs in {self._directory} are incomplete from step {step}: {error.strerror}.")
            self._has_warned = True

    def close(self) -> None:
        """Closes the event file."""
        with contextlib.suppress(OSError):  # `write` has already reported the error
            self._events_writer.close()

    def _write_event(self, step: int, **event_fields: object) -> None:
        self._events_writer.write_event(Event(wall_time=time.time(), step=step, **event_fields))
        self._events_writer.flush()


def update_logged_step(directory: RunDirectory, step: int, metrics: Mapping[str, float]) -> None:
    """Merges `metrics` into the line of `step` in metrics.jsonl."""
    records = directory.read_metrics()
    for record in records:
        if record.get("step") == step:
            record.update(metrics)
    write_text_atomically(directory.path / METRICS_FILE, "".join(json.dumps(record) + "\n" for record in records))
    directory.upload_logs()


def _truncate_metrics(path: Path, last_step: int) -> None:
    """Rewrites or creates the file at `path`, with only the complete lines of the steps up to `last_step`."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    *terminated_lines, _unterminated_line = text.split("\n")
    retained_lines = []
    for line in terminated_lines:
        with contextlib.suppress(ValueError):  # a kill or a power failure may truncate a line
            if json.loads(line)["step"] <= last_step:
                retained_lines.append(f"{line}\n")
    write_text_atomically(path, "".join(retained_lines))
