"""Measure `confedge serve` on loopback: speed under wrk, a soak test with reloads, and the delay of a drift alarm.

    python benchmarks/serving.py --case BUNDLE IMAGES REFERENCE [--case ...] --shifted OTHER_IMAGES

IMAGES is a directory of JPEG files like the bundle's calibration images, and REFERENCE is the model that a plain
FastAPI and ONNX Runtime server runs for comparison. The soak and drift tests use the last case. The load generator
shares the machine's cores with the server. It needs wrk and the `dev` extra.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import baselines

import confedge
from confedge.images.decode import decode_image
from confedge.runtime.monitor import PredictionMonitor
from confedge.system.resources import get_cpu_count, get_processor_name

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.serving.processes import TIMEOUT_SECONDS, ServiceProcess, wait_until

CONNECTION_COUNT = 32
SPEED_IMAGE_COUNT = 300
THROUGHPUT_ROUND_COUNT = 5
# Rounds of one second, wrk's shortest, since the difference of about a millisecond is within a longer round's drift.
LATENCY_ROUND_COUNT = 40
DRIFT_IMAGE_COUNT = 1500
SOAK_CLIENT_COUNT = 8
SOAK_WARMUP_RELOAD_COUNT = 3
BAD_BODY_INTERVAL = 10
UNCHANGED_FRAME_COUNT = 100_000
MAX_SHIFTED_FRAME_COUNT = 5000
WRK_SCRIPT = """
local requests, index = {}, 0
function init(arguments)
  for path in io.lines(arguments[1]) do
    local file = io.open(path, "rb")
    requests[#requests + 1] = wrk.format("POST", nil, nil, file:read("*a"))
    file:close()
  end
end
function request()
  index = index % #requests + 1
  return requests[index]
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"per_second": %f, "median_ms": %f, "errors": %d}', 1e6 * summary.requests / summary.duration,
    latency:percentile(50) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


def sample_jpeg_paths(directory, count):
    paths = sorted(path for path in Path(directory).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"{directory} has no JPEG files.")
    return random.Random(0).sample(paths, min(count, len(paths)))


def run_wrk(url, connection_count, seconds, directory):
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "30s", "-s", directory / "post.lua"]
    command += [url, "--", directory / "paths.txt"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=seconds + 60).stdout
    result = json.loads(output.splitlines()[-1])
    if result["errors"]:
        sys.exit(f"wrk reported errors:\n{output}")
    return result


def measure_server_latency(url, seconds, directory):
    """Return the median latency of a lone client, in milliseconds."""
    return run_wrk(url, 1, seconds, directory)["median_ms"]


def measure_server_throughput(url, seconds, directory):
    """Return the requests per second under load."""
    run_wrk(url, CONNECTION_COUNT, 2, directory)
    return run_wrk(url, CONNECTION_COUNT, seconds, directory)["per_second"]


def measure_library_latency(cascade, bodies, seconds):
    """Return the median latency of `predict`, in milliseconds."""
    latencies = []
    deadline = time.perf_counter() + seconds
    for body in itertools.cycle(bodies):
        start_time = time.perf_counter()
        if start_time > deadline:
            break
        cascade.predict(body)
        latencies.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(latencies)


def measure_library_throughput(cascade, bodies, seconds):
    """Return the images per second of `predict_many`."""
    list(cascade.predict_many(bodies[:CONNECTION_COUNT]))
    start_time = time.perf_counter()
    timed_bodies = itertools.takewhile(lambda _: time.perf_counter() < start_time + seconds, itertools.cycle(bodies))
    image_count = sum(1 for _ in cascade.predict_many(timed_bodies))
    return image_count / (time.perf_counter() - start_time)


def run_plain_server(reference, graph_path, listener):
    """Serve the FP32 reference. A lone request uses every core, and concurrent requests one core each."""
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool

    from confedge.models.loading import load_model

    loaded_model = load_model(reference)
    baselines.write_fp32_graph(loaded_model, graph_path)
    model = baselines.OnnxRuntimeModel(graph_path, loaded_model.spec)
    application = FastAPI()
    pending_bodies = []

    def classify_body(body):
        pending_bodies.append(body)
        logits = model.compute_logits(baselines.read_image(io.BytesIO(body)), len(pending_bodies) > 1)
        pending_bodies.pop()
        return {"index": int(logits.argmax())}

    @application.post("/classify")
    async def classify(request: Request):
        return await run_in_threadpool(classify_body, await request.body())

    uvicorn.Server(uvicorn.Config(application, log_level="warning")).run([listener])


