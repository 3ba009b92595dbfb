"""A sequential test for whether the stage shares, the low scores or the audited disagreement have left their baselines.

Each signal is a rate, tested against an upper bound by Page's CUSUM (1954). The shares sum to 1, so a share that falls
is detected as another that rises. While a rate is within its bound, the likelihood ratio from any start is a
supermartingale, so by Ville's inequality a statistic reaches h within N observations with probability at most
N * exp(-h). Half of `FALSE_ALARM_PROBABILITY` sets h, and the other half covers the sampling error of the bounds.
"""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from confedge.bundle.manifest import LOW_SCORE_SHARE, Manifest
from confedge.system.progress import logger

# The probability of any alarm within `FALSE_ALARM_HORIZON` independent images that are like the calibration images.
FALSE_ALARM_PROBABILITY = 0.01
FALSE_ALARM_HORIZON = 1_000_000
WINDOW_SIZE = 1000
DISAGREEMENT_SIGNAL = "disagreement"
LOW_SCORE_SIGNAL = "low_score"
# A score is low only if it is this far below the quantile. Saturated scores are tied, and rounding moves them together.
_SCORE_MARGIN = 1e-3
# A quantile that the bundle does not state is that of this many first images.
_QUANTILE_IMAGE_COUNT = 100
# The alternative hypotheses, as multiples of the bound's odds: one for small changes, and a faster one for large ones.
_ODDS_RATIOS = (2, 8)
# A rate that the bundle does not state is estimated at these observation counts, and the lowest bound is kept.
_BASELINE_COUNTS = (50, 100, 200, 400, 800, 1600)
_BISECTION_STEPS = 40


@dataclass(frozen=True)
class DriftSignal:
    """The state of one monitored rate.

    Attributes:
        name: "stage_N" for the share of stage N, "disagreement" for the audited predictions, or "low_score" for the
            share of top softmax scores below the baseline's quantile.
        count: The number of observations since the bundle was loaded.
        rate: The rate over the latest `WINDOW_SIZE` observations, or None before the first.
        bound: The highest rate that is consistent with the baseline. It is 1 until a baseline exists.
        is_drifting: Whether the alarm is raised. It clears once the observations no longer support it.
    """

    name: str
    count: int
    rate: float | None
    bound: float
    is_drifting: bool


class _CertifiedBounds(NamedTuple):
    """The upper bound of each rate, or None where the bundle certifies none."""

    shares: list[float | None]
    disagreement: float | None = None
    low_score_share: float | None = None


class DriftDetector:
    """Tests a stream of independent predictions, and logs each alarm. Thread-safe.

    `min_confidence` is that of the cascade. Above a stage's threshold it changes the shares from the certified ones.
    """

    def __init__(self, manifest: Manifest, min_confidence: float = 0.0) -> None:
        signal_count = len(manifest.stages) + 2
        risk = FALSE_ALARM_PROBABILITY / 2 / signal_count
        bounds = _compute_certified_bounds(manifest, min_confidence, risk)
        self._share_tests = [_RateTest(f"stage_{index}", bound, risk) for index, bound in enumerate(bounds.shares)]
        self._disagreement_test = _RateTest(DISAGREEMENT_SIGNAL, bounds.disagreement, risk)
        self._low_score_test = _RateTest(LOW_SCORE_SIGNAL, bounds.low_score_share, risk)
        self._low_score = None if bounds.low_score_share is None else manifest.low_score
        self._first_scores: list[float] = []
        self._lock = threading.Lock()

    def record_exit(self, stage_index: int) -> None:
        with self._lock:
            for index, test in enumerate(self._share_tests):
                test.record_observation(index == stage_index)

    def record_score(self, top_score: float) -> None:
        """Record the exit stage's highest softmax probability, which unlike a confidence depends on no fitted head."""
        with self._lock:
            if self._low_score is not None:
                self._low_score_test.record_observation(top_score < self._low_score - _SCORE_MARGIN)
                return
            self._first_scores.append(top_score)
            if len(self._first_scores) == _QUANTILE_IMAGE_COUNT:
                self._low_score = select_low_score(self._first_scores)

    def record_audit(self, has_disagreed: bool) -> None:
        with self._lock:
            self._disagreement_test.record_observation(has_disagreed)

    def get_signals(self) -> tuple[DriftSignal, ...]:
        """Return each stage's signal in order, then those of the disagreement and the low scores."""
        with self._lock:
            tests = (*self._share_tests, self._disagreement_test, self._low_score_test)
            return tuple(test.get_signal() for test in tests)


