"""The compiled loops of loading give what their reference gives, and refuse whatever is out of bounds."""

import os
import sys
import threading
import tracemalloc
import weakref
from collections import UserList
from contextlib import suppress

import numpy as np
import pytest
import torch

from shardio import kernels
from shardio.kernels import reference

pytestmark = pytest.mark.skipif(not kernels.IS_COMPILED, reason="the kernel is not built, or SHARDIO_KERNEL is off")

STORED_TYPES = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]
DELIVERED = {"b": np.bool_, "u": np.int64, "i": np.int64, "f": np.float32}
HUGE = 2**63 - 1
ABSENT = object()


class Record(dict):
    __slots__ = ("origin",)


def random_values(rng, dtype, shape):
    if dtype.kind == "f":
        return rng.choice([0.1, -1e30, np.inf, np.nan, 3.0, -0.0], shape).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (rng.integers(low, high, shape, endpoint=True) >> rng.integers(0, 8 * dtype.itemsize, shape)).astype(dtype)


def random_rows(seed, dtype, vectors=True):
    """Returns values, and the starts and lengths of rows that may overlap, be empty or touch either end."""
    rng = np.random.default_rng(seed)
    size, rows = rng.choice([0, 1, 7, 300]), rng.choice([0, 1, 5, 40])
    values = random_values(rng, np.dtype(dtype), (size, *[(), (), (1,), (3,), (2, 2)][seed % 5 * vectors]))
    ends = np.sort(rng.integers(0, size, (2, rows), endpoint=True), axis=0)
    return values, ends[0].copy(), ends[1] - ends[0]


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", STORED_TYPES)
@pytest.mark.parametrize("items_at_once", [1, 7, 100_000])
def test_gather_rows(dtype, items_at_once, monkeypatch):
    monkeypatch.setattr(reference, "_ITEMS_AT_ONCE", items_at_once)
    for seed in range(100):
        values, starts, lengths = random_rows(seed, dtype)
        found, expected = (np.full((lengths.sum(), *values.shape[1:]), fill, dtype) for fill in (0, 1))
        kernels.gather_rows(values, starts, lengths, found)
        reference.gather_rows(values, starts, lengths, expected)
        assert_same(found, expected)


@pytest.mark.parametrize("has_starts", [True, False])
@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_pad_rows(dtype, has_starts):
    for seed in range(100):
        values, starts, lengths = random_rows(seed, dtype)
        if not has_starts:
            values, starts = values.take(reference.ranges(starts, lengths), axis=0), None
        widths = lengths + np.random.default_rng(seed).integers(0, 3, len(lengths)) ** 3
        pad = [0, -100, 2**40, 7.0, np.int32(-1), True, np.nan if dtype[0] == "f" else 1][seed % 7]
        shape, delivered = (widths.sum(), *values.shape[1:]), DELIVERED[values.dtype.kind]
        found, expected = np.zeros(shape, delivered), np.ones(shape, delivered)
        kernels.pad_rows(values, starts, lengths, widths, pad, found)
        reference.pad_rows(values, starts, lengths, widths, pad, expected)
        assert_same(found, expected)


def pad_two_rows(**changes):
    """Pads into the middle of an array, and checks that its ends stay as they are whatever happens."""
    guarded = np.full(8, 99)
    arguments = {
        "values": np.arange(5, dtype=np.uint16),
        "starts": [3, 0],
        "lengths": [2, 3],
        "widths": [3, 3],
        "pad": -1,
        "out": guarded[1:-1],
    } | changes
    try:
        kernels.pad_rows(*(np.array(value) if isinstance(value, list) else value for value in arguments.values()))
    finally:
        assert guarded[0] == guarded[-1] == 99
    return guarded[1:-1].tolist()