def measure_plain_server(reference, seconds, directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        arguments = (reference, directory / "reference.onnx", listener)
        process = multiprocessing.get_context("spawn").Process(target=run_plain_server, args=arguments)
        process.start()
    try:
        urlopen(f"{url}/openapi.json", timeout=TIMEOUT_SECONDS).close()
        arguments = (f"{url}/classify", seconds, directory)
        measure_server_latency(*arguments)  # A warm-up.
        return measure_server_latency(*arguments), measure_server_throughput(*arguments)
    finally:
        process.kill()
        process.join()


def report_speed(bundle, paths, reference, seconds, directory):
    (directory / "post.lua").write_text(WRK_SCRIPT)
    (directory / "paths.txt").write_text("".join(f"{path}\n" for path in paths))
    bodies = [path.read_bytes() for path in paths]
    # The two alternate, because the machine's speed drifts by more than the difference between them.
    with confedge.Cascade.load(bundle) as cascade, ServiceProcess(directory, bundle) as service:
        url = f"http://127.0.0.1:{service.port}/v1/classify"
        rates = [
            (measure_library_throughput(cascade, bodies, seconds), measure_server_throughput(url, seconds, directory))
            for _ in range(THROUGHPUT_ROUND_COUNT)
        ]
        latencies = [
            (measure_library_latency(cascade, bodies, 1), measure_server_latency(url, 1, directory))
            for _ in range(LATENCY_ROUND_COUNT)
        ]
    library_rate, service_rate = map(statistics.median, zip(*rates, strict=True))
    library_ms, service_ms = map(statistics.median, zip(*latencies, strict=True))
    low_ms, added_ms, high_ms = statistics.quantiles([service - library for library, service in latencies])
    plain_ms, plain_rate = measure_plain_server(reference, seconds, directory)
    print(f"\n{bundle}: median latency of a lone client, and throughput with {CONNECTION_COUNT} connections")
    print(f"  predict, predict_many  {library_ms:8.2f} ms {library_rate:9.1f} images/s")
    print(f"  serve                  {service_ms:8.2f} ms {service_rate:9.1f} images/s")
    print(f"  FastAPI, ONNX Runtime  {plain_ms:8.2f} ms {plain_rate:9.1f} images/s")
    print(f"  serve against predict_many: {service_rate / library_rate:.0%}")
    print(
        f"  serve against predict, median of the rounds: {added_ms:+.2f} ms (quartiles {low_ms:+.2f}, {high_ms:+.2f})"
    )
    print(f"  serve against FastAPI: {plain_ms / service_ms:.1f}x alone, {service_rate / plain_rate:.1f}x under load")


def send_soak_requests(service, bodies, request_numbers, should_stop):
    """Return the count of each outcome. Every tenth body is a truncated file or is not an image."""
    outcomes = Counter()
    with closing(service.connect()) as connection:
        while not should_stop():
            number = next(request_numbers)
            body, is_bad = bodies[number % len(bodies)], number % BAD_BODY_INTERVAL == 0
            if is_bad:
                body = body[:100] if number % (2 * BAD_BODY_INTERVAL) else body[::-1]
            try:
                connection.request("POST", "/v1/classify", body)
                response = connection.getresponse()
                response.read()
                outcomes["bad" if is_bad else "valid", response.status] += 1
            except (OSError, HTTPException):
                outcomes["bad" if is_bad else "valid", "no reply"] += 1
                connection.close()
    return outcomes


def report_soak(bundle, paths, options, directory):
    bodies = [path.read_bytes() for path in paths]
    request_numbers = itertools.count()
    is_done = threading.Event()
    memory_mib = []  # After each reload.
    with ServiceProcess(directory, bundle) as service, ThreadPoolExecutor(SOAK_CLIENT_COUNT) as pool:
        deadline = time.monotonic() + options.soak_seconds
        arguments = (service, bodies, request_numbers, is_done.is_set)
        clients = [pool.submit(send_soak_requests, *arguments) for _ in range(SOAK_CLIENT_COUNT)]

        def is_reload_due():
            """The reloads are spread over the requests, or over the time limit if that comes first."""
            fraction = (len(memory_mib) + 1) / options.reloads
            time.sleep(0.1)
            metrics = service.get_metrics()
            request_count = sum(
                metrics[name] for name in metrics if name.startswith('confedge_requests_total{route="c')
            )
            is_late = time.monotonic() > deadline - (1 - fraction) * options.soak_seconds
            return is_late or request_count >= fraction * options.requests

        try:
            while len(memory_mib) < options.reloads and time.monotonic() < deadline:
                while not is_reload_due():
                    pass
                service.process.send_signal(signal.SIGHUP)
                wait_until(lambda: service.get_metrics()['confedge_reloads_total{result="success"}'] > len(memory_mib))
                memory_mib.append(service.get_metrics()["confedge_process_resident_memory_bytes"] / 2**20)
        finally:
            is_done.set()
        outcomes = sum((client.result() for client in clients), Counter())
    print(f"\nSoak: {outcomes.total():,} requests and {len(memory_mib)} reloads, within {options.soak_seconds} s")
    for (kind, status), count in sorted(outcomes.items(), key=str):
        print(f"  {kind} body, {status}: {count:,}")
    if warm_memory_mib := memory_mib[SOAK_WARMUP_RELOAD_COUNT:]:
        first, last = statistics.median(warm_memory_mib[:5]), statistics.median(warm_memory_mib[-5:])
        print(f"  resident memory, median of 5 reloads: {first:.0f} MiB, then {last:.0f} MiB ({last / first - 1:+.1%})")


def count_frames_until_alarm(monitor, recorded, camera, max_count):
    """Replay random draws from `recorded`, and return the count at the first alarm, or None."""
    rng = random.Random(0)
    for frame_count in range(1, max_count + 1):
        monitor.record_prediction(*rng.choice(recorded), camera)
        is_checked = max_count <= MAX_SHIFTED_FRAME_COUNT or frame_count % 10 == 0  # An alarm lasts longer than that.
        if is_checked and any(drift_signal.is_drifting for drift_signal in monitor.drift.get_signals()):
            return frame_count
    return None


def report_drift(bundle, images, shifted_images):
    """Each image is classified once, and the predictions are replayed, both as stills and as one camera's frames."""
    recordings = []
    with confedge.Cascade.load(bundle) as cascade:
        for directory in (images, shifted_images):
            paths = sample_jpeg_paths(directory, DRIFT_IMAGE_COUNT)
            thumbnails = [decode_image(path, min_side=64) for path in paths]
            recordings.append(list(zip(thumbnails, cascade.predict_many(paths), strict=True)))
    print(f"\nDrift, without audits. Expected shares: {[stage.share for stage in cascade.manifest.stages]}")
    for directory, recorded in zip((images, shifted_images), recordings, strict=True):
        share = statistics.mean(prediction.stage == 0 for _, prediction in recorded)
        print(f"  {directory}: {len(recorded):,} images, of which {share:.1%} exit at stage 0")
    for name, camera in (("stills", None), ("camera", "camera")):
        monitor = PredictionMonitor(cascade.manifest)
        false_alarm = count_frames_until_alarm(monitor, recordings[0], camera, UNCHANGED_FRAME_COUNT)
        tested_count = monitor.drift.get_signals()[0].count
        delay = count_frames_until_alarm(monitor, recordings[1], camera, MAX_SHIFTED_FRAME_COUNT)
        print(
            f"  {name}: first alarm in {UNCHANGED_FRAME_COUNT:,} unchanged draws ({tested_count:,} tested): "
            f"{false_alarm}; frames from the switch to the alarm: {delay or f'over {MAX_SHIFTED_FRAME_COUNT:,}'}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs=3, action="append", required=True, metavar=("BUNDLE", "IMAGES", "REFERENCE"))
    parser.add_argument("--shifted", metavar="OTHER_IMAGES", help="JPEG files from another distribution")
    parser.add_argument("--tests", nargs="+", choices=("speed", "soak", "drift"), default=("speed", "soak", "drift"))
    parser.add_argument("--seconds", type=int, default=5, help="the duration of each throughput measurement")
    parser.add_argument("--requests", type=int, default=100_000, help="the soak test's request count")
    parser.add_argument("--reloads", type=int, default=50, help="the soak test's reload count")
    parser.add_argument("--soak-seconds", type=int, default=120, help="the soak test's time limit")
    options = parser.parse_args()
    if "speed" in options.tests and not shutil.which("wrk"):
        parser.error("wrk is not installed")
    if "drift" in options.tests and not options.shifted:
        parser.error("the drift test needs --shifted")

    print(f"{get_processor_name()}, {get_cpu_count()} cores")
    with tempfile.TemporaryDirectory() as directory:
        for bundle, images, reference in options.case:
            paths = sample_jpeg_paths(images, SPEED_IMAGE_COUNT)
            if "speed" in options.tests:
                report_speed(bundle, paths, reference, options.seconds, Path(directory))
        if "soak" in options.tests:
            report_soak(bundle, paths, options, Path(directory))
    if "drift" in options.tests:
        report_drift(bundle, images, options.shifted)


if __name__ == "__main__":
    main()
