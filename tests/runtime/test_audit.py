"""Auditing a cascade of one stage against the reference. test_stats.py has the audits against a last stage."""

from dataclasses import replace

import numpy as np
import pytest

import confedge
from confedge import Cascade
from confedge.bundle.storage import Bundle, write_bundle
from confedge.runtime.backends.runner import GraphRunner
from tests.support.synthetic_images import COLORS, make_easy_image, make_misleading_image

IMAGES = [make_easy_image("green"), make_misleading_image("blue", "red"), make_easy_image("red")]


def test_audit_of_one_stage_reports_reference_class_and_keeps_predictions(one_stage_bundle, cpu_backend_name):
    with Cascade.load(one_stage_bundle, color="rgb", audit=1, backend=cpu_backend_name) as cascade:
        predictions = [*map(cascade.predict, IMAGES), *cascade.predict_many(IMAGES)]
        batch_indices = cascade.predict_batch(np.array(IMAGES)[..., ::-1], color="bgr").index

    assert [prediction.label for prediction in predictions] == ["green", "red", "red"] * 2
    assert [COLORS[prediction.audit_index] for prediction in predictions] == ["green", "blue", "red"] * 2
    assert batch_indices.tolist() == [1, 0, 0]
    assert (cascade.stats.images, cascade.stats.audit.checked, cascade.stats.audit.disagreed) == (9, 9, 3)


def test_audit_of_one_stage_samples_its_rate_and_compiles_nothing_during_calls(one_stage_bundle, monkeypatch):
    with Cascade.load(one_stage_bundle, color="rgb", audit=0.2) as cascade:
        monkeypatch.setattr(GraphRunner, "_compile_engine", lambda *_: pytest.fail("compiled during a call"))
        list(cascade.predict_many(IMAGES * 200))

    assert 60 < cascade.stats.audit.checked < 200


def test_audit_of_packed_one_stage_warns_that_reference_is_missing(one_stage_bundle, tmp_path, caplog):
    confedge.pack(one_stage_bundle, format="runtime", output=tmp_path / "packed")

    with Cascade.load(tmp_path / "packed", color="rgb", audit=1) as cascade:
        assert cascade.predict(IMAGES[0]).label == "green"

    assert cascade.stats.audit is None
    assert "Nothing is audited" in caplog.text


def test_audit_of_reference_alone_checks_nothing(certified_bundle, tmp_path):
    bundle = Bundle.open(certified_bundle)
    manifest = replace(bundle.manifest, stages=bundle.manifest.stages[-1:])
    write_bundle(tmp_path / "bundle", manifest, {name: bundle.read(name) for name in manifest.files}, force=False)

    with Cascade.load(tmp_path / "bundle", color="rgb", audit=1) as cascade:
        assert cascade.predict(IMAGES[1]).label == "blue"

    assert cascade.stats.audit is None
