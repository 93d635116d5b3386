"""Vocabularies that fold case or follow a word list, and the ids of characters."""

import pytest
import torch

from shardio import Collate, Loader, ShardDataset, ShardError, ShardReader, ShardWarning, Vocab, mix
from tests.loading.ways import WAYS, load
from tests.support import write

TRAIN = [{"token": ["The", "cat", "THE", "the"]}, {"token": ["Cat", "Straße", "a", "a", ""]}, {"token": []}]


@pytest.fixture
def train(tmp_path):
    return write(tmp_path / "train", TRAIN)


def test_folding_joins_the_counts_and_outlasts_trimming_and_saving(train, tmp_path):
    folded = ShardReader(train).vocab["token"].fold()
    assert (folded.words[2], folded.counts[2], len(folded)) == ("the", 3, 7) and "sTRAße" in folded
    folded.trim(min_count=2).save(tmp_path / "words.json")
    words = Vocab.load(tmp_path / "words.json")
    found = [words.decode(example["token"]) for example in ShardDataset(train, shuffle=False, vocab={"token": words})]
    assert found == [["the", "cat", "the", "the"], ["cat", "<unk>", "a", "a", "<unk>"], []]
    assert words.decode(Collate(vocab={"token": words})([{"token": ["tHe"]}])["token"]) == [["the"]]


def test_a_pretrained_list_keeps_its_order_and_prefers_the_exact_word(train):
    listed = ["the", "<unk>", "Cat", "cat"]
    words, vectors = Vocab(listed, fold_case=True), torch.arange(1.0, 5)
    weights = torch.zeros(len(words))
    weights[words.encode(listed)] = vectors
    found = [weights[x["token"]].tolist() for x in ShardDataset(train, shuffle=False, vocab={"token": words})]
    assert found == [[1, 4, 1, 1], [3, 2, 2, 2, 2], []]


def test_a_state_knows_whether_case_was_folded(train):
    exact, folding = (
        Loader(ShardDataset(train, batch_size=1, vocab={"token": Vocab(["the"], fold_case=fold)}))
        for fold in (False, True)
    )
    with pytest.raises(ShardError, match="vocab is"):
        folding.load_state_dict(exact.state_dict())


def spelt(vocab, ids):
    return [["".join(vocab.words[id] for id in word if id) for word in row] for row in ids.tolist()]


@pytest.mark.parametrize("way", WAYS)
def test_characters_come_as_batch_time_characters(train, way):
    (batch,) = load(way, train, 3, chars=5, shuffle=False)
    assert batch["chars"].shape == (3, 5, 5) and batch["chars"].dtype == torch.int64
    assert spelt(ShardDataset(train, chars=5).vocab["chars"], batch["chars"]) == [
        ["The", "cat", "THE", "the", ""],
        ["Cat", "Strße", "a", "a", ""],
        [""] * 5,
    ]


def test_a_word_that_is_unknown_keeps_the_characters_that_are_known(train, tmp_path):
    vocab = ShardDataset(train, chars=4).vocab
    assert vocab["chars"].words[2] == "a" and vocab["chars"].counts[2] == 5
    dev = ShardDataset(write(tmp_path / "dev", [{"token": ["chat", "é"]}]), batch_size=1, chars=4, vocab=vocab)
    ((token, chars),) = Loader(dev, collate=Collate(batch_first=False))
    assert token.tolist() == [[1], [1]] and spelt(vocab["chars"], chars) == [["chat"], ["<unk>"]]
    served = Collate(batch_first=False)([{"chars": vocab["chars"].spell(["chat", "é"], 4)}])
    assert torch.equal(served["chars"], chars)


def test_characters_need_not_have_the_words_beside_them_and_follow_a_mixture(tmp_path):
    paths = [write(tmp_path / word, [{"token": [word], "tag": ["X"]}]) for word in ("ab", "bc")]
    dataset = ShardDataset(mix(paths), columns="tag", length_column="token", chars=2, batch_size=2, shuffle=False)
    ((_, chars),) = Loader(dataset)
    assert spelt(dataset.vocab["chars"], chars) == [["ab"], ["bc"]]


def test_characters_with_other_ids_get_a_warning(tmp_path):
    paths = [write(tmp_path / word, [{"token": [word]}]) for word in ("yz", "z")]
    with pytest.warns(ShardWarning, match="different ids to 'chars'"):
        words = {"token": Vocab(["z"])}
        for path in paths:
            ShardDataset(path, chars=2, vocab=words)


@pytest.mark.parametrize(
    ("record", "told"), [({"token_idx": [1]}, "dictionary of words"), ({"chars": ["a"]}, "stored one")]
)
def test_characters_that_cannot_be_given_are_refused(tmp_path, record, told):
    with pytest.raises(ShardError, match=told):
        ShardDataset(write(tmp_path / "data", [record]), chars=4)
