"""The public `Cascade`: argument checks, lifetime, and delegation to an executor."""

import os
import time
from collections import deque
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence, Sized
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from confedge.bundle.manifest import Guarantee
from confedge.bundle.storage import Bundle
from confedge.errors import ConfedgeError, ImageError, UsageError, make_closed_error
from confedge.images.batching import ImageInput, apply_to_frames, map_frame_batches
from confedge.images.decode import Color, Frame, ImageLike, check_color, decode_image
from confedge.options import DEFAULT_MAX_BATCH_SIZE, MAX_BATCH_SIZE_LIMIT, Backend
from confedge.runtime.audit import open_auditor
from confedge.runtime.crops import crop_frames
from confedge.runtime.dynamic_batcher import DynamicBatcher
from confedge.runtime.executor import Executor
from confedge.runtime.frame_batch import FrameBatch
from confedge.runtime.gpu.interop import is_on_gpu
from confedge.runtime.loading import load_stages
from confedge.runtime.prediction import BatchPrediction, Prediction
from confedge.runtime.prefetch import delay_pending_results, split_for_prefetch
from confedge.runtime.scene_cache import SceneCache
from confedge.runtime.sources.capture import Capture
from confedge.runtime.sources.files import SkipPredicate, iterate_file_batches
from confedge.runtime.sources.reader import SourceLike, open_live_sources, split_sources
from confedge.runtime.stats import Stats, StatsCollector
from confedge.runtime.tracking import TrackSmoother, make_track_keys
from confedge.system.files import StrPath
from confedge.system.redaction import redact_credentials
from confedge.system.resources import get_cpu_count
from confedge.system.threads import PendingResult

# A stream reads at most this many batches past an escalated image that waits for the last stage's batch to fill.
_MAX_WAITING_BATCHES = 16


@dataclass(frozen=True, slots=True)
class CascadeOptions:
    """The keyword arguments of `Cascade.load`, validated."""

    color: Color | None
    backend: Backend | str
    threads: int | None
    min_confidence: float
    audit: float
    reuse_unchanged: bool
    device: int
    max_batch_size: int

    def __post_init__(self) -> None:
        check_color(self.color)
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads must be at least 1, not {self.threads}.")
        if not isinstance(self.max_batch_size, Integral) or not 1 <= self.max_batch_size <= MAX_BATCH_SIZE_LIMIT:
            raise UsageError(
                f"max_batch_size must be an integer from 1 to {MAX_BATCH_SIZE_LIMIT}, not {self.max_batch_size!r}."
            )
        for name, value in (("min_confidence", self.min_confidence), ("audit", self.audit)):
            if not 0 <= value <= 1:
                raise UsageError(f"{name} must be from 0 to 1, not {value}.")


