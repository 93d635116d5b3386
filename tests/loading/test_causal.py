"""Batches for causal language models, and documents that are split over rows. test_causal_models.py runs models."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardio import Collate, InputError, Loader, ShardDataset, ShardWarning, UsageError, head, mix, select
from tests.epochs.runs import loaders
from tests.loading.draws import add_draw
from tests.support import write

X = -100
CHATS = [
    {"input_ids": [11, 12, 13], "labels": [X, X, 13], "name": "a"},
    {"input_ids": [21, 22], "labels": [21, 22], "name": "b"},
    {"input_ids": [], "labels": [], "name": "c"},
    {"input_ids": [41, 42, 43, 44], "labels": [X, 42, X, 44], "name": "d"},
]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write(tmp_path_factory.mktemp("chats") / "data", CHATS)


def as_lists(batch):
    return {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def only_batch(dataset, collate):
    """The dataset's one batch, which must be the same from a window, from examples, and after a pickle."""
    (batch,) = Loader(dataset, collate=collate)
    (from_examples,) = Loader(dataset, collate=lambda examples: collate(examples))
    copy = pickle.loads(pickle.dumps(batch))
    assert as_lists(batch) == as_lists(from_examples) == as_lists(copy) and batch.mask.equal(copy.mask)
    assert [row.tolist() for row in copy.unpad("input_ids")] == [CHATS[id]["input_ids"] for id in batch.ids]
    return as_lists(batch)


def test_padded_rows(chats):
    assert only_batch(ShardDataset(chats, batch_size=4, shuffle=False), Collate(causal=True, pad=9)) == {
        "input_ids": [[11, 12, 13, 9], [21, 22, 9, 9], [9, 9, 9, 9], [41, 42, 43, 44]],
        "labels": [[X, X, 13, X], [X, 22, X, X], [X, X, X, X], [X, 42, X, 44]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 2, 3]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]],
        "name": list("abcd"),
    }


def test_packed_rows_take_their_labels_from_the_tokens(chats):
    dataset = ShardDataset(chats, columns="input_ids", batch_size=3, pack_to=6, shuffle=False)
    assert only_batch(dataset, Collate(causal=True)) == {
        "input_ids": [[11, 12, 13, 21, 22, 0], [41, 42, 43, 44, 0, 0]],
        "labels": [[X, 12, 13, X, 22, X], [X, 42, 43, 44, X, X]],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 0]],
        "seq_idx": [[0, 0, 0, 1, 1, 2], [3, 3, 3, 3, 4, 4]],
        "cu_seq_lens_q": [0, 3, 5, 6, 10, 12],
        "cu_seq_lens_k": [0, 3, 5, 6, 10, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"max_tokens": 16}, {"batch_size": 2, "pack_to": 6}])
def test_a_flattened_batch_is_one_row(chats, size):
    dataset = ShardDataset(chats, columns=["input_ids", "labels"], shuffle=False, **size)
    assert only_batch(dataset, Collate(causal=True, flatten=True)) == {
        "input_ids": [[11, 12, 13, 21, 22, 41, 42, 43, 44]],
        "labels": [[X, X, 13, X, 22, X, 42, X, 44]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1, 2, 3]],
        "seq_idx": [[0, 0, 0, 1, 1, 2, 2, 2, 2]],
        "cu_seq_lens_q": [0, 3, 5, 9],
        "cu_seq_lens_k": [0, 3, 5, 9],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }


def test_other_tokens_plain_dicts_and_devices_work_too(shards):
    batch = Collate(causal=True)([{"token": [5, 6], "attention_mask": [1, 1]}, {"token": [7], "attention_mask": [1]}])
    assert batch["input_ids"].tolist() == [[5, 6], [7, 0]] and batch["labels"].tolist() == [[X, 6], [X, X]]
    dataset = ShardDataset(shards, columns="token", batch_size=4, pack_to=128)
    for batch in Loader(dataset, collate=Collate(causal=True), device="meta"):
        assert all(value.is_meta for value in batch if isinstance(value, torch.Tensor))
        assert batch["cu_seq_lens_q"].dtype == torch.int32 and batch["seq_idx"].shape == batch["labels"].shape


def test_a_filler_adds_nothing_to_the_loss(chats):
    dataset = ShardDataset(
        select(chats, [3]), columns="input_ids", batch_size=1, pack_to=6, shuffle=False, rank=1, world_size=2
    )
    (batch,) = Loader(dataset, collate=Collate(causal=True))
    assert batch.filler.all() and (batch["labels"] == X).all()


