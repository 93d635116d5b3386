"""Several datasets read as one."""

import pickle
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from shardio import CorruptError, InputError, Loader, ShardDataset, ShardError, ShardWarning, Vocab, head, mix, split
from tests.epochs.runs import SOURCE, keys, seen, take
from tests.loading.ways import WAYS, load
from tests.support import sentences, write

OTHER = [{"token": [f"x{n % 7}", "w3", "w5"], "tag": ["X", "VERB", "X"], "own": n} for n in range(130)]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write(tmp_path_factory.mktemp("other") / "data", OTHER, shard_size="1KB")


def counts(loader):
    return Counter(seen([take(loader)]))


@pytest.mark.parametrize("way", WAYS)
def test_rows_say_where_they_are_from_and_share_one_vocabulary(shards, records, other, way):
    mixture = mix([head(shards, 300), other], [3, 2])
    vocab, found = ShardDataset(mixture).vocab, Counter()
    for batch in load(way, mixture, 24, workers=2):
        assert list(batch.keys()) == ["token", "tag"]
        found.update(batch.source.tolist())
        wanted = [(records, OTHER)[source][id] for source, id in zip(batch.source, batch.ids, strict=True)]
        for name, column in batch.items():
            assert vocab[name].decode(column[batch.mask]) == [word for record in wanted for word in record[name]]
    assert found == {0: 300, 1: 200}


def test_the_joint_vocabulary_is_by_joint_counts_and_keeps_the_first_labels(shards, other):
    vocab, own = ShardDataset(mix([shards, other])).vocab, ShardDataset(shards).vocab
    assert vocab["tag"].words == (*own["tag"].words, "X")
    words = vocab["token"]
    assert set(words.words[2:4]) == {"w3", "w5"} and list(words.counts[2:]) == sorted(words.counts[2:], reverse=True)
    trimmed = ShardDataset(mix([shards, other]), batch_size=500, vocab={"token": words.trim(max_size=9)})
    assert max(int(batch["token"].max()) for batch in Loader(trimmed)) == 8
    assert pickle.loads(pickle.dumps(trimmed)).vocab["tag"] == vocab["tag"]


def test_without_weights_each_example_comes_once(shards, other):
    assert counts(Loader(ShardDataset(mix([shards, other]), batch_size=64))) == Counter(
        [*range(1000), *range(SOURCE, SOURCE + 130)]
    )


def test_every_example_comes_in_each_epoch_and_extra_copies_go_round(shards, other):
    loader, total = Loader(ShardDataset(mix([shards, other], [0.5, 0.5]), batch_size=100)), Counter()
    for _ in range(6):
        epoch = counts(loader)
        total += epoch
        assert epoch.total() == 2000 and {epoch[id] for id in range(1000)} == {1}
        assert {epoch[SOURCE + id] for id in range(130)} == {7, 8}
    extra = [total[SOURCE + id] for id in range(130)]
    assert max(extra) - min(extra) <= 2


def test_a_set_number_of_examples_takes_a_large_dataset_in_turn(shards, other):
    loader = Loader(ShardDataset(mix([shards, other], [1, 3], examples=800), batch_size=100))
    epochs = [counts(loader) for _ in range(5)]
    assert [sum(n for key, n in epoch.items() if key < SOURCE) for epoch in epochs] == [200] * 5
    assert {epoch.total() for epoch in epochs} == {800}
    assert sorted(key for epoch in epochs for key in epoch if key < SOURCE) == list(range(1000))
    with pytest.raises(ShardError, match="never the rest"):
        ShardDataset(mix([shards, other], [1, 3], examples=800), max_tokens=512)


def test_the_shares_hold_all_through_the_epoch(tmp_path):
    paths = [write(tmp_path / str(n), sentences(n), shard_size="1KB") for n in (3000, 400)]
    sources = [b.source for b in Loader(ShardDataset(mix(paths, [3, 1]), batch_size=50, window=1000))]
    shares = [sum(int(each.sum()) for each in sources[start : start + 20]) / 1000 for start in range(0, 80, 20)]
    assert all(0.17 < share < 0.33 for share in shares), shares


def test_copies_and_namesakes_get_draws_of_their_own(shards, other):
    def transform(example, rng):
        return example | {"draw": int(rng.integers(2**62)), "key": example.source * SOURCE + example.id}

    batches = list(Loader(ShardDataset(mix([head(shards, 50), other], [1, 1]), batch_size=50, transform=transform)))
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == 260
    assert all(batch["key"].equal(keys(batch)) for batch in batches)


def test_int_labels_are_reconciled_by_their_names(tmp_path):
    first = write(tmp_path / "a", [{"ner_tags": [0, 1, -100]}], labels={"ner_tags": ["O", "PER"]})
    second = write(tmp_path / "b", [{"ner_tags": [0, 1, -100]}], labels={"ner_tags": ["LOC", "O"]})
    dataset = ShardDataset(mix([first, second, write(tmp_path / "c", [{"ner_tags": ["PER"]}])]), shuffle=False)
    assert dataset.vocab["ner_tags"].words == ("O", "PER", "LOC")
    assert [example["ner_tags"] for example in dataset] == [[0, 1, -100], [2, 0, -100], [1]]
    assert [example["ner_tags"] for example in ShardDataset(second, vocab=dataset.vocab)] == [[2, 0, -100]]
    with pytest.raises(InputError, match="labels that vocab does not: 'LOC'"):
        ShardDataset(second, vocab=ShardDataset(first).vocab)


