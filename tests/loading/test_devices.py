"""What can be known of copies to devices without one. A stand-in records the CUDA calls, and `meta` is another device.

This shows that the calls are made in the right order and threads, and not how a GPU behaves: test_cuda.py does that.
"""

import dataclasses
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shardio import Collate, Loader, ShardDataset
from shardio.torch import device as transfer
from tests.loading.ways import plain
from tests.support import python

paths = pytest.mark.parametrize("transform", [None, lambda example, rng: example])


def dataset(path, **options):
    data = ShardDataset(path, batch_size=250, **options)
    data.set_epoch(0)
    return data


@pytest.fixture
def calls(monkeypatch):
    """Every call that concerns a device: its name, whether it is in the main thread, and a detail."""
    log, selected, pinned = [], threading.local(), {}
    real_empty, real_to = torch.empty, torch.Tensor.to

    def record(name, detail=None):
        log.append((name, threading.current_thread() is threading.main_thread(), detail))

    class Stream:
        def __init__(self, gpu):
            self.device = torch.device("cuda", gpu)

        def record_event(self):
            record("record_event", event := object())
            return event

        def wait_event(self, event):
            record("wait_event", event)

    @contextmanager
    def select(kind, value):
        assert kind == "gpu" or selected.gpu == value.device.index  # Otherwise leaving it would select another GPU.
        setattr(selected, kind, value)
        yield
        setattr(selected, kind, None)

    def empty(*shape, pin_memory=False, **options):
        tensor = real_empty(*shape, **options)
        if pin_memory:
            record("pinned buffer", tensor.device.type)
            pinned[tensor.data_ptr()] = tensor
        return tensor

    def to(tensor, device=None, non_blocking=False, dtype=None):
        if device is None:
            return real_to(tensor, dtype)
        stream = getattr(selected, "stream", None)
        is_pinned = tensor.data_ptr() in pinned
        record("to", SimpleNamespace(device=str(device), is_async=non_blocking, stream=stream, is_pinned=is_pinned))
        return tensor.clone() if str(device).startswith("cuda") else real_to(tensor, device)

    current = Stream(1)
    stand_ins = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "current_stream": lambda device: current,
        "set_device": lambda gpu: record("set_device", gpu),
        "Stream": lambda gpu: record("new stream") or Stream(gpu),
        "device": lambda gpu: select("gpu", gpu),
        "stream": lambda stream: select("stream", stream),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: record("pin_memory", tensor.numel()) or tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: record("record_stream"))
    transfer._side_stream.cache_clear()
    yield log
    transfer._side_stream.cache_clear()


def details(calls, name, in_main=None):
    return [detail for called, is_main, detail in calls if called == name and in_main in (None, is_main)]


@paths
@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_to_cuda_is_from_pinned_memory_on_one_side_stream_and_is_waited_for(shards, calls, transform, workers):
    data = dataset(shards, transform=transform)
    for _ in range(3):
        batches = []
        for batch in Loader(data, device="cuda:1", workers=workers):
            assert set(details(calls, "wait_event", in_main=True)) & set(details(calls, "record_event"))
            batches.append(batch)
    copies = details(calls, "to")
    assert copies == details(calls, "to", in_main=not workers) and len(details(calls, "new stream")) == 1
    assert all(copy.device == "cuda:1" and copy.is_async and copy.is_pinned and copy.stream for copy in copies)
    assert details(calls, "wait_event") == details(calls, "record_event")
    assert len(details(calls, "record_stream", in_main=True)) == len(details(calls, "pinned buffer")) == len(copies)
    assert not details(calls, "pin_memory") and set(details(calls, "set_device")) == ({1} if workers else set())
    assert list(map(plain, batches)) == list(map(plain, Loader(data)))


@pytest.mark.parametrize("collate", [Collate(batch_first=False), Collate(causal=True, flatten=True)])
def test_every_layout_is_padded_into_pinned_memory_whatever_the_default_device(shards, calls, collate):
    data = dataset(shards, columns="token", chars=3)
    wanted = list(map(plain, Loader(data, collate=collate)))
    with torch.device("meta"):
        batches = list(Loader(data, collate=collate, pin_memory=True, workers=0))
    assert set(details(calls, "pinned buffer")) == {"cpu"} and list(map(plain, batches)) == wanted


def test_a_buffer_that_a_collate_function_reuses_is_copied(shards, calls):
    buffer = torch.empty(1, dtype=torch.int64, pin_memory=True)
    loader = Loader(dataset(shards, shuffle=False), collate=lambda rows: buffer.fill_(rows[0].id), pin_memory=True)
    assert torch.cat(list(loader)).tolist() == [0, 250, 500, 750]


def test_a_copy_from_a_buffer_that_is_not_the_loader_s_own_ends_before_the_next_batch_is_made(shards, calls):
    buffer = torch.empty(1, dtype=torch.int64, pin_memory=True)
    list(Loader(dataset(shards), collate=lambda rows: buffer.fill_(rows[0].id), device="cuda:1", pin_memory=False))
    assert [copy.is_async for copy in details(calls, "to", in_main=False)] == [False] * 4


@paths
def test_copies_to_other_devices_are_made_in_the_loop_s_thread_and_block(shards, calls, transform):
    for batch in Loader(dataset(shards, transform=transform), device="meta"):
        derived = batch.mask, batch.position_ids, batch.cu_seqlens, batch.pack().data
        assert all(tensor.is_meta for tensor in (*batch, *derived))
    next(iter(Loader(dataset(shards)))).to("meta", non_blocking=True)
    assert details(calls, "to") and not details(calls, "to", in_main=False)
    assert not any(copy.is_async for copy in details(calls, "to"))


@pytest.mark.parametrize("device", ["cuda:1", "meta"])
def test_a_counter_in_a_batch_keeps_its_counts(shards, calls, device):
    loader = Loader(dataset(shards), collate=lambda examples: Counter(examples=len(examples)), device=device)
    assert list(loader) == [{"examples": 250}] * 4


@dataclasses.dataclass
class OwnBatch:
    token: torch.Tensor
    lengths: torch.Tensor
    steps: tuple = ()

    @classmethod
    def of(cls, examples):
        batch = Collate()(examples)
        return cls(batch["token"], batch.lengths)

    def pin_memory(self):
        return dataclasses.replace(self, steps=(*self.steps, "pinned"))

    def to(self, device, non_blocking=False):
        return OwnBatch(self.token.to(device, non_blocking), self.lengths, (*self.steps, non_blocking))


@pytest.mark.parametrize(("device", "steps"), [("cuda:1", ("pinned", True)), ("meta", (False,))])
def test_a_batch_with_methods_of_its_own_pins_and_moves_itself(shards, calls, device, steps):
    batches = list(Loader(dataset(shards), collate=lambda examples: {"own": OwnBatch.of(examples)}, device=device))
    assert {batch["own"].steps for batch in batches} == {steps} and batches[0]["own"].lengths.is_cpu
    assert (
        [copy.stream for copy in details(calls, "to", in_main=True)] == [None] * 4 == [None] * len(details(calls, "to"))
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
@pytest.mark.integration
def test_the_gpu_check_says_so_if_there_is_no_gpu():
    done = python("-m", "benchmarks.gpu", check=False)
    assert done.returncode == 1 and "no CUDA device" in done.stderr and torch.__version__ in done.stdout


def test_the_gpu_benchmark_runs_its_loops_on_the_cpu(shards, capsys):
    from benchmarks.gpu import compare_loaders

    compare_loaders(shards, torch.device("cpu"), batch_size=250, width=8, repeats=1)
    assert capsys.readouterr().out.count("times the steps alone") == 3
