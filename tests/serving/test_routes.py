import contextlib
import io
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from confedge import Cascade
from confedge.serving.limits import MAX_BODY_BYTES, MAX_HEADER_BYTES
from tests.serving.processes import TIMEOUT_SECONDS, ServiceProcess, encode_image, wait_until
from tests.support.synthetic_images import make_easy_image, make_hard_image, make_noisy_images

RED_PNG = encode_image(make_easy_image("red"))
RED_JPEG = encode_image(make_easy_image("red", 64, 64), "JPEG")


def make_png_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + RED_PNG[24:29]
    return RED_PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED_PNG[33:]


def make_jpeg_header(side):
    size_offset = RED_JPEG.index(b"\xff\xc0") + 5
    return RED_JPEG[:size_offset] + struct.pack(">HH", side, side) + RED_JPEG[size_offset + 4 :]


def test_classify_with_concurrent_requests_matches_predict(service, fixed_threshold_bundle):
    images, _ = make_noisy_images(60)
    with Cascade.load(fixed_threshold_bundle, color="rgb") as cascade:
        expected = [cascade.predict(image) for image in images]

    with ThreadPoolExecutor(12) as pool:
        replies = [reply.json for reply in pool.map(service.classify_pixels, images)]

    assert set(replies[0]) == {"label", "index", "confidence", "stage", "unsure", "bundle_id"}
    assert [(r["label"], r["index"], r["stage"]) for r in replies] == [(p.label, p.index, p.stage) for p in expected]
    assert [r["confidence"] for r in replies] == pytest.approx([p.confidence for p in expected], abs=1e-4)
    assert {reply["stage"] for reply in replies} == {0, 1}


def test_classify_with_queued_jpeg_files_gives_each_its_own_reply(fixed_threshold_bundle, tmp_path):
    bodies = [encode_image(image, "JPEG") for image in make_noisy_images(60)[0]]
    with Cascade.load(fixed_threshold_bundle) as cascade:
        expected = [cascade.predict(body) for body in bodies]
    truncated_body = RED_JPEG[: RED_JPEG.index(b"\xff\xda") + 16]
    requests = [(f"?camera={index}" if index % 2 else "", body) for index, body in enumerate(bodies)]
    requests[30:30] = [("", truncated_body), ("", make_jpeg_header(9000))]

    with ServiceProcess(tmp_path, fixed_threshold_bundle, threads=1) as service, contextlib.ExitStack() as stack:
        expected_error = service.send_request("/v1/classify", truncated_body).json
        # A request whose body never arrives keeps the queue longer than the thread count, so the others are batched.
        stalled_connection = stack.enter_context(contextlib.closing(service.connect()))
        stalled_connection.request("POST", "/v1/classify", headers={"Content-Length": "1"})
        wait_until(lambda: service.get_metrics()["confedge_queue_depth"])
        with ThreadPoolExecutor(24) as pool:
            replies = list(pool.map(lambda item: service.send_request(f"/v1/classify{item[0]}", item[1]), requests))
        tested_count = service.get_metrics()['confedge_drift_observations_total{signal="stage_0"}']

    truncated_reply, oversized_reply = replies.pop(30), replies.pop(30)
    assert (truncated_reply.status, truncated_reply.json, oversized_reply.status) == (400, expected_error, 413)
    assert [(r.json["label"], r.json["stage"]) for r in replies] == [(p.label, p.stage) for p in expected]
    assert [r.json["confidence"] for r in replies] == pytest.approx([p.confidence for p in expected], abs=1e-4)
    assert tested_count > 50


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "BMP", "TIFF"])
def test_classify_with_other_format_returns_label(service, image_format):
    reply = service.send_request("/v1/classify", encode_image(make_easy_image("blue"), image_format))

    assert reply.json["label"] == "blue"


def test_classify_with_cmyk_jpeg_returns_label(service):
    buffer = io.BytesIO()
    Image.fromarray(make_easy_image("green")).convert("CMYK").save(buffer, "JPEG")

    assert service.send_request("/v1/classify", buffer.getvalue()).json["label"] == "green"