def test_columns_of_unlike_types_are_joined_where_nothing_is_lost(tmp_path):
    records = [{"x": [1], "w": [], "n": 1}, {"x": [0.5], "w": ["a"], "n": 300}]
    paths = [write(tmp_path / str(number), [record]) for number, record in enumerate(records)]
    (batch,) = Loader(ShardDataset(mix(paths), batch_size=2, shuffle=False))
    assert [column.tolist() for column in batch] == [[[1.0], [0.5]], [[0], [2]], [1, 300]]


@pytest.mark.parametrize("vocab", [None, {"tag": Vocab(["X"], kind="labels")}])
@pytest.mark.parametrize("values", [[0], [0.5], "X"])
def test_columns_that_cannot_be_reconciled_are_refused(tmp_path, values, vocab):
    paths = [write(tmp_path / str(n), [{"x": [1], "tag": tag}]) for n, tag in enumerate([["X"], values])]
    if vocab and values == [0]:  # the user has said what the ints mean
        assert [example["tag"] for example in ShardDataset(mix(paths), vocab=vocab)] == [[0], [0]]
        return
    with pytest.raises(ShardError, match=r"'tag'.*holds"):
        ShardDataset(mix(paths), vocab=vocab)


def test_dev_data_with_ids_of_its_own_gets_a_warning(tmp_path):
    paths = [write(tmp_path / word, [{"mixed_words": [word] * len(word)}]) for word in ("a", "bb")]
    train = ShardDataset(mix(paths))
    ShardDataset(paths[0], vocab=train.vocab)
    with pytest.warns(ShardWarning, match="the mixture of.*different ids"):
        ShardDataset(paths[0])


def test_a_member_without_label_names_does_not_let_the_others_clash(tmp_path):
    orders = {"a": ["X", "Y"], "b": ["Z", "X"], "c": None}
    a, b, c = (write(tmp_path / name, [{"tag": [0, 1]}], labels={"tag": order}) for name, order in orders.items())
    assert [example["tag"] for example in ShardDataset(mix([a, c]))] == [[0, 1]] * 2
    with pytest.raises(InputError, match=r"labels 'X', 'Y' in .* and the labels 'Z', 'X'"):
        ShardDataset(mix([a, b, c]))


def test_labels_that_a_member_lacks_are_not_dropped_in_silence(other, tmp_path):
    mixture = mix([other, write(tmp_path / "untagged", [{"token": ["a"]}])])
    assert ShardDataset(mixture, columns="token").columns == ["token"]
    with pytest.warns(ShardWarning, match="without the labels 'tag'"):
        ShardDataset(mixture)


def test_copies_share_no_nested_value(tmp_path):
    def shift(example, rng):
        example["spans"][0]["start"] += 1
        return example

    path = write(tmp_path / "data", [{"token": ["a"], "spans": [{"start": 0}]}])
    batches = list(Loader(ShardDataset(mix([path], examples=4), batch_size=1, transform=shift)))
    assert [batch["spans"] for batch in batches] == [[[{"start": 1}]]] * 4


def test_stored_ids_that_disagree_get_a_warning(tmp_path):
    records = [{"token": ["a", "b"], "token_idx": ids} for ids in ([2, 3], [2, 3], [3, 2])]
    first, alike, unlike = (write(tmp_path / str(n), [record] * (n + 1)) for n, record in enumerate(records))
    ShardDataset(mix([first, alike]))
    ShardDataset(mix([first, unlike]), columns="token")
    with pytest.warns(ShardWarning, match="'token_idx' of .*2 numbers its words differently"):
        ShardDataset(mix([first, unlike]))


def test_a_state_of_other_weights_is_refused(shards, other):
    first, second = (Loader(ShardDataset(mix([shards, other], [n, 1]), batch_size=8)) for n in (1, 2))
    with pytest.raises(ShardError, match="dataset is"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda a, b: mix([]), "at least one"),
        (lambda a, b: mix({a: 1, b: 2}), "a list of weights"),
        (lambda a, b: mix([a, b], [1]), "for each of its 2"),
        (lambda a, b: mix([a, b], [0, 0]), "one above 0"),
        (lambda a, b: mix([a, b], [1, -1]), "at least 0"),
        (lambda a, b: mix([a, b], [1, 1], by="words"), "'examples' or 'tokens'"),
        (lambda a, b: mix([mix([a]), b]), "path of a folder"),
        (lambda a, b: split(mix([a, b]), 0.5, 0.5), "path of a folder"),
        (lambda a, b: ShardDataset(mix([a, head(b, 0)], [1, 1])), "no examples"),
        (lambda a, b: ShardDataset(mix([a, b], [1000, 1], examples=10)), "so small a share"),
        (lambda a, b: ShardDataset(mix([a, b]), columns=["own"]), "no column 'own'"),
    ],
)
def test_bad_mixtures_are_refused(shards, other, make, told):
    with pytest.raises(ShardError, match=told):
        make(shards, other)


