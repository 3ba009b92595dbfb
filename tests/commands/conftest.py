import os

import numpy as np
import pytest
from PIL import Image

from tests.commands.run_outputs import EXPECTED_VIDEO_LABELS
from tests.support.synthetic_images import COLORS, make_easy_image, save_video


@pytest.fixture
def photo_directory(tmp_path):
    """Twenty JPEG files, of which 05.jpg is truncated and 11.jpg is empty."""
    directory = tmp_path / "photos"
    directory.mkdir()
    for index in range(20):
        Image.fromarray(make_easy_image(COLORS[index % 3], 200, 200)).save(directory / f"{index:02}.jpg")
    os.truncate(directory / "05.jpg", 800)
    os.truncate(directory / "11.jpg", 0)
    return directory


@pytest.fixture
def video_path(tmp_path):
    """Twenty frames of each color. Consecutive frames differ by one gray level."""
    frames = [make_easy_image(color, 240, 320) + np.uint8(index % 2) for index, color in EXPECTED_VIDEO_LABELS]
    return save_video(tmp_path / "video.AVI", frames)
