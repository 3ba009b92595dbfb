"""The manifest's dataclasses. Their field names are the keys of `manifest.json`, so they cannot be renamed.

docs/bundle.md defines every key.
"""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

import msgspec

from confedge.data.labels import ClassLabels
from confedge.images.resize import Preprocess
from confedge.options import Backend, Precision
from confedge.system.files import compute_sha256

FORMAT_VERSION = 1
# At most this fraction of the certifying images has a top score below `Manifest.low_score`. It is part of the format.
LOW_SCORE_SHARE = 0.1

_INVALIDATED_VERDICT = "Uncertified: the bundle has changed since it was certified. Run `confedge calibrate` on it."


@dataclass(frozen=True)
class SourceGraph:
    """An FP32 graph from `image` to `logits`, from which `calibrate` can plan again."""

    model: str
    graph: str  # The file name in the bundle.
    preprocess: Preprocess
    flops: int  # Multiply-adds per image.
    fixed_batch: int | None = None
    # "named" by the user, or "found" by export. A "backbone" outputs features, and needs a linear classifier fitted
    # to the reference before it can be a stage. A "student" was distilled from the reference.
    role: Literal["named", "found", "backbone", "student"] = "named"
    licence: str | None = None
    head: tuple[float, ...] = ()  # A ConfNet head trained with the model: its weights, then its bias.


@dataclass(frozen=True)
class VerificationOutput:
    """A stage's outputs for one synthetic image, recorded at export."""

    picture: int  # The index in `generate_synthetic_frames()`.
    classes: tuple[int, ...]
    scores: tuple[float, ...]
    confidence: float

    def __post_init__(self) -> None:
        if not 0 < len(self.classes) == len(self.scores):
            raise ValueError(
                f"a probe needs one score per class and at least one class, but has {len(self.classes)} classes "
                f"and {len(self.scores)} scores"
            )


@dataclass(frozen=True)
class Stage:
    """One graph from `image` to `classes`, `scores` and `confidence`. An image exits if `confidence >= threshold`."""

    model: str
    graph: str  # The file name in the bundle.
    preprocess: Preprocess
    precision: Precision
    backend: Backend
    head: str
    # What the confidence was fitted to: "labels", or the reference's probability of the stage's class ("estimated").
    # Only older bundles have "reference", whose confidence estimates agreement with the reference, not correctness.
    calibration: Literal["labels", "estimated", "reference", "uncalibrated"]
    threshold: float | None  # None for the last stage.
    flops: int  # Multiply-adds per image.
    fixed_batch: int | None = None
    share: float | None = None  # The expected fraction of all images that exit at this stage.
    ms: float | None = None  # The expected latency per image.
    float_precision: Precision | None = None  # Overrides the precision of an INT8 graph's floating-point layers.
    probes: tuple[VerificationOutput, ...] = ()


@dataclass(frozen=True)
class Guarantee:
    """With probability at least `1 - risk`, the cascade loses at most `max_drop` points against the reference.

    This holds for images from the same distribution as the calibration images.
    """

    max_drop: float
    risk: float
    loss: Literal["accuracy", "disagreement"]
    images: int  # The number of images that certified the plan.
    protect: dict[str, float] = field(default_factory=dict)  # The recall budget of each protected class, in points.
    path: str = ""  # The manifest's fingerprint at certification.
    labelled_images: int | None = None  # How many of `images` had a label.


@dataclass(frozen=True)
class Limits:
    """The values of `--max-drop`, `--risk` and `--protect`, which `calibrate` keeps even for an uncertified bundle."""

    max_drop: float
    risk: float
    protect: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedVariant:
    """A source graph at one input size, precision and backend, with its milliseconds per image."""

    model: str
    graph: str  # The source's file name in the bundle.
    preprocess: Preprocess
    precision: Precision
    backend: Backend
    warm_ms: float
    cold_ms: float

    def __post_init__(self) -> None:
        if not (self.warm_ms > 0 and self.cold_ms > 0):
            raise ValueError(f"a variant's latencies must be positive, not {self.warm_ms} and {self.cold_ms}")


