"""Step 7: pass the recorded variants to the planner, and turn its plan into stage specifications."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confedge.array_types import IntArray
from confedge.bundle.manifest import Guarantee
from confedge.calibration.label_selection import LabelRequest
from confedge.calibration.planner import Plan, PlanSelection, build_reference_plan, select_plan
from confedge.calibration.sequence import PlanConstraints, build_plan_sequence, is_likely_to_pass
from confedge.calibration.targets import CalibrationTargets
from confedge.calibration.threshold_search import Candidate
from confedge.data.labels import ClassLabels
from confedge.data.samples import SampleSet
from confedge.exporter.recording import RecordedVariant
from confedge.exporter.stages import StageSpec, resolve_head_calibration
from confedge.options import POINT_ESTIMATE_RISK, ExportOptions
from confedge.runtime.drift import select_low_score


@dataclass(frozen=True)
class LabelForecast:
    """The speed that a number of targeted labels is expected to certify, from the stages' latencies.

    Attributes:
        count: The number of labels.
        speedup_over_plan: The expected speed over that of the plan that is certified without them.
        speedup: The expected speed over the reference's. None for a provisional plan.
    """

    count: int
    speedup_over_plan: float
    speedup: float | None


@dataclass(frozen=True)
class PlanningResult:
    """The planner's inputs and its selection, from which the stages, the verdict and the report are built."""

    options: ExportOptions
    constraints: PlanConstraints
    classes: ClassLabels
    samples: SampleSet  # The N images that were planned on.
    given_samples: SampleSet  # These include the near-duplicates.
    folds: IntArray  # (N,) fold index of each sample image; -1 for an image that cannot certify.
    targets: CalibrationTargets
    reference: RecordedVariant
    candidates: Sequence[RecordedVariant]  # `Plan.chain` indexes this sequence.
    selection: PlanSelection

    @property
    def plan(self) -> Plan:
        """The selected plan. Check `selection.plan` first if the constraints may be infeasible."""
        assert self.selection.plan is not None
        return self.selection.plan

    @property
    def labelled_image_count(self) -> int:
        """The number of certifying images with a label, whether random or targeted."""
        return int((self.selection.test_targets.labelled_mask & (self.folds >= 0)).sum())

    @property
    def has_labels(self) -> bool:
        """Whether the tests bound the loss of accuracy, and not the disagreement with the reference."""
        return self.labelled_image_count > 0 or self.is_fully_labelled

    @property
    def is_fully_labelled(self) -> bool:
        return bool(self.targets.labelled_mask.all())

    @property
    def is_provisional(self) -> bool:
        """Whether the latencies are estimates for an absent GPU, which must not be shown as measurements."""
        return self.reference.variant.backend.is_emulated

    @property
    def certifying_image_count(self) -> int:
        return int((self.folds >= 0).sum())

    @property
    def low_score(self) -> float | None:
        """The value of `Manifest.low_score`. None without a guarantee."""
        certifying_indices = np.flatnonzero(self.folds >= 0)
        if self.guarantee is None or not len(certifying_indices):
            return None
        scores = np.array([self.candidates[index].outputs.probabilities[:, 0] for index in self.plan.chain])
        return select_low_score(scores[self.plan.exit_stages[certifying_indices], certifying_indices].tolist())

    @property
    def guarantee(self) -> Guarantee | None:
        """None for a point estimate."""
        if self.options.risk == POINT_ESTIMATE_RISK:
            return None
        points_by_class = _resolve_protected_classes(self.options, self.classes)
        return Guarantee(
            max_drop=self.options.max_drop,
            risk=self.options.risk,
            loss="accuracy" if self.has_labels else "disagreement",
            images=self.certifying_image_count,
            protect={self.classes.names[class_index]: points for class_index, points in points_by_class.items()},
            labelled_images=self.labelled_image_count,
        )


def plan_cascade(
    candidates: Sequence[RecordedVariant],
    reference: RecordedVariant,
    targets: CalibrationTargets,
    folds: IntArray,
    *,
    classes: ClassLabels,
    samples: SampleSet,
    given_samples: SampleSet,
    options: ExportOptions,
) -> PlanningResult:
    """Select the fastest plan over `candidates` that meets `options`. Its `selection.plan` is None if none does."""
    points_by_class = _resolve_protected_classes(options, classes)
    constraints = PlanConstraints(
        budget=options.max_drop / 100,
        risk=options.risk,
        head=options.head,
        protect={class_index: points / 100 for class_index, points in points_by_class.items()},
        max_latency=options.max_latency,
        max_memory=options.max_memory,
    )
    first_hypothesis = _choose_first_hypothesis(candidates, reference, folds, constraints)
    planner_candidates = _list_planner_candidates(candidates, reference)
    sequence = build_plan_sequence(planner_candidates, targets, folds, constraints, first_hypothesis)
    selection = select_plan(sequence, samples.dataset.targeted_labels)
    return PlanningResult(
        options=options,
        constraints=constraints,
        classes=classes,
        samples=samples,
        given_samples=given_samples,
        folds=folds,
        targets=targets,
        reference=reference,
        candidates=candidates,
        selection=selection,
    )


