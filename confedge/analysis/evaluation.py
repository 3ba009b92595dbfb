"""The accuracy and confidence metrics of a bundle and its reference on a data set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from confedge.analysis.class_metrics import (
    NO_CLASS,
    ClassMetrics,
    ConfusionCell,
    compute_class_metrics,
    compute_confusion,
)
from confedge.analysis.loss_interval import compute_effective_image_count, compute_loss_interval
from confedge.analysis.stage_recording import RecordedChunk, concatenate_model_outputs, record_stages, replay_cascade
from confedge.array_types import BoolArray, FloatArray, IntArray
from confedge.bundle.manifest import Manifest
from confedge.bundle.storage import Bundle
from confedge.calibration.hypothesis_tests import PairedCounts
from confedge.calibration.metrics import (
    ConfidenceMetrics,
    PrecisionRecallCurve,
    compare_scores,
    compute_auroc,
    compute_ece,
    compute_reliability_bins,
)
from confedge.data.datasets import Dataset, open_datasets
from confedge.data.samples import scan_dataset
from confedge.errors import DataError, ImageError
from confedge.options import Backend
from confedge.runtime.backends.dataset_inference import run_on_dataset
from confedge.runtime.backends.registry import resolve_backend
from confedge.runtime.backends.runner import build_reference_runner
from confedge.runtime.cascade import Cascade
from confedge.runtime.loading import verify_bundle
from confedge.runtime.prediction import Prediction
from confedge.system.files import StrPath
from confedge.system.progress import logger, show_progress
from confedge.system.resources import get_cpu_count


@dataclass(frozen=True)
class StageMetrics:
    """One stage run alone on every image. The field names are keys of `eval --json`."""

    stage: int
    model: str
    top1: float
    top5: float
    scores: list[ConfidenceMetrics]  # Of the stage's head, max-softmax and entropy, in that order.


@dataclass(frozen=True)
class ReliabilityBin:
    """One non-empty bin of the reliability diagram. The field names are keys of `eval --json`."""

    confidence: float
    accuracy: float
    images: int


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `confedge.evaluate`. The field names are the keys of `eval --json`; see docs/results.md.

    Accuracies and shares are fractions. The fields that need labels cover the labeled images, and are None or empty
    if there are none.
    """

    images: int
    unreadable: int
    accuracy: float | None
    reference_accuracy: float | None
    agreement: float
    stage_share: list[float]
    ece: float | None
    auroc: float | None
    flops: float  # Mean multiply-adds per image.
    reference_flops: int
    classes: list[ClassMetrics]
    stages: list[StageMetrics]
    # Both are of the cascade's confidence. Without labels, a prediction is correct if it agrees with the reference.
    curve: PrecisionRecallCurve
    reliability: list[ReliabilityBin]
    labeled_images: int
    # The loss and the confusion matrix compare with the labels, or without any with the reference's predictions.
    loss: float
    loss_interval: tuple[float, float]
    independent_images: int  # The sample size behind `loss_interval`.
    confusion: list[ConfusionCell]


@dataclass(frozen=True)
class CascadePredictions:
    """One element per image of the data set."""

    classes: IntArray
    exit_stages: IntArray
    confidence: FloatArray


@dataclass(frozen=True)
class DetailedEvaluation:
    """An `EvaluationResult`, with arrays of one element per image of `dataset`. A missing class is `NO_CLASS`."""

    result: EvaluationResult
    manifest: Manifest  # With the stages that ran on this machine.
    dataset: Dataset
    predictions: CascadePredictions
    reference_classes: IntArray
    targets: IntArray  # The labels, or if no readable image has one, `reference_classes`.
    is_scored: BoolArray  # Whether the image is readable and has a target.


