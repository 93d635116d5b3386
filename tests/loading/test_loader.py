import collections
import dataclasses
import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from shardio import Collate, CorruptError, Loader, ShardDataset, ShardError, ShardWarning, head
from tests.loading.ways import plain
from tests.support import python, sentences, write


def threads():
    """A pass's own. Those that fetch serve the whole process, and stay if an earlier test read remote data."""
    return [each for each in threading.enumerate() if each.name.startswith("shardio") and each.name != "shardio-fetch"]


def settled(count):
    """A growing count, once it has stood still."""
    last = None
    while last != (last := count()):
        time.sleep(0.15)
    return last


@pytest.mark.parametrize(("prefetch", "least", "most"), [(1, 2, 2), (6, 6, 7), ("auto", 8, 17)])
def test_prefetch_runs_ahead_and_is_bounded(shards, prefetch, least, most):
    made, enough = [], threading.Event()

    def collate(examples):
        made.append(len(examples))
        if len(made) >= least:
            enough.set()

    with Loader(ShardDataset(shards, batch_size=2), collate=collate, prefetch=prefetch) as loader:
        running = iter(loader)
        next(running)
        assert enough.wait(60) and settled(made.__len__) <= most


@pytest.mark.parametrize(("least_seconds", "depths"), [(0, (8, 16)), (float("inf"), (64,))])
def test_prefetch_deepens_before_a_quick_loop_has_to_wait(shards, monkeypatch, least_seconds, depths):
    monkeypatch.setattr("shardio.torch.background._LEAST_SECONDS_AHEAD", least_seconds)
    made = threading.Semaphore(0)
    with Loader(ShardDataset(shards, batch_size=2), collate=lambda examples: made.release()) as loader:
        batches = iter(loader)
        next(batches)
        assert made.acquire(timeout=60) and made.acquire(timeout=60)
        for _ in range(200):
            assert made.acquire(timeout=60)  # The batch after the next is being made, so the next is ready.
            next(batches)
        assert loader.stats()["prefetch"] in depths


def test_closing_a_pass_leaves_its_depth_of_prefetch_as_it_was(shards, monkeypatch):
    monkeypatch.setattr("shardio.torch.background._LEAST_SECONDS_AHEAD", float("inf"))
    made = []
    with Loader(ShardDataset(shards, batch_size=2), collate=made.append) as loader:
        batches = iter(loader)
        next(batches)
        settled(made.__len__)
        depth = loader.stats()["prefetch"]
    assert loader.stats()["prefetch"] == depth


def fail_at_500(example, rng):
    if example.id == 500:
        raise ZeroDivisionError("mine")
    return example


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_background_error_reaches_the_caller_in_its_turn(shards, workers):
    loader = Loader(ShardDataset(shards, batch_size=10, shuffle=False, transform=fail_at_500), workers=workers)
    with pytest.raises(ZeroDivisionError, match=r"(?s)mine.*example 500") as caught:
        collections.deque(loader)
    assert caught.traceback[-1].name == "fail_at_500"
    assert loader.step == 50 and not threads()


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_in_user_code_does_not_end_the_epoch_quietly(shards, workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(ShardDataset(shards, batch_size=10), collate=lambda examples: next(iter(())), workers=workers))


def test_damage_found_in_the_background_names_the_file(shards, tmp_path):
    shard = sorted(shutil.copytree(shards, tmp_path / "data").glob("*.shard"))[1]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(CorruptError, match=shard.name):
        list(Loader(ShardDataset(tmp_path / "data", batch_size=10)))
    assert not threads()


def test_damage_in_a_window_that_is_decoded_early_waits_for_its_turn(tmp_path):
    shard = sorted(write(tmp_path / "data", sentences(5000), shard_size="20KB").glob("*.shard"))[-2]
    shard.write_bytes(shard.read_bytes()[::-1])
    steps = []
    for workers in (0, 1):
        loader = Loader(ShardDataset(tmp_path / "data", batch_size=10, shuffle=False, window=200), workers=workers)
        with pytest.raises(CorruptError, match=shard.name):
            list(loader)
        steps.append(loader.step)
    assert steps[0] == steps[1] > 100 and not threads()


