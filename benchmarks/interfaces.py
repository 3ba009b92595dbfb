"""Measure the overhead of every command and public call, on small and large inputs.

Each is compared with a lower bound: the same decoding, resizing and inference without the rest of confedge. The models
have random weights, so nothing is tuned to them. A call is marked "over" if its time per image exceeds 1.3 times the
lower bound plus 0.1 ms. A command should take at most 11 times as long for 10 times the images.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import confedge
from confedge.bundle.storage import Bundle
from confedge.cli.terminal import print_table
from confedge.images.decode import Frame, decode_image
from confedge.images.resize import resize_frame
from confedge.options import DEFAULT_MAX_BATCH_SIZE
from confedge.runtime.backends.runner import build_stage_runner
from confedge.system.resources import get_cpu_count, get_processor_name
from confedge.system.timing import measure_interleaved

CPU_COUNT = get_cpu_count()
RNG = np.random.default_rng(0)
SECONDS_PER_COMPARISON = 4
MAX_OVERHEAD_RATIO = 1.3
MAX_OVERHEAD_MS = 0.1
COMPARISON_COLUMNS = ("ms per image", "lower bound", "ratio", "")
COMMAND_IMAGE_COUNTS = (100, 5000, 50_000)


def build_convnet(class_count, input_size, channel_counts):
    """Return an ONNX model of 3x3 convolutions with random weights. A layer that adds channels has stride 2."""
    weights = {"classifier": RNG.normal(0, 1, (channel_counts[-1], class_count))}
    nodes = []
    input_name = "input"
    for index, (in_channels, out_channels) in enumerate(itertools.pairwise((3, *channel_counts))):
        weights[f"weight{index}"] = RNG.normal(0, (2 / (9 * in_channels)) ** 0.5, (out_channels, in_channels, 3, 3))
        strides = [2, 2] if out_channels > in_channels else [1, 1]
        nodes += [
            helper.make_node("Conv", [input_name, f"weight{index}"], [f"conv{index}"], pads=[1] * 4, strides=strides),
            helper.make_node("Relu", [f"conv{index}"], [f"relu{index}"]),
        ]
        input_name = f"relu{index}"
    nodes += [
        helper.make_node("GlobalAveragePool", [input_name], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("MatMul", ["features", "classifier"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        "convnet",
        inputs=[helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", 3, input_size, input_size])],
        outputs=[helper.make_tensor_value_info("output", TensorProto.FLOAT, ["N", class_count])],
        initializer=[numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def save_model_pair(class_count, input_size):
    """Write a small and a large model to the working directory, and return the paths of their model files."""
    model_paths = []
    for name, channel_counts in {"small": (16, 32, 64), "large": (32, 64, 64, 128, 128, 128)}.items():
        onnx.save(build_convnet(class_count, input_size, channel_counts), f"{name}.onnx")
        values = {"source": f"{name}.onnx", "fit": "squash", "mean": 0.5, "std": 0.25, "labels": [*range(class_count)]}
        model_path = Path(f"{name}.toml")
        model_path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
        model_paths.append(model_path)
    return model_paths


def export_without_early_exit(model_paths):
    """Export with threshold=1, so that every image runs every stage, and return the bundle's directory."""
    bundle_directory = Path("bundle")
    confedge.export(*model_paths, threshold=1, output=bundle_directory, force=True)
    return bundle_directory


def generate_image(width, height):
    pixels = RNG.integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