@pytest.mark.parametrize(
    "changes",
    [
        *[{"starts": starts} for starts in ([4, 0], [-1, 0], [3, 3], [HUGE, 0], [3, -HUGE - 1], [3], [3, 0, 0])],
        *[{"lengths": lengths} for lengths in ([3, 3], [-1, 3], [2, 4], [2, HUGE], [2], [2.0, 3.0], [[2, 3]])],
        *[{"widths": widths} for widths in ([1, 5], [3, 4], [2, 3], [7, -1], [HUGE, HUGE], [6])],
        {"starts": None, "lengths": [3, 3]},
        {"lengths": np.array([2, 3], np.int32)},
        *[{"values": np.zeros(5, dtype)} for dtype in ("f4", "u8", "f2", ">u2", object, "U1")],
        *[{"values": values} for values in (np.zeros(10, "u2")[::2], np.zeros((5, 2), "u2"), np.array(1), None)],
        {"values": np.frombuffer(bytes(11), "u2", offset=1)},
        *[{"out": out} for out in (np.zeros(6, "i4"), np.zeros(12, "i8")[::2], np.frombuffer(bytes(48), "i8"))],
        *[{"pad": pad} for pad in (2**63, np.nan, None)],
    ],
    ids=str,
)
def test_pad_rows_refuses(changes):
    assert pad_two_rows() == [3, 4, -1, 0, 1, 2]
    with pytest.raises((TypeError, ValueError, OverflowError)):
        pad_two_rows(**changes)


@pytest.mark.parametrize(
    ("starts", "lengths", "out"),
    [([4], [2], np.zeros(2, "u2")), ([0], [2], np.zeros(1, "u2")), ([0], [2], np.zeros(2, "u1")), ([-1], [0], [])],
)
def test_gather_rows_refuses(starts, lengths, out):
    with pytest.raises((TypeError, ValueError)):
        kernels.gather_rows(np.zeros(5, "u2"), np.array(starts), np.array(lengths), np.asarray(out))


def test_ranges():
    for seed in range(100):
        _, starts, lengths = random_rows(seed, "u1")
        starts -= seed % 3 * 2**40
        assert_same(kernels.ranges(starts, lengths), reference.ranges(starts, lengths))


@pytest.mark.parametrize(
    ("starts", "lengths"), [([0], [-1]), ([0, 0], [1]), ([0], [1, 1]), ([0, 0], [HUGE, 2]), ([0], [HUGE]), ([0], [1.0])]
)
def test_ranges_refuses(starts, lengths):
    with pytest.raises((TypeError, ValueError)):
        kernels.ranges(np.array(starts), np.array(lengths))


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 257, 5000])
def test_shuffle_keys(count):
    rng = np.random.default_rng(count)
    for seed in (0, 2**64 - 1, *rng.integers(2**63, size=5).tolist()):
        buckets = rng.choice([0, 1, 40, 1023, 1024, 2047], count)
        keys = kernels.shuffle_keys(buckets, seed)
        assert_same(keys, reference.shuffle_keys(buckets, seed))
        assert buckets[keys.argsort()].tolist() == sorted(buckets, reverse=True)
    with pytest.raises(TypeError):
        kernels.shuffle_keys(buckets.astype(np.int32), 0)


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_cut_into_views(dtype):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        shapes = rng.integers(0, 4, (rng.integers(6), 1 + seed % 4))
        values = random_values(rng, np.dtype(dtype), shapes.prod(axis=1).sum())
        found, expected = (map(torch.from_dlpack, each.cut_into_views(values, shapes)) for each in (kernels, reference))
        for own, other, shape in zip(found, expected, shapes.tolist(), strict=True):
            assert list(own.shape) == shape and own.is_contiguous()
            assert_same(own.numpy(), other.numpy())