@pytest.mark.parametrize("leave", ["break", "error", "close", "last batch"])
@pytest.mark.parametrize(("transform", "processes"), [(None, False), (fail_at_500, False), (fail_at_500, True)])
def test_leaving_a_pass_ends_its_workers(shards, leave, transform, processes):
    dataset = ShardDataset(head(shards, 400), batch_size=10, window=40, transform=transform)
    loader, before = Loader(dataset, workers=3, processes=processes, prefetch=4), set(multiprocessing.active_children())
    if leave == "break":
        for _ in loader:
            assert threads() and len(set(multiprocessing.active_children()) - before) == 3 * processes
            break
    elif leave == "error":
        with pytest.raises(KeyboardInterrupt):
            for _ in loader:
                raise KeyboardInterrupt
    else:
        running = iter(loader)
        for _ in range(1 if leave == "close" else len(loader)):
            next(running)
        if leave == "close":
            loader.close()
            with pytest.raises(ShardError, match="closed"):
                next(running)
    assert not threads() and set(multiprocessing.active_children()) <= before
    assert sum(batch.size for batch in loader) == 400


@pytest.mark.parametrize("processes", ["", pytest.param("yes", marks=pytest.mark.integration)])
def test_ctrl_c_while_waiting_for_data_leaves_nothing_behind(shards, processes):
    script = """
import multiprocessing, signal, sys, threading, time
from shardio import Loader, ShardDataset
signal.signal(signal.SIGINT, signal.default_int_handler)
slow = ShardDataset(sys.argv[1], batch_size=1, transform=lambda example, rng: time.sleep(0.2) or example)
try:
    for batch in Loader(slow, workers=2, processes=bool(sys.argv[2])):
        print("running", flush=True)
except KeyboardInterrupt:
    print(threading.active_count(), len(multiprocessing.active_children()))
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, shards, processes], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0].splitlines()[-1] == "1 0"


def test_ctrl_c_as_the_consumer_leaves_a_lock_does_not_hang(shards):
    script = """
import faulthandler, sys, threading
from shardio import Loader, ShardDataset
faulthandler.dump_traceback_later(60, exit=True)

def interrupt(frame, event, argument):
    if frame.f_code is threading.Condition.__exit__.__code__ and frame.f_back.f_code.co_name != "wait":
        raise KeyboardInterrupt

running = iter(Loader(ShardDataset(sys.argv[1], batch_size=1, window=20)))
sys.settrace(interrupt)
try:
    for batch in running:
        pass
except KeyboardInterrupt:
    pass
