"""Starting `confedge run` and reading its rows. The expected labels are those of the fixtures in conftest.py."""

import csv
import json
import sys
import time

from tests.support.synthetic_images import COLORS

EXPECTED_PHOTO_LABELS = [None if index in (5, 11) else COLORS[index % 3] for index in range(20)]
EXPECTED_VIDEO_LABELS = [(frame_index, COLORS[frame_index // 20]) for frame_index in range(60)]


def read_rows(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    with path.open(newline="", errors="surrogateescape") as file:
        return [{column: cell or None for column, cell in row.items()} for row in csv.DictReader(file)]


def get_labels(rows):
    return [row["label"] for row in rows]


def get_frames_and_labels(rows):
    return [(row["frame"], row["label"]) for row in rows]


def build_command(*arguments):
    return [sys.executable, "-m", "confedge", *map(str, arguments)]


def wait_for_row_count(path, row_count):
    deadline = time.monotonic() + 120
    while not (path.exists() and len(read_rows(path)) == row_count):
        assert time.monotonic() < deadline, f"{path} did not reach {row_count} rows"
        time.sleep(0.02)
