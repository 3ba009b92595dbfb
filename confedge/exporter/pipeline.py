"""The steps of `export` and `calibrate`, in execution order. Each step takes values and returns a value.

1. Convert the models to source graphs, and add first stages (`export` only): `source_graphs`, `students`, `pretrained`.
2. Derive variants of each source graph by input size, precision and backend: `variants`.
3. Measure their latencies: `profiling`.
4. Discard the slow and the inaccurate ones: `selection`.
5. Record the outputs of the others on the sample images, and for `--max-memory` their memory: `recording`, `memory`.
6. Attach trained and meta heads: `learned_heads`.
7. Choose and certify the stages and thresholds: `planning`.
8. Fuse the heads into the graphs, verify them and time the cascade: `stages`, `timing_workload`.
9. Describe the result and build the manifest: `summary`, `unused_variants`.

With `--threshold`, `fixed_threshold` replaces steps 3, 4 and 7. With `--labels`, `saved_sequence` replaces 2 to 4.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from confedge.bundle.manifest import Guarantee, Limits, Manifest, SavedSequence, SourceGraph
from confedge.calibration.sequence import FOLD_COUNT
from confedge.data.labels import UNLABELED, ClassLabels
from confedge.data.samples import SampleSet
from confedge.errors import PlanError
from confedge.exporter import fixed_threshold, planning, selection, summary
from confedge.exporter.learned_heads import attach_learned_head
from confedge.exporter.memory import add_stage_memory
from confedge.exporter.model_order import check_model_order
from confedge.exporter.planning import PlanningResult
from confedge.exporter.planning_samples import select_planning_samples
from confedge.exporter.pretrained import PretrainedCandidates, load_pretrained_candidates
from confedge.exporter.profiling import create_profiler
from confedge.exporter.recording import OutputRecorder, record_candidates, record_reference
from confedge.exporter.rejection import Rejection
from confedge.exporter.saved_sequence import SelectedVariants, restore_sequence, save_sequence
from confedge.exporter.source_graphs import build_source_graph
from confedge.exporter.stages import FusedCascade, build_stages, measure_speedup
from confedge.exporter.students import distill_students
from confedge.exporter.timing_workload import build_timing_workload
from confedge.exporter.unused_variants import list_unused_variants
from confedge.exporter.variants import VariantBuilder, get_screening_hashes
from confedge.images.decode import Frame
from confedge.models.imagenet import is_imagenet
from confedge.models.loading import LoadedModel
from confedge.options import POINT_ESTIMATE_RISK, ExportOptions
from confedge.runtime.backends.protocol import InferenceBackend
from confedge.runtime.gpu.driver import get_device_info
from confedge.system.files import StrPath
from confedge.system.progress import logger
from confedge.system.resources import get_processor_name

_SOURCE_CHECK_FRAME_COUNT = 4
_STAGE_CHECK_FRAME_COUNT = 16


@dataclass(frozen=True)
class SourceSet:
    """The result of step 1: the FP32 graphs that every variant derives from."""

    sources: tuple[SourceGraph, ...]  # The reference is last.
    graphs: Mapping[str, bytes]  # Serialized ONNX by `SourceGraph.graph`.
    rejections: tuple[Rejection, ...] = ()
    training_image_hashes: frozenset[str] = frozenset()  # Of the images that any of the models was trained on.


@dataclass(frozen=True)
class ExportInputs:
    """Everything that steps 2 to 9 read."""

    source_set: SourceSet
    classes: ClassLabels
    samples: SampleSet | None  # None only with `options.threshold`.
    backends: Sequence[InferenceBackend]  # In order of preference.
    options: ExportOptions
    previous_manifest: Manifest | None = None  # Of the bundle that `calibrate` replaces.
    saved_sequence: SavedSequence | None = None  # Replaces steps 2 to 4.


@dataclass(frozen=True)
class BundleDraft:
    """A bundle that is ready to write."""

    manifest: Manifest
    files: Mapping[str, bytes]  # The source and stage graphs by filename.
    planning_result: PlanningResult | None  # None with `--threshold`.


@dataclass(frozen=True)
class _CascadeResult:
    """The result of steps 2 to 8, with or without planning."""

    cascade: FusedCascade
    sources: tuple[SourceGraph, ...]  # Those worth storing for a later `calibrate`.
    fitted_image_hashes: Sequence[str]  # Of the images that influenced the choice or the conversion of a variant.
    verdict: str
    notes: tuple[str, ...] = ()
    rejections: tuple[str, ...] = ()
    sequence: SavedSequence | None = None
    guarantee: Guarantee | None = None
    speedup: float | None = None
    planning_result: PlanningResult | None = None


@dataclass(frozen=True)
class _PlannedCascade:
    """The result of steps 2 to 7."""

    builder: VariantBuilder
    selected: SelectedVariants
    recording_rejections: Sequence[Rejection]
    excludes_screening_images: bool
    planning_result: PlanningResult


def build_source_set(models: list[LoadedModel], samples: SampleSet | None, options: ExportOptions) -> SourceSet:
    """Convert `models` to source graphs. It empties `models`, so that each network is freed once converted."""
    frames = _load_source_check_frames(samples)
    sources: list[SourceGraph] = []
    graphs: dict[str, bytes] = {}
    training_hashes = frozenset(image_hash for model in models for image_hash in model.spec.training_image_hashes)
    while models:
        source, graph = build_source_graph(models.pop(0), frames, layer=options.layer)
        sources.append(source)
        graphs[source.graph] = graph
    return SourceSet(tuple(sources), graphs, (), training_hashes)


def add_first_stages(inputs: ExportInputs, train_data: Sequence[StrPath], ignore_labels: bool) -> SourceSet:
    """Run the rest of step 1 for a single model: distill students from it, or else load pretrained models."""
    source_set, classes, samples = inputs.source_set, inputs.classes, inputs.samples
    assert samples is not None
    [reference] = source_set.sources
    students = distill_students(
        reference,
        source_set.graphs[reference.graph],
        classes=classes,
        samples=samples,
        train_data=train_data,
        backends=inputs.backends,
        options=inputs.options,
        ignore_labels=ignore_labels,
    )
    pretrained = PretrainedCandidates()
    if not students.sources or is_imagenet(classes):  # Students supersede backbones, but not complete classifiers.
        pretrained = load_pretrained_candidates(reference, classes, _load_source_check_frames(samples))
    return SourceSet(
        sources=(*students.sources, *pretrained.sources, reference),
        graphs={**students.graphs, **pretrained.graphs, **source_set.graphs},
        rejections=(*students.rejections, *pretrained.rejections),
        training_image_hashes=source_set.training_image_hashes | students.training_image_hashes,
    )


def _load_source_check_frames(samples: SampleSet | None) -> list[Frame]:
    return samples.load_frames(samples.screening_indices[:_SOURCE_CHECK_FRAME_COUNT]) if samples else []


def build_bundle_draft(inputs: ExportInputs) -> BundleDraft:
    """Run steps 2 to 9.

    Raises:
        PlanError: No plan meets the constraints in `inputs.options`.
        ModelError: A model that the user named cannot run, or its outputs are unusable.
    """
    with _limit_blas_threads():
        if inputs.options.threshold is None:
            result = _build_planned_cascade(inputs)
        else:
            result = _build_fixed_cascade(inputs, inputs.options.threshold)
    manifest = _build_manifest(inputs, result)
    source_files = {source.graph: inputs.source_set.graphs[source.graph] for source in manifest.sources}
    return BundleDraft(manifest, {**source_files, **result.cascade.graphs}, result.planning_result)


def plan_without_building(inputs: ExportInputs) -> PlanningResult:
    """Run steps 2 to 7. It raises as `build_bundle_draft` does."""
    with _limit_blas_threads():
        return _plan_cascade(inputs).planning_result


def get_device_name(backend: InferenceBackend) -> str:
    """Return the name of the GPU or the processor on which `backend` runs here."""
    return get_device_info().name if backend.is_gpu and not backend.is_emulated else get_processor_name()


def _limit_blas_threads() -> AbstractContextManager[object]:
    """The planner's matrices are small, and BLAS threads that spin after a call would slow the engines being timed."""
    limiter: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limiter


