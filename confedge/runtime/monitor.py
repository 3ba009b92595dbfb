"""The one call through which a command feeds its predictions to the drift test and the frame collector."""

from collections.abc import Hashable

from confedge.bundle.manifest import Manifest
from confedge.images.decode import Frame
from confedge.runtime.drift import DriftDetector
from confedge.runtime.frame_collector import CollectableImage, FrameCollector
from confedge.runtime.novelty_filter import NoveltyFilter
from confedge.runtime.prediction import Prediction


class PredictionMonitor:
    """Passes the predictions that are neither repeated nor correlated to `drift` and to `collector`. Thread-safe."""

    def __init__(
        self, manifest: Manifest, min_confidence: float = 0.0, collector: FrameCollector | None = None
    ) -> None:
        self.drift = DriftDetector(manifest, min_confidence)
        self._collector = collector
        self._novelty_filter = NoveltyFilter()

    def record_prediction(self, image: CollectableImage, prediction: Prediction, camera: Hashable = None) -> None:
        """Record one image's prediction. Errors and reused predictions are ignored.

        Args:
            image: The classified image.
            prediction: Its prediction.
            camera: Identifies the camera or video, if `image` is a `Frame` of one.
        """
        if prediction.stage is None or prediction.reused:
            return
        if camera is not None and isinstance(image, Frame):
            is_novel = self._novelty_filter.accept_camera_frame(camera, image)
        else:
            is_novel = self._novelty_filter.accept_still_image(prediction)
        if not is_novel:
            return
        has_disagreed = prediction.audit_index not in (None, prediction.classes[0])
        self.drift.record_exit(prediction.stage)
        self.drift.record_score(prediction.scores[0])
        if prediction.audit_index is not None:
            self.drift.record_audit(has_disagreed)
        if self._collector:
            self._collector.offer_image(image, prediction, has_disagreed)
