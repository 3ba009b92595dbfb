import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from confedge.commands.serve import serve
from confedge.errors import ConfedgeError, UsageError
from confedge.images.decode import decode_image
from confedge.serving.limits import MAX_REQUEST_PIXELS, PixelBudget
from tests.serving.processes import TIMEOUT_SECONDS, ServiceProcess, encode_image, is_listening, wait_until
from tests.support.synthetic_images import make_easy_image, make_misleading_image, make_noisy_images

RED_PNG = encode_image(make_easy_image("red"))
TOKEN = "dummy-token-for-tests"
EXPORT_MODULES = {"matplotlib", "onnx", "torch", "nncf", "confedge.exporter", "confedge.calibration"}
MAX_REQUESTS_PER_CLIENT = 50_000


def start_partial_request(service):
    """Send all but the last byte of a request, and wait until the service is receiving it."""
    connection = service.connect()
    connection.request("POST", "/v1/classify", RED_PNG[:-1], {"Content-Length": str(len(RED_PNG)), **service.headers})
    wait_until(lambda: service.get_metrics()["confedge_queue_depth"] == 1)
    return connection


def reload_bundle(service, result, expected_count):
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.get_metrics()[f'confedge_reloads_total{{result="{result}"}}'] == expected_count)


def test_sighup_under_load_switches_bundle_or_keeps_it_and_fails_no_request(bundle, tmp_path):
    manifest = json.loads((bundle / "manifest.json").read_text())
    is_done = threading.Event()

    def send_requests():
        replies = []
        while not is_done.is_set() and len(replies) < MAX_REQUESTS_PER_CLIENT:
            replies.append(service.send_request("/v1/classify", RED_PNG))
        return replies

    with ServiceProcess(tmp_path, bundle) as service, ThreadPoolExecutor(3) as pool:
        old_reply = service.send_request("/v1/classify", RED_PNG).json
        clients = [pool.submit(send_requests) for _ in range(3)]
        try:
            (bundle / "manifest.json").write_text("{")
            reload_bundle(service, "failure", 1)
            reply_after_failure = service.send_request("/v1/classify", RED_PNG).json
            (bundle / "manifest.json").write_text(json.dumps({**manifest, "labels": ["rouge", "vert", "bleu"]}))
            for reload_count in (1, 2, 3):
                reload_bundle(service, "success", reload_count)
        finally:
            is_done.set()
        replies = [reply for client in clients for reply in client.result()]

    assert reply_after_failure["bundle_id"] == old_reply["bundle_id"]
    assert "manifest.json is damaged" in service.log
    assert {reply.status for reply in replies} == {200}
    assert {(reply.json["label"], reply.json["bundle_id"] == old_reply["bundle_id"]) for reply in replies} == {
        ("red", True),
        ("rouge", False),
    }


def test_service_with_token_and_full_queue_refuses_requests_then_drains_on_sigterm(fixed_threshold_bundle, tmp_path):
    with ServiceProcess(tmp_path, fixed_threshold_bundle, TOKEN, max_queue=1) as service:
        wrong_token = {"Authorization": f"Bearer {TOKEN}é"}
        assert service.send_request("/v1/classify", RED_PNG, wrong_token).status == 401
        assert service.send_request("/v2/models/cascade/infer", b"{}", {"Authorization": ""}).status == 401
        assert service.send_request("/metrics", None, wrong_token).status == 401
        assert service.send_request("/healthz", None, wrong_token).status == 200

        start_partial_request(service).close()
        wait_until(lambda: service.get_metrics()["confedge_queue_depth"] == 0)
        with closing(start_partial_request(service)) as connection:
            overload_reply = service.send_request("/v1/classify", RED_PNG)
            assert (overload_reply.status, overload_reply.headers["Retry-After"]) == (503, "1")

            service.process.terminate()
            wait_until(lambda: not is_listening(service.port))
            connection.send(RED_PNG[-1:])
            assert json.load(connection.getresponse())["label"] == "red"
        status, module_names = service.wait_for_exit()

    assert status == 0
    assert "starlette" in module_names
    assert not module_names & EXPORT_MODULES
    assert "Traceback" not in service.log


