"""The HTTP routes, with authentication and error replies."""

import hmac
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from confedge.errors import ImageError, UsageError
from confedge.runtime.backends.runner import MEDIUM_BATCH_SIZE
from confedge.serving import inference_protocol
from confedge.serving.batch_queue import BatchQueue
from confedge.serving.classifier import ReloadableClassifier
from confedge.serving.inference_protocol import JSON_LENGTH_HEADER, MODEL_METADATA, MODEL_NAME, MODEL_VERSION
from confedge.serving.limits import (
    MAX_IMAGES_PER_REQUEST,
    MAX_REQUEST_PIXELS,
    PixelBudget,
    RequestError,
    count_jpeg_pixels,
    count_pixels,
)
from confedge.serving.metrics import Metrics
from confedge.serving.request_queue import RequestQueue

TOKEN_VARIABLE = "CONFEDGE_TOKEN"
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 503: {"retry-after": "1"}}

# The limit on a batched JPEG file's bytes and on its pixels. Beside a larger one's decoding, a thread switch is cheap.
_MAX_BATCHED_IMAGE_SIZE = 2**20

_Endpoint = Callable[[Request], Awaitable[Response]]


class _BatchedImage(NamedTuple):
    body: bytes
    camera: int | None
    pixel_count: int


class HttpRoutes:
    """The endpoints. If `token` is set, all but the health checks require it as a bearer token."""

    def __init__(
        self, classifiers: ReloadableClassifier, queue: RequestQueue, metrics: Metrics, token: str | None
    ) -> None:
        self._classifiers = classifiers
        self._queue = queue
        self._metrics = metrics
        self._token = token
        self._pixel_budget = PixelBudget()
        self._batch_queue: BatchQueue[_BatchedImage, Response] = BatchQueue(
            partial(queue.run_on_worker, self._classify_batch),
            self._get_batch_size,
            classifiers.current.cascade.threads,
        )
        self._version = version("confedge")

    def build_application(self) -> Starlette:
        routes = [
            self._build_route("POST", "/v1/classify", "classify", self._classify),
            self._build_route("GET", "/metrics", "metrics", self._get_metrics),
            self._build_route("GET", "/v2", "metadata", self._get_server_metadata),
            *(Route(path, self._get_health) for path in ("/healthz", "/v2/health/live", "/v2/health/ready")),
        ]
        for path in (f"/v2/models/{MODEL_NAME}", f"/v2/models/{MODEL_NAME}/versions/{MODEL_VERSION}"):
            routes += [
                self._build_route("POST", f"{path}/infer", "infer", self._infer),
                self._build_route("GET", path, "metadata", self._get_model_metadata),
                Route(f"{path}/ready", self._get_health),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _report_routing_error})

    def _build_route(self, method: str, path: str, metric_label: str, endpoint: _Endpoint) -> Route:
        async def handle_request(request: Request) -> Response:
            start_time = time.perf_counter()
            status = 500
            try:
                response = await self._call_endpoint(endpoint, request)
                status = response.status_code
                return response
            finally:
                self._metrics.record_request(metric_label, status, time.perf_counter() - start_time)

        return Route(path, handle_request, methods=[method])

    async def _call_endpoint(self, endpoint: _Endpoint, request: Request) -> Response:
        try:
            self._check_access(request)
            return await endpoint(request)
        except RequestError as error:
            return _make_json_response({"error": str(error)}, error.status, _HEADERS_BY_STATUS.get(error.status))
        except (ImageError, UsageError) as error:
            return _make_image_error_response(str(error))

    def _check_access(self, request: Request) -> None:
        if self._token is None:
            # Any web page can make the user's browser send a request to a loopback address.
            if "origin" in request.headers:
                raise RequestError(403, f"Requests from a web page need a token. Set {TOKEN_VARIABLE} on the server.")
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self._token.encode()):
            raise RequestError(401, f"Send the server's {TOKEN_VARIABLE} in the header `Authorization: Bearer TOKEN`.")

    async def _classify(self, request: Request) -> Response:
        boxes, camera = _parse_query(request) if request.scope["query_string"] else ([], None)
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise RequestError(400, "Send the image file itself as the body, as `curl --data-binary @FILE` does.")
        return await self._queue.process_request(request, partial(self._schedule_body, boxes, camera))

    def _schedule_body(self, boxes: list[list[float]], camera: int | None, body: bytes) -> Awaitable[Response]:
        """Give the request a thread of its own, unless it is small, the model is small, and every core is busy."""
        cascade = self._classifiers.current.cascade
        is_batching = self._queue.pending_count > cascade.threads and cascade.worker_batch_size > MEDIUM_BATCH_SIZE
        if is_batching and not boxes and len(body) <= _MAX_BATCHED_IMAGE_SIZE:
            pixel_count = count_jpeg_pixels(body)
            if 0 < pixel_count <= _MAX_BATCHED_IMAGE_SIZE:
                return self._batch_queue.submit_item(_BatchedImage(body, camera, pixel_count))
        return self._queue.run_on_worker(self._classify_body, boxes, camera, body)

    def _get_batch_size(self) -> int:
        return min(self._classifiers.current.cascade.worker_batch_size, MAX_REQUEST_PIXELS // _MAX_BATCHED_IMAGE_SIZE)

    def _classify_batch(self, images: list[_BatchedImage]) -> list[Response]:
        bodies, cameras, pixel_counts = zip(*images, strict=True)
        with self._pixel_budget.reserve_pixels(sum(pixel_counts)), self._classifiers.acquire_classifier() as classifier:
            return [
                _make_image_error_response(prediction.error)
                if prediction.error
                else _make_json_response(classifier.format_prediction(prediction))
                for prediction in classifier.classify_worker_batch(bodies, cameras)
            ]

    def _classify_body(self, boxes: list[list[float]], camera: int | None, body: bytes) -> Response:
        with (
            self._pixel_budget.reserve_pixels(count_pixels(body)),
            self._classifiers.acquire_classifier() as classifier,
        ):
            if not boxes:
                return _make_json_response(classifier.format_prediction(classifier.classify_image(body, camera)))
            predictions = classifier.classify_boxes(body, boxes, camera)
            return _make_json_response([classifier.format_prediction(prediction) for prediction in predictions])

    async def _infer(self, request: Request) -> Response:
        process_body = partial(self._queue.run_on_worker, self._infer_body, request.headers.get(JSON_LENGTH_HEADER))
        return await self._queue.process_request(request, process_body)

    def _infer_body(self, json_length_header: str | None, body: bytes) -> Response:
        request = inference_protocol.decode_request(body, json_length_header)
        images = request.images
        pixel_count = sum(
            count_pixels(image) if isinstance(image, bytes) else image.pixels.size // 3 for image in images
        )
        with self._pixel_budget.reserve_pixels(pixel_count), self._classifiers.acquire_classifier() as classifier:
            is_single = len(images) == 1
            predictions = [classifier.classify_image(images[0])] if is_single else classifier.classify_images(images)
        for image_index, prediction in enumerate(predictions):
            if prediction.error:
                raise RequestError(400, f"Invalid image at index {image_index}: {prediction.error}")
        content, headers = inference_protocol.encode_response(request, predictions, classifier.bundle_id)
        return Response(content, headers=headers)

    async def _get_health(self, request: Request) -> Response:
        """The server accepts requests only once the engines are warm, so any reply means that it is ready."""
        return _make_json_response({"name": MODEL_NAME, "live": True, "ready": True})

    async def _get_metrics(self, request: Request) -> Response:
        encode_metrics, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode_metrics(self._metrics.registry), headers={"content-type": content_type})

    async def _get_server_metadata(self, request: Request) -> Response:
        return _make_json_response({"name": "confedge", "version": self._version, "extensions": ["binary_tensor_data"]})

    async def _get_model_metadata(self, request: Request) -> Response:
        return _make_json_response(MODEL_METADATA)