def evaluate_bundle(
    bundle: Bundle, data: StrPath, *, backend: Backend | str, ignore_labels: bool
) -> DetailedEvaluation:
    """Evaluate the cascade and its FP32 reference on `data`. `confedge.evaluate` has the arguments.

    With labels, the stage metrics need every stage's outputs for every image. On a CPU these determine the cascade's
    predictions, and also the reference's if it is the last stage, so each model runs once. The GPU executor resizes
    large frames on the device, which changes their pixels slightly, so there the cascade itself runs too.
    """
    dataset = open_datasets(data, bundle.manifest.classes, ignore_labels=ignore_labels)
    has_labels = dataset.labels is not None

    def log_unreadable(image_index: int, error: ImageError) -> None:
        logger.warning("Skipped %s: %s", dataset.names[image_index], error)

    is_on_gpu = resolve_backend(bundle.manifest.stages[-1].backend if backend == "auto" else backend).is_gpu
    can_replay = has_labels and not is_on_gpu
    can_skip_reference = can_replay and bundle.manifest.ends_with_reference
    if not can_skip_reference:
        bundle.check_has_sources()
    if can_replay:
        manifest, predictions = verify_bundle(bundle, backend, get_cpu_count()), None
    else:
        with Cascade.load(bundle.directory, backend=backend) as cascade:
            manifest = cascade.manifest
            stream = show_progress(cascade.predict_many(dataset.iterate_images()), "Cascade", len(dataset))
            predictions = _collect_predictions(enumerate(stream), manifest, len(dataset))

    if can_skip_reference:
        chunks = record_stages(bundle, manifest, dataset, log_unreadable)
        reference_classes = _get_last_stage_classes(chunks, len(dataset))
    else:
        chunks = record_stages(bundle, manifest, dataset, on_unreadable=None) if has_labels else []
        reference_classes = _predict_with_reference(bundle, manifest.stages[-1].backend, dataset, log_unreadable)
    if (reference_classes == NO_CLASS).all():
        raise DataError(f"{data}: None of its images can be read. Check the files.")

    if predictions is None:
        predictions = _collect_predictions(replay_cascade(manifest, chunks), manifest, len(dataset))
    return _compute_metrics(manifest, dataset, predictions, reference_classes, chunks)


def _get_last_stage_classes(chunks: Sequence[RecordedChunk], image_count: int) -> IntArray:
    """Return the last stage's class for each image, or `NO_CLASS` for an unreadable one."""
    classes = np.full(image_count, NO_CLASS)
    for chunk in chunks:
        classes[chunk.image_indices] = chunk.stages[-1].model_outputs.predicted_classes
    return classes


def _predict_with_reference(
    bundle: Bundle, backend_name: Backend, dataset: Dataset, on_unreadable: Callable[[int, ImageError], object]
) -> IntArray:
    """Return the reference's class for each image, decoded at full size, or `NO_CLASS` for an unreadable one."""
    runners = [(build_reference_runner(bundle, backend_name, get_cpu_count()), bundle.manifest.reference.preprocess)]
    classes = np.full(len(dataset), NO_CLASS)
    for chunk in run_on_dataset(runners, dataset, progress_title="Reference", on_unreadable=on_unreadable):
        logits = chunk.outputs[0][0]
        classes[chunk.image_indices] = logits.argmax(axis=1)
    return classes


def _collect_predictions(
    indexed_predictions: Iterable[tuple[int, Prediction]], manifest: Manifest, image_count: int
) -> CascadePredictions:
    """Convert predictions to arrays. An image without a class counts as a last-stage error with confidence 0."""
    classes = np.full(image_count, NO_CLASS)
    exit_stages = np.full(image_count, len(manifest.stages) - 1)
    confidence = np.zeros(image_count)
    for image_index, prediction in indexed_predictions:
        if prediction.index is not None:
            classes[image_index] = prediction.index
            exit_stages[image_index] = prediction.stage
            confidence[image_index] = prediction.confidence
    return CascadePredictions(classes, exit_stages, confidence)


