"""`Cascade`: input types, batching, threads, processes and lifetime."""

import gc
import io
import itertools
import multiprocessing
import pickle
import queue
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from confedge import ConfedgeError, ImageError
from confedge.errors import UsageError
from confedge.options import DEFAULT_MAX_BATCH_SIZE
from confedge.runtime import cpu_executor
from confedge.runtime.prefetch import MAX_BUFFERED_IMAGES
from tests.support.gpu_bundles import get_labels_and_stages
from tests.support.synthetic_images import COLORS, make_easy_image, make_hard_image

IMAGE_FACTORY_BY_EXIT_STAGE = (make_easy_image, make_hard_image)


def test_predict_with_each_input_type_returns_same_prediction(cascade, tmp_path):
    rgb_image = make_easy_image("red", 40, 60)
    path = tmp_path / "ünï cödé.JPG"
    Image.fromarray(rgb_image).save(path, "PNG")
    inputs = [path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())), rgb_image]

    expected = cascade.predict(rgb_image[..., ::-1].copy(), color="bgr")

    assert expected.label == "red"
    assert [cascade.predict(image) for image in inputs] == [expected] * len(inputs)
    assert list(cascade.predict_many(inputs)) == [expected] * len(inputs)


def test_each_predict_method_with_array_and_no_color_raises_usage_error(load_cascade):
    cascade = load_cascade(color=None)
    image = make_easy_image("red")

    with pytest.raises(UsageError, match="color="):
        cascade.predict(image)
    with pytest.raises(UsageError, match="color="):
        list(cascade.predict_many([image]))
    with pytest.raises(UsageError, match="color="):
        cascade.predict_crops(image, [])


def test_predict_with_missing_file_raises_image_error_with_path(cascade, tmp_path):
    with pytest.raises(ImageError, match=r"missing\.png.*No such file"):
        cascade.predict(tmp_path / "missing.png")


def test_predict_below_min_confidence_escalates_then_returns_unsure(load_cascade):
    cascade = load_cascade(min_confidence=0.95)
    faint_red_image = make_easy_image([127, 100, 100])

    black = cascade.predict(make_easy_image([0, 0, 0]))
    faint_red = cascade.predict(faint_red_image)
    red = cascade.predict(make_easy_image("red"))

    for prediction in (black, faint_red):
        assert (prediction.label, prediction.index, prediction.error) == (None, None, None)
        assert prediction.unsure
        assert prediction.stage == 1
    assert faint_red.classes[0] == 0
    assert load_cascade().predict(faint_red_image).stage == 0
    assert red.label == "red"
    assert cascade.stats.unsure == 2


@pytest.mark.parametrize("image_count", [0, 1, 3, 17, 100])
@pytest.mark.parametrize("hard_image_interval", [1, 3, 1000])
def test_predict_many_with_mixed_exit_stages_preserves_order(cascade, image_count, hard_image_interval):
    expected = []
    for index in range(image_count):
        is_hard = (index + 1) % hard_image_interval == 0
        expected.append((COLORS[index * index % 7 % 3], int(is_hard)))
    images = [IMAGE_FACTORY_BY_EXIT_STAGE[stage](color) for color, stage in expected]

    assert get_labels_and_stages(cascade.predict_many(images)) == expected


def test_predict_many_when_abandoned_has_bounded_prefetch_and_leaks_no_thread(cascade):
    initial_thread_count = threading.active_count()
    read_counter = itertools.count()
    predictions = cascade.predict_many(make_easy_image("red") for _ in read_counter)

    assert len(list(itertools.islice(predictions, 5))) == 5
    del predictions

    assert next(read_counter) <= 5 + DEFAULT_MAX_BATCH_SIZE * (2 * cascade.threads + 2) + MAX_BUFFERED_IMAGES
    assert threading.active_count() == initial_thread_count


def test_predict_many_when_source_reuses_its_buffer_classifies_each_image(cascade):
    def iterate_frames(buffer):
        for color in COLORS * 20:
            buffer[:] = make_easy_image(color)
            yield buffer

    predictions = cascade.predict_many(iterate_frames(make_easy_image("red")))

    assert [prediction.label for prediction in predictions] == COLORS * 20


@pytest.mark.parametrize("make_container", [list, tuple, np.stack])
def test_predict_many_does_not_copy_the_arrays_of_a_container(cascade, make_container, monkeypatch):
    images = make_container([make_easy_image(color) for color in COLORS])
    resize_spy = Mock(wraps=cpu_executor.resize_frame)
    monkeypatch.setattr(cpu_executor, "resize_frame", resize_spy)

    labels = [prediction.label for prediction in cascade.predict_many(images)]

    resized_arrays = [call.args[0].pixels for call in resize_spy.call_args_list]
    assert labels == COLORS
    assert all(any(np.shares_memory(image, array) for array in resized_arrays) for image in images)