def _select_variants(inputs: ExportInputs, builder: VariantBuilder, recorder: OutputRecorder) -> SelectedVariants:
    """Run steps 2 to 4. Closing the profiler frees its engine before recording compiles others."""
    sources, options = inputs.source_set.sources, inputs.options
    logger.info("Timing each precision and backend")
    with closing(
        create_profiler(builder, recorder.samples, sources[-1], inputs.backends, options.batch_size)
    ) as profiler:
        context = selection.SelectionContext(profiler, recorder, inputs.backends, options)
        reference_variant, reference_latency = selection.select_reference_variant(context, sources[-1])
        targets = record_reference(recorder, reference_variant, len(inputs.classes))
        selected = selection.select_float_variants(context, sources, reference_variant)
        if sum(source.role == "named" for source in sources) == 1:
            selected = selection.add_resized_variants(context, selected)
            selected = selection.screen_first_stages(context, selected, reference_variant, targets)
        selected = selection.add_int8_variants(context, selected, reference_variant)
        selected = selection.profile_selected_variants(context, selected)
    return SelectedVariants(
        reference=reference_variant,
        reference_latency=reference_latency,
        latencies=selected.latencies,
        rejections=tuple(map(str, (*inputs.source_set.rejections, *selected.rejections))),
        depends_on_screening_images=selected.depends_on_screening_images,
        targets=targets,
    )


