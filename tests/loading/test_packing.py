"""Whole examples in rows of one length."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Collate, InputError, Loader, ShardDataset, ShardError, write_shards
from tests.loading.ways import plain
from tests.support import corpus, write


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_a_packed_batch_says_where_its_examples_are(tmp_path, batch_first, transform):
    records = [
        {"token_idx": [n + 1] * size, "tag": ["AB"[n % 2]] * size, "n": n} for n, size in enumerate([2, 3, 0, 4])
    ]
    dataset = ShardDataset(write(tmp_path / "d", records), batch_size=2, pack_to=6, shuffle=False, transform=transform)
    (batch,) = Loader(dataset, collate=Collate(batch_first=batch_first))
    for each in (batch, pickle.loads(pickle.dumps(batch))):
        grids = each["token_idx"], each["tag"], each.position_ids, each.segment_ids, each.mask
        token, tag, position, segment, mask = ((grid if batch_first else grid.T).tolist() for grid in grids)
        assert token == [[1, 1, 2, 2, 2, 0], [4, 4, 4, 4, 0, 0]]
        assert tag == [[1, 1, 0, 0, 0, -100], [0, 0, 0, 0, -100, -100]]
        assert position == [[0, 1, 0, 1, 2, 0], [0, 1, 2, 3, 0, 0]]
        assert segment == [[1, 1, 2, 2, 2, 0], [4, 4, 4, 4, 0, 0]]
        assert mask == [[True] * 5 + [False], [True] * 4 + [False] * 2]
        assert each.cu_seqlens.tolist() == [0, 2, 5, 5, 9] and each.cu_seqlens.dtype == torch.int32
        assert each.ids.tolist() == each["n"].tolist() == [0, 1, 2, 3] and each.lengths.tolist() == [2, 3, 0, 4]
    moved = batch.to("meta")
    assert all(each.is_meta for each in (moved.mask, moved.position_ids, moved.segment_ids, moved.cu_seqlens))


def test_padded_batches_have_positions_and_segments_too():
    batch = Collate(batch_first=False)([{"x": [5]}, {"x": [6, 7]}])
    assert batch.position_ids.T.tolist() == [[0, 0], [0, 1]] and batch.segment_ids.T.tolist() == [[1, 0], [2, 2]]


def test_attention_over_a_packed_row_equals_that_over_each_example(shards):
    torch.manual_seed(0)
    words, places = torch.nn.Embedding(300, 8), torch.nn.Embedding(128, 8)

    def attend(token, position, mask=None):
        x = words(token) + places(position)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    batch = next(iter(Loader(ShardDataset(shards, batch_size=4, pack_to=128))))
    together = attend(batch["token"], batch.position_ids, batch.attention_bias(causal=False)[:, 0])
    examples = batch["token"][batch.mask].tensor_split(batch.cu_seqlens[1:-1].tolist())
    alone = [attend(token[None], torch.arange(len(token)))[0] for token in examples]
    assert len(alone) > 8
    torch.testing.assert_close(together[batch.mask], torch.cat(alone))


@pytest.mark.integration
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "causal", "first"), [("bert", False, 0), ("roberta", False, 2), ("gpt2", True, 0), ("llama", True, 0)]
)
def test_a_hugging_face_model_gives_packed_examples_what_it_gives_each_alone(shards, kind, causal, first, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, initializer_range=0.5, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    batch = next(iter(Loader(ShardDataset(shards, batch_size=2, pack_to=128))))
    inputs = {"position_ids": batch.position_ids + first, "attention_mask": batch.attention_bias(causal=causal)}
    alone = [model(token[None])[0][0] for token in batch["token"][batch.mask].split(batch.lengths.tolist())]
    torch.testing.assert_close(model(batch["token"], **inputs)[0][batch.mask], torch.cat(alone), atol=1e-3, rtol=1e-3)


def test_rows_are_full_and_new_in_each_epoch(shards):
    loader, mates = Loader(ShardDataset(shards, batch_size=4, pack_to=128)), []
    for _ in range(2):
        batches = list(loader)
        mates.append({tuple(sorted(batch.ids.tolist())) for batch in batches})
        waste = 1 - sum(int(b.mask.sum()) for b in batches) / sum(b.mask.numel() for b in batches)
        assert loader.stats()["padding"] == pytest.approx(waste) and waste < 0.01
        assert {batch["token"].shape for batch in batches if len(batch["token"]) == 4} == {(4, 128)}
        assert sum(len(batch["token"]) < 4 for batch in batches) <= 1
    assert not mates[0] & mates[1]
    assert loader.tokens_per_batch == pytest.approx(loader.stats()["tokens"] / len(loader))


def test_long_examples_of_all_different_lengths_get_new_batch_mates(tmp_path):
    path = write(tmp_path / "data", [{"x": [1] * length} for length in range(200, 400)])
    loader = Loader(ShardDataset(path, batch_size=4, pack_to=600))
    first, second = ({frozenset(batch.ids.tolist()) for batch in loader} for _ in range(2))
    assert len(first) == len(second) and len(first & second) <= 1


@pytest.mark.parametrize("width", [128, 512, 2048])
def test_packing_the_treebank_wastes_under_two_percent(tmp_path, width):
    write_shards(corpus("ewt-train.conllu.gz"), tmp_path / "ewt")
    loader = Loader(ShardDataset(tmp_path / "ewt", batch_size=8, pack_to=width, overlong="truncate"))
    assert torch.cat([batch.mask for batch in loader]).float().mean() > 0.98


def test_workers_of_a_dataloader_pack_alike(shards):
    dataset = ShardDataset(shards, batch_size=8, pack_to=128, chars=3)
    dataset.set_epoch(0)
    assert list(map(plain, DataLoader(dataset.batches(), None, num_workers=2))) == list(map(plain, Loader(dataset)))


def test_missing_tags_are_ignored_and_raw_strings_stay_by_example(tmp_path):
    path = write(tmp_path / "data", [{"token": ["a"], "word": ["a"]}, {"token": ["a"], "word": ["b"], "tag": ["X"]}])
    (batch,) = Loader(ShardDataset(path, batch_size=1, pack_to=3, shuffle=False, raw="word"))
    assert batch["tag"].tolist() == [[-100, 0, -100]] and batch["word"] == [["a"], ["b"]]


def test_an_example_longer_than_a_row_is_refused_before_the_first_step(shards):
    with pytest.raises(InputError, match=r"do not fit in pack_to=30; the longest has \d+ tokens.*truncate"):
        ShardDataset(shards, batch_size=4, pack_to=30)


@pytest.mark.parametrize(
    ("options", "collate", "told"),
    [
        ({"batch_size": None}, None, "needs batch_size"),
        ({"overlong": "alone"}, None, "one length"),
        ({"columns": ["x", "other"]}, None, "cannot be packed together: leave 'other' out"),
        ({"columns": ["x", "attention_mask"]}, None, "attend to each other"),
        ({"columns": ["other"], "length_column": "x"}, None, "columns leaves out"),
        ({"transform": lambda example, rng: {"x": [1, 2, 3]}}, None, "may not make examples longer"),
        ({}, Collate(pad_to=8), "sort and pad_to"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, options, collate, told):
    path = write(tmp_path / "data", [{"x": [1, 2], "other": [1], "attention_mask": [1, 1]}] * 4)
    with pytest.raises(ShardError, match=told):
        list(Loader(ShardDataset(path, **{"batch_size": 2, "pack_to": 4, "columns": ["x"]} | options), collate=collate))


def test_packed_rows_go_neither_through_a_dataloaders_batching_nor_into_an_rnn(shards):
    dataset = ShardDataset(shards, batch_size=4, pack_to=128)
    with pytest.raises(ShardError, match="DataLoader cannot form"):
        iter(dataset)
    with pytest.raises(ShardError, match="row for each example"):
        next(iter(Loader(dataset))).pack()