def _parse_query(request: Request) -> tuple[list[list[float]], int | None]:
    """Return the `box` parameters, and a hash of `camera`, whose size is bounded unlike the name's."""
    query = request.query_params
    if unknown_names := query.keys() - {"box", "camera"}:
        raise RequestError(400, f"The query parameters are box and camera, not {min(unknown_names)[:40]!r}.")
    box_texts = query.getlist("box")
    if len(box_texts) > MAX_IMAGES_PER_REQUEST:
        raise RequestError(413, f"A request may have {MAX_IMAGES_PER_REQUEST} boxes, not {len(box_texts)}.")
    return [_parse_box(text) for text in box_texts], hash(query["camera"]) if "camera" in query else None


def _parse_box(text: str) -> list[float]:
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise RequestError(400, f"box must be x1,y1,x2,y2 in pixels, not {text[:40]!r}.") from None
    if 0 < max(right, bottom) <= 1:
        raise RequestError(400, f"box must be in pixels, but {text[:40]!r} appears to be fractions of the image.")
    return [left, top, right, bottom]


async def _report_routing_error(request: Request, error: Any) -> Response:
    message = f"{error.detail}. Send images with POST to /v1/classify or /v2/models/{MODEL_NAME}/infer."
    return _make_json_response({"error": message}, error.status_code, error.headers)


def _make_image_error_response(reason: str) -> Response:
    return _make_json_response({"error": f"Invalid image: {reason}"}, 400)


def _make_json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
