"""Transforms on threads and processes, the whole-batch form, and the cache that comes before them."""

import os
import random
import shutil
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Collate, CorruptError, Loader, ShardDataset, ShardError, head, mix
from tests.loading.ways import BATCHES, COLLATE, LOADER, WAYS, load, plain
from tests.support import python, write

POOLS = [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}]


def noisy(example, rng):
    return example | {"draw": int(rng.integers(2**40))}


def drop_words(batch, rng):
    batch["token"][torch.from_numpy(rng.random(batch["token"].shape) < 0.3) & batch.mask] = 1
    return batch


@pytest.mark.parametrize(
    "options",
    [
        {"transform": noisy},
        {"batch_transform": drop_words},
        {"transform": noisy, "batch_transform": drop_words, "pack_to": 200},
    ],
)
def test_batches_do_not_depend_on_who_makes_them(shards, options):
    dataset = ShardDataset(head(shards, 300), batch_size=4 if "pack_to" in options else 24, **options)
    dataset.set_epoch(1)
    wanted = list(map(plain, DataLoader(dataset.batches(), batch_size=None, num_workers=2)))
    for pool in POOLS:
        loader = Loader(dataset, **pool)
        assert list(map(plain, loader)) == wanted
    running, resumed = iter(loader), Loader(dataset)
    next(running)
    resumed.load_state_dict(loader.state_dict())
    loader.close()
    assert list(map(plain, resumed)) == wanted[1:]


def test_a_batch_transform_draws_anew_for_each_batch_and_epoch(shards):
    dataset = ShardDataset(shards, batch_size=100, shuffle=False, batch_transform=lambda batch, rng: rng.random())
    assert len({draw for _ in range(2) for draw in Loader(dataset)}) == 20


def test_a_batch_transform_changes_its_own_batch_alone(shards):
    before = list(Loader(ShardDataset(shards, batch_size=50)))
    after = list(Loader(ShardDataset(shards, batch_size=50, batch_transform=drop_words)))
    changed = torch.cat([(a["token"] != b["token"])[a.mask] for a, b in zip(before, after, strict=True)])
    assert 0.28 < changed.float().mean() < 0.32
    assert all(torch.equal(a["tag"], b["tag"]) for a, b in zip(before, after, strict=True))


def test_a_batch_transform_is_never_skipped_in_silence(shards):
    with pytest.raises(ShardError, match="batch_transform would not run"):
        list(load(COLLATE, shards, 8, batch_transform=drop_words))
    with pytest.raises(ShardError, match="must return the batch"):
        list(load(LOADER, shards, 8, batch_transform=lambda batch, rng: None))


@pytest.mark.parametrize("processes", [False, True])
def test_workers_run_side_by_side(shards, processes):
    both = torch.multiprocessing.Barrier(2, timeout=60)

    def meet(batch, rng):
        both.wait()
        return os.getpid(), threading.get_ident()

    found = set(Loader(ShardDataset(shards, batch_size=250, batch_transform=meet), workers=2, processes=processes))
    assert len(found) == 2 and all((pid != os.getpid()) == processes for pid, _ in found)


def test_global_generators_of_processes_differ_by_batch_and_epoch_but_not_by_worker(shards):
    def draw(batch, rng):
        return random.random(), np.random.random(), float(torch.rand(()))

    def draws(workers):
        dataset = ShardDataset(shards, batch_size=200, shuffle=False, batch_transform=draw)
        return [value for _ in range(2) for each in Loader(dataset, workers=workers, processes=True) for value in each]

    assert draws(1) == draws(3) and len(set(draws(2))) == 30


def test_an_error_in_a_process_comes_in_its_turn_with_its_type_and_example(shards):
    dataset = ShardDataset(shards, batch_size=10, shuffle=False, transform=lambda x, rng: 1 / (x.id - 55) and x)
    loader = Loader(dataset, workers=2, processes=True)
    with pytest.raises(ZeroDivisionError, match="example 55"):
        list(loader)
    assert loader.step == 5