@pytest.mark.parametrize("world", [1, 3])
def test_with_drop_last_all_packed_batches_have_one_shape(shards, world):
    options = {"batch_size": 4, "pack_to": 64, "overlong": "split", "drop_last": True, "window": 60}
    batches = [batch for loader in loaders(shards, world, collate=Collate(causal=True), **options) for batch in loader]
    assert len({repr(batch) for batch in batches}) == 1 and batches[0]["labels"].shape == (4, 64)
    assert any(not batch.mask[-1].any() for batch in batches)
    for batch in batches:
        assert (batch["labels"] != X).sum() == batch.lengths.sum() - batch.size
        sizes = batch["cu_seq_lens_q"].diff()
        assert batch["seq_idx"].ravel().equal(torch.repeat_interleave(sizes).int())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Collate(flatten=True), "needs causal=True"),
        (lambda: Collate(causal=True, flatten=True, pad_to=8), "leave out sort and pad_to"),
        (lambda: Collate(causal=True, batch_first=False), "cannot go with batch_first=False"),
        (lambda: Collate(causal=True)([{"text": "words"}]), "needs lists of ids in 'input_ids'"),
        (lambda: Collate(causal=True)([{"input_ids": [1], "labels": 1}]), "it holds ints"),
        (lambda: Collate(causal=True)([{"input_ids": [1, 2], "labels": [2]}]), "2 items in 'input_ids' and 1 in"),
        (lambda: Collate(causal=True)([{"input_ids": [1, 0], "attention_mask": [1, 0]}]), "without padding"),
        (lambda: Collate(causal=True)([{"input_ids": [1], "completion_mask": [0]}]), "learn the prompts too"),
        (lambda: ShardDataset("any", max_tokens=8, overlong="split"), "needs pack_to"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_packing_a_model_s_inputs_needs_to_be_told_whether_it_is_causal(chats):
    dataset = ShardDataset(chats, batch_size=2, pack_to=8)
    with pytest.warns(ShardWarning, match=r"give Collate\(causal=True\)"):
        Loader(dataset)
    assert list(next(iter(Loader(dataset, collate=Collate(causal=False)))).keys()) == ["input_ids", "labels", "name"]


def test_splitting_a_chat_before_its_answer_gets_a_warning(chats):
    with pytest.warns(ShardWarning, match=r"cuts 1 example\(s\) before their first label"):
        ShardDataset(chats, batch_size=2, pack_to=2, overlong="split")
    ShardDataset(chats, batch_size=2, pack_to=3, overlong="split")


def test_a_collator_that_masks_with_the_global_generator_gets_a_warning(chats):
    class MaskingCollator(Collate):
        mlm = True

    with pytest.warns(ShardWarning, match="will differ after a resume"):
        Loader(ShardDataset(chats, batch_size=2), collate=MaskingCollator())
    Loader(ShardDataset(chats, batch_size=2), collate=MaskingCollator(), processes=True)


# Split documents. Each token is a number of its own, and they rise through the dataset.


def write_documents(path, lengths, **options):
    tokens = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    return write(path, ({"input_ids": own, "heads": own + 1, "number": n} for n, own in enumerate(tokens)), **options)


LENGTHS = [0, 1, 16, 17, 32, 500, *np.random.default_rng(0).integers(1, 90, 80).tolist()]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents") / "data", LENGTHS, shard_size="1KB")


@settings(max_examples=12)
@given(
    st.fixed_dictionaries(
        {"window": st.sampled_from([None, 9, 40]), "shuffle": st.booleans(), "bucket": st.booleans()}
    ),
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([1, 3, 8])), min_size=1, max_size=3),
    st.sampled_from([1, 2]),
)
def test_every_token_of_split_documents_comes_once_even_across_resumes(documents, options, periods, copies):
    data = documents if copies == 1 else mix([documents], examples=2 * len(LENGTHS))
    owner = np.arange(len(LENGTHS)).repeat(LENGTHS)
    state, tokens = None, Counter()
    for number, (world, rows) in enumerate(periods):
        ranks = loaders(data, world, columns=None, batch_size=rows, pack_to=16, overlong="split", **options)
        steps = set()
        for loader in ranks:
            if state:
                loader.load_state_dict(state, strict=False)
            loader.set_epoch(1)
            for batch in loader:
                assert len(batch["input_ids"]) <= rows and batch["number"].equal(batch.ids)
                assert batch["heads"].equal((batch["input_ids"] + 1) * (batch.segment_ids > 0))
                for piece, id, is_filler in zip(batch.unpad("input_ids"), batch.ids, batch.filler, strict=True):
                    assert (owner[piece.numpy() - 1] == int(id)).all() and (piece.diff() == 1).all()
                    tokens.update([] if is_filler else piece.tolist())
                if number < len(periods) - 1 and loader.step % 3 == 0:
                    break
            steps.add(loader.step)
        assert len(steps) == 1 and (len(periods) > 1 or steps == {len(ranks[0])})
        state = ranks[0].state_dict()
    assert tokens == Counter(dict.fromkeys(range(1, sum(LENGTHS) + 1), copies))


def test_pieces_get_random_numbers_of_their_own_in_any_worker(documents):
    dataset = ShardDataset(select(documents, [5]), batch_size=4, pack_to=16, overlong="split", transform=add_draw)
    dataset.set_epoch(0)
    collate = Collate(causal=True)
    loaders = Loader(dataset, collate=collate), DataLoader(dataset.batches(collate), batch_size=None, num_workers=2)
    draws = [[draw for batch in loader for draw in batch["draw"].tolist()] for loader in loaders]
    assert draws[0] == draws[1] and len(set(draws[0])) == 32


@pytest.mark.parametrize("world", [1, 4])
def test_split_documents_need_under_one_percent_of_padding(tmp_path, world):
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(10), np.log(100_000), 300)).astype(int)
    path = write(tmp_path / "data", ({"input_ids": np.ones(length, int)} for length in lengths))
    with pytest.raises(InputError, match="overlong='split'"):
        ShardDataset(path, batch_size=8, pack_to=2048)
    ranks = loaders(path, world, columns=None, batch_size=8, pack_to=2048, overlong="split")
    cells = [batch["input_ids"] for loader in ranks for batch in loader]
    assert sum(own.sum() for own in cells) == lengths.sum() > 0.99 * sum(own.numel() for own in cells)


@pytest.mark.parametrize("length", [3, 300])
def test_a_padded_example_is_refused_only_if_it_is_delivered(tmp_path, length):
    records = [{"input_ids": [5] * length, "attention_mask": [1] * (length - 1) + [last]} for last in (1, 1, 1, 0)]
    path = write(tmp_path / "data", records)
    (batch,) = Loader(ShardDataset(head(path, 3), batch_size=4), collate=Collate(causal=True))
    assert batch.size == 3
    with pytest.raises(UsageError, match="without padding"):
        list(Loader(ShardDataset(path, batch_size=4), collate=Collate(causal=True)))