@dataclass(frozen=True)
class SavedSequence:
    """The inputs of the sequence of tests that depend on timing or on options, so that it can be tested again."""

    reference: SavedVariant
    variants: tuple[SavedVariant, ...]
    rejected: tuple[str, ...]  # The candidates that were rejected before planning.
    screening_images: tuple[str, ...]  # Content hashes.
    depends_on_screening_images: bool
    backend: str  # This and the next two are the values of the options.
    precision: str
    head: str


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`: the plan, its guarantee, and the checksums of the bundle's files."""

    labels: tuple[str, ...]
    stages: tuple[Stage, ...]
    sources: tuple[SourceGraph, ...]  # The reference is last.
    guarantee: Guarantee | None = None
    class_ids: tuple[str, ...] = ()
    decode_side: int | None = None  # Large JPEGs are decoded at a reduced size, with at least this shorter side.
    verdict: str = ""
    notes: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()  # Each model, size or precision that is not in the plan, with the reason.
    speedup: float | None = None
    device: str = ""
    provisional: bool = False  # Planned from estimated GPU latencies, which the target measures at first load.
    max_latency: float | None = None  # In milliseconds.
    fitted_images: tuple[str, ...] = ()  # The content hashes of images that may never certify this bundle.
    files: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each file, by name.
    format: int = FORMAT_VERSION
    limits: Limits | None = None
    batch_size: int = 1  # The number of images per call that the plan was timed with.
    sequence: SavedSequence | None = None
    targeted_labels: dict[str, int] = field(default_factory=dict)  # The class indices from `--labels`, by content hash.
    max_memory: float | None = None  # In MiB.
    low_score: float | None = None  # The `LOW_SCORE_SHARE` quantile of the certifying images' top softmax scores.

    def __post_init__(self) -> None:
        if not (self.stages and self.sources and self.labels):
            raise ValueError("stages, sources and labels must not be empty")
        thresholds = [stage.threshold for stage in self.stages]
        are_early_thresholds_valid = all(value is not None and 0 <= value <= 1 for value in thresholds[:-1])
        if not are_early_thresholds_valid or thresholds[-1] is not None:
            raise ValueError(
                "every stage but the last needs a threshold from 0 to 1, and the last must have none, "
                f"but the thresholds are {thresholds}"
            )
        if not all(0 <= class_index < len(self.labels) for class_index in self.targeted_labels.values()):
            raise ValueError(f"every value of targeted_labels must be a class index below {len(self.labels)}")
        for name in self.files:
            if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
                raise ValueError(f"the file name {name!r} is outside the bundle")

    @property
    def classes(self) -> ClassLabels:
        return ClassLabels(self.labels, self.class_ids)

    @property
    def reference(self) -> SourceGraph:
        return self.sources[-1]

    @property
    def ends_with_reference(self) -> bool:
        """Whether the last stage computes the reference's logits: the same model, pixels and precision."""
        stage = self.stages[-1]
        # A stage identifies its source by name only, and two models may share a name.
        sources_with_name = [source for source in self.sources if source.model == stage.model]
        return (
            sources_with_name == [self.reference]
            and stage.preprocess == self.reference.preprocess
            and stage.precision == "fp32"
            and self.decode_side is None
        )

    def compute_fingerprint(self) -> str:
        """Hash everything that determines a prediction. The guarantee holds only while this is unchanged.

        Changing the hashed bytes, including the field order of `Preprocess`, invalidates every existing guarantee.
        """
        stage_settings = [
            (self.files.get(stage.graph), stage.preprocess, stage.precision, stage.backend, stage.threshold)
            for stage in self.stages
        ]
        float_precisions = [stage.float_precision for stage in self.stages]
        return compute_sha256(msgspec.json.encode([stage_settings, float_precisions, self.decode_side]))

    def replace_stages(self, stages: tuple[Stage, ...]) -> "Manifest":
        """Return a copy with `stages`. It keeps the guarantee only if its fingerprint is the certified one."""
        updated = replace(self, stages=stages)
        if self.guarantee is None or self.guarantee.path == updated.compute_fingerprint():
            return updated
        return replace(updated, guarantee=None, verdict=_INVALIDATED_VERDICT)
