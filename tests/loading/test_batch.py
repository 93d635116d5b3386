import copy
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from shardio import Collate, Loader, ShardDataset, ShardError, UsageError, Vocab, head, mix, select
from tests.loading.ways import BATCHES, LOADER, WAYS, load, plain
from tests.support import write

EXAMPLES = [
    {"token": [4], "tag": [1]},
    {"token": [5, 6, 7], "tag": [2, 0, 1]},
    {"token": [8, 9], "tag": [0, 0]},
    {"token": [3, 2, 1], "tag": [1, 1, 1]},
]


def test_plain_dicts_are_padded_on_the_right_in_their_order():
    batch = Collate()(EXAMPLES[:2])
    token, tag = batch
    assert token.tolist() == [[4, 0, 0], [5, 6, 7]] and tag.tolist() == [[1, -100, -100], [2, 0, 1]]
    assert batch.lengths.tolist() == [1, 3] and batch.lengths.dtype == torch.int64
    assert batch.mask.tolist() == [[True, False, False], [True, True, True]]
    assert batch.ids is None and batch.size == 2 and not batch.filler.any()


def test_sort_is_stable():
    batch = Collate(sort=True)(EXAMPLES)
    assert batch["token"][:, 0].tolist() == [5, 3, 8, 4] and batch.lengths.tolist() == [3, 3, 2, 1]


@pytest.mark.parametrize(("pad", "ends"), [(9, [9, 9]), ({"tag": 0}, [0, 0]), ({"token": -1}, [-1, -100])])
def test_pad_is_one_value_or_one_for_a_column(pad, ends):
    assert [int(column[0, -1]) for column in Collate(pad=pad)(EXAMPLES)] == ends


@pytest.mark.parametrize(("pad_to", "width"), [(2, 4), (3, 3), ([16, 2, 8], 8)])
def test_pad_to_is_a_multiple_or_a_list(pad_to, width):
    batch = Collate(pad_to=pad_to)(EXAMPLES)
    assert batch["token"].shape == batch["tag"].shape == batch.mask.shape == (4, width)


def test_plain_words_get_ids_from_a_vocab():
    collate = Collate(vocab={"token": Vocab(["a", "b"]), "pos": Vocab(["N", "V"], kind="labels")})
    token, pos, other = collate(
        [{"token": ["b", "?"], "pos": ["V", "N"], "x": ["y"]}, {"token": ["a"], "pos": ["N"], "x": []}]
    )
    assert (token.tolist(), pos.tolist(), other) == ([[3, 1], [2, 0]], [[1, 0], [0, -100]], [["y"], []])
    with pytest.raises(ShardError, match="unknown labels: 'ADJ'"):
        collate([{"token": ["a"], "pos": ["ADJ"]}])


def test_a_loader_encodes_raw_words_with_the_vocab_of_its_collate(shards):
    collate = Collate(vocab=ShardDataset(shards).vocab)
    assert list(map(plain, load(LOADER, shards, 500, collate=collate, raw=["token", "tag"]))) == list(
        map(plain, load(LOADER, shards, 500))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"tags": 0}}, "pad names 'tags'"),
        ({"pad": 0.5}, "cannot be padded with 0.5"),
        ({"pad": "x"}, "pad must be a number"),
        ({"pad_to": [1, 2]}, "has 3 tokens, but the widest of pad_to is 2"),
        ({"pad_to": 0}, "pad_to must be"),
        ({"vocab": Vocab(["a"])}, "vocab must map column names"),
    ],
)
def test_bad_collate_options_are_refused(options, message):
    with pytest.raises(ShardError, match=message):
        Collate(**options)(EXAMPLES)


def test_a_batch_is_indexed_unpacked_and_passed_by_keyword():
    batch = Collate()(EXAMPLES)
    assert not isinstance(batch, Mapping) and "tag" in batch and list(batch.keys()) == ["token", "tag"]
    assert (lambda tag, token: token)(**batch) is batch["token"] is batch.to_dict()["token"]
    twin = copy.copy(batch)
    twin["extra"] = 1
    assert len(twin) == 3 and len(batch) == 2
    with pytest.raises(KeyError, match="no column 'tags'"):
        batch["tags"]


def test_moving_leaves_lengths_and_ids_on_the_cpu(shards):
    batch = next(iter(load(LOADER, shards, 4, raw=["tag"])))
    moved = batch.to("meta", non_blocking=True)
    assert moved["token"].is_meta and moved.mask.is_meta and moved["tag"] == batch["tag"]
    assert moved.lengths.is_cpu and moved.ids.is_cpu and batch["token"].is_cpu


