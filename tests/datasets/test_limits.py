"""Input that exceeds a size limit is rejected before it can use much memory."""

import struct
import subprocess
import sys
import zlib
from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests import layouts
from tests.layouts import write_file

# Runs the command line with the process's data segment limited to 1 GiB.
MEMORY_LIMITED_CLI = """
import resource
import sys

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from sgf_jax.cli.main import run

sys.exit(run(sys.argv[1:]))
"""


def encode_png_chunk(chunk_type, content):
    checksum = zlib.crc32(chunk_type + content)
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)


def write_oversized_png(path):
    """Writes a small file whose header declares 30,000 x 30,000 pixels of 8-bit RGB."""
    header = struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    chunks = [
        encode_png_chunk(b"IHDR", header),
        encode_png_chunk(b"IDAT", zlib.compress(bytes(99))),
        encode_png_chunk(b"IEND", b""),
    ]
    write_file(path, b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def write_too_many_objects(path):
    write_file(path, "0 1 1 1 1\n" * 3_000_000)


def write_oversized_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(2000 << 20)


def write_nested_xml_entities(path):
    """Writes UTF-16 XML whose entities would expand to 10**9 copies of a word."""
    entities = ['<!ENTITY e0 "car">']
    for level in range(9):
        references = f"&e{level};" * 10
        entities.append(f'<!ENTITY e{level + 1} "{references}">')
    write_file(path, f"<!DOCTYPE a [{''.join(entities)}]><annotation>&e9;</annotation>".encode("utf-16"))


def write_nested_yaml_aliases(path):
    """Writes YAML whose aliases would expand to 9**30 class names."""
    lines = ["a0: &a0 [x]"]
    for level in range(30):
        references = f"*a{level}," * 9
        lines.append(f"a{level + 1}: &a{level + 1} [{references}]")
    write_file(path, "\n".join([*lines, "train: images", "names: *a30"]))


class LimitCase(NamedTuple):
    write_dataset: Callable
    relative_path: str  # of the file to replace
    write_oversized_file: Callable
    message: str


LIMIT_CASES = {
    "pixels": LimitCase(layouts.write_dota, "train/images/img000001.png", write_oversized_png, "500000000 pixels"),
    "objects": LimitCase(layouts.write_yolo, "labels/train/img000001.txt", write_too_many_objects, "100,000"),
    "image label file": LimitCase(
        layouts.write_yolo, "labels/train/img000001.txt", write_oversized_sparse_file, "is 32 MB"
    ),
    "split label file": LimitCase(
        layouts.write_cvat_coco, "annotations/instances_Train.json", write_oversized_sparse_file, "is 1024 MB"
    ),
    "XML entities": LimitCase(
        layouts.write_dronevehicle, "train/trainlabelr/img000001.xml", write_nested_xml_entities, "never expanded"
    ),
    "YAML aliases": LimitCase(layouts.write_yolo, "drones.yaml", write_nested_yaml_aliases, "names should list"),
}


@pytest.mark.parametrize("case", LIMIT_CASES.values(), ids=LIMIT_CASES.keys())
def test_oversized_input_is_rejected_within_one_gigabyte_of_memory(tmp_path, case):
    case.write_dataset(tmp_path, rotated=False)
    case.write_oversized_file(tmp_path / case.relative_path)
    command = [sys.executable, "-c", MEMORY_LIMITED_CLI, "inspect", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert case.message in result.stderr
    assert case.relative_path in result.stderr