def test_service_with_shifted_images_signals_drift_and_collects_them(certified_bundle, tmp_path, broker, subscriber):
    images, _ = make_noisy_images(150, seed=5)
    shifted_images = images.copy()
    shifted_images[:, :4, :4] = np.random.default_rng(0).integers(127, 130, (150, 4, 4, 3))  # Stage 0 sees gray.
    misleading_image = make_misleading_image("blue", "red")
    options = {"audit": 1, "collect": tmp_path / "frames", "collect_rate": 0, "mqtt": f"mqtt://127.0.0.1:{broker.port}"}

    with ServiceProcess(tmp_path, certified_bundle, **options) as service:
        service.classify_pixels(misleading_image)
        first_metrics = service.get_metrics()
        for image in images:
            service.classify_pixels(image)
        unchanged_metrics = service.get_metrics()
        for image in shifted_images:
            service.classify_pixels(image)
        shifted_metrics = service.get_metrics()
        subscriber.wait_for_payload("confedge/drift", '"drift":true,"signals":["stage_1"]')
        wait_until(lambda: service.get_metrics()['confedge_collected_images{category="disagreed"}'])
    subscriber.wait_for_payload("confedge/availability", "offline")  # The will, since the process was killed.

    assert first_metrics["confedge_audit_window_size"] == first_metrics["confedge_audit_disagreement_ratio"] == 1
    assert unchanged_metrics['confedge_stage_share{stage="0"}'] == pytest.approx(
        unchanged_metrics['confedge_expected_stage_share{stage="0"}'], abs=0.12
    )
    assert unchanged_metrics['confedge_drift{signal="stage_1"}'] == 0
    assert shifted_metrics['confedge_drift{signal="stage_1"}'] == 1
    assert service.log.count("Drift: the rate of stage_1") == 1
    first_disagreement = min((tmp_path / "frames" / "disagreed").glob("*.png"))
    np.testing.assert_array_equal(decode_image(first_disagreement).pixels, misleading_image)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"host": "0.0.0.0"}, "requires a token"),
        ({"port": 70_000}, "--port"),
        ({"max_queue": 0}, "--max-queue"),
        ({"timeout": 0}, "--timeout"),
        ({"cameras": "missing.toml"}, "No such file"),
        ({"mqtt": "127.0.0.1"}, "--mqtt"),
        ({"mqtt": "http://127.0.0.1:1"}, "--mqtt"),
        ({"mqtt": "mqtt://127.0.0.1:1/a+"}, "--mqtt"),
        ({"mqtt": "mqtt://user:dummy/secret@127.0.0.1:1"}, "Percent-encode"),
    ],
)
def test_serve_with_invalid_option_fails_before_loading_bundle(options, expected_text, tmp_path, monkeypatch):
    monkeypatch.delenv("CONFEDGE_TOKEN", raising=False)
    previous_handler = signal.getsignal(signal.SIGTERM)

    with pytest.raises(UsageError, match=expected_text) as error:
        serve(tmp_path / "missing", **{"port": 0, **options})

    assert "secret" not in str(error.value)
    assert signal.getsignal(signal.SIGTERM) == previous_handler


def test_serve_with_short_token_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFEDGE_TOKEN", "1234")

    with pytest.raises(UsageError, match="at least 16"):
        serve(tmp_path / "missing", port=0)


def test_serve_with_port_in_use_raises(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConfedgeError, match="already in use"):
        serve(tmp_path / "missing", port=server.getsockname()[1])


def test_pixel_budget_blocks_reservation_until_pixels_are_released():
    budget = PixelBudget()
    has_reserved = threading.Event()

    def reserve_two_pixels():
        with budget.reserve_pixels(2):
            has_reserved.set()

    with budget.reserve_pixels(MAX_REQUEST_PIXELS - 1):
        threading.Thread(target=reserve_two_pixels, daemon=True).start()
        assert not has_reserved.wait(0.1)
    assert has_reserved.wait(TIMEOUT_SECONDS)
