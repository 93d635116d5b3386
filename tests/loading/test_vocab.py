import json
from collections import Counter

import pytest
import torch

from shardio import Collate, ShardDataset, ShardError, ShardReader, ShardWarning, Vocab
from tests.loading.ways import BATCHES, COLLATE, LOADER, WAYS, load
from tests.support import cli, python, write, write_jsonl

TRAIN = [
    {"token": ["the", "cat", "the", "<unk>"], "tag": ["O", "B", "O", "O"]},
    {"token": ["<pad>", "the", "cat"], "tag": ["O", "I", "B"]},
]
DEV = [{"token": ["dog", "cat", "cat"], "tag": ["B", "B", "O"]}, {"token": ["the"], "tag": ["I"]}]


@pytest.fixture
def train(tmp_path):
    return write(tmp_path / "train", TRAIN)


def test_words_and_labels_get_ids_by_frequency(train):
    vocab = ShardDataset(train).vocab
    assert vocab["token"].words == ("<pad>", "<unk>", "the", "cat", "<pad>") and len(vocab["token"]) == 5
    assert vocab["token"].counts == (0, 1, 3, 2, 1)
    assert vocab["tag"].words == ("O", "B", "I") and vocab["tag"].counts == (4, 2, 1)
    ((token, tag),) = load(LOADER, train, 2)
    assert token.tolist() == [[2, 3, 2, 1], [4, 2, 3, 0]] and tag.tolist() == [[0, 1, 0, 0], [0, 2, 1, -100]]


def test_counts_are_exact(shards, records):
    vocab = ShardReader(shards).vocab["token"]
    assert dict(zip(vocab.words[2:], vocab.counts[2:], strict=True)) == Counter(w for r in records for w in r["token"])
    assert list(vocab.counts[2:]) == sorted(vocab.counts[2:], reverse=True)


def test_encode_and_decode():
    words, labels = Vocab(["a", "<unk>", "<pad>"]), Vocab(["O", "B"], kind="labels")
    assert words.encode(["<pad>", "a", "new", "<unk>"]) == [3, 2, 1, 1] and words["a"] == words.encode("a") == 2
    assert words.decode(torch.tensor([[2, 1], [3, 0]])) == [["a", "<unk>"], ["<pad>", "<pad>"]]
    assert labels.decode([1, 0, -100]) == ["B", "O", "<pad>"] and labels.decode(1) == "B"
    for bad in (
        lambda: labels.encode(["I"]),
        lambda: words.decode([4]),
        lambda: words.decode([-1]),
        lambda: Vocab(["a", "a"]),
    ):
        with pytest.raises(ShardError):
            bad()


@pytest.mark.parametrize("way", [COLLATE, LOADER])
@pytest.mark.parametrize(("limit", "size"), [({"min_count": 2}, 4), ({"max_size": 3}, 3)])
def test_trimming_keeps_a_prefix_and_makes_the_rest_unknown(train, way, limit, size):
    whole = ShardReader(train).vocab
    trimmed = {name: vocab.trim(**limit) for name, vocab in whole.items()}
    assert trimmed["token"].words == whole["token"].words[:size] and trimmed["tag"] == whole["tag"]
    assert sum(trimmed["token"].counts) == 7
    ((token, _),) = load(way, train, 2, vocab=trimmed)
    assert token[1].tolist() == [1, 2, 3 if size == 4 else 1, 0]
    assert list(ShardReader(train)) == TRAIN


@pytest.mark.parametrize("way", WAYS)
def test_dev_data_is_read_with_the_training_ids(train, tmp_path, way):
    vocab = ShardDataset(train).vocab
    ((token, tag),) = load(way, write(tmp_path / "dev", DEV), 2, workers=1, vocab=vocab, shuffle=False)
    assert token.tolist() == [[1, 3, 3], [2, 0, 0]] and tag.tolist() == [[1, 1, 0], [2, -100, -100]]
    assert ShardDataset(tmp_path / "dev", vocab=vocab).vocab["token"] == vocab["token"]


def test_a_label_that_training_never_saw_raises_at_once_unless_ignored(train, tmp_path):
    dev, vocab = write(tmp_path / "dev", [{"token": ["a", "b"], "tag": ["B-LOC", "B"]}]), ShardReader(train).vocab
    with pytest.raises(ShardError, match=r"'tag' has labels that vocab does not: 'B-LOC'"):
        ShardDataset(dev, vocab=vocab)
    assert next(iter(ShardDataset(dev, vocab=vocab, unseen_labels="ignore")))["tag"] == [-100, 1]


@pytest.mark.parametrize("first", [["<unk>", "<pad>"], ["[PAD]", "[UNK]"], ["<PAD>", "the"]])
def test_a_list_with_a_padding_of_its_own_is_renumbered_with_a_warning(first):
    with pytest.warns(ShardWarning, match="numbered from 2"):
        assert Vocab([*first, "a"])["a"] > 2
    assert Vocab(["<pad>", "<unk>", "a"])["a"] == Vocab(["a"])["a"] == 2


