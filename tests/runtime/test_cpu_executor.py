"""`CpuExecutor`, through exported bundles."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import confedge
from confedge import Cascade, ImageError
from confedge.bundle.storage import Bundle
from confedge.images.decode import Frame
from confedge.runtime.backends import openvino_cpu
from confedge.runtime.backends.runner import build_cascade_runners
from confedge.runtime.loading import load_stages
from tests.support.gpu_bundles import get_labels_and_stages
from tests.support.synthetic_images import make_easy_image, make_noisy_images
from tests.support.synthetic_models import build_color_model, build_onnx_model, save_model

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "bundle_format_1"


def test_classify_with_different_preprocessing_resizes_for_each_stage(tmp_path):
    """The first stage's center crop is gray, so it escalates. Only the second stage's input includes the blue edge."""
    first_model = save_model(tmp_path / "first", build_color_model(), fit="crop", crop=0.8, interpolation="bicubic")
    last_model = save_model(tmp_path / "last", build_color_model(visible_size=24, shape=("N", 3, 24, 24)), mean=0.25)
    confedge.export(first_model, last_model, threshold=0.9, output=tmp_path / "bundle")
    image = np.full((300, 1200, 3), 128, np.uint8)
    image[:, :200] = [0, 0, 255]

    prediction = Cascade.load(tmp_path / "bundle", color="rgb").predict(image)

    assert (prediction.label, prediction.stage) == ("blue", 1)


@pytest.mark.parametrize("bundle_name", ["fp32", "int8"])
def test_cascade_compiles_nothing_after_load(certified_bundle, bundle_name, monkeypatch):
    directory = FIXTURE_DIRECTORY / "int8" if bundle_name == "int8" else certified_bundle
    images = make_noisy_images(45)[0]
    with Cascade.load(directory, color="rgb", threads=2, audit=0.5) as cascade, ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(openvino_cpu, "create_core", Mock(side_effect=AssertionError("compiled in a call")))

        expected = [cascade.predict(image).index for image in images]

        assert [prediction.index for prediction in cascade.predict_many(images)] == expected
        assert [prediction.index for prediction in pool.map(cascade.predict, images)] == expected
        assert cascade.predict_batch(images).index.tolist() == expected
        assert all(prediction.label for prediction in cascade.predict_crops(images[0], [(0, 0, 16, 16)] * 11))


@pytest.mark.parametrize(("exit_share", "expected_batch_size"), [(None, 4), (0.8, 4), (0.95, 1)])
def test_later_stage_has_batches_only_if_enough_images_reach_it(
    fixed_threshold_bundle, exit_share, expected_batch_size
):
    bundle = Bundle.open(fixed_threshold_bundle)
    first, last = bundle.manifest.stages
    stages = [replace(first, share=exit_share), last]

    runners = build_cascade_runners(stages, [bundle.read(stage.graph) for stage in stages], thread_count=2)

    assert [runner.large_batch_size for runner in runners] == [16, expected_batch_size]


def test_classify_from_later_stage_with_shared_input_resizes_frames(fixed_threshold_bundle):
    _, executor = load_stages(Bundle.open(fixed_threshold_bundle), "auto", 1)

    predictions = executor.classify([Frame(make_easy_image("green", 40, 60))], first_stage=1)

    assert get_labels_and_stages(predictions) == [("green", 1)]


def test_classify_with_non_finite_scores_escalates_or_fails_at_last_stage(models, tmp_path, monkeypatch):
    # For a blue image, the second logit is the square root of a negative number.
    nodes = [
        ("GlobalAveragePool", ["x"], "pooled"),
        ("Flatten", ["pooled"], "flat"),
        ("MatMul", ["flat", "weights"], "mixed"),
        ("Sqrt", ["mixed"], "y"),
    ]
    weights = {"weights": np.float32([[900, 0, 0], [0, 900, 0], [0, -800, 900]])}
    nan_model = save_model(tmp_path / "nan", build_onnx_model(nodes, weights), scores="logits")
    # Export rejects a model with non-finite outputs for the synthetic images, so it gets only a green image.
    monkeypatch.setattr(
        "confedge.exporter.fixed_threshold.generate_synthetic_frames", lambda: [Frame(make_easy_image("green"))]
    )
    confedge.export(nan_model, models[1], threshold=0, output=tmp_path / "nan_first")
    confedge.export(nan_model, threshold=0, output=tmp_path / "nan_last")
    blue_image = make_easy_image("blue")

    prediction = Cascade.load(tmp_path / "nan_first", color="rgb").predict(blue_image)

    assert (prediction.label, prediction.stage) == ("blue", 1)
    with pytest.raises(ImageError, match="not finite"):
        Cascade.load(tmp_path / "nan_last", color="rgb").predict(blue_image)