class LowerBoundRunner:
    """Decodes, resizes and runs every stage of a bundle on every image, without routing, checks or statistics."""

    def __init__(self, bundle_directory):
        bundle = Bundle.open(bundle_directory)
        stages = bundle.manifest.stages
        self.preprocess = stages[0].preprocess
        self.runners = [build_stage_runner(stage, bundle.read(stage.graph), CPU_COUNT) for stage in stages]
        self.pool = ThreadPoolExecutor(CPU_COUNT)

    def run_batch(self, images, is_concurrent=True):
        inputs = [resize_frame(decode_image(image, "rgb"), self.preprocess) for image in images]
        for runner in self.runners:
            runner.run(inputs, is_concurrent)

    def run_sequentially(self, images):
        for image in images:
            self.run_batch([image], is_concurrent=False)

    def run_in_parallel(self, images):
        batch_size = min(DEFAULT_MAX_BATCH_SIZE, len(images) // CPU_COUNT)
        batches = [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
        list(self.pool.map(self.run_batch, batches))


def compare_with_lower_bound(function, lower_bound_function, argument, image_count):
    """Time both functions on `argument`, and return the cells of `COMPARISON_COLUMNS`. Times are medians."""
    samples = measure_interleaved([function, lower_bound_function], [argument], SECONDS_PER_COMPARISON)
    actual_ms, lower_bound_ms = (np.median(latencies_ms) / image_count for latencies_ms in samples)
    status = "over" if actual_ms > MAX_OVERHEAD_RATIO * lower_bound_ms + MAX_OVERHEAD_MS else ""
    return f"{actual_ms:.3f}", f"{lower_bound_ms:.3f}", f"{actual_ms / lower_bound_ms:.2f}x", status


def compare_cascade_methods(cascade, lower_bound, image_path, image_count):
    """Return the comparison cells of each `Cascade` method and input type, by name."""
    frame = decode_image(image_path).pixels
    cells_by_name = {}

    images_by_type = {
        "array": frame,
        "path": image_path,
        "bytes": Path(image_path).read_bytes(),
        "Pillow": Image.fromarray(frame),
    }
    for input_type, image in images_by_type.items():
        cells_by_name[f"predict({input_type})"] = compare_with_lower_bound(
            cascade.predict, lambda image: lower_bound.run_batch([image], is_concurrent=False), image, image_count=1
        )

    image_paths = [image_path] * image_count
    for input_type, images in {"arrays": [frame] * image_count, "paths": image_paths}.items():
        cells_by_name[f"predict_many({input_type})"] = compare_with_lower_bound(
            lambda images: list(cascade.predict_many(images)), lower_bound.run_in_parallel, images, image_count
        )
    cells_by_name["watch(paths)"] = compare_with_lower_bound(
        lambda paths: list(cascade.watch(*paths)), lower_bound.run_in_parallel, image_paths, image_count
    )

    crop_height, crop_width = frame.shape[0] // 2, frame.shape[1] // 2
    boxes = [(0, 0, crop_width, crop_height)] * 32
    crops = [Frame(frame[:crop_height, :crop_width])] * len(boxes)
    cells_by_name[f"predict_crops({len(boxes)})"] = compare_with_lower_bound(
        lambda _: cascade.predict_crops(frame, boxes), lower_bound.run_in_parallel, crops, len(boxes)
    )
    return cells_by_name


def measure_call_overhead():
    rows = []
    for class_count, input_size, width, height in ((2, 32, 32, 32), (1000, 128, 500, 375), (21_000, 224, 3840, 2160)):
        bundle_directory = export_without_early_exit(save_model_pair(class_count, input_size))
        generate_image(width, height).save("photo.jpg", quality=90)
        image_count = 16 if width > 1000 else 256
        with confedge.Cascade.load(bundle_directory, color="rgb") as cascade:
            cells_by_name = compare_cascade_methods(
                cascade, LowerBoundRunner(bundle_directory), "photo.jpg", image_count
            )
        rows += [(name, f"{class_count:,}", f"{width}x{height}", *cells) for name, cells in cells_by_name.items()]
    print_table(("call", "classes", "image", *COMPARISON_COLUMNS), rows)


def predict_on_pool(cascade, pool, frames):
    return list(pool.map(cascade.predict, frames))


def measure_thread_overhead():
    bundle_directory = export_without_early_exit(save_model_pair(class_count=1000, input_size=128))
    frames = [np.asarray(generate_image(500, 375))] * 64
    lower_bound = LowerBoundRunner(bundle_directory)
    rows = []
    with confedge.Cascade.load(bundle_directory, color="rgb") as cascade:
        for thread_count in (1, 2, 8):
            with ThreadPoolExecutor(thread_count) as pool:
                predict_frames = partial(predict_on_pool, cascade, pool)
                cells = compare_with_lower_bound(predict_frames, lower_bound.run_sequentially, frames, len(frames))
            rows.append((thread_count, *cells))
    print_table(("threads calling predict", *COMPARISON_COLUMNS), rows)


def measure_uncached_seconds(function):
    """Return the duration of one call, with an empty disk cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["CONFEDGE_CACHE"] = cache_directory
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time


def measure_command_scaling():
    class_count = 10
    model_paths = save_model_pair(class_count, input_size=32)
    bundle_directory = export_without_early_exit(model_paths)
    lower_bound = LowerBoundRunner(bundle_directory)
    plan_options = {"data": "unlabeled.npz", "precision": "fp32", "backend": "openvino"}
    seconds_by_command = defaultdict(list)
    for image_count in COMMAND_IMAGE_COUNTS:
        images = np.array([generate_image(32, 32) for _ in range(image_count)])
        np.savez("unlabeled.npz", images=images)
        np.savez("labeled.npz", images=images, labels=RNG.integers(0, class_count, image_count))
        np.savez("test.npz", images=images[:, ::-1])
        lower_bound.run_in_parallel(images[:64])  # Compiles the engines.
        commands = {
            "both models on every image": partial(lower_bound.run_in_parallel, images),
            "export": partial(confedge.export, *model_paths, output="planned", force=True, **plan_options),
            "calibrate": partial(confedge.calibrate, "planned", **plan_options),
            "label": partial(confedge.label, "planned", "unlabeled.npz", output="labels.csv", force=True),
            "pack": partial(confedge.pack, "planned", format="onnx", output="one.onnx", data="test.npz", force=True),
            "eval": partial(confedge.evaluate, bundle_directory, "labeled.npz"),
            "run": partial(confedge.run, bundle_directory, "unlabeled.npz", output="rows.csv", force=True),
            "bench": partial(confedge.bench, bundle_directory, "unlabeled.npz", seconds=2),
            "info": partial(confedge.info, "planned"),
        }
        for name, command in commands.items():
            seconds_by_command[name].append(measure_uncached_seconds(command))
            print(f"{name}, {image_count:,} images: {seconds_by_command[name][-1]:.2f} s", file=sys.stderr)

    header = ("seconds", *(f"{count:,} images" for count in COMMAND_IMAGE_COUNTS), "growth for 10x the images")
    rows = [
        (name, *(f"{seconds:.2f}" for seconds in durations), f"{durations[-1] / durations[-2]:.1f}x")
        for name, durations in seconds_by_command.items()
    ]
    print_table(header, rows)


BENCHMARKS = {"calls": measure_call_overhead, "threads": measure_thread_overhead, "commands": measure_command_scaling}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS), help="default: all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        for name in options.benchmarks or BENCHMARKS:
            print(f"\n{name}, on {get_processor_name()} with {CPU_COUNT} cores")
            BENCHMARKS[name]()


if __name__ == "__main__":
    main()
