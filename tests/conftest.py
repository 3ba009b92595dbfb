"""Fixtures shared by the whole test suite."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings

import confedge
from confedge.cli import main
from confedge.exporter.profiling import LatencyProfiler, VariantLatency
from confedge.system.imports import import_optional
from tests.support.synthetic_images import save_npz
from tests.support.synthetic_models import build_color_model, save_model

# Each of the parallel test processes would otherwise start a spinning PyTorch thread for every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts a background job with SIGINT ignored, which the tests of Ctrl-C and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
import_optional("openvino", "The tests")  # Turns telemetry off before a test module imports OpenVINO directly.

FAKE_LATENCY_FACTORS = {"fp32": 1, "bf16": 1, "fp16": 0.5, "int8": 0.3}
FAKE_CASCADE_SPEEDUP = 2


@pytest.fixture(scope="session", autouse=True)
def isolated_test_environment(tmp_path_factory):
    """Use a temporary cache directory, and shorten export's timing runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONFEDGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("confedge.exporter.profiling._SECONDS_PER_VARIANT", 0.05)
        patch.setattr("confedge.exporter.stages._CASCADE_TIMING_SECONDS", 0.2)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real models and data sets. Tests that use it are skipped where it is missing."""
    directory = Path(os.environ.get("CONFEDGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no evaluation data in {directory}; set CONFEDGE_DATA")
    return directory


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The model files of a fast model that reads one corner of the image, and a slow one that reads all of it."""
    directory = tmp_path_factory.mktemp("models")
    small_model = save_model(directory / "small", build_color_model(visible_size=4))
    large_model = save_model(directory / "large", build_color_model(extra_layer_count=3))
    return small_model, large_model


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """An .npz file of 1,500 labelled images."""
    return save_npz(tmp_path_factory.mktemp("samples") / "samples.npz", 1500)


@pytest.fixture(scope="session")
def fixed_threshold_bundle(tmp_path_factory, models):
    """Both models at threshold 0.9: `make_easy_image` exits at stage 0, `make_hard_image` at stage 1. Read-only."""
    output_directory = tmp_path_factory.mktemp("fixed_threshold") / "bundle"
    return confedge.export(*models, threshold=0.9, output=output_directory).directory


@pytest.fixture(scope="session")
def certified_bundle(tmp_path_factory, models, samples):
    """Both models in FP32 on OpenVINO, planned with fake latencies. Read-only; `bundle` is a writable copy."""
    return export_with_fake_latencies(tmp_path_factory.mktemp("certified"), models, samples).directory


@pytest.fixture(scope="session")
def one_stage_bundle(tmp_path_factory, models, samples):
    """Like `certified_bundle`, with a budget so large that the small model is the only stage. Read-only."""
    result = export_with_fake_latencies(tmp_path_factory.mktemp("one_stage"), models, samples, max_drop=25)
    assert [stage.model for stage in result.manifest.stages] == [result.manifest.sources[0].model]
    return result.directory


@pytest.fixture
def bundle(certified_bundle, tmp_path):
    """A writable copy of `certified_bundle`."""
    return shutil.copytree(certified_bundle, tmp_path / "bundle")


@pytest.fixture
def fake_latency_profiler(monkeypatch):
    """Make export's plan independent of wall-clock timing."""
    install_fake_latencies(monkeypatch)


def export_with_fake_latencies(directory, models, samples, **options):
    with pytest.MonkeyPatch.context() as patch:
        install_fake_latencies(patch)
        output = directory / "bundle"
        return confedge.export(*models, data=samples, precision="fp32", backend="openvino", output=output, **options)


def install_fake_latencies(patch):
    """Derive each variant's latency from its FLOPs and precision, and fix the speedup of the whole cascade."""
    profile_variants, make_cache_key = LatencyProfiler.profile_variants, LatencyProfiler._make_cache_key

    def fake_profile_variants(self, variants):
        result = profile_variants(self, variants)  # The real profiler still finds the variants that cannot run.
        latencies = {}
        for variant in result.latencies:
            latency_ms = (0.1 + variant.flops / 1e7) * FAKE_LATENCY_FACTORS[variant.precision]
            latencies[variant] = VariantLatency(latency_ms, latency_ms)
        return replace(result, latencies=latencies)

    def fake_measure_cascade_and_reference(*_):
        return [np.ones(1), np.full(1, FAKE_CASCADE_SPEEDUP)]

    def fake_measure_rounds(_, stages, calls_per_round):
        return [np.ones((1, call_count)) for call_count in calls_per_round]

    patch.setattr(LatencyProfiler, "_measure_rounds", fake_measure_rounds)
    patch.setattr(LatencyProfiler, "_make_cache_key", lambda *arguments: ("fake", make_cache_key(*arguments)))
    patch.setattr(LatencyProfiler, "profile_variants", fake_profile_variants)
    patch.setattr("confedge.exporter.stages.measure_interleaved", fake_measure_cascade_and_reference)


class CliResult(NamedTuple):
    """The exit status, standard output and standard error of one command."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        """Standard output parsed as one JSON value."""
        return json.loads(self.out)

    @property
    def rows(self):
        """Standard output parsed as JSON Lines."""
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capfd):
    """A function that runs the command line in this process and returns a `CliResult`."""

    def run_cli(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        captured = capfd.readouterr()
        return CliResult(status, captured.out, captured.err)

    return run_cli