@pytest.mark.parametrize("repeats", ["copies", "members", None])
def test_only_a_dataset_that_an_epoch_reads_repeatedly_is_kept_in_memory(shards, other, tmp_path, repeats):
    copy = shutil.copytree(other, tmp_path / "copy")
    mixtures = {"copies": mix([shards, copy], [1, 9]), "members": mix(split(copy, 0.5, 0.5)), None: mix([shards, copy])}
    loader = Loader(ShardDataset(mixtures[repeats], columns="token", batch_size=100))
    loader.set_epoch(0)
    first = [batch["token"].tolist() for batch in loader]
    for file in copy.glob("*.shard"):
        file.write_bytes(b"")
    if repeats:
        assert [batch["token"].tolist() for batch in loader] == first
    else:
        with pytest.raises(CorruptError):
            list(loader)


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    """Articles, short messages, and a few source files whose lengths differ widely."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("unequal")
    lengths = rng.integers(50, 400, 700), rng.integers(3, 30, 900), np.exp(rng.uniform(2, 8, 150)).astype(int)
    return [write(folder / str(n), ({"ids": np.ones(size, int)} for size in own)) for n, own in enumerate(lengths)]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 64},
        {"batch_size": 8, "pack_to": 512, "overlong": "split"},
        {"max_tokens": 300, "overlong": "truncate"},
    ],
)
def test_weights_by_tokens_are_the_shares_of_the_tokens_delivered(unequal, options):
    loader = Loader(ShardDataset(mix(unequal, [0.3, 0.2, 0.5], by="tokens"), **options))
    for _ in range(2):
        tokens = sum(torch.bincount(batch.source, batch.lengths.double(), minlength=3) for batch in loader)
        assert (tokens / tokens.sum()).tolist() == pytest.approx([0.3, 0.2, 0.5], abs=0.01)


def test_a_sample_by_tokens_reaches_every_example_in_turn(unequal):
    loader = Loader(ShardDataset(mix(unequal[::2], [1, 1], examples=300, by="tokens"), batch_size=300))
    epochs = [next(iter(loader)) for _ in range(4)]
    assert {id for batch in epochs for id in batch.ids[batch.source == 0].tolist()} == set(range(700))


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_a_weight_of_zero_leaves_a_source_out_and_keeps_the_numbers_of_the_others(unequal, by):
    loader = Loader(ShardDataset(mix(unequal, [0, 1, 0], by=by), max_tokens=100))
    assert sorted(id for batch in loader for id in batch.ids.tolist()) == list(range(900))
    assert {source for batch in loader for source in batch.source.tolist()} == {1}


def test_copies_that_would_meet_in_a_batch_get_a_warning(shards):
    mixture = mix([shards, head(shards, 50)], [1, 1])
    with pytest.warns(ShardWarning, match=r"so often that (\d+)% .* bucket=False") as caught:
        batches = list(Loader(ShardDataset(mixture, batch_size=8)))
    repeats = sum(batch.size - len((10_000 * batch.source + batch.ids).unique()) for batch in batches)
    assert f"{repeats / 2000:.0%} of those" in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        ShardDataset(mixture, batch_size=8, bucket=False)
        ShardDataset(mix([shards, head(shards, 900)], [1, 1]), batch_size=8)


def test_a_share_that_whole_examples_cannot_reach_gets_a_warning(unequal, tmp_path):
    books = write(tmp_path / "books", [{"ids": np.ones(size, int)} for size in (100, 9000)])
    with pytest.warns(ShardWarning, match="of the first epoch's tokens, not 50.0%") as caught:
        loader = Loader(ShardDataset(mix([unequal[1], books], [1, 1], by="tokens"), batch_size=64))
    tokens = sum(torch.bincount(batch.source, batch.lengths.double(), minlength=2) for batch in loader)
    assert any(f"gives {share:.1%} of" in str(caught[0].message) for share in (tokens / tokens.sum()).tolist())


def test_a_source_that_is_left_out_changes_neither_columns_nor_ids(shards, unequal):
    alone, mixed = ShardDataset(shards), ShardDataset(mix([unequal[0], shards], [0, 1], by="tokens"))
    assert mixed.columns == alone.columns and mixed.vocab["token"] == alone.vocab["token"]
    assert sorted(example["token"] for example in mixed) == sorted(example["token"] for example in alone)


def test_counts_are_joint_also_if_the_vocabularies_are_equal(tmp_path):
    paths = [
        write(tmp_path / tag, [{"token": ["w"], "tag": [tag]}] * count, labels={"tag": ["a", "b"]})
        for tag, count in [("a", 3), ("b", 5)]
    ]
    vocab = pickle.loads(pickle.dumps(ShardDataset(mix(paths)).vocab))
    assert vocab["tag"].counts == (3, 5) and vocab["token"].counts == (0, 0, 8)