def test_classify_with_boxes_returns_one_result_per_box(service):
    image = np.hstack([make_easy_image("red"), make_easy_image("blue")])

    results = service.classify_pixels(image, "?box=16,0,32,16&box=0,0,16,16&box=50,50,60,60").json

    assert [result["label"] for result in results] == ["blue", "red", None]
    assert results[2]["error"] == "the box is outside the frame."


@pytest.mark.parametrize(
    ("query", "body", "headers", "expected_status", "expected_text"),
    [
        pytest.param("", b"", {}, 400, "empty", id="empty"),
        pytest.param("", b"text", {}, 400, "not a JPEG", id="text"),
        pytest.param("", RED_PNG[:20], {}, 400, "cannot read", id="truncated-header"),
        pytest.param("", RED_PNG[:50], {}, 400, "cannot read", id="truncated-pixels"),
        pytest.param("", make_png_header(30_000), {}, 413, "pixels", id="large-png"),
        pytest.param("", make_jpeg_header(30_000), {}, 413, "pixels", id="large-jpeg"),
        pytest.param("", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413, "64 MiB", id="large-body"),
        pytest.param("?box=1,2,3", RED_PNG, {}, 400, "x1,y1,x2,y2", id="short-box"),
        pytest.param("?box=0,0,1,1", RED_PNG, {}, 400, "fractions", id="normalized-box"),
        pytest.param("?boxes=0,0,8,8", RED_PNG, {}, 400, "'boxes'", id="unknown-parameter"),
        pytest.param("", RED_PNG, {"Content-Type": "multipart/form-data"}, 400, "--data-binary", id="multipart"),
        pytest.param("", RED_PNG, {"Content-Encoding": "gzip"}, 415, "Compressed", id="compressed"),
        pytest.param("", RED_PNG, {"Origin": "null"}, 403, "CONFEDGE_TOKEN", id="web-page"),
    ],
)
def test_classify_with_bad_request_names_cause(service, query, body, headers, expected_status, expected_text):
    reply = service.send_request(f"/v1/classify{query}", body, headers)

    assert reply.status == expected_status
    assert expected_text in reply.json["error"]
    assert "Traceback" not in service.log


def test_classify_with_path_of_image_as_body_does_not_read_file(service, tmp_path):
    (tmp_path / "red.png").write_bytes(RED_PNG)

    assert service.send_request("/v1/classify", bytes(tmp_path / "red.png")).status == 400


def test_classify_with_oversized_chunked_body_returns_413(service):
    chunks = (bytes(2**20) for _ in range(MAX_BODY_BYTES // 2**20 + 1))

    assert service.send_request("/v1/classify", chunks).status == 413
    assert service.get_metrics()["confedge_queue_depth"] == 0


def test_server_with_oversized_headers_closes_connection(service):
    reply = b""
    with (
        socket.create_connection(("127.0.0.1", service.port), TIMEOUT_SECONDS) as client,
        contextlib.suppress(ConnectionError),
    ):
        client.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\nX: " + b"a" * 2 * MAX_HEADER_BYTES + b"\r\n\r\n")
        reply = client.recv(100)

    assert b"200" not in reply
    assert service.send_request("/healthz").status == 200


def test_unknown_route_returns_json_error(service):
    reply = service.send_request("/v2/models/resnet/infer", b"{}")

    assert reply.status == 404
    assert "/v2/models/cascade/infer" in reply.json["error"]


def test_metrics_after_requests_count_each_status_and_stage(service):
    service.classify_pixels(make_easy_image("red"))
    service.send_request("/v1/classify", b"text")
    before = service.get_metrics()

    for image in (make_easy_image("red"), make_easy_image("blue"), make_hard_image("red")):
        service.classify_pixels(image)
    service.send_request("/v1/classify", b"text")

    after = service.get_metrics()
    expected_increments = {
        'confedge_requests_total{route="classify",status="200"}': 3,
        'confedge_requests_total{route="classify",status="400"}': 1,
        'confedge_request_duration_seconds_count{route="classify"}': 3,
        'confedge_predictions_total{stage="0"}': 2,
        'confedge_predictions_total{stage="1"}': 1,
    }
    assert {name: after[name] - before[name] for name in expected_increments} == expected_increments
    assert all(name.startswith("confedge_") for name in after)
