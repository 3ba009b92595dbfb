"""The inputs on which `export` and `calibrate` could overstate or lose a guarantee."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import confedge
from confedge.bundle.manifest import Limits
from confedge.errors import ConfedgeError, ModelError, PlanError, UsageError
from confedge.exporter import engine_files, pipeline
from confedge.exporter.source_graphs import build_source_graph
from confedge.exporter.students import DistilledStudents
from confedge.models.loading import load_model
from tests.support.synthetic_images import make_noisy_images, save_npz
from tests.support.synthetic_models import build_color_model, save_model

QUICK_OPTIONS = {"precision": "fp32", "backend": "openvino", "head": "max-softmax"}
pytestmark = pytest.mark.usefixtures("fake_latency_profiler")


@pytest.fixture(scope="module")
def light_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light_models")
    small = save_model(directory / "small", build_color_model(visible_size=4))
    return small, save_model(directory / "large", build_color_model(extra_layer_count=2))


def test_export_on_near_copies_of_20_scenes_counts_20_images_and_ships_reference(light_models, tmp_path):
    scenes, labels = make_noisy_images(20)
    noise = np.random.default_rng(0).integers(0, 2, (1000, *scenes.shape[1:]), np.uint8)
    np.savez(
        tmp_path / "stills.npz", images=np.repeat(scenes, 50, axis=0).clip(0, 254) + noise, labels=np.repeat(labels, 50)
    )

    manifest = confedge.export(
        *light_models, data=tmp_path / "stills.npz", output=tmp_path / "out", **QUICK_OPTIONS
    ).manifest

    assert [stage.model for stage in manifest.stages] == ["large.toml"]
    assert manifest.guarantee.images == 20
    assert "1,000 given, in 20 independent groups" in manifest.verdict


def test_export_with_repeated_data_reads_labelled_and_unlabelled_sources(cli, light_models, tmp_path):
    labelled, unlabelled = save_npz(tmp_path / "a.npz", 300), save_npz(tmp_path / "b.npz", 400, seed=1, labelled=False)
    options = ["-o", tmp_path / "bundle", "--precision", "fp32", "--backend", "openvino", "--json"]

    missing = cli("export", *light_models, "--data", tmp_path / "missing", "--data", labelled, *options)
    manifest = cli("export", *light_models, "--data", labelled, "--data", unlabelled, *options).json

    assert (missing.status, "missing: No such file" in missing.err) == (1, True)
    guarantee = manifest["guarantee"]
    assert (guarantee["images"], guarantee["labelled_images"], guarantee["loss"]) == (700, 300, "accuracy")
    assert [stage["calibration"] for stage in manifest["stages"]] == ["labels", "labels"]


@pytest.mark.parametrize(("labelled", "message"), [(True, "points less accurate than"), (False, "much smaller")])
def test_export_with_weak_model_last_raises_error_about_order(light_models, tmp_path, labelled, message):
    data = save_npz(tmp_path / "data.npz", 300, labelled=labelled)

    with pytest.raises(ModelError, match=rf"small\.toml is .*{message}.*with large\.toml last"):
        confedge.export(*reversed(light_models), data=data, output=tmp_path / "bundle", **QUICK_OPTIONS)


def test_calibrate_on_10_images_keeps_certified_plan_unless_forced(bundle, tmp_path):
    data, original = save_npz(tmp_path / "few.npz", 10, seed=3), confedge.info(bundle)

    with pytest.raises(PlanError, match=r"1,500 images.*10 independent images.*--force"):
        confedge.calibrate(bundle, data, **QUICK_OPTIONS)
    assert confedge.info(bundle) == original
    assert len(confedge.calibrate(bundle, data, force=True, **QUICK_OPTIONS).manifest.stages) == 1


def test_calibrate_of_uncertified_bundle_keeps_limits_and_batch_size(light_models, tmp_path):
    data = save_npz(tmp_path / "data.npz", 300)
    limits = {"risk": 0.5, "max_drop": 0.1, "protect": {"red": None}}
    confedge.export(*light_models, data=data, output=tmp_path / "bundle", batch_size=4, **limits, **QUICK_OPTIONS)

    manifest = confedge.calibrate(tmp_path / "bundle", data, **QUICK_OPTIONS).manifest

    assert (manifest.limits, manifest.batch_size, manifest.guarantee) == (Limits(**limits), 4, None)
    assert "in batches of 4" in manifest.verdict


def test_export_and_calibrate_keep_student_and_never_certify_on_its_images(light_models, tmp_path, monkeypatch):
    source, graph = build_source_graph(load_model(light_models[0]), [])

    def fake_distill_students(*_, samples, **__):
        student = replace(source, role="student")
        return DistilledStudents((student,), {source.graph: graph}, (), frozenset(samples.hashes[:300]))

    monkeypatch.setattr(pipeline, "distill_students", fake_distill_students)
    data = save_npz(tmp_path / "data.npz", 900)

    exported = confedge.export(
        light_models[1], data=data, output=tmp_path / "bundle", max_drop=2, **QUICK_OPTIONS
    ).manifest
    calibrated = confedge.calibrate(tmp_path / "bundle", data, **QUICK_OPTIONS).manifest

    for manifest in (exported, calibrated):
        assert [source.role for source in manifest.sources] == ["student", "named"]
        assert manifest.stages[0].model == "small.toml"
        assert 500 <= manifest.guarantee.images <= 600
        assert "300 used in training" in manifest.verdict


def test_export_with_train_data_that_cannot_be_used_raises_usage_error(light_models, samples, tmp_path):
    with pytest.raises(UsageError, match="only for a single model"):
        confedge.export(*light_models, data=samples, train_data=tmp_path, output=tmp_path / "bundle")
    with pytest.raises(UsageError, match="both --data and --train-data"):
        confedge.export(light_models[1], data=samples, train_data=[samples], output=tmp_path / "bundle")


def test_calibrate_with_existing_engine_file_raises_error_before_any_work(bundle, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_files, "_find_engine_builder", lambda: None)
    monkeypatch.setattr(engine_files, "_make_engine_suffix", lambda _: "fake")
    monkeypatch.setattr("confedge.commands.export.load_bundle_inputs", lambda *_, **__: pytest.fail("work started"))
    (tmp_path / "stage0-fp16-fake.engine").write_bytes(b"")

    with pytest.raises(ConfedgeError, match=r"stage0-fp16-fake\.engine already exists"):
        confedge.calibrate(bundle, samples, backend="tensorrt", save_engines=tmp_path)


def test_get_device_name_of_real_gpu_backend_is_name_of_gpu(monkeypatch):
    monkeypatch.setattr(pipeline, "get_device_info", lambda: SimpleNamespace(name="Fake GPU"))

    assert pipeline.get_device_name(SimpleNamespace(is_gpu=True, is_emulated=False)) == "Fake GPU"
    assert pipeline.get_device_name(SimpleNamespace(is_gpu=True, is_emulated=True)) != "Fake GPU"


def test_export_in_fp16_on_400_images_certifies_at_least_reference_alone(light_models, tmp_path):
    data = save_npz(tmp_path / "data.npz", 400)
    options = {"backend": "tensorrt", "precision": "fp16", "head": "max-softmax"}

    manifest = confedge.export(*light_models, data=data, output=tmp_path / "bundle", **options).manifest

    assert (manifest.stages[-1].model, manifest.stages[-1].precision) == ("large.toml", "fp16")
    assert manifest.guarantee.images == 400


def test_export_with_single_video_as_data_certifies_no_cascade(models, video_path, tmp_path):
    options = {"data": video_path, "precision": "fp32", "max_drop": 60}

    certified_manifest = confedge.export(*models, output=tmp_path / "certified", **options).manifest
    estimated_manifest = confedge.export(*models, risk=0.5, output=tmp_path / "estimated", **options).manifest

    assert certified_manifest.guarantee.images == 1  # The whole video is one group.
    assert [stage.model for stage in certified_manifest.stages] == ["large.toml"]
    assert any("independent" in note for note in certified_manifest.notes)
    assert estimated_manifest.stages[0].model == "small.toml"