def _plan_cascade(inputs: ExportInputs) -> _PlannedCascade:
    classes, options, saved = inputs.classes, inputs.options, inputs.saved_sequence
    assert inputs.samples is not None
    certifying = options.risk != POINT_ESTIMATE_RISK
    samples = select_planning_samples(inputs.samples, certifying, saved.screening_images if saved else ())
    builder = VariantBuilder(inputs.source_set.graphs, samples)
    recorder = OutputRecorder(builder, samples)

    # Steps 2 to 4.
    selected = restore_sequence(saved, inputs.source_set.sources, inputs.backends) if saved else None
    if selected is None:
        selected = _select_variants(inputs, builder, recorder)

    # Step 5.
    targets = selected.targets or record_reference(recorder, selected.reference, len(classes))
    recorded = record_candidates(
        recorder,
        selected.latencies,
        reference_variant=selected.reference,
        reference_latency=selected.reference_latency,
        targets=targets,
        class_count=len(classes),
    )
    if inputs.previous_manifest is None:
        check_model_order(recorded.candidates, recorded.reference, targets)
    candidates = list(recorded.candidates)
    if options.precision in ("auto", "fp32"):
        candidates.append(recorded.reference)
    if options.max_memory is not None:
        candidates = add_stage_memory(candidates, builder, inputs.backends[0])

    # Step 6. Images that ranked variants or set INT8 ranges are not independent of the plan, so they cannot certify it.
    has_int8_candidate = any(candidate.variant.precision == "int8" for candidate in candidates)
    excludes_screening_images = selected.depends_on_screening_images or has_int8_candidate
    folds = samples.assign_folds(excludes_screening_images, certifying=certifying, fold_count=FOLD_COUNT)
    logger.info("Planning")
    candidates = [attach_learned_head(candidate, options, targets, folds) for candidate in candidates]

    # Step 7.
    planning_result = planning.plan_cascade(
        candidates,
        recorded.reference,
        targets,
        folds,
        classes=classes,
        samples=samples,
        given_samples=inputs.samples,
        options=options,
    )
    if planning_result.selection.plan is None:
        raise PlanError(summary.explain_infeasible_plan(planning_result))
    return _PlannedCascade(builder, selected, recorded.rejections, excludes_screening_images, planning_result)


def _build_planned_cascade(inputs: ExportInputs) -> _CascadeResult:
    planned = _plan_cascade(inputs)
    builder, planning_result = planned.builder, planned.planning_result

    # Step 8. The plan adds up stage latencies, so the measured cascade can still be slower than the reference.
    cascade, speedup = _fuse_and_time_plan(builder, planning_result)
    notes: tuple[str, ...] = ()
    if speedup is not None and speedup < 1:
        reference_result = planning.plan_reference_only(planning_result)
        if reference_result is not None:
            notes = (summary.format_slow_cascade_note(speedup),)
            planning_result = reference_result
            cascade, speedup = _fuse_and_time_plan(builder, planning_result)

    # Step 9.
    candidate_sources = {candidate.variant.source for candidate in planning_result.candidates}
    sources = tuple(
        source
        for source in inputs.source_set.sources
        if source.role in ("named", "student") or source in candidate_sources
    )
    screening_hashes = get_screening_hashes(planning_result.samples)
    plan_rejections = (*planned.recording_rejections, *list_unused_variants(planning_result))
    return _CascadeResult(
        cascade=cascade,
        sources=sources,
        fitted_image_hashes=screening_hashes if planned.excludes_screening_images else [],
        verdict=summary.format_verdict(planning_result, speedup),
        notes=(*notes, *summary.list_notes(planning_result)),
        rejections=(*planned.selected.rejections, *map(str, plan_rejections)),
        sequence=save_sequence(planned.selected, sources, screening_hashes, inputs.options),
        guarantee=planning_result.guarantee,
        speedup=speedup,
        planning_result=planning_result,
    )


