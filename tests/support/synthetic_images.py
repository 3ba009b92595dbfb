"""Generated images, data sets and videos whose class is their dominant color."""

import numpy as np
import pytest
from PIL import Image

COLORS = ["red", "green", "blue"]
SIZE = 16  # The default height and width, in pixels.


def make_easy_image(color, height=SIZE, width=SIZE):
    """Return a uniform RGB image. `color` is a name in COLORS or an RGB triple."""
    rgb = np.eye(3)[COLORS.index(color)] * 200 + 30 if isinstance(color, str) else color
    return np.full((height, width, 3), rgb, np.uint8)


def make_hard_image(color):
    """Return an image of `color` whose top-left 4x4 pixels, the small model's only input, are gray."""
    image = make_easy_image(color)
    image[:4, :4] = 128
    return image


def make_misleading_image(color, corner_color):
    """Return an image of `color` that the small model confidently classifies as `corner_color`."""
    image = make_easy_image(color)
    image[:4, :4] = make_easy_image(corner_color, 4, 4)
    return image


def make_noisy_images(count, seed=0):
    """Return `count` images of a weak color plus Gaussian noise, and their labels.

    The mean of the whole image nearly always gives the label. The mean of a 4x4 corner usually does.
    """
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, len(COLORS), count)
    color_offsets = np.eye(3)[labels] * rng.uniform(3, 60, (count, 1))
    pixels = 100 + color_offsets[:, None, None, :] + rng.normal(0, 35, (count, SIZE, SIZE, 3))
    return pixels.clip(0, 255).astype(np.uint8), labels


def save_npz(path, count, seed=0, labelled=True):
    """Write `count` noisy images as an .npz data set, and return `path`."""
    images, labels = make_noisy_images(count, seed)
    if labelled:
        np.savez(path, images=images, labels=labels, classes=COLORS)
    else:
        np.savez(path, images=images)
    return path


def save_image_directory(path, count, seed=0):
    """Write `count` noisy images as PNG files with one subdirectory per class, and return `path`."""
    images, labels = make_noisy_images(count, seed)
    for image_index, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_directory = path / COLORS[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{image_index:04}.png")
    return path


def save_video(path, frames):
    """Write RGB `frames` as a video at 10 frames per second, and return `path`. Skip the test without OpenCV."""
    cv2 = pytest.importorskip("cv2")
    codec = "mp4v" if path.suffix == ".mp4" else "MJPG"
    height, width = frames[0].shape[:2]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (width, height))
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path
