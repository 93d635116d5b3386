"""A shuffled write: every order is equally likely, and the seed alone decides it."""

import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from shardio import ShardReader, UsageError
from shardio.write import shuffle, unify
from tests.storage.support import in_parts, read, run, write_parts
from tests.support import files, sentences, write

NUMBERED = [{"id": number, "token": [f"w{number % 50}"] * (number % 7)} for number in range(6000)]


def order(path):
    return [record["id"] for record in ShardReader(path, columns="id")]


@pytest.fixture
def small_memory(monkeypatch):
    """Piles of piles, even for a small input."""
    monkeypatch.setattr(shuffle, "SORT_BYTES", 4000)
    monkeypatch.setattr(shuffle, "MAX_PILES", 4)


def test_every_record_comes_once_and_from_anywhere(tmp_path, small_memory):
    out = write_parts(tmp_path / "out", in_parts(NUMBERED, 500), shuffle_seed=0)
    ids = np.array(order(out))
    assert read(out) == [NUMBERED[number] for number in ids] and sorted(ids) == list(range(6000))
    # Each tenth of the input spreads evenly over the tenths of the output: chi-squared with 81 degrees of freedom.
    table = np.histogram2d(ids, np.arange(6000), bins=10)[0]
    assert 40 < ((table - 60) ** 2 / 60).sum() < 135
    assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 0.05
    run("verify", out)


def test_all_orders_are_equally_likely(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    parts = [[{"id": number} for number in range(3)]]
    seen = Counter(tuple(order(write_parts(tmp_path / str(seed), parts, shuffle_seed=seed))) for seed in range(120))
    assert len(seen) == 6 and sum((count - 20) ** 2 / 20 for count in seen.values()) < 20


def test_the_order_follows_the_seed_alone(tmp_path, request):
    at_once = order(write_parts(tmp_path / "a", [NUMBERED], shuffle_seed=7))
    request.getfixturevalue("small_memory")
    assert order(write_parts(tmp_path / "b", in_parts(NUMBERED, 999), shuffle_seed=7)) == at_once
    assert order(write_parts(tmp_path / "c", [NUMBERED], shuffle_seed=8)) != at_once


def test_a_seed_gives_the_order_that_it_has_always_given(tmp_path):
    assert order(write_parts(tmp_path / "out", [NUMBERED[:12]], shuffle_seed=7)) == [
        8,
        3,
        11,
        4,
        7,
        5,
        1,
        10,
        6,
        9,
        2,
        0,
    ]


def test_workers_do_not_change_the_bytes(tmp_path, small_memory):
    parts = in_parts(sentences(400), 100)
    one, two = (write_parts(tmp_path / str(n), parts, shuffle_seed=1, workers=n, shard_size="5KB") for n in (1, 2))
    assert files(one) == files(two)
    assert max(path.stat().st_size for path in one.glob("*.shard")) <= 5000


@pytest.mark.parametrize("old_id", [-1, -0.5], ids=["same types", "widened"])
def test_an_append_shuffles_only_what_it_adds(tmp_path, old_id):
    old = [{"id": old_id * number} for number in range(1, 50)]
    ids = order(write_parts(write(tmp_path / "out", old), [NUMBERED[:100]], shuffle_seed=0, append=True))
    assert ids[:49] == [record["id"] for record in old]
    assert ids[49:] != sorted(ids[49:]) == list(range(100))


def test_examples_larger_than_the_memory_for_sorting(tmp_path, small_memory):
    books = [{"id": number, "token_idx": list(range(number, number + 20_000))} for number in range(5)]
    assert sorted(read(write_parts(tmp_path / "out", [books], shuffle_seed=0)), key=lambda r: r["id"]) == books


def test_memory_does_not_follow_the_input(tmp_path, monkeypatch):
    """Long strings that lose their dictionary are the hard case: staged, each is only a small code."""
    monkeypatch.setattr(shuffle, "SORT_BYTES", 300_000)
    monkeypatch.setattr(shuffle, "MAX_PILES", 8)
    monkeypatch.setattr(unify, "MAX_WORD_TEXT", 1000)
    peaks = []
    for count in (10, 60):
        parts = ([{"text": [f"{part} {row} " + "x" * 4000]} for row in range(50)] for part in range(count))
        tracemalloc.start()
        write_parts(tmp_path / str(count), parts, shuffle_seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2_500_000  # the input grew by 10 MB


def test_a_seed_is_a_whole_number(tmp_path):
    with pytest.raises(UsageError, match="seed"):
        write_parts(tmp_path / "out", [NUMBERED], shuffle_seed=0.5)