def _fuse_and_time_plan(builder: VariantBuilder, result: PlanningResult) -> tuple[FusedCascade, float | None]:
    """Return the plan's stages, and their measured speedup over the reference; None for a provisional plan."""
    workload = build_timing_workload(result)
    specs = planning.list_stage_specs(result)
    checked = slice(_STAGE_CHECK_FRAME_COUNT)
    cascade = build_stages(builder, specs, workload.frames[checked], workload.image_indices[checked])
    if result.is_provisional:
        return cascade, None
    if [spec.recorded.variant for spec in specs] == [result.reference.variant]:
        return cascade, 1.0
    logger.info("Timing the cascade and the reference model")
    return cascade, measure_speedup(builder, cascade, result.reference.variant, result.classes, workload.batches)


def _build_fixed_cascade(inputs: ExportInputs, threshold: float) -> _CascadeResult:
    sources, samples, options = inputs.source_set.sources, inputs.samples, inputs.options
    class_count = len(inputs.classes)
    builder = VariantBuilder(inputs.source_set.graphs, samples)

    # Step 2.
    variants = fixed_threshold.list_fixed_variants(sources, inputs.backends, options)

    # Steps 5 and 6, and one head for each stage.
    if samples is None:
        image_indices, frames = fixed_threshold.generate_check_frames()
        specs = fixed_threshold.list_uncalibrated_specs(builder, variants, frames, threshold, options, class_count)
    else:
        recorder = OutputRecorder(builder, samples)
        targets, recorded = fixed_threshold.record_fixed_variants(recorder, variants, class_count)
        folds = samples.assign_folds(exclude_screening_images=False, certifying=False, fold_count=FOLD_COUNT)
        recorded = [attach_learned_head(candidate, options, targets, folds) for candidate in recorded]
        specs = fixed_threshold.list_calibrated_specs(recorded, targets, threshold, options)
        image_indices, frames = fixed_threshold.sample_check_frames(samples)

    # Steps 8 and 9.
    return _CascadeResult(
        cascade=build_stages(builder, specs, frames, image_indices),
        sources=sources,
        fitted_image_hashes=get_screening_hashes(samples) if samples and options.precision == "int8" else [],
        verdict=summary.FIXED_THRESHOLD_VERDICT,
    )


def _build_manifest(inputs: ExportInputs, result: _CascadeResult) -> Manifest:
    sources, samples, options = result.sources, inputs.samples, inputs.options
    limits = Limits(options.max_drop, options.risk, options.protect)
    fitted_image_hashes: set[str] = set()
    targeted_labels: dict[str, int] = {}
    previous = inputs.previous_manifest
    if previous is not None:
        # A source that this device has no use for may serve on the next one.
        sources = previous.sources
        fitted_image_hashes.update(previous.fitted_images)
        targeted_labels.update(previous.targeted_labels)
        if options.threshold is not None and previous.limits is not None:
            limits = replace(limits, protect=previous.limits.protect)
    if samples is not None:
        is_fitted = np.isin(samples.hashes, result.fitted_image_hashes)
        fitted_image_hashes.update(samples.mark_fitted(is_fitted).fitted_hashes)
        if samples.dataset.targeted_labels is not None:
            labels_by_hash = zip(samples.hashes, samples.dataset.targeted_labels.tolist(), strict=True)
            targeted_labels.update((image_hash, label) for image_hash, label in labels_by_hash if label != UNLABELED)
    return Manifest(
        labels=inputs.classes.names,
        class_ids=inputs.classes.ids,
        stages=result.cascade.stages,
        sources=sources,
        guarantee=result.guarantee,
        decode_side=result.cascade.decode_side,
        verdict=result.verdict,
        notes=result.notes,
        rejected=result.rejections,
        speedup=result.speedup,
        device=get_device_name(inputs.backends[0]),
        # A fixed-threshold bundle is never provisional: it has no plan for the target GPU to reconsider.
        provisional=result.planning_result is not None and result.planning_result.is_provisional,
        max_latency=options.max_latency,
        max_memory=options.max_memory,
        fitted_images=tuple(sorted(fitted_image_hashes)),
        limits=limits,
        batch_size=options.batch_size,
        sequence=result.sequence,
        targeted_labels=targeted_labels,
        low_score=result.planning_result.low_score if result.planning_result else None,
    )
