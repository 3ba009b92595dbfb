"""`LatencyProfiler` on real engines. Asserted latencies come from a fake timing loop."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

import confedge
from confedge.errors import BackendError
from confedge.exporter.profiling import LatencyProfiler, VariantLatency
from confedge.exporter.source_graphs import build_source_graph
from confedge.exporter.variants import Variant, VariantBuilder
from confedge.images.synthetic import generate_synthetic_frames
from confedge.models.loading import load_model
from confedge.runtime.backends.registry import resolve_backend

BASELINE_MS = 10


def make_unstable_samples():
    """A steady baseline, and a variant of 1.4 ms that other processes delay in most rounds."""
    variant_ms = np.array([1.4, 1.4, 6.7, 6.7, 6.7, 6.7, 6.7])
    return [np.full((7, 1), BASELINE_MS), np.column_stack([variant_ms, variant_ms])]


@pytest.fixture
def fake_timing_loop(monkeypatch, tmp_path):
    """Time the baseline alone at `BASELINE_MS`. In shared rounds it takes twice that, as on a machine under load."""

    def fake_measure_interleaved(functions, *_, **__):
        if len(functions) == 1:
            return [np.full((7, 2), BASELINE_MS)]
        cold_and_warm_ms = np.tile([6, 4], (7, 1))
        return [np.full((7, 1), 2 * BASELINE_MS), *[cold_and_warm_ms] * (len(functions) - 1)]

    timing_loop = Mock(wraps=fake_measure_interleaved)
    monkeypatch.setattr("confedge.exporter.profiling.measure_interleaved", timing_loop)
    monkeypatch.setenv("CONFEDGE_CACHE", str(tmp_path / "cache"))
    return timing_loop


@pytest.fixture
def builder_and_variants(models):
    """A builder, the baseline variant, and the same model at a smaller input size."""
    source, graph = build_source_graph(load_model(models[0]), [])
    baseline = Variant(source, source.preprocess, "fp32", resolve_backend("openvino"))
    resized = replace(baseline, preprocess=replace(source.preprocess, height=8, width=8))
    return VariantBuilder({source.graph: graph}, None), baseline, resized


def test_profile_variants_scales_by_baseline_and_caches_result(fake_timing_loop, builder_and_variants):
    builder, baseline, resized = builder_and_variants
    expected_latencies = {
        resized: VariantLatency(warm_latency_ms=2, cold_latency_ms=3),
        baseline: VariantLatency(warm_latency_ms=BASELINE_MS, cold_latency_ms=BASELINE_MS),
    }

    for _ in range(2):
        profiler = LatencyProfiler(builder, generate_synthetic_frames(), baseline)
        assert profiler.profile_variants([resized, baseline]).latencies == expected_latencies
        assert fake_timing_loop.call_count == 2


def test_profile_variants_measures_cached_variant_again_beside_its_new_sibling(fake_timing_loop, builder_and_variants):
    builder, baseline, resized = builder_and_variants
    sibling = replace(resized, backend=resolve_backend("onnxruntime"))
    profiler = LatencyProfiler(builder, generate_synthetic_frames(), baseline)
    profiler.profile_variants([resized])
    fake_timing_loop.side_effect = [[np.full((7, 1), BASELINE_MS), np.full((7, 2), 1.0), np.full((7, 2), 1.5)]]

    for _ in range(2):  # The second call finds both in the cache.
        latencies = profiler.profile_variants([resized, sibling]).latencies
        assert [latency.warm_latency_ms for latency in latencies.values()] == [1, 1.5]


def test_profile_variants_reports_failure_without_caching_it(fake_timing_loop, builder_and_variants, monkeypatch):
    builder, baseline, resized = builder_and_variants
    profiler = LatencyProfiler(builder, generate_synthetic_frames(), baseline)

    with monkeypatch.context() as patch:
        patch.setattr(builder, "build_graph", Mock(side_effect=BackendError("Out of memory.")))
        failed = profiler.profile_variants([resized])
    retried = profiler.profile_variants([resized])

    assert (failed.latencies, failed.failures) == ({}, {resized: "Out of memory."})
    assert (list(retried.latencies), retried.failures) == ([resized], {})


def test_profile_variants_repeats_unstable_measurement(fake_timing_loop, builder_and_variants):
    builder, baseline, resized = builder_and_variants
    profiler = LatencyProfiler(builder, generate_synthetic_frames(), baseline)
    fake_timing_loop.side_effect = [make_unstable_samples(), DEFAULT]

    assert profiler.profile_variants([resized]).latencies[resized].warm_latency_ms == 2


def test_profile_variants_reports_and_never_caches_unstable_measurement(fake_timing_loop, builder_and_variants, caplog):
    builder, baseline, resized = builder_and_variants
    profiler = LatencyProfiler(builder, generate_synthetic_frames(), baseline)
    fake_timing_loop.side_effect = [*[make_unstable_samples()] * 3, DEFAULT]

    with caplog.at_level("INFO", "confedge"):
        unstable, later = (profiler.profile_variants([resized]).latencies[resized] for _ in range(2))

    assert (unstable.warm_latency_ms, later.warm_latency_ms) == (pytest.approx(1.4), 2)
    assert "Latencies varied in 3 attempts" in caplog.text


def test_profile_variants_with_batch_size_reports_milliseconds_per_image(fake_timing_loop, builder_and_variants):
    builder, baseline, resized = builder_and_variants
    frames = generate_synthetic_frames()

    with closing(LatencyProfiler(builder, frames, baseline, batch_size=4)) as profiler:
        [[classify_frame], *_] = fake_timing_loop.call_args.args
        image_count = len(classify_frame(frames[0]).index)
        latency = profiler.profile_variants([resized]).latencies[resized]

    assert (image_count, latency.warm_latency_ms) == (4, 2 / 4)


def test_export_with_real_timing_stores_positive_latencies(models, samples, tmp_path):
    options = {"precision": "fp32", "backend": "openvino"}

    manifest = confedge.export(*models, data=samples, output=tmp_path / "bundle", **options).manifest

    assert manifest.speedup >= 1
    assert all(0 < stage.ms < np.inf for stage in manifest.stages)