def test_pinning_keeps_the_type_and_the_values(shards):
    batch = next(iter(load(LOADER, shards, 4)))
    pinned = batch.pin_memory()
    assert type(pinned) is type(batch) and plain(pinned) == plain(batch)
    assert pinned["token"].is_pinned() == pinned.lengths.is_pinned() == torch.cuda.is_available()


def test_a_pickled_batch_is_small_whole_and_writable(shards):
    batch = next(iter(load(LOADER, shards, 2, shuffle=False)))
    data = pickle.dumps(batch)
    assert len(data) < 4 * 8 * batch["token"].numel() + 1000
    restored = pickle.loads(data)
    assert plain(restored) == plain(batch) and restored["token"].numpy().flags.writeable


def test_batches_from_workers_hold_no_shared_memory(shards):
    assert not any(column.is_shared() for batch in load(BATCHES, shards, 50, workers=2) for column in batch)


@pytest.mark.parametrize("batch_first", [True, False])
def test_pack_equals_torchs_own(batch_first):
    packed = Collate(batch_first=batch_first)(EXAMPLES).pack("token")
    wanted = pack_sequence([torch.tensor(example["token"]) for example in EXAMPLES], enforce_sorted=False)
    assert all(map(torch.equal, packed, wanted))


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_lstm_gives_each_row_what_it_gives_alone(shards, batch_first):
    batch = next(iter(load(LOADER, shards, 12, collate=Collate(batch_first=batch_first, pad_to=8), shuffle=False)))
    embed, lstm = torch.nn.Embedding(300, 4), torch.nn.LSTM(4, 3, bidirectional=True)
    outputs, lengths = pad_packed_sequence(lstm(batch.pack(embed(batch["token"])))[0], batch_first=True)
    assert torch.equal(lengths, batch.lengths)
    rows = batch["token"] if batch_first else batch["token"].T
    for row, output, length in zip(rows, outputs, lengths, strict=True):
        torch.testing.assert_close(output[:length], lstm(embed(row[:length]))[0])


def test_an_empty_row_cannot_be_packed():
    with pytest.raises(ShardError, match="row 1 is empty"):
        Collate()([{"token": [1]}, {"token": []}]).pack()


def test_one_pad_value_for_all_leaves_flags_false():
    assert Collate(pad=-100)([{"start": [True]}, {"start": []}])["start"].tolist() == [[True], [False]]


def test_batching_ready_batches_again_says_what_was_meant(shards):
    with pytest.raises(ShardError, match="batch_size=None"):
        next(iter(torch.utils.data.DataLoader(ShardDataset(shards, batch_size=4).batches())))


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"batch_size": 2, "pack_to": 256}])
@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_changing_lengths_or_ids_in_place_changes_nothing_else(shards, options, transform):
    def views(batch):
        tensors = [batch.lengths, batch.lengths_of("tag"), batch.ids, batch.source, batch.filler, batch.cu_seqlens]
        return [*tensors, batch.position_ids, batch.segment_ids]

    dataset = ShardDataset(shards, transform=transform, **options)
    dataset.set_epoch(0)
    changed, untouched = next(iter(Loader(dataset))), next(iter(Loader(dataset)))
    lengths = changed.lengths
    lengths -= 1
    assert torch.equal(changed.mask, untouched.mask)
    for tensor in views(changed):
        tensor.fill_(1)
    assert all(map(torch.equal, views(changed), views(untouched)))


@pytest.mark.parametrize(
    "change",
    [
        {},
        *[{"token": token} for token in ([], [True], [1.5], (1, 2), [2**70], np.arange(3), [np.int8(1)], ["a"], None)],
        *[{"label": label} for label in (None, 1.5, "x", [1, 2], np.int32(3))],
        *[{"name": name} for name in (3, [3])],
        {"new": [1]},
    ],
    ids=str,
)
@pytest.mark.parametrize("changed", [1, 5])
def test_options_that_change_nothing_give_the_default_batch(tmp_path, change, changed):
    """The default options take a shorter way through Collate."""
    records = [{"tag": ["B"] * n, "label": n, "token": [n] * n, "name": f"n{n}", "weight": n / 2} for n in range(5)]
    examples = list(ShardDataset(write(tmp_path / "data", records), shuffle=False))
    for example in examples[:changed]:
        example.update(change)
    default, general = Collate()(examples), Collate(pad={})(examples)
    assert repr(default) == repr(general) and default.ids.tolist() == general.ids.tolist() == [0, 1, 2, 3, 4]
    for found, expected in zip([*default, default.mask], [*general, general.mask], strict=True):
        assert repr(found) == repr(expected) and getattr(found, "dtype", None) == getattr(expected, "dtype", None)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("run_bytes", [1, 10_000, 1 << 30])