class _RateTest:
    """A one-sided CUSUM test of a Bernoulli rate. Without `bound`, the first observations are the baseline."""

    def __init__(self, name: str, bound: float | None, risk: float) -> None:
        self._name = name
        self._risk = risk
        self._is_self_starting = bound is None
        self._threshold = math.log(FALSE_ALARM_HORIZON * len(_ODDS_RATIOS) / risk)
        self._statistics = [0.0] * len(_ODDS_RATIOS)
        self._window: deque[bool] = deque(maxlen=WINDOW_SIZE)
        self._count = 0
        self._event_count = 0
        self._is_drifting = False
        self._set_bound(1.0 if bound is None else bound)

    def record_observation(self, is_event: bool) -> None:
        self._window.append(is_event)
        self._count += 1
        self._event_count += is_event
        # The cap lets an alarm clear in a time that does not depend on how long the drift lasted.
        self._statistics = [
            min(max(statistic + increment, 0.0), self._threshold)
            for statistic, increment in zip(self._statistics, self._increments[is_event], strict=True)
        ]
        max_statistic = max(self._statistics)
        if max_statistic >= self._threshold and not self._is_drifting:
            self._is_drifting = True
            logger.warning(
                "Drift: the rate of %s has risen above its bound of %.1f%%, so the guarantee may no longer hold. "
                "Run `confedge calibrate` on recent images; --collect saves them.",
                self._name,
                100 * self._bound,
            )
        elif self._is_drifting and not max_statistic:
            self._is_drifting = False
            logger.info("The rate of %s is within its bound again.", self._name)
        if self._is_self_starting and self._count in _BASELINE_COUNTS:
            bound = compute_upper_bound(
                self._event_count / self._count, self._count, self._risk / len(_BASELINE_COUNTS)
            )
            self._set_bound(min(self._bound, bound))

    def get_signal(self) -> DriftSignal:
        rate = sum(self._window) / len(self._window) if self._window else None
        return DriftSignal(self._name, self._count, rate, self._bound, self._is_drifting)

    def _set_bound(self, bound: float) -> None:
        """Store `bound`, and each alternative's log-likelihood ratio for a non-event and for an event."""
        self._bound = bound
        normalizers = [1 + (odds_ratio - 1) * bound for odds_ratio in _ODDS_RATIOS]
        self._increments = (
            [-math.log(normalizer) for normalizer in normalizers],
            [math.log(ratio / normalizer) for ratio, normalizer in zip(_ODDS_RATIOS, normalizers, strict=True)],
        )


def select_low_score(top_scores: Sequence[float]) -> float:
    """Return the `LOW_SCORE_SHARE` quantile of `top_scores`, an independent sample.

    A lower score has a probability above p only if at most that share of the sample fell in a range of probability p.
    So `compute_upper_bound(LOW_SCORE_SHARE, len(top_scores), risk)` bounds the probability, for any distribution.
    """
    return sorted(top_scores)[int(LOW_SCORE_SHARE * len(top_scores))]


def compute_upper_bound(rate: float, count: int, risk: float) -> float:
    """Return the Chernoff bound on a probability measured as `rate` in `count` trials. It fails with at most `risk`."""
    low, high = rate, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if middle >= 1:
            break
        pairs = ((rate, middle), (1 - rate, 1 - middle))
        divergence = sum(measured * math.log(measured / true) for measured, true in pairs if measured > 0)
        low, high = (low, middle) if count * divergence > -math.log(risk) else (middle, high)
    return high


def _compute_certified_bounds(manifest: Manifest, min_confidence: float, risk: float) -> _CertifiedBounds:
    guarantee, stages = manifest.guarantee, manifest.stages
    if guarantee is None or any(stage.threshold is not None and stage.threshold < min_confidence for stage in stages):
        return _CertifiedBounds([None] * len(stages))

    def compute_share_bound(share: float | None) -> float | None:
        return None if share is None else compute_upper_bound(share, guarantee.images, risk)

    share_bounds = [compute_share_bound(stage.share) for stage in stages]
    low_score_bound = None if manifest.low_score is None else compute_share_bound(LOW_SCORE_SHARE)
    # The guarantee bounds the audits only if it is on disagreement, and they compare with the unmodified reference.
    if len(stages) == 1:
        min_audited_share = 0.0 if manifest.decode_side else 1.0
    else:
        min_audited_share = 1 - (share_bounds[-1] or 1) if manifest.ends_with_reference else 0.0
    if guarantee.loss != "disagreement" or not min_audited_share:
        return _CertifiedBounds(share_bounds, None, low_score_bound)
    return _CertifiedBounds(share_bounds, min(guarantee.max_drop / 100 / min_audited_share, 1.0), low_score_bound)