def _compute_metrics(
    manifest: Manifest,
    dataset: Dataset,
    predictions: CascadePredictions,
    reference_classes: IntArray,
    chunks: Sequence[RecordedChunk],
) -> DetailedEvaluation:
    """Compute the metrics over the images that the reference classified, or those of them that have a label."""
    is_readable = reference_classes != NO_CLASS
    image_count = int(is_readable.sum())
    stage_shares = np.bincount(predictions.exit_stages[is_readable], minlength=len(manifest.stages)) / image_count

    is_labeled = is_readable & dataset.is_labeled
    has_labels = bool(is_labeled.any())
    targets = dataset.labels if has_labels and dataset.labels is not None else reference_classes
    is_scored = is_labeled if has_labels else is_readable
    classes, confidence = predictions.classes[is_scored], predictions.confidence[is_scored]
    is_correct = classes == targets[is_scored]
    is_reference_correct = reference_classes[is_scored] == targets[is_scored]
    class_metrics, stage_metrics = [], []
    if has_labels:
        class_metrics = compute_class_metrics(
            manifest.labels, targets[is_scored], classes, reference_classes[is_scored]
        )
        stage_metrics = _compute_stage_metrics(manifest, chunks, targets, is_scored)
    counts = PairedCounts.from_losses(is_reference_correct.astype(np.intp) - is_correct)
    independent_count = compute_effective_image_count(
        scan_dataset(dataset.select_subset(np.flatnonzero(is_scored))).groups
    )

    result = EvaluationResult(
        images=image_count,
        unreadable=len(dataset) - image_count,
        accuracy=float(is_correct.mean()) if has_labels else None,
        reference_accuracy=float(is_reference_correct.mean()) if has_labels else None,
        agreement=float((predictions.classes == reference_classes)[is_readable].mean()),
        stage_share=stage_shares.tolist(),
        ece=compute_ece(confidence, is_correct) if has_labels else None,
        auroc=compute_auroc(confidence, is_correct) if has_labels else None,
        flops=float(stage_shares @ np.cumsum([stage.flops for stage in manifest.stages])),
        reference_flops=manifest.reference.flops,
        classes=class_metrics,
        stages=stage_metrics,
        curve=PrecisionRecallCurve.from_scores(confidence, is_correct),
        reliability=_list_reliability_bins(confidence, is_correct),
        labeled_images=int(is_labeled.sum()),
        loss=counts.loss,
        loss_interval=compute_loss_interval(counts, independent_count, has_labels),
        independent_images=independent_count,
        confusion=compute_confusion(targets[is_scored], classes),
    )
    return DetailedEvaluation(result, manifest, dataset, predictions, reference_classes, targets, is_scored)


def _compute_stage_metrics(
    manifest: Manifest, chunks: Sequence[RecordedChunk], dataset_labels: IntArray, is_scored: BoolArray
) -> list[StageMetrics]:
    """`dataset_labels` and `is_scored` have one element per image of the data set."""
    if not chunks:
        return []
    image_indices = np.concatenate([chunk.image_indices for chunk in chunks])
    is_evaluated = is_scored[image_indices]
    labels = dataset_labels[image_indices][is_evaluated]
    stage_metrics = []
    for stage_index, stage in enumerate(manifest.stages):
        confidence = np.concatenate([chunk.stages[stage_index].confidence for chunk in chunks])[is_evaluated]
        outputs = concatenate_model_outputs(chunks, stage_index)[is_evaluated]
        confidence_by_head = {f"head ({stage.head})": confidence.astype(float)}
        scores = compare_scores(confidence_by_head, outputs, labels, len(manifest.labels))
        # A curve's first threshold accepts every image, so its precision is the accuracy.
        top1, top5 = scores[0].top1.precision[0], scores[0].top5.precision[0]
        stage_metrics.append(StageMetrics(stage=stage_index, model=stage.model, top1=top1, top5=top5, scores=scores))
    return stage_metrics


def _list_reliability_bins(confidence: FloatArray, is_correct: BoolArray) -> list[ReliabilityBin]:
    mean_confidences, accuracies, image_counts = compute_reliability_bins(confidence, is_correct)
    return [
        ReliabilityBin(confidence=float(mean_confidence), accuracy=float(accuracy), images=int(image_count))
        for mean_confidence, accuracy, image_count in zip(mean_confidences, accuracies, image_counts, strict=True)
    ]