def test_blocks_that_are_stored_in_unlike_types_join_without_loss(tmp_path, monkeypatch, way, run_bytes):
    monkeypatch.setattr("shardio.read.files._DECODE_RUN_BYTES", run_bytes)
    stretches = [
        {"ints": [200, 1], "floats": [0.5], "number": 1},
        {"ints": [-3], "floats": [0.1, 2], "number": 300},
        {"ints": [60_000, 0, 5], "number": -1},
        {"ints": [2**32 - 1], "floats": None, "number": 2**40},
        {"ints": [], "floats": [1e30], "number": 0},
    ]
    records = [record for record in stretches for _ in range(1500)]
    for batch in load(way, write(tmp_path / "data", records), 500, bucket=False):
        for row, number in enumerate(batch.ids.tolist()):
            record = records[number]
            assert batch["number"][row] == record["number"]
            for name in ("ints", "floats"):
                expected = torch.tensor(record.get(name) or [], dtype=batch[name].dtype).tolist()
                assert batch[name][row].tolist() == expected + [0] * (batch[name].shape[1] - len(expected))


@pytest.mark.parametrize("pad", [1e30, 2**63, float("nan"), 0.5])
def test_a_pad_value_that_is_no_int64_names_its_column(pad):
    with pytest.raises(ShardError, match="'token' holds ints and cannot be padded"):
        Collate(pad={"token": pad})(EXAMPLES)
    batch = Collate(pad=pad, pad_to=2)([{"score": [0.5], "empty": []}])
    assert batch["empty"].shape[0] == 1 and batch["score"][0, 0] == 0.5


@pytest.mark.parametrize(
    ("options", "collate"),
    [({}, Collate()), ({}, Collate(batch_first=False, pad_to=8)), ({"pack_to": 128}, Collate(batch_first=False))],
)
def test_unpad_gives_each_example_its_own_values(shards, records, options, collate):
    batch = next(iter(Loader(ShardDataset(shards, batch_size=3, **options), collate=collate)))
    wanted = [records[id]["token_idx"] for id in batch.ids]
    scores = batch["token_idx"][..., None].expand(-1, -1, 2)
    assert [row.tolist() for row in batch.unpad("token_idx")] == wanted
    assert [row[:, 1].tolist() for row in batch.unpad(scores)] == wanted
    tokens = batch.pop("token")
    assert [row.tolist() for row in batch.unpad(scores.numpy()[..., 0])] == wanted
    assert batch.mask.shape == batch.position_ids.shape == tokens.shape


def test_unpad_refuses_values_of_another_layout():
    batch = Collate()([{"src": [1, 2], "tgt": [3]}, {"src": [4], "tgt": [5, 6, 7]}])
    for rows in (batch.unpad(batch["tgt"] + 0, column="tgt"), batch.unpad(batch["tgt"])):
        assert [row.tolist() for row in rows] == [[3], [5, 6, 7]]
    for values in (batch["tgt"] + 0, torch.zeros(2), torch.zeros(3, 2), torch.zeros(2, 1)):
        with pytest.raises(UsageError, match=r"but 'src' has \[2, 2\]"):
            batch.unpad(values)


def test_get_and_pop_work_as_in_a_dict():
    batch = Collate()([{"input_ids": [1, 2], "labels": [3, 4]}])
    assert batch.get("labels") is batch["labels"] and batch.get("weight", 5) == 5 and batch.get("weight") is None
    assert batch.pop("labels").tolist() == [[3, 4]] and list({**batch}) == ["input_ids"]
    assert batch.pop("labels", None) is None
    with pytest.raises(KeyError, match="no column 'labels'"):
        batch.pop("labels")


def test_reprs_say_what_a_thing_holds(shards):
    dataset = ShardDataset(
        mix([head(shards, 30), select(shards, [1])], [3, 1]), columns="tag", batch_size=2, bucket=False
    )
    loader = Loader(dataset, collate=Collate(pad_to=8))
    assert repr(loader).endswith("40 examples of ['tag'], batch_size=2, bucket=False>: 20 steps, at step 0 of epoch 0>")
    assert repr(Collate(causal=True, pad_to=8)) == "Collate(pad_to=8, causal=True)"
    assert repr(mix([head(shards, 30)], [2], by="tokens")) == (
        f"<Mixture of [<Subset of '{shards}': the first 30>], weights=[2.0] by tokens>"
    )