print(threading.active_count())
"""
    assert python("-c", script, shards).stdout == "1\n"


def test_a_program_exits_cleanly_with_a_pass_still_open(shards):
    script = "import sys, shardio as s; it = iter(s.Loader(s.ShardDataset(sys.argv[1], batch_size=1))); next(it)"
    assert python("-c", script, shards).stderr == ""


def test_a_pass_inside_a_pass_disturbs_neither(shards):
    loader = Loader(ShardDataset(shards, batch_size=250))
    sizes = [(batch.size, sum(inner.size for inner in loader)) for batch in loader]
    assert sizes == [(250, 1000)] * 4


def test_kept_batches_are_never_overwritten(shards):
    loader = Loader(ShardDataset(shards, batch_size=8, window=64))
    loader.set_epoch(0)
    wanted = []
    for batch in loader:
        wanted.append(plain(batch))
        batch["token"].fill_(-1)
    assert list(map(plain, list(loader))) == wanted


def test_stats(shards, records):
    loader = Loader(ShardDataset(shards, batch_size=24), collate=Collate(pad_to=8))
    assert loader.stats()["batches"] == 0
    cells = sum(batch.mask.numel() for batch in loader)
    stats, tokens = loader.stats(), sum(len(record["token"]) for record in records)
    assert (stats["batches"], stats["examples"], stats["tokens"]) == (42, 1000, tokens)
    assert stats["padding"] == pytest.approx(1 - tokens / cells) and 0 <= stats["wait_seconds"] <= stats["seconds"]


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"prefetch": 5}, {"collate": lambda x: Collate()(x)}])
@pytest.mark.parametrize("start", [0, 37])
def test_stats_are_exact_at_every_step(shards, options, start):
    loader = Loader(ShardDataset(shards, batch_size=7, window=100, lanes=3), **options)
    for _ in zip(range(start), loader, strict=False):
        pass
    loader.load_state_dict(loader.state_dict())
    examples = tokens = cells = 0
    for batches, batch in enumerate(loader, 1):
        examples, tokens, cells = examples + batch.size, tokens + int(batch.lengths.sum()), cells + batch.mask.numel()
        stats = loader.stats()
        assert (stats["batches"], stats["examples"], stats["tokens"]) == (batches, examples, tokens)
        assert stats["padding"] == pytest.approx(1 - tokens / cells)
    assert batches == len(loader) - start


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_works_and_does_not_pin(shards):
    dataset = ShardDataset(shards, batch_size=500)
    with pytest.warns(ShardWarning, match="no GPU"):
        asked = Loader(dataset, device="cuda")
    for loader in (asked, Loader(dataset, pin_memory=True), Loader(dataset, device="cpu")):
        assert [batch["token"].is_cpu and not batch["token"].is_pinned() for batch in loader] == [True, True]


@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_batches_arrive_on_the_device_with_lengths_on_the_cpu(shards, transform):
    dataset = ShardDataset(shards, batch_size=24, raw=["tag"], transform=transform)
    dataset.set_epoch(0)
    for moved, batch in zip(Loader(dataset, device="meta"), Loader(dataset), strict=True):
        assert moved["token"].is_meta and moved["token"].shape == batch["token"].shape and moved["tag"] == batch["tag"]
        assert moved["token"].dtype == torch.int64 and torch.equal(moved.lengths, batch.lengths)


@dataclasses.dataclass(frozen=True)
class Inputs:
    token: torch.Tensor


def test_tensors_from_a_custom_collate_function_are_moved_too(shards):
    def collate(examples):
        batch = Collate()(examples)
        return {"pair": (batch["tag"], "text"), "packed": batch.pack(), "inputs": [Inputs(batch["token"])]}

    moved = next(iter(Loader(ShardDataset(shards, batch_size=4), collate=collate, device="meta")))
    assert moved["pair"][0].is_meta and moved["pair"][1] == "text" and moved["inputs"][0].token.is_meta
    assert moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu


@pytest.mark.parametrize(
    "options", [{"workers": -1}, {"prefetch": 0}, {"prefetch": "many"}, {"device": "gpu"}, {"collate": Collate}]
)
def test_bad_options_are_refused(shards, options):
    with pytest.raises(ShardError, match=next(iter(options))):
        Loader(ShardDataset(shards, batch_size=4), **options)


def test_a_batch_class_of_the_users_own_is_moved(shards):
    class Own:
        def __init__(self, examples):
            self.token = torch.tensor(examples[0]["token"])

        def pin_memory(self):
            return self

    assert next(iter(Loader(ShardDataset(shards, batch_size=1), collate=Own, device="meta"))).token.is_meta


def test_closing_does_not_wait_for_the_rest_of_a_slow_batch(shards):
    done = []

    def transform(example, rng):
        done.append(time.sleep(0.5 * (example.id >= 100)))
        return example

    for _ in Loader(ShardDataset(shards, batch_size=100, shuffle=False, transform=transform)):
        break
    assert 100 <= len(done) < 150 and not threads()


def test_a_loop_that_is_quick_and_slow_by_turns_gets_every_batch_in_order(shards):
    dataset = ShardDataset(shards, batch_size=1, window=20)
    dataset.set_epoch(0)
    wanted = [batch.ids.tolist() for batch in Loader(dataset, workers=0)]
    for workers, period in [(1, 7), (1, 150), (1, 2000), (3, 60)]:
        found = []
        for step, batch in enumerate(Loader(dataset, workers=workers)):
            found.append(batch)
            if step % period == period - 1:
                time.sleep(0.003)
        assert [batch.ids.tolist() for batch in found] == wanted and not threads()