def test_predict_many_when_source_raises_yields_earlier_predictions_first(cascade):
    def iterate_frames():
        yield from [make_easy_image("red")] * 10
        raise KeyError("source failed")

    predictions = []
    with pytest.raises(KeyError, match="source failed"):
        predictions.extend(cascade.predict_many(iterate_frames()))
    assert len(predictions) == 10


def test_predict_many_with_unreadable_images_yields_errors_and_continues(cascade):
    predictions = list(cascade.predict_many([make_easy_image("red"), b"not an image", None, make_easy_image("blue")]))

    assert [prediction.label for prediction in predictions] == ["red", None, None, "blue"]
    assert [prediction.error is not None for prediction in predictions] == [False, True, True, False]


@pytest.mark.parametrize("images", ["image.png", b"encoded", make_easy_image("red")], ids=["path", "bytes", "array"])
def test_predict_many_with_single_image_raises_usage_error(cascade, images):
    with pytest.raises(UsageError, match="Use predict for one image"):
        cascade.predict_many(images)


def test_cascade_shared_by_eight_threads_returns_each_thread_its_predictions(cascade):
    cases = [(COLORS[index % 3], index % 2) for index in range(8)]

    def classify_repeatedly(case):
        color, stage = case
        image = IMAGE_FACTORY_BY_EXIT_STAGE[stage](color)
        predictions = [cascade.predict(image) for _ in range(30)]
        predictions += cascade.predict_many([image] * 20)
        return set(get_labels_and_stages(predictions))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(classify_repeatedly, cases)) == [{case} for case in cases]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_cascade_in_forked_child_raises_and_can_be_reloaded(cascade):
    list(cascade.predict_many([make_hard_image("red")] * 20))  # Starts the engines' threads in the parent.
    context = multiprocessing.get_context("fork")
    result_queue = context.Queue()

    def run_child():
        try:
            cascade.predict(make_easy_image("red"))
        except ConfedgeError as error:
            reloaded = pickle.loads(pickle.dumps(cascade))
            image = make_hard_image("blue")
            predictions = [reloaded.predict(image), *reloaded.predict_many([image] * 20)]
            result_queue.put((str(error), set(get_labels_and_stages(predictions))))

    context.Process(target=run_child, daemon=True).start()
    message, labels_and_stages = result_queue.get(timeout=60)

    assert "fork" in message
    assert labels_and_stages == {("blue", 1)}


def test_cascade_after_pickle_round_trip_keeps_options(load_cascade):
    unpickled = pickle.loads(pickle.dumps(load_cascade(color="bgr")))

    assert unpickled.predict(make_easy_image("red")).label == "blue"


def test_each_predict_method_after_close_raises_usage_error(load_cascade):
    image = make_easy_image("red")
    with load_cascade(reuse_unchanged=True) as cascade:
        cascade.predict(image)  # Cached, so that the next call would need no engine.
        cascade.close()

    with pytest.raises(UsageError, match="closed"):
        cascade.predict(image)
    with pytest.raises(UsageError, match="closed"):
        cascade.predict_many([])
    with pytest.raises(UsageError, match="closed"):
        cascade.predict_crops(image, np.empty((0, 4)))
    with pytest.raises(UsageError, match="closed"):
        next(cascade.watch())
    assert cascade.stats.images == 1


@pytest.mark.parametrize(
    ("name", "value"), [("color", "BRG"), ("threads", 0), ("audit", 2), ("backend", "tpu"), ("max_batch_size", 0)]
)
def test_load_with_invalid_option_raises_usage_error_with_name_and_value(load_cascade, name, value):
    with pytest.raises(UsageError, match=f"{name}.*{value}"):
        load_cascade(**{name: value})


@pytest.mark.parametrize("make_image", IMAGE_FACTORY_BY_EXIT_STAGE)
def test_predict_many_when_source_pauses_yields_every_earlier_prediction(cascade, make_image):
    images = queue.SimpleQueue()
    predictions = cascade.predict_many(iterate_queue(images))
    with ThreadPoolExecutor(1) as pool:
        try:
            for color in COLORS:
                for _ in range(5):
                    images.put(make_image(color))
                burst = pool.submit(lambda: list(itertools.islice(predictions, 5))).result(timeout=30)
                assert [prediction.label for prediction in burst] == [color] * 5
        finally:
            images.put(None)
    assert list(predictions) == []


def iterate_queue(items):
    while (item := items.get()) is not None:
        yield item


def test_predict_with_stream_address_raises_error_without_password(cascade):
    address = "rtsp://admin:hunter2@127.0.0.1/stream"
    with pytest.raises(ImageError) as error:
        cascade.predict(address)

    assert "admin" in str(error.value)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_unreferenced_cascade_stops_its_worker_threads(load_cascade):
    gc.collect()
    initial_threads = set(threading.enumerate())
    cascade = load_cascade()
    cascade.predict_crops(make_easy_image("red"), [(0, 0, 9, 9)] * 5)
    worker_threads = set(threading.enumerate()) - initial_threads
    assert worker_threads

    del cascade

    for thread in worker_threads:
        thread.join(30)
        assert not thread.is_alive()
