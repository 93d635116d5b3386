"""The windows of one epoch: their tokens, their ids, and what reading them costs."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import ShardDataset, ShardWarning, TokenStream, UsageError, Vocab, head, split
from shardio.read import ids
from shardio.read.fetch import Fetched
from shardio.read.store import Store
from shardio.write import unify
from tests.stream.model import TOKENS, expected, plain, saved, write_tokens
from tests.support import cli, write

numbers = st.integers(0, 300) | st.sampled_from([-1, 2**63 - 1, 2**40 + 1])
examples = st.lists(numbers, max_size=12).map(lambda tokens: {"token_idx": tokens})
holes = st.sampled_from([{"token_idx": None}, {"other": 1}])


@settings(max_examples=25)
@given(st.lists(examples | holes, max_size=12), st.sampled_from([1, 150, "1MB"]), st.data())
def test_any_text_equals_the_model(tmp_path_factory, records, shard_size, data):
    records.insert(data.draw(st.integers(0, len(records))), {"token_idx": [5, 6, 7]})
    path = write(tmp_path_factory.mktemp("any") / "data", records, shard_size=shard_size)
    tokens = [token for record in records for token in record.get("token_idx") or []]
    for world in (1, 2, 3):
        size, bptt = data.draw(st.integers(1, len(tokens) // world)), data.draw(st.integers(1, 9))
        for rank in range(world):
            stream = TokenStream(path, batch_size=size, bptt=bptt, rank=rank, world_size=world)
            wanted = expected(tokens, size, bptt, rank, world)
            assert plain(stream) == wanted and len(stream) == len(wanted)


@pytest.mark.parametrize(("batch_size", "bptt"), [(1, 35), (7, 2000), (20, 35), (1000, 3)])
def test_words_come_as_the_ids_of_a_shard_dataset(shards, records, batch_size, bptt):
    stream = TokenStream(shards, batch_size=batch_size, bptt=bptt)
    vocab = ShardDataset(shards).vocab["token"]
    assert stream.vocab["token"] == vocab
    assert plain(stream) == expected(vocab.encode(w for record in records for w in record["token"]), batch_size, bptt)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_tensors_are_int64_contiguous_and_their_own(text, batch_size):
    seen = []
    for x, y in TokenStream(text, batch_size=batch_size, bptt=3):
        assert x.dtype == y.dtype == torch.int64 and x.is_contiguous() and y.is_contiguous()
        seen.append([x.tolist()])
        x.zero_()
        seen[-1].append(y.tolist())
        y.zero_()
    assert seen == expected(TOKENS, batch_size, 3)


def test_subsets(shards, records):
    large, small = split(shards, 0.99, 0.01)
    for part in (large, small, head(shards, 301), head(large, 5)):
        examples = ShardDataset(part, shuffle=False)
        tokens = [token for example in examples for token in records[example.id]["token_idx"]]
        assert plain(TokenStream(part, batch_size=3, bptt=50, column="token_idx")) == expected(tokens, 3, 50)


def test_another_vocabulary_and_the_warning_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "_first_opened", {})
    train = TokenStream(write(tmp_path / "train", [{"token": list("aaabbc")}]), batch_size=1, bptt=9)
    dev = write(tmp_path / "dev", [{"token": list("ccza")}])
    assert plain(TokenStream(dev, batch_size=1, bptt=9, vocab=train.vocab)) == [[[[4, 4, 1, 2]], [[4, 1, 2, 4]]]]
    with pytest.warns(ShardWarning, match="give different ids to 'token'") as caught:
        TokenStream(dev, batch_size=1, bptt=9)
    assert caught[0].filename == __file__


def test_int_labels_follow_their_names(tmp_path):
    path = write(tmp_path / "data", [{"tag": [0, 1, -100, 1]}], labels={"tag": ["a", "b"]})
    stream = TokenStream(path, batch_size=1, bptt=9, vocab={"tag": Vocab(["b", "a"], kind="labels")})
    assert plain(stream) == expected([1, 0, -100, 0], 1, 9)


def test_strings_without_a_dictionary_need_a_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(unify, "MAX_WORDS", 2)
    path = write(tmp_path / "data", [{"token": list("abcd")}])
    with pytest.raises(UsageError, match="give vocab"):
        TokenStream(path, batch_size=2, bptt=2)
    stream = TokenStream(path, batch_size=2, bptt=2, vocab={"token": Vocab(["d", "a"])})
    assert plain(stream) == expected([3, 1, 1, 2], 2, 2)


def test_refusals(tmp_path):
    path = write(tmp_path / "data", [{"token": ["a", "b"], "score": [0.5], "id": 3, "pairs": [[1, 2]], "none": []}])
    for options, message in [
        ({"column": "score"}, "'score' holds lists of floats"),
        ({"column": "id"}, "'id' holds ints"),
        ({"column": "pairs"}, "'pairs' holds"),
        ({"column": "none"}, "'none' holds empty lists"),
        ({"column": "word"}, "no column 'word'"),
        ({"batch_size": 3}, "2 tokens of 'token', too few for 3 lanes"),
        ({"batch_size": 2, "rank": 0, "world_size": 2}, "too few for 4 lanes"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"bptt": 2.5}, "bptt must be"),
        ({"vocab": Vocab(["a"])}, "vocab must map"),
        ({"path": head(path, 0)}, "0 tokens"),
        ({"path": [path]}, "expected the path"),
        ({"path": write(tmp_path / "flat", [{"id": 1}])}, "no column of lists"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenStream(**{"path": path, "batch_size": 1, "bptt": 2, **options})


def test_ranks_are_found_late(text, monkeypatch):
    share, whole = (TokenStream(text, batch_size=2, bptt=4, distributed=each) for each in (None, False))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert plain(share) == expected(TOKENS, 2, 4, 1, 3) and len(share) == 5
    assert plain(whole) == expected(TOKENS, 2, 4)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """100 blocks of 2,000 tokens."""
    return write_tokens(tmp_path_factory.mktemp("long") / "data", list(range(200_000)), 2000, shard_size=1)


@pytest.fixture
def decoded(monkeypatch):
    blocks, column = [], Store.column
    monkeypatch.setattr(Store, "column", lambda *call: blocks.extend(call[1].tolist()) or column(*call))
    return blocks


def test_a_rank_decodes_its_own_blocks_once(long, decoded):
    stream = TokenStream(long, batch_size=2, bptt=500, rank=1, world_size=4)
    assert decoded == [] and len(list(stream)) == 50
    assert set(decoded) == set(range(25, 51)) and len(decoded) == 27  # one is in two lanes


def test_resume_decodes_only_the_blocks_it_lands_in(long, decoded):
    stream, resumed = (TokenStream(long, batch_size=4, bptt=500) for _ in range(2))
    list(islice(stream, 41))
    decoded.clear()
    resumed.load_state_dict(saved(stream))
    assert next(iter(resumed))[0][:, 0].tolist() == [20_500, 70_500, 120_500, 170_500]
    assert decoded == [10, 35, 60, 85]


def test_the_next_blocks_of_all_lanes_are_asked_for_together(long, decoded, monkeypatch):
    asked = []

    def fetch_ahead(items, requests_of):
        for item in items:
            asked.extend(request.blocks.tolist() for request in requests_of(item))
            yield Fetched(item, is_downloading=False)
            assert set(decoded) <= {block for blocks in asked for block in blocks}

    monkeypatch.setattr("shardio.read.text.fetch_ahead", fetch_ahead)
    list(TokenStream(long, batch_size=4, bptt=500))
    assert asked[:3] == [[0, 1, 25, 26, 50, 51, 75, 76], [2, 27, 52, 77], [3, 28, 53, 78]] and len(asked) == 25


def peak_bytes(stream):
    tracemalloc.start()
    try:
        assert sum(1 for _ in stream) == len(stream)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_about_a_block_a_lane(long):
    assert peak_bytes(TokenStream(long, batch_size=2, bptt=500)) < 200_000  # the text takes 800,000


def test_many_lanes_share_one_huge_example(tmp_path, decoded):
    path = write(tmp_path / "data", [{"token_idx": (np.arange(1_000_000) % 251).tolist()}])
    assert peak_bytes(TokenStream(path, batch_size=1000, bptt=100)) < 8_000_000 and decoded == [0]


def test_penn_treebank(tmp_path):
    (tmp_path / "train.txt").write_text(pytest.importorskip("treebank").penn["train"])
    assert cli("write", tmp_path / "train.txt", tmp_path / "out", "--format", "text", "--eos", "<eos>").exit_code == 0
    stream = TokenStream(tmp_path / "out", batch_size=20, bptt=35)
    assert sum(stream.vocab["token"].counts) == 929_589 and len(stream.vocab["token"]) == 10_001
    assert [x.shape for x, _ in stream] == [(20, 35)] * 1327 + [(20, 46_479 - 1327 * 35)] and len(stream) == 1328