@pytest.mark.parametrize(
    ("values", "shapes"),
    [
        *[(np.zeros(6), shapes) for shapes in ([[2, 2]], [[2, 4]], [[-2, -3]], [[-1], [7]], [[2**62, 4], [6, 1]])],
        *[(np.zeros(6), shapes) for shapes in ([6], [[6.0]], [[[6]]], [[6] + [1] * 64], np.zeros((6, 0), int))],
        *[(values, [[6]]) for values in (np.zeros(12)[::2], np.frombuffer(bytes(48)), np.zeros(6, object), None)],
    ],
    ids=str,
)
def test_cut_into_views_refuses(values, shapes):
    with pytest.raises((TypeError, ValueError)):
        kernels.cut_into_views(values, np.array(shapes))


def test_an_array_lives_as_long_as_any_of_its_views_in_any_thread():
    values = np.arange(6)
    is_alive = weakref.ref(values)
    views = kernels.cut_into_views(values, np.array([[1], [2], [3]]))
    tensors = [torch.from_dlpack(view) for view in views[1:]]  # The first view is never taken over.
    del values, views, tensors[0]
    assert is_alive() is not None and tensors[0].tolist() == [3, 4, 5]
    thread = threading.Thread(target=tensors.clear)
    thread.start()
    thread.join()
    assert is_alive() is None


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_make_lists(dtype):
    for seed in range(60):
        values, starts, lengths = random_rows(seed, dtype, vectors=False)
        values = values.take(reference.ranges(starts, lengths))
        assert repr(kernels.make_lists(values, lengths)) == repr(reference.make_lists(values, lengths))


def test_make_lists_on_both_sides_of_every_power_of_two():
    values = np.array([sign * 2**bits + step for sign in (1, -1) for bits in range(63) for step in (-1, 0, 1)])
    assert kernels.make_lists(values, np.array([len(values)])) == [values.tolist()]


@pytest.mark.parametrize(
    ("values", "lengths"), [([1, 2], [3]), ([1, 2], [1, 2]), ([1, 2], [-1]), ([1, 2], [1, HUGE]), ([[1, 2]], [1])]
)
def test_make_lists_refuses(values, lengths):
    with pytest.raises((TypeError, ValueError)):
        kernels.make_lists(np.array(values), np.array(lengths))


def test_make_examples_and_read_origins():
    rng = np.random.default_rng(0)
    for count in (0, 1, 30):
        origins = [(int(rng.integers(2**62)), bool(row % 2), row % 3, "schema") for row in range(count)]
        columns = {name: [[ABSENT, None, [1], "x"][kind] for kind in rng.integers(0, 4, count)] for name in "zéa"}
        found, expected = (each.make_examples(Record, iter(origins), columns, ABSENT) for each in (kernels, reference))
        assert [(type(x), x.origin, list(x.items())) for x in found] == [
            (type(x), x.origin, list(x.items())) for x in expected
        ]
        assert_same(kernels.read_origins(found), reference.read_origins(expected))


@pytest.mark.parametrize(
    ("record_type", "columns"),
    [(Record, {"a": [1]}), (Record, {"a": [1, 2, 3]}), (Record, {"a": (1, 2)}), (dict, {}), (UserList, {"a": [1, 2]})],
)
def test_make_examples_refuses(record_type, columns):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        kernels.make_examples(record_type, [0, 1], columns, ABSENT)


@pytest.mark.parametrize("origin", [(1, 2), (1, 2, "3"), (2**63, 0, 0), None])
def test_read_origins_refuses(origin):
    with pytest.raises((TypeError, IndexError, OverflowError)):
        kernels.read_origins(reference.make_examples(Record, [origin], {}, ABSENT))


