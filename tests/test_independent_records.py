"""No two records that a user is given share a mutable object, however they are read."""

from copy import deepcopy

import pytest
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset, ShardReader, head, mix
from tests.support import write

RECORDS = [
    {
        "n": n,
        "token": ["a", "b"],
        "empty": [],
        "spans": [[0, 1], [1, 2]],
        "meta": {"tags": ["x"], "deep": [{"n": [n]}]},
        "ragged": [[1], [2, 3]],
    }
    for n in range(6)
]
FIELDS = ["empty", "spans", "meta", "ragged"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("nested") / "data", RECORDS)


def empty_out(value):
    """Clears every list and dict inside a value, and then the value itself."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            empty_out(item)
        value.clear()


def check_and_empty_out(record, rng=None):
    """Fails if emptying an earlier record has changed this one. Returns a copy of it as it was."""
    original = deepcopy(dict(record))
    fields = [name for name in FIELDS if name in record]
    assert fields and [record[name] for name in fields] == [RECORDS[record["n"]][name] for name in fields]
    empty_out(record)
    return original


@pytest.mark.parametrize("columns", [None, ["n", "empty", "spans"]], ids=["with JSON", "without JSON"])
def test_the_records_of_a_reader(path, columns):
    reader = ShardReader(path, columns=columns)
    for key, count in (([0, 0], 2), ([3, 0, -3, 3, 0], 5), (slice(None), 6), ([5] * 40, 40)):
        assert len([check_and_empty_out(record) for record in reader[key]]) == count
    for record in (reader[0], reader[0], *reader, *reader):
        check_and_empty_out(record)


SOURCES = {
    "memory cache": lambda path: {"path": path, "memory_cache": "1MB"},
    "one dataset twice": lambda path: {"path": mix([path, path])},
    "copies in one window": lambda path: {"path": mix([path], examples=40)},
    "copies in several windows": lambda path: {"path": mix([path, head(path, 2)], [1, 3]), "window": 4},
    "copies in stored order": lambda path: {"path": mix([path], examples=15), "shuffle": False},
    "fillers": lambda path: {"path": head(path, 1), "rank": 1, "world_size": 2},
}


def from_examples(options):
    dataset = ShardDataset(**options)
    return [check_and_empty_out(example) for _ in range(2) for example in dataset]


def from_a_transform(options):
    loader = Loader(ShardDataset(**options, batch_size=4, transform=check_and_empty_out), collate=list)
    return [example for _ in range(2) for batch in loader for example in batch]


def from_batches(batches):
    return [
        check_and_empty_out({"n": n, "meta": meta, "ragged": ragged})
        for _ in range(2)
        for batch in batches
        for n, meta, ragged in zip(batch["n"].tolist(), batch["meta"], batch["ragged"], strict=True)
    ]


WAYS_TO_LOAD = {
    "examples": from_examples,
    "transform": from_a_transform,
    "Loader": lambda options: from_batches(Loader(ShardDataset(**options, batch_size=4))),
    "batches()": lambda options: from_batches(DataLoader(ShardDataset(**options, batch_size=4).batches(), None)),
}


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
@pytest.mark.parametrize("source", SOURCES)
def test_the_examples_of_two_epochs(path, source, way):
    options = SOURCES[source](path)
    assert len(WAYS_TO_LOAD[way](options)) == 2 * len(ShardDataset(**options)) > 0
