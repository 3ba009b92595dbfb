"""Sharing a process with other CUDA code: its context, its forks and its arrays on the GPU."""

import os
from dataclasses import replace

import numpy as np
import pytest

from confedge import Cascade
from confedge.bundle.storage import write_bundle
from confedge.errors import BackendError, ImageError, UsageError
from confedge.images.decode import Frame
from confedge.runtime.crops import crop_frames
from confedge.runtime.gpu.interop import is_on_gpu
from confedge.runtime.loading import load_stages
from tests.support.gpu_bundles import LARGE_INPUT, CudaArray, get_labels_and_stages, make_bundle
from tests.support.synthetic_images import COLORS, make_easy_image, make_misleading_image


def test_executor_on_chosen_device_restores_callers_context(load_executor, cuda):
    cuda.contexts.append("pycuda.autoinit's")
    cuda.device_index = 1
    executor = load_executor(device=1)
    assert get_labels_and_stages(executor.classify([Frame(make_easy_image("red"))])) == [("red", 0)]
    with pytest.raises(ImageError, match="on GPU 0, and the cascade is on GPU 1"):
        executor.import_gpu_frame(CudaArray(cuda.produce_array(make_easy_image("red")), (16, 16, 3)), "rgb")
    executor.close()
    assert cuda.contexts == ["pycuda.autoinit's"]
    with pytest.raises(UsageError, match="no GPU 2"):
        load_executor(device=2)


def test_forked_child_gets_spawn_error_and_frees_nothing(cuda, trt, tmp_path, monkeypatch):
    bundle = make_bundle(tmp_path / "bundle")
    executor = load_stages(bundle, "auto", 1)[1]
    parent_resources = cuda.leaks
    child_process_id = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child_process_id)
    with pytest.raises(BackendError, match=r"fork.*spawn"):
        load_stages(bundle, "auto", 1)
    del executor
    assert cuda.leaks == parent_resources


def test_gpu_frame_and_its_crops_are_never_copied_to_host(load_executor, cuda):
    executor = load_executor()
    bgrx = np.zeros((40, 100, 4), np.uint8)  # Each row is padded beyond the image's 90 columns.
    for index, color in enumerate(COLORS):
        bgrx[:, 30 * index : 30 * index + 30, 2::-1] = make_easy_image(color, 40, 30)
    array = CudaArray(cuda.produce_array(bgrx, stream=7), (40, 90, 4), strides=(400, 4, 1))
    assert is_on_gpu(array)
    assert not is_on_gpu(bgrx)
    frame = executor.import_gpu_frame(array, "bgr", stream=type("FakeTorchStream", (), {"cuda_stream": 7})())
    crops = crop_frames(frame, [[61, 3, 99, 50], [0, 0, 29, 40], [33, 5, 55, 6]], False)
    frames = [crops[0], Frame(make_easy_image("green")), *crops[1:]]
    executor.classify(frames)
    cuda.uploaded_bytes = cuda.downloaded_bytes = 0
    assert [prediction.label for prediction in executor.classify(frames)] == ["blue", "green", "red", "green"]
    assert cuda.uploaded_bytes < 16 * 16 * 3 + 1500  # The host image and the resizer's tables.
    assert cuda.downloaded_bytes < 1000  # The outputs.


def test_audit_of_one_stage_downloads_gpu_frame_and_frees_reference_on_close(cuda, trt, tmp_path):
    bundle = make_bundle(tmp_path / "two-stages", last=LARGE_INPUT)
    manifest = replace(bundle.manifest, stages=(replace(bundle.manifest.stages[0], threshold=None),))
    write_bundle(tmp_path / "bundle", manifest, {name: bundle.read(name) for name in manifest.files}, force=False)
    image = make_misleading_image("blue", "red")

    with Cascade.load(tmp_path / "bundle", audit=1) as cascade:
        gpu_array = CudaArray(cuda.produce_array(np.ascontiguousarray(image[..., ::-1])), image.shape)
        predictions = [cascade.predict(gpu_array, color="bgr"), cascade.predict(image, color="rgb")]

    assert [(item.label, COLORS[item.audit_index]) for item in predictions] == [("red", "blue")] * 2
    assert not cuda.leaks


def test_chw_gpu_frame_is_classified(load_executor, cuda):
    executor = load_executor()
    planes = np.ascontiguousarray(make_easy_image("blue", 30, 40).transpose(2, 0, 1))
    frame = executor.import_gpu_frame(CudaArray(cuda.produce_array(planes), planes.shape), "rgb")
    assert get_labels_and_stages(executor.classify([frame])) == [("blue", 0)]


def test_dlpack_export_runs_in_devices_context_orders_streams_and_keeps_strides(load_executor, cuda):
    pixels = np.concatenate([make_easy_image("red"), make_easy_image("blue")], axis=1)
    address = cuda.produce_array(pixels, stream=7)

    class FakeTorchTensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            if cuda.contexts[-1:] != ["primary 0"]:
                raise BufferError("Can't export tensors on a different CUDA device index")
            cuda.order_streams(7, stream)
            return cuda.view_memory(address, pixels.size).reshape(pixels.shape)[:, 16:].__dlpack__()

    executor = load_executor()
    assert is_on_gpu(FakeTorchTensor())
    frame = executor.import_gpu_frame(FakeTorchTensor(), "rgb")
    assert get_labels_and_stages(executor.classify([frame])) == [("blue", 0)]


def test_unusable_gpu_array_raises_error_with_cause(load_executor, cuda):
    executor = load_executor()
    address = cuda.produce_array(make_easy_image("red"))
    for array, color, error_type, message in [
        (CudaArray(address, (16, 16, 3), typestr="<f4"), "rgb", ImageError, "not float32"),
        (CudaArray(address, (8, 8, 8)), "rgb", ImageError, r"\(8, 8, 8\)"),
        (CudaArray(0, (0, 16, 3)), "rgb", ImageError, r"\(0, 16, 3\)"),
        (CudaArray(12345, (16, 16, 3)), "rgb", ImageError, "not in GPU memory"),
        (CudaArray(address, (16, 16, 3), stream=99), "rgb", UsageError, "autoprimaryctx"),
        (CudaArray(address, (16, 16, 3)), None, UsageError, "color="),
    ]:
        with pytest.raises(error_type, match=message):
            executor.import_gpu_frame(array, color)
