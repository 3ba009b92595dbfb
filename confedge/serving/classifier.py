"""The bundle that is being served, and its replacement while requests are in flight."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from confedge.errors import ConfedgeError, summarize_exception
from confedge.images.batching import try_decode_image
from confedge.images.decode import Frame, decode_image
from confedge.runtime.cascade import Cascade
from confedge.runtime.crops import crop_frames
from confedge.runtime.drift import WINDOW_SIZE
from confedge.runtime.frame_collector import FrameCollector
from confedge.runtime.monitor import PredictionMonitor
from confedge.runtime.prediction import Prediction
from confedge.system.files import StrPath, compute_sha256
from confedge.system.progress import logger
from confedge.system.resources import map_large_allocations, release_freed_memory

_BUNDLE_ID_LENGTH = 12


class Classifier:
    """One loaded version of the bundle, with its drift test. Thread-safe. `load_options` go to `Cascade.load`.

    Attributes:
        bundle_id: A hash of everything that determines a reply.
        recent_stages: The exit stage of the latest predictions.
        recent_audits: For the latest audits, whether the larger model disagreed.
    """

    def __init__(self, bundle: StrPath, collector: FrameCollector | None = None, **load_options: Any) -> None:
        with map_large_allocations():  # Otherwise resident memory grows with each reload.
            self.cascade = Cascade.load(bundle, **load_options)
        manifest = self.cascade.manifest
        identity = msgspec.json.encode([manifest.compute_fingerprint(), manifest.labels])
        self.bundle_id = compute_sha256(identity)[:_BUNDLE_ID_LENGTH]
        self.monitor = PredictionMonitor(manifest, load_options.get("min_confidence", 0.0), collector)
        self.recent_stages: deque[int] = deque(maxlen=WINDOW_SIZE)
        self.recent_audits: deque[bool] = deque(maxlen=WINDOW_SIZE)

    def classify_image(self, image: Frame | bytes, camera: Hashable = None) -> Prediction:
        """Classify one image, which is a frame of `camera` unless that is None. Raises `ImageError`."""
        if camera is not None:
            image = decode_image(image, None, self.cascade.manifest.decode_side)
        prediction = self.cascade.predict(image)
        self._record_prediction(image, prediction, camera)
        return prediction

    def classify_images(self, images: Sequence[Frame | bytes]) -> list[Prediction]:
        """Classify several images. One that cannot be decoded gives a prediction with `error` set."""
        predictions = list(self.cascade.predict_many(images))
        for image, prediction in zip(images, predictions, strict=True):
            self._record_prediction(image, prediction, None)
        return predictions

    def classify_worker_batch(self, images: Sequence[bytes], cameras: Sequence[Hashable]) -> list[Prediction]:
        """Like `classify_images`, but on the calling thread alone. `cameras` has the camera of each image, or None."""
        frames = [try_decode_image(image, None, self.cascade.manifest.decode_side) for image in images]
        predictions = self.cascade.predict_worker_batch(frames)
        for image, frame, camera, prediction in zip(images, frames, cameras, predictions, strict=True):
            if isinstance(frame, Frame):
                self._record_prediction(image if camera is None else frame, prediction, camera)
        return predictions

    def classify_boxes(
        self, image: Frame | bytes, boxes: Sequence[Sequence[float]], camera: Hashable = None
    ) -> list[Prediction]:
        """Classify regions of `image`, in pixels. An empty region gives a prediction with `error` set."""
        frame = decode_image(image)
        predictions = self.cascade.predict_crops(frame, boxes)
        for box_index, (crop, prediction) in enumerate(zip(crop_frames(frame, boxes, False), predictions, strict=True)):
            if isinstance(crop, Frame):
                self._record_prediction(crop, prediction, None if camera is None else (camera, box_index))
        return predictions

    def format_prediction(self, prediction: Prediction) -> dict[str, Any]:
        """Return the JSON object that HTTP and MQTT clients receive."""
        fields = {
            "label": prediction.label,
            "index": prediction.index,
            "confidence": prediction.confidence,
            "stage": prediction.stage,
            "unsure": prediction.unsure,
            "bundle_id": self.bundle_id,
        }
        if prediction.error:
            fields["error"] = prediction.error
        return fields

    def _record_prediction(self, image: Frame | bytes, prediction: Prediction, camera: Hashable) -> None:
        if prediction.stage is None:
            return
        self.recent_stages.append(prediction.stage)
        if prediction.audit_index is not None:
            self.recent_audits.append(prediction.audit_index != prediction.classes[0])
        self.monitor.record_prediction(image, prediction, camera)


class ReloadableClassifier:
    """Lends the current `Classifier`, and closes a replaced one after its last user. Thread-safe.

    Attributes:
        current: The classifier that new requests get. Use `acquire_classifier` to classify with it.
    """

    def __init__(self, load_classifier: Callable[[], Classifier]) -> None:
        self._load_classifier = load_classifier
        self.current = load_classifier()
        self.reload_count = 0
        self.failed_reload_count = 0
        self._users: list[Classifier] = []  # One element per call in progress.
        self._condition = threading.Condition()

    @contextmanager
    def acquire_classifier(self) -> Iterator[Classifier]:
        with self._condition:
            classifier = self.current
            self._users.append(classifier)
        try:
            yield classifier
        finally:
            with self._condition:
                self._users.remove(classifier)
                self._condition.notify_all()

    def reload_bundle(self) -> None:
        """Load the bundle again and switch to it. After any failure, the current one keeps serving."""
        try:
            classifier = self._load_classifier()
        except Exception as error:
            reason = str(error) if isinstance(error, ConfedgeError) else f"{summarize_exception(error)}."
            logger.error("Reload failed, so bundle %s is still serving. %s", self.current.bundle_id, reason)
            self.failed_reload_count += 1
        else:
            with self._condition:
                classifier, self.current = self.current, classifier
            logger.info("Reloaded: serving bundle %s.", self.current.bundle_id)
            self._close_when_idle(classifier)
            del classifier
            gc.collect()  # The engines are freed with their last reference, which may be part of a cycle.
            release_freed_memory()
            self.reload_count += 1

    def close(self) -> None:
        self._close_when_idle(self.current)

    def _close_when_idle(self, classifier: Classifier) -> None:
        with self._condition:
            self._condition.wait_for(lambda: classifier not in self._users)
        classifier.cascade.close()