def test_saved_vocabularies_load_alike(train, tmp_path):
    for name, vocab in ShardReader(train).vocab.items():
        vocab.save(tmp_path / name)
        loaded = Vocab.load(tmp_path / name)
        assert loaded == vocab and loaded.counts == vocab.counts and loaded.pad == vocab.pad
    with pytest.raises(ShardError, match=r"not a file that Vocab\.save wrote"):
        Vocab.load(train / "manifest.json")


def test_labels_and_their_order_can_be_set_when_writing_or_reading(train, tmp_path):
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"pos": ["N", "V", "V"], "chunk": [1, 0, 1]}, {"pos": ["V"], "chunk": [0]}]
    )
    assert cli("write", source, tmp_path / "out", "--labels", "pos=X,N,V", "--labels", "chunk").exit_code == 0
    ((pos, chunk),) = load(LOADER, tmp_path / "out", 2)
    assert pos.tolist() == [[1, 2, 2], [2, -100, -100]] and chunk.tolist() == [[1, 0, 1], [0, -100, -100]]
    refused = cli("write", source, tmp_path / "other", "--labels", "pos=N")
    assert refused.exit_code == 1 and "'V'" in refused.stderr
    ordered = ShardDataset(train, vocab={"tag": Vocab(["I", "B", "O"], kind="labels")}, shuffle=False)
    assert next(iter(ordered))["tag"] == [2, 1, 2, 2]


@pytest.mark.parametrize(
    ("vocab", "message"),
    [({"tokens": Vocab(["a"])}, "vocab is for 'tokens'"), ({"tag": Vocab(["O"])}, "kind='labels'")],
)
def test_a_vocab_that_cannot_be_meant_is_refused(train, vocab, message):
    with pytest.raises(ShardError, match=message):
        ShardDataset(train, vocab=vocab)


def test_two_datasets_with_different_ids_get_one_warning(train, tmp_path):
    script = """
import sys, warnings
from shardio import ShardDataset
train, dev = sys.argv[1:]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    vocab = ShardDataset(train).vocab
    for path, options in [(train, {}), (dev, {"vocab": vocab}), (dev, {"raw": ["token", "tag"]}), (dev, {}), (dev, {})]:
        ShardDataset(path, **options)
        print(len(caught), end=" ")
print(caught[0].message)
"""
    shown = python("-c", script, train, write(tmp_path / "dev", DEV)).stdout
    assert shown.startswith("0 0 0 1 1 ") and "'token', 'tag'" in shown and "vocab=" in shown


@pytest.mark.parametrize("way", [COLLATE, BATCHES, LOADER])
def test_collate_does_not_let_a_datasets_own_ids_pass_for_its_vocab(train, tmp_path, way):
    dev, vocab = write(tmp_path / "dev", DEV), ShardReader(train).vocab
    with pytest.raises(ShardError, match="give vocab= to the ShardDataset"):
        list(load(way, dev, 2, collate=Collate(vocab=vocab)))
    assert len(list(load(way, dev, 2, collate=Collate(vocab=vocab), vocab=vocab))) == 1


def test_a_column_that_vocab_misses_by_its_name_warns(train, tmp_path):
    dev = write(tmp_path / "dev", [{"tokens": ["cat"], "tag": ["O"]}])
    with pytest.warns(ShardWarning, match="'tokens' .* would keep ids of its own"):
        ShardDataset(dev, vocab=ShardReader(train).vocab)
    assert next(iter(ShardDataset(dev, vocab=ShardReader(train).vocab, raw=["tokens"])))["tokens"] == ["cat"]


def test_an_existing_word_list_or_dict_keeps_its_ids_or_is_refused(train, tmp_path):
    vocab = ShardReader(train).vocab["token"]
    assert Vocab(vocab.words) == Vocab(list(vocab), counts=vocab.counts) == vocab
    assert Vocab({"b": 3, "<pad>": 0, "<unk>": 1, "a": 2}).encode(["a", "b"]) == [2, 3]
    with pytest.raises(ShardError, match="cannot keep the ids"):
        Vocab({"a": 0, "b": 1})
    records = [{"token": ["<pad>", "<pad>", "<unk>"]}]
    assert list(ShardReader(write(tmp_path / "literal", records))) == records


def test_inspect_shows_what_another_vocabulary_lacks(train, tmp_path):
    dev = write(tmp_path / "dev", DEV)
    unknown = json.loads(cli("inspect", dev, "--vocab", train, "--json").stdout)["unknown"]
    assert unknown == {
        "token": {"distinct": 1, "tokens": 1, "share": 0.25},
        "tag": {"distinct": 0, "tokens": 0, "share": 0},
    }
    assert "25.0%" in cli("inspect", dev, "--vocab", train).stdout