def test_flatten_ints_and_pad_ints():
    odd_items = [True, 1.0, None, "1", [1], np.int64(1), 2**63, -(2**63) - 1, HUGE, -HUGE - 1]
    odd_rows = [None, (1,), UserList([1]), np.ones(2, int), "ab"]
    accepted = 0
    for seed in range(400):
        rng = np.random.default_rng(seed)
        rows = [random_values(rng, np.dtype("i8"), rng.integers(5)).tolist() for _ in range(rng.integers(5))]
        if seed % 2:
            odd = [1, odd_items[rng.integers(len(odd_items))]] if seed % 3 else odd_rows[rng.integers(len(odd_rows))]
            rows.insert(rng.integers(len(rows) + 1), odd)
        for name, arguments in (("flatten_ints", [rows]), ("pad_ints", [rows, -100])):
            found, expected = (getattr(each, name)(*arguments) for each in (kernels, reference))
            assert (found is None) == (expected is None)
            for pair in zip(found or (), expected or (), strict=True):
                assert_same(*pair)
        accepted += found is not None
    assert 200 < accepted < 300


def test_checksums():
    data = np.random.default_rng(0).bytes(70_000)
    frames = [data[size : 2 * size] for size in range(70)] + [data]
    assert kernels.checksums(frames) == reference.checksums(frames)
    with pytest.raises(TypeError):
        kernels.checksums([data, "text"])


def test_read_ranges(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "file").write_bytes(rng.bytes(1000))
    ranges = [(0, 0), (0, 1000), (1000, 1), (999, 2), *map(tuple, rng.integers(0, 1100, (100, 2)).tolist())]
    with open(tmp_path / "file", "rb") as file:
        assert kernels.read_ranges(file.fileno(), ranges) == reference.read_ranges(file.fileno(), ranges)
        for wrong in ((-1, 1), (0, -1), (HUGE, 2), (2**64, 0), (0,), None):
            with pytest.raises((TypeError, ValueError, OverflowError)):
                kernels.read_ranges(file.fileno(), [(0, 5), wrong])
    folder = os.open(tmp_path, os.O_RDONLY)
    with pytest.raises(IsADirectoryError):
        kernels.read_ranges(folder, [(0, 1)])
    os.close(folder)


def test_seed_state():
    rng = np.random.default_rng(0)
    for entropy in [bytes(16), b"\xff" * 16, b"\1" + bytes(15), *(rng.bytes(16) for _ in range(200))]:
        assert kernels.seed_state(entropy) == reference.seed_state(entropy)
    for size in (0, 15, 17):
        with pytest.raises(ValueError, match="16 bytes"):
            kernels.seed_state(bytes(size))


def test_no_call_leaks_memory_or_references(tmp_path):
    values, lengths, schema = np.array([1, 70_000, 2**40]), np.array([1, 2]), object()
    (tmp_path / "file").write_bytes(bytes(100))

    def call_all(descriptor):
        rows = kernels.make_lists(values, lengths)
        kernels.read_origins(kernels.make_examples(Record, [(2**40, 0, 0, schema)] * 2, {"a": rows}, ABSENT))
        kernels.flatten_ints(rows), kernels.pad_ints(rows, 0), kernels.pad_ints([[1.5]], 0), kernels.flatten_ints([0])
        kernels.pad_rows(values, None, lengths, lengths, 2**40, np.empty(3, int))
        kernels.gather_rows(values, np.array([0, 1]), lengths, np.empty(3, int))
        kernels.checksums(kernels.read_ranges(descriptor, [(0, 50), (90, 50)])), kernels.seed_state(bytes(16))
        kernels.ranges(lengths, lengths), kernels.shuffle_keys(lengths, 2**40)
        kernels.cut_into_views(values, lengths[:, None])
        with suppress(ValueError):
            kernels.make_lists(values, lengths * 2)
        with suppress(ValueError):
            kernels.cut_into_views(values, lengths[None])

    with open(tmp_path / "file", "rb") as file:
        tracemalloc.start()
        for _ in range(300):
            call_all(file.fileno())
        references, memory = list(map(sys.getrefcount, (values, lengths, schema))), tracemalloc.get_traced_memory()[0]
        for _ in range(3000):
            call_all(file.fileno())
        growth = tracemalloc.get_traced_memory()[0] - memory
        tracemalloc.stop()
    assert growth < 3000 * 16 and list(map(sys.getrefcount, (values, lengths, schema))) == references