def plan_reference_only(result: PlanningResult) -> PlanningResult | None:
    """Return `result` with the reference as its only stage; None if `--precision` or a limit forbids that."""
    plan = build_reference_plan(result.selection.sequence)
    if plan is None:
        return None
    return replace(result, selection=replace(result.selection, plan=plan, selected_level=None))


def list_stage_specs(result: PlanningResult) -> list[StageSpec]:
    """Return the specification of each stage of the plan."""
    plan = result.plan
    specs = []
    for stage_index, candidate_index in enumerate(plan.chain):
        recorded = result.candidates[candidate_index]
        is_last_stage = stage_index == len(plan.chain) - 1
        is_reference_stage = is_last_stage and recorded.variant.source == result.reference.variant.source
        latency_ms = recorded.latency.warm_latency_ms if stage_index == 0 else recorded.latency.cold_latency_ms
        spec = StageSpec(
            recorded=recorded,
            calibrated_head=resolve_head_calibration(
                plan.heads[stage_index], recorded, result.targets, is_reference_stage
            ),
            threshold=None if is_last_stage else plan.thresholds[stage_index],
            share=plan.exit_shares[stage_index],
            latency_ms=None if result.is_provisional else latency_ms,
        )
        specs.append(spec)
    return specs


def forecast_labelling(result: PlanningResult, request: LabelRequest) -> LabelForecast:
    reference_ms = result.reference.latency.warm_latency_ms
    return LabelForecast(
        count=len(request.image_indices),
        speedup_over_plan=round(result.plan.latency_ms / request.expected_latency_ms, 2),
        speedup=None if result.is_provisional else round(reference_ms / request.expected_latency_ms, 2),
    )


def _choose_first_hypothesis(
    candidates: Sequence[RecordedVariant], reference: RecordedVariant, folds: IntArray, constraints: PlanConstraints
) -> int | None:
    """Return the index of the reference at a lower precision that is tested first and alone, or None.

    If it fails, no other plan is tested. So where the FP32 reference is a candidate, a lower precision qualifies only
    if the images that cannot certify predict that it will pass. INT8 rarely does, and then competes like any other.
    """
    indices = [
        index
        for index, candidate in enumerate(candidates)
        if candidate.variant.source == reference.variant.source
        and candidate.variant.has_native_size
        and candidate.variant.precision != "fp32"
    ]
    if any(candidate.variant == reference.variant for candidate in candidates):
        is_fit_only = folds < 0
        reference_outputs, certifying_count = reference.outputs[is_fit_only], int((~is_fit_only).sum())
        indices = [
            index
            for index in indices
            if candidates[index].latency.warm_latency_ms < reference.latency.warm_latency_ms
            and is_likely_to_pass(
                candidates[index].outputs[is_fit_only], reference_outputs, certifying_count, constraints
            )
        ]
    return min(indices, key=lambda index: candidates[index].latency.warm_latency_ms, default=None)


def _resolve_protected_classes(options: ExportOptions, classes: ClassLabels) -> Mapping[int, float]:
    """Return the recall budget in points of each protected class, by class index."""
    return {
        classes.find_index(name): options.max_drop if points is None else points
        for name, points in options.protect.items()
    }


def _list_planner_candidates(candidates: Sequence[RecordedVariant], reference: RecordedVariant) -> list[Candidate]:
    # A cascade decodes each image once, so the full-size reference cannot follow a stage that decodes at reduced size.
    uses_reduced_decoding = any(recorded.variant.decode_side for recorded in candidates)
    planner_candidates = []
    for recorded in candidates:
        is_reference = recorded.variant == reference.variant
        candidate = Candidate(
            outputs=recorded.outputs,
            warm_latency_ms=recorded.latency.warm_latency_ms,
            cold_latency_ms=recorded.latency.cold_latency_ms,
            is_reference=is_reference,
            is_standalone=is_reference and uses_reduced_decoding,
            head="learned" if recorded.learned_head else None,
            memory=recorded.memory,
        )
        planner_candidates.append(candidate)
    return planner_candidates