@pytest.mark.parametrize(("fault", "told"), [(lambda b, rng: os._exit(1), "died"), (lambda b, rng: lambda: 0, "sent")])
def test_a_batch_that_cannot_come_back_is_an_error(shards, fault, told):
    with pytest.raises(ShardError, match=told):
        list(Loader(ShardDataset(shards, batch_size=10, batch_transform=fault), workers=2, processes=True))


def test_an_error_that_no_pickle_can_carry_is_still_told(shards):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    def fail(example, rng):
        raise RuntimeError("mine", Unreadable())

    with pytest.raises(ShardError, match=r"(?s)RuntimeError.*mine.*example \d+"):
        list(Loader(ShardDataset(shards, batch_size=10, transform=fail), workers=2, processes=True))


def test_damage_comes_after_the_batches_that_were_begun(shards, tmp_path):
    sorted(shutil.copytree(shards, tmp_path / "data").glob("*.shard"))[-1].write_bytes(b"")
    steps = set()
    for pool in POOLS:
        loader = Loader(
            ShardDataset(tmp_path / "data", batch_size=20, shuffle=False, window=40, transform=noisy), **pool
        )
        with pytest.raises(CorruptError):
            list(loader)
        steps.add(loader.step)
    assert len(steps) == 1 and min(steps) > 0


@pytest.mark.integration
def test_a_program_exits_cleanly_with_processes_still_at_work(shards):
    dataset = "s.ShardDataset(sys.argv[1], batch_size=1, transform=lambda x, rng: x)"
    script = f"import sys, shardio as s; it = iter(s.Loader({dataset}, workers=2, processes=True)); next(it)"
    assert python("-c", script, shards).stderr == ""


def empty(folder):
    for file in [*folder.glob("*.shard"), *folder.glob("*.index")]:
        file.write_bytes(b"")


@pytest.mark.parametrize("pool", POOLS)
def test_cached_epochs_read_nothing_and_are_still_new(shards, tmp_path, pool):
    copy = shutil.copytree(shards, tmp_path / "data")
    cached = Loader(ShardDataset(copy, batch_size=100, transform=noisy, memory_cache="1MB"), **pool)
    direct = Loader(ShardDataset(shards, batch_size=100, transform=noisy))
    first = list(map(plain, cached))
    empty(copy)
    second = list(map(plain, cached))
    assert [first, second] == [list(map(plain, direct)) for _ in range(2)] and first != second


def test_the_cache_keeps_to_its_limit_over_all_of_a_mixture(tmp_path):
    paths = [write(tmp_path / str(n), [{"x": [n + 1] * 100}] * 1000) for n in range(2)]  # 100 KB each
    roomy, tight = (Loader(ShardDataset(mix(paths), batch_size=500, memory_cache=size)) for size in (220_000, 150_000))
    assert list(map(plain, roomy)) == list(map(plain, tight))
    for path in paths:
        empty(path)
    assert len(list(roomy)) == 4
    with pytest.raises(CorruptError):
        list(tight)


def test_what_user_code_changes_in_place_does_not_reach_the_cache(tmp_path):
    def spoil(example, rng):
        example["notes"]["seen"].append(1)
        return example

    path = write(tmp_path / "data", [{"x": [1], "notes": {"seen": []}}] * 3)
    loader = Loader(ShardDataset(path, batch_size=3, transform=spoil, memory_cache="1MB"), collate=Collate())
    assert [batch["notes"] for _ in range(2) for batch in loader] == [[{"seen": [1]}] * 3] * 2


def stop_at_example_70(example, rng):
    return next(iter([] if example.id == 70 else [example]))


@pytest.mark.parametrize(("way", "workers"), [*((way, 0) for way in WAYS), (LOADER, 1), (LOADER, 2)])
def test_a_stop_iteration_in_a_transform_does_not_pass_for_the_end(shards, way, workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(load(way, shards, 24, workers, transform=stop_at_example_70))


@pytest.mark.parametrize(("way", "workers"), [(BATCHES, 0), (LOADER, 0), (LOADER, 1), (LOADER, 2)])
def test_a_stop_iteration_in_the_code_for_a_batch_does_not_pass_for_the_end(shards, way, workers):
    def stop(*arguments):
        raise StopIteration

    for options in ({"batch_transform": stop}, {"collate": stop}):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(load(way, shards, 24, workers, **options))
