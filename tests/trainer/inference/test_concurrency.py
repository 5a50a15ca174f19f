import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from model_factory import build_test_model
from seld_trainer.inference import windows
from seld_trainer.inference.concurrency import map_concurrently
from seld_trainer.inference.windows import ArraySource, predict_activations


@pytest.fixture
def four_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return build_test_model("swift", **{"options.width": 4}).eval()


def describe_thread(item):
    return item, threading.current_thread() is threading.main_thread(), torch.get_num_threads()


@pytest.mark.parametrize(("item_count", "is_serial", "thread_count"), [(3, True, 4), (4, False, 2), (40, False, 1)])
def test_workers_share_the_threads_and_keep_the_order(four_threads, model, item_count, is_serial, thread_count):
    results = list(map_concurrently(describe_thread, range(item_count), item_count, [model]))
    assert results == [(item, is_serial, thread_count) for item in range(item_count)]
    assert torch.get_num_threads() == 4


def test_a_custom_network_is_never_called_concurrently(four_threads):
    custom = build_test_model("swift", **{"options.width": 4})
    custom.config = replace(custom.config, network="mine:Network")
    assert all(is_serial for _, is_serial, _ in map_concurrently(describe_thread, range(40), 40, [custom]))


def test_an_error_stops_the_workers_before_the_remaining_items(four_threads, model):
    items, running_count = iter(range(1_000)), threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_concurrently(lambda item: 1 / (item - 5), items, 1_000, [model]))
    assert next(items) < 30
    assert threading.active_count() == running_count


def test_concurrent_windows_equal_serial_ones(four_threads, model, monkeypatch):
    monkeypatch.setattr(windows, "_CPU_BATCH_VALUES", 1)
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(2_000, *v.shape)).astype(np.float32) for name, v in model.layout.variants.items()}
    concurrent = predict_activations(model, ArraySource(model.layout, arrays))
    torch.set_num_threads(1)
    np.testing.assert_allclose(concurrent, predict_activations(model, ArraySource(model.layout, arrays)), atol=1e-5)


def test_an_interrupt_stops_the_items_that_are_in_progress(four_threads, model):
    has_started, processed_batches = threading.Event(), []

    def process_batch(index):
        has_started.set()
        processed_batches.append(index)
        time.sleep(0.001)

    def iter_items():
        yield 0
        has_started.wait(10)
        raise KeyboardInterrupt

    def process_recording(_):
        return list(map_concurrently(process_batch, range(5_000), 5_000, [model]))

    with pytest.raises(KeyboardInterrupt):
        list(map_concurrently(process_recording, iter_items(), 40, [model]))
    assert 0 < len(processed_batches) < 5_000