class Cascade:
    """A loaded bundle. Create one with `Cascade.load`. It is thread-safe, picklable, and a context manager.

    Every method that classifies raises `UsageError` after `close`, and `ConfedgeError` in a forked child process.

    Attributes:
        manifest: The bundle's manifest, with the stages, backends and precisions that run on this machine.
        threads: The number of worker threads.
        worker_batch_size: Internal: the efficient number of frames for `predict_worker_batch`; 1 on a GPU.
    """

    def __init__(self, bundle: Bundle, options: CascadeOptions) -> None:
        self._bundle_directory = bundle.directory
        self._options = options
        self._process_id = os.getpid()
        thread_count = min(options.threads or get_cpu_count(), os.cpu_count() or 1)
        self.manifest, executor = load_stages(
            bundle, options.backend, thread_count, options.min_confidence, options.device, options.max_batch_size
        )
        self._executor: Executor | None = executor  # None once closed.
        self.threads = max(thread_count, executor.concurrency)
        self.worker_batch_size = 1 if executor.is_gpu else executor.batch_sizes[0]
        self._batcher: DynamicBatcher | None = DynamicBatcher(executor)
        self._stats_collector = StatsCollector(self.manifest)
        self._auditor = open_auditor(
            bundle, self.manifest, executor, self._batcher, options.audit, thread_count, options.device
        )
        self._track_smoother = TrackSmoother(self.labels)
        self._scene_cache = SceneCache() if options.reuse_unchanged else None

    @classmethod
    def load(
        cls,
        bundle: StrPath,
        *,
        color: Color | None = None,
        backend: Backend | str = "auto",
        threads: int | None = None,
        min_confidence: float = 0.0,
        audit: float = 0.0,
        reuse_unchanged: bool = False,
        device: int = 0,
        max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
    ) -> "Cascade":
        """Open a bundle, and compile, verify and warm up the engines of every stage.

        Args:
            bundle: The directory that `confedge export` wrote.
            color: The channel order of the arrays that you will pass: "bgr" (OpenCV) or "rgb".
            backend: "auto" selects the certified backend. With any other backend the cascade has no guarantee.
            threads: The number of CPU threads. By default, every core that CPU affinity and the container's quota
                allow.
            min_confidence: From 0 to 1. Below it an image is escalated, and at the last stage is marked `unsure`.
            audit: The fraction of early exits, from 0 to 1, that the last stage classifies too. See `stats.audit`.
                A cascade of one stage loads the reference to audit that fraction of all its images.
            reuse_unchanged: Whether to reuse a camera's last prediction while its scene is unchanged.
            device: The index of the GPU, for a bundle that runs on one.
            max_batch_size: The most images in one engine call. A GPU gains throughput from a larger one, and needs
                more memory. A CPU uses batches only for models that are small enough to gain from them.

        Raises:
            UsageError: An argument is invalid.
            BundleError: The bundle is missing or corrupt.
            BackendError: The backend is unavailable, or a stage fails verification on this machine.
        """
        options = CascadeOptions(
            color=color,
            backend=backend,
            threads=threads,
            min_confidence=min_confidence,
            audit=audit,
            reuse_unchanged=reuse_unchanged,
            device=device,
            max_batch_size=max_batch_size,
        )
        return cls(Bundle.open(bundle), options)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, by class index."""
        return self.manifest.labels

    @property
    def guarantee(self) -> Guarantee | None:
        """The certified guarantee, or None if the bundle is uncertified or is not running as it was certified."""
        return self.manifest.guarantee

    @property
    def stats(self) -> Stats:
        """A snapshot of the counts and latencies since loading."""
        return self._stats_collector.get_snapshot()

    def predict(
        self, image: ImageLike | Frame, *, color: Color | None = None, camera: Hashable = None, stream: object = None
    ) -> Prediction:
        """Classify one image. A lone call uses every thread for the lowest latency; concurrent calls share batches.

        Args:
            image: A path, the bytes of an image file, a Pillow image, or a uint8 array of shape (H, W), (H, W, C) or
                (C, H, W), with 1, 3 or 4 channels. The array may be on the GPU if the cascade is.
            color: The array's channel order, "bgr" or "rgb". By default, the `color` that was passed to `load`.
            camera: Identifies the image's camera, so that `reuse_unchanged` compares frames of the same one.
            stream: For a GPU array, the CUDA stream that writes it, if the array does not specify one.

        Raises:
            ImageError: The image cannot be decoded, or the last stage's scores for it are not finite.
            UsageError: `image` is a color array, and its channel order was not specified.
        """
        executor = self._get_executor()
        frame = self._decode_input(executor, image, color, self.manifest.decode_side, stream)
        if self._scene_cache is not None and isinstance(frame.pixels, np.ndarray):
            prediction = self._scene_cache.reuse_or_classify(camera, frame, self._classify_frame)
        else:
            prediction = self._classify_frames([frame])[0]
        if prediction.error:
            raise ImageError(prediction.error)
        return self._finalize_prediction(prediction)

    def predict_many(self, images: Iterable[ImageInput], *, color: Color | None = None) -> Iterator[Prediction]:
        """Classify images lazily and in order, with the highest throughput: batched, on one worker per thread.

        Args:
            images: An iterable of anything that `predict` accepts. It is read a bounded number of images ahead;
                an iterator is read on a background thread, so that a pause in it delays no earlier result.
            color: The arrays' channel order, as for `predict`.

        Returns:
            One prediction per image. An image that cannot be classified gives a prediction with `error` set.

        Raises:
            UsageError: `images` is a single image or a path.
        """
        self._get_executor()
        check_color(color)
        is_single_array = isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in (1, 3, 4)
        if is_single_array or isinstance(images, str | bytes | os.PathLike):
            raise UsageError(
                f"images must be an iterable of images, not one {type(images).__name__}. "
                "Use predict for one image, or watch for a directory."
            )
        return self._iterate_predictions(images, color or self._options.color, may_block=not isinstance(images, Sized))

    def predict_worker_batch(self, frames: Sequence[Frame | ImageError]) -> list[Prediction]:
        """Internal: do one batch of `predict_many` on the calling thread, which is one of `threads` concurrent ones."""
        return [self._resolve_result(result) for result in apply_to_frames(self._classify_early, frames)]

    def predict_batch(self, images: Any, *, color: Color | None = None, stream: object = None) -> BatchPrediction:
        """Classify an array of images of one size, with the least work per image in Python.

        Args:
            images: A uint8 array or tensor of shape (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels. It may be on
                the GPU if the cascade is. N may exceed `max_batch_size`, and a larger N gives fuller batches.
            color: The channel order, as for `predict`.
            stream: The CUDA stream that writes `images`, as for `predict`.

        Raises:
            ImageError: `images` has another type or shape.
            UsageError: `images` is in color, and its channel order was not specified.
        """
        executor = self._get_executor()
        check_color(color)
        start_time = time.perf_counter()
        if isinstance(images, list | tuple):
            raise UsageError(f"images must be one array, not a {type(images).__name__}. Use predict_many, or np.stack.")
        pixels = executor.import_gpu_array(images, stream) if is_on_gpu(images) else np.asarray(images)
        frames = FrameBatch.from_array(pixels, color or self._options.color)
        if not frames:
            return BatchPrediction.create_empty(0)
        result = self._get_batcher().classify_batch(frames)
        seconds_per_image = (time.perf_counter() - start_time) / len(frames)
        if auditor := self._auditor:
            auditor.audit_batch(frames, result, self._stats_collector)
        is_unsure = result.confidence < np.float64(self._options.min_confidence)
        result.index[is_unsure] = -1
        self._stats_collector.record_arrays(result.stage, int(np.count_nonzero(is_unsure)), seconds_per_image)
        return result

    def predict_crops(
        self,
        frame: ImageLike | Frame,
        boxes: Any,
        track_ids: Iterable[Hashable] | None = None,
        *,
        color: Color | None = None,
        camera: Hashable = None,
        normalized: bool = False,
        stream: object = None,
    ) -> list[Prediction]:
        """Classify the regions of one frame that a detector found.

        Args:
            frame: Anything that `predict` accepts.
            boxes: A list, array or tensor of shape (N, 4): x1, y1, x2, y2 in pixels. Further columns are ignored.
                Boxes are clipped to the frame.
            track_ids: One id per box. Each track's label is smoothed over frames, and a stable track is classified
                only periodically. A box whose id is None, -1 or NaN is untracked.
            color: The array's channel order, as for `predict`.
            camera: Identifies the frame's camera. Each camera has its own track ids.
            normalized: Whether `boxes` holds fractions of the frame's width and height instead of pixels.
            stream: The CUDA stream that writes `frame`, as for `predict`.

        Returns:
            One prediction per box, in order. A box that contains no pixels gives a prediction with `error` set.

        Raises:
            ImageError: `frame` cannot be decoded.
            UsageError: `boxes` is malformed, or `track_ids` has a different length.
        """
        executor = self._get_executor()
        crops = crop_frames(self._decode_input(executor, frame, color, None, stream), boxes, normalized)
        keys = make_track_keys(track_ids, camera, len(crops))
        valid_crops = [crop for crop in crops if isinstance(crop, Frame)]
        valid_keys = [key for key, crop in zip(keys, crops, strict=True) if isinstance(crop, Frame)]
        predictions = iter(self._track_smoother.classify_crops(valid_crops, valid_keys, self._classify_frames))
        return [
            self._finalize_prediction(next(predictions)) if isinstance(crop, Frame) else self._report_error(crop)
            for crop in crops
        ]

    def watch(
        self, *sources: SourceLike, timeout: float = 10, give_up: float | None = None, skip: SkipPredicate | None = None
    ) -> Generator[tuple[Capture, Prediction], None, None]:
        """Classify every frame that `confedge.frames` yields for `sources`.

        Args:
            sources: Files, directories, globs, videos, cameras and streams, as for `confedge.frames`.
            timeout: Seconds that a live source may take to connect, or to send a frame, before it is reconnected.
            give_up: Seconds without a frame after which a live source ends.
            skip: Called with the source and frame index of each stored frame. If it returns true, the frame is skipped.

        Yields:
            Each capture with its prediction. A frame that cannot be classified gives a prediction with `error` set.
        """
        self._get_executor()
        stored_sources, live_sources = split_sources(sources)
        live_captures = open_live_sources(live_sources, timeout, give_up, skip)
        for captures in iterate_file_batches(stored_sources, skip):
            if self._scene_cache is None:
                yield from self._predict_captures(captures)
            else:
                yield from map(self._predict_capture, captures)
        # Live frames are not prefetched, because they would be stale by the time they were classified.
        yield from map(self._predict_capture, live_captures)

    def close(self) -> None:
        """Free the engines and the worker threads. Idempotent."""
        executor = self._executor
        if executor is not None and self._process_id == os.getpid():
            batcher = self._get_batcher()
            self._executor = self._batcher = self._auditor = None
            batcher.close()
            executor.close()

    def __enter__(self) -> "Cascade":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the bundle's path and the options. Unpickling loads the bundle again."""
        return partial(Cascade.load, self._bundle_directory, **asdict(self._options)), ()

    def _get_executor(self) -> Executor:
        if self._process_id != os.getpid():
            raise ConfedgeError(
                "A cascade cannot be used after a fork. Load it in the child process, or use the 'spawn' start method."
            )
        executor = self._executor
        if executor is None:
            raise make_closed_error()
        return executor

    def _get_batcher(self) -> DynamicBatcher:
        batcher = self._batcher
        if batcher is None:
            raise make_closed_error()
        return batcher

    def _decode_input(
        self, executor: Executor, image: ImageLike | Frame, color: Color | None, min_side: int | None, stream: object
    ) -> Frame:
        if color is None:
            color = self._options.color
        else:
            check_color(color)
        if not isinstance(image, np.ndarray) and is_on_gpu(image):
            return executor.import_gpu_frame(image, color, stream)
        try:
            return decode_image(image, color, min_side)
        except ImageError as error:
            if isinstance(image, str | os.PathLike):
                # The path may be a camera's address. The cause is dropped because it repeats the path.
                raise ImageError(f"{redact_credentials(str(image))}: {error}") from None
            raise

    def _iterate_predictions(
        self, images: Iterable[ImageInput], color: Color | None, may_block: bool
    ) -> Iterator[Prediction]:
        def import_gpu_frame(image: object) -> Frame:
            return self._get_executor().import_gpu_frame(image, color)

        for group in split_for_prefetch(images, import_gpu_frame, color, may_block):
            self._get_executor()
            yield from self._iterate_group_predictions(group, color)

    def _iterate_group_predictions(self, images: Iterable[ImageInput], color: Color | None) -> Iterator[Prediction]:
        batch_size = self._options.max_batch_size
        results = map_frame_batches(
            self._classify_early, images, self.threads, color, self.manifest.decode_side, max_batch_size=batch_size
        )
        for result in delay_pending_results(results, _MAX_WAITING_BATCHES * batch_size):
            yield self._resolve_result(result)

    def _resolve_result(self, result: Prediction | PendingResult[Prediction] | ImageError) -> Prediction:
        if isinstance(result, ImageError):
            return self._report_error(result)
        if isinstance(result, PendingResult):
            if not result.is_done:
                self._get_batcher().flush_escalated()
            result = result.wait()
            self._stats_collector.record_batch([result], None)
        return self._finalize_prediction(result)

    def _predict_captures(self, captures: Iterable[Capture]) -> Iterator[tuple[Capture, Prediction]]:
        pending_captures: deque[Capture] = deque()

        def iterate_images() -> Iterator[ImageInput]:
            for capture in captures:
                pending_captures.append(capture)
                yield capture.image

        for prediction in self._iterate_predictions(iterate_images(), self._options.color, may_block=False):
            yield pending_captures.popleft(), prediction

    def _predict_capture(self, capture: Capture) -> tuple[Capture, Prediction]:
        self._stats_collector.record_dropped(capture.dropped)
        if isinstance(capture.image, ImageError):
            return capture, self._report_error(capture.image)
        try:
            return capture, self.predict(capture.image, camera=capture.source)
        except ImageError as error:
            return capture, self._report_error(ImageError(str(error).removeprefix(f"{capture.source}: ")))

    def _classify_frame(self, frame: Frame) -> Prediction:
        return self._classify_frames([frame])[0]

    def _classify_frames(self, frames: Sequence[Frame]) -> list[Prediction]:
        """Classify at least one frame, record the statistics, and audit a sample of the predictions."""
        start_time = time.perf_counter()
        predictions = self._get_batcher().classify(frames)
        self._stats_collector.record_batch(predictions, (time.perf_counter() - start_time) / len(frames))
        if auditor := self._auditor:
            auditor.audit_predictions(frames, predictions, self._stats_collector, is_concurrent=len(frames) > 1)
        return predictions

    def _classify_early(self, frames: Sequence[Frame]) -> list[Prediction | PendingResult[Prediction]]:
        """Like `_classify_frames` on one of a stream's worker threads, but escalated images stay pending."""
        start_time = time.perf_counter()
        results = self._get_batcher().classify_early(frames)
        predictions = [result for result in results if isinstance(result, Prediction)]
        self._stats_collector.record_batch(predictions, (time.perf_counter() - start_time) / len(frames))
        if auditor := self._auditor:
            auditor.audit_predictions(frames, results, self._stats_collector, is_concurrent=True)
        return results

    def _finalize_prediction(self, prediction: Prediction) -> Prediction:
        """Apply `min_confidence`, and count reused and unsure predictions."""
        if prediction.reused:
            self._stats_collector.record_reused()
        if prediction.confidence is None or prediction.confidence >= self._options.min_confidence:
            return prediction
        self._stats_collector.record_unsure()
        return replace(prediction, label=None, index=None, unsure=True)

    def _report_error(self, error: ImageError) -> Prediction:
        """Count `error`, and return it as a prediction."""
        self._stats_collector.record_error()
        return Prediction(error=str(error))
