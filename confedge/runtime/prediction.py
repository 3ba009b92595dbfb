"""The result of classifying one image."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Prediction:
    """The result for one image. If `label` is None, either `unsure` is true or `error` gives the reason.

    Attributes:
        label: The name of the predicted class.
        index: The index of that class in `Cascade.labels`.
        confidence: The output of the exit stage's confidence head, from 0 to 1.
        stage: The index of the stage at which the image exited, from 0.
        classes: The indices of that stage's most probable classes, in descending order of score.
        scores: The softmax probability of each of `classes`.
        error: Why the image could not be classified, or None.
        unsure: Whether `confidence` is below `min_confidence`. The most probable class is still `classes[0]`.
        reused: Whether this repeats an earlier prediction, for an unchanged scene or a stable track. No model ran.
        raw: For a tracked box that was classified, this frame's prediction before smoothing.
        audit_index: If this prediction was audited, the class index that the larger model gave.
    """

    label: str | None = None
    index: int | None = None
    confidence: float | None = None
    stage: int | None = None
    classes: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()
    error: str | None = None
    unsure: bool = False
    reused: bool = False
    raw: "Prediction | None" = None
    audit_index: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class BatchPrediction:
    """The result of `Cascade.predict_batch`: arrays of shape (N,), in the order of the images.

    Attributes:
        index: The class index. It is -1 below `min_confidence`, and where the scores are not finite.
        confidence: As `Prediction.confidence`. It is NaN where the scores are not finite.
        stage: The index of the stage at which the image exited. It is -1 where the scores are not finite.
    """

    index: NDArray[np.int64]
    confidence: NDArray[np.float32]
    stage: NDArray[np.int64]

    @classmethod
    def create_empty(cls, image_count: int) -> "BatchPrediction":
        return cls(np.empty(image_count, np.int64), np.empty(image_count, np.float32), np.empty(image_count, np.int64))

    def __len__(self) -> int:
        return len(self.index)
