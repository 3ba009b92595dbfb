"""Testing the packed graph against the reference, with the planner's own hypothesis tests."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confedge.array_types import PixelArray
from confedge.bundle.manifest import Guarantee, Limits, Manifest
from confedge.bundle.storage import Bundle
from confedge.calibration.heads import ConfidenceHead
from confedge.calibration.outputs import ModelOutputs
from confedge.calibration.planner import PlanSelection, select_plan
from confedge.calibration.sequence import Disagreements, LatencyLevel, PlanConstraints, PlanSequence
from confedge.calibration.targets import CalibrationTargets
from confedge.calibration.threshold_search import Candidate, Route
from confedge.data.datasets import Dataset
from confedge.data.samples import SampleSet
from confedge.errors import DataError, ImageError
from confedge.exporter.recording_cache import concatenate_arrays
from confedge.images.batching import map_frame_batches
from confedge.images.resize import Preprocess, resize_frame
from confedge.options import DEFAULT_MAX_BATCH_SIZE, Backend
from confedge.packing.sessions import open_session
from confedge.runtime.backends.runner import build_reference_runner
from confedge.system.progress import show_progress
from confedge.system.resources import get_cpu_count


@dataclass(frozen=True)
class GraphTest:
    """The test of `model.onnx` in one runtime. The field names are keys of `pack --json`; see docs/results.md."""

    backend: str
    images: int
    labelled_images: int
    lost: int
    gained: int
    agreement: float
    failure: str | None


def run_graph_tests(
    bundle: Bundle, graph: bytes, samples: SampleSet, limits: Limits, backend_names: Sequence[Backend]
) -> list[GraphTest]:
    """Test `graph` in each runtime, on one image of each group of `samples` that may certify `bundle`.

    Raises:
        DataError: No image may certify.
    """
    manifest = bundle.manifest
    dataset = samples.dataset.select_subset(np.flatnonzero(samples.is_representative & ~samples.already_fitted))
    if len(dataset) == 0:
        raise DataError("The bundle was fitted on all of these images, so they cannot test it. Use held-out images.")

    reference_runner = build_reference_runner(bundle, backend_names[0], get_cpu_count())
    sessions = [open_session(graph, name, get_cpu_count()) for name in backend_names]
    batch_outputs = []
    for images in _iterate_input_batches(dataset, manifest.reference.preprocess):
        planes = np.ascontiguousarray(np.transpose(images, (0, 3, 1, 2)), np.float32)
        # Only the predicted class enters a test, so probabilities serve as logits.
        scores = [reference_runner.run(images)[0], *(session(planes)[0] for session in sessions)]
        batch_outputs.append([vars(ModelOutputs.from_logits(batch_scores)) for batch_scores in scores])
    reference, *outputs = (ModelOutputs(**concatenate_arrays(parts)) for parts in zip(*batch_outputs, strict=True))

    constraints = PlanConstraints(
        budget=limits.max_drop / 100,
        risk=limits.risk,
        protect={
            manifest.classes.find_index(name): (limits.max_drop if points is None else points) / 100
            for name, points in limits.protect.items()
        },
    )
    targets = CalibrationTargets(reference, dataset.labels)
    return [
        _summarize_test(name, _test_outputs(graph_outputs, targets, constraints, dataset), manifest)
        for name, graph_outputs in zip(backend_names, outputs, strict=True)
    ]


def has_layer_fitted_on(manifest: Manifest, samples: SampleSet) -> bool:
    """Return whether `samples` include the calibration images, and a stage has a whole layer fitted on those.

    The planner tests such a layer on held-out outputs. The packed graph's outputs on those images are biased.
    """
    backbone_names = {source.model for source in manifest.sources if source.role == "backbone"}
    if not any(stage.head == "meta" or stage.model in backbone_names for stage in manifest.stages):
        return False
    # The screening images are the only calibration images that a bundle records.
    screening_hashes = manifest.sequence.screening_images if manifest.sequence else manifest.fitted_images
    return not screening_hashes or not set(screening_hashes).isdisjoint(samples.hashes)


def build_graph_guarantee(guarantee: Guarantee, test: GraphTest, graph_checksum: str) -> Guarantee:
    """Return the bundle's `guarantee` for a graph that passed `test`."""
    return replace(
        guarantee,
        loss="accuracy" if test.labelled_images else "disagreement",
        images=test.images,
        labelled_images=test.labelled_images,
        path=graph_checksum,
    )


def _iterate_input_batches(dataset: Dataset, preprocess: Preprocess) -> Iterator[list[PixelArray]]:
    results = map_frame_batches(
        lambda frames: [resize_frame(frame, preprocess) for frame in frames], dataset.iterate_images(), get_cpu_count()
    )
    remaining_results = iter(show_progress(results, "Testing model.onnx", len(dataset)))
    while batch := list(itertools.islice(remaining_results, DEFAULT_MAX_BATCH_SIZE)):
        images = []
        for result in batch:
            if isinstance(result, ImageError):  # The file has changed since it was scanned.
                raise result
            images.append(result)
        yield images


def _test_outputs(
    outputs: ModelOutputs, targets: CalibrationTargets, constraints: PlanConstraints, dataset: Dataset
) -> PlanSelection:
    """Test a sequence of one plan, whose only stage is the packed graph. Its latency is irrelevant."""
    differs = outputs.predicted_classes != targets.reference.predicted_classes
    disagreements = Disagreements(np.flatnonzero(differs), outputs.predicted_classes[differs])
    sequence = PlanSequence(
        candidates=[Candidate(outputs, warm_latency_ms=1, cold_latency_ms=1)],
        calibration=targets,
        folds=np.zeros(len(outputs), np.intp),
        constraints=constraints,
        levels=[LatencyLevel(Route(chain=(0,)), 1, disagreements, disagreements)],
        heads={0: ConfidenceHead("max-softmax")},
    )
    return select_plan(sequence, dataset.targeted_labels)


def _summarize_test(backend_name: str, selection: PlanSelection, manifest: Manifest) -> GraphTest:
    [result] = selection.level_results
    failure = None
    if result.degraded_class is not None:
        failure = f"failed for the recall of {manifest.labels[result.degraded_class]}"
    elif result.failure is not None:
        failure = "failed for the budget"
    return GraphTest(
        backend=backend_name,
        images=result.counts.image_count,
        labelled_images=int(selection.test_targets.labelled_mask.sum()),
        lost=result.counts.lost_count,
        gained=result.counts.gained_count,
        agreement=1 - len(result.level.disagreements.image_indices) / result.counts.image_count,
        failure=failure,
    )
