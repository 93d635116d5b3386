"""What each type of column becomes in a batch."""

import numpy as np
import pytest
import torch

from shardio import Collate, ShardDataset, ShardError
from tests.loading.ways import BATCHES, LOADER, WAYS, load
from tests.support import write

RECORDS = [
    {
        "ents": [5],
        "tokens": ["a", "b"],
        "ner_tags": [3, 0],
        "feat": [[0.1, 2], [3, 4]],
        "score": [1, 2],
        "start": [True, False],
        "id": 2**40,
        "weight": 1,
        "text": "a b",
        "meta": {"k": [1]},
        "maybe": None,
    },
    {
        "ents": [],
        "tokens": ["a"],
        "feat": [[5, 6]],
        "score": [0.5],
        "start": [True],
        "id": -1,
        "weight": 0.25,
        "text": "a",
        "maybe": 7,
    },
]
each_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("columns") / "data", RECORDS)


def same(found, wanted):
    torch.testing.assert_close(found, torch.tensor(wanted), rtol=0, atol=0)


@each_way
def test_each_type_gets_its_dtype_shape_and_pad(path, way):
    (batch,) = load(way, path, 2, shuffle=False)
    same(batch["tokens"], [[2, 3], [2, 0]])
    same(batch["ner_tags"], [[3, 0], [-100, -100]])
    same(batch["ents"], [[5], [0]])
    same(batch["feat"], [[[0.1, 2], [3, 4]], [[5, 6], [0, 0]]])
    same(batch["score"], [[1, 2], [0.5, 0]])
    same(batch["start"], [[True, False], [True, False]])
    same(batch["id"], [2**40, -1])
    same(batch["weight"], [1, 0.25])
    assert (batch["text"], batch["meta"], batch["maybe"]) == (["a b", "a"], [{"k": [1]}, None], [None, 7])
    same(batch.lengths, [2, 1])
    same(batch.lengths_of("ents"), [1, 0])


@each_way
def test_a_columns_type_does_not_depend_on_the_batch(path, way):
    first, second = load(way, path, 1, shuffle=False)
    assert first["score"].dtype == first["weight"].dtype == torch.float32
    assert second["maybe"] == [7] and second["meta"] == [None] and second["ents"].shape == (1, 0)
    same(second["ner_tags"], [[-100]])


@each_way
def test_time_major(path, way):
    (batch,) = load(way, path, 2, collate=Collate(batch_first=False), shuffle=False)
    same(batch["tokens"], [[2, 2], [3, 0]])
    same(batch["feat"], [[[0.1, 2], [5, 6]], [[3, 4], [0, 0]]])
    same(batch.mask, [[True, True], [True, False]])
    assert batch["feat"].is_contiguous() and batch["id"].shape == (2,)


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"columns": ["id", "ents", "score"]}, [1, 0]),
        ({"length_column": "ents"}, [1, 0]),
        ({"columns": ["ents", "tokens"]}, [2, 1]),
    ],
)
def test_lengths_follow_the_tokens_else_the_first_list_unless_named(path, options, lengths):
    (batch,) = load(LOADER, path, 2, **options)
    same(batch.lengths, lengths)


def test_buckets_follow_the_named_column(tmp_path):
    path = write(
        tmp_path / "data", ({"token": ["a"] * (1 + n % 3), "frames": [0.5] * (2, 100)[n % 2]} for n in range(64))
    )
    assert all(batch.mask.all() for batch in load(LOADER, path, 8, length_column="frames"))


@each_way
def test_data_without_lists_has_no_lengths(tmp_path, way):
    (batch,) = load(way, write(tmp_path / "data", [{"x": 1}, {"x": 2}]), 2)
    assert sorted(batch["x"].tolist()) == [1, 2]
    with pytest.raises(ShardError, match="no lengths"):
        _ = batch.lengths


def test_examples_keep_absent_and_null_fields(path):
    assert list(ShardDataset(path, shuffle=False, raw=["tokens"])) == RECORDS


def add_fields(example, rng):
    size = len(example["tokens"])
    example["text"] = list(example["text"].encode())
    example["score"] = [round(value) for value in example["score"]]
    return {
        **example,
        "labels": list(np.arange(size)),
        "noise": np.ones((size, 2, 3)),
        "half": torch.full((size,), 0.5, dtype=torch.float16),
        "size": np.int32(size),
        "note": {"size": size},
    }


@each_way
def test_fields_from_a_transform_are_collated_like_stored_ones(path, way):
    (batch,) = load(way, path, 2, columns=["tokens", "text", "score"], shuffle=False, transform=add_fields)
    assert list(batch.keys()) == ["tokens", "text", "score", "labels", "noise", "half", "size", "note"]
    same(batch["text"], [[97, 32, 98], [97, 0, 0]])
    same(batch["score"], [[1, 2], [0, 0]])
    same(batch["labels"], [[0, 1], [0, -100]])
    same(batch["half"], [[0.5, 0.5], [0.5, 0]])
    same(batch["size"], [2, 1])
    same(batch["noise"].sum((2, 3)), [[6.0, 6], [6, 0]])
    assert batch["note"] == [{"size": 2}, {"size": 1}] and batch.ids.tolist() == [0, 1]


def test_a_transform_must_return_the_example(path):
    with pytest.raises(ShardError, match="must return the example, but gave None"):
        list(ShardDataset(path, transform=lambda example, rng: None))


def add_a_function(example, rng):
    return {**example, "f": lambda: 0}


def test_a_field_that_cannot_leave_a_worker_raises_and_is_not_lost(path):
    with pytest.raises(ShardError, match="'f' cannot be sent from a worker"):
        list(load(BATCHES, path, 2, workers=1, transform=add_a_function))
