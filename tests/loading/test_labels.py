"""Labels in batches: one class for each example, padding that no loss counts, and fillers."""

import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Collate, InputError, Loader, ShardDataset, ShardWarning, Vocab, mix
from tests.loading.ways import BARE, WAYS, load
from tests.support import write

INTENTS = ["play", "stop", "play", "tell", None, "play"]
RECORDS = [{"token": ["a"] * (1 + n), "tag": ["O"] * (1 + n), "intent": intent} for n, intent in enumerate(INTENTS)]


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return write(tmp_path_factory.mktemp("classes") / "data", RECORDS, labels=["intent"])


@pytest.fixture(scope="module")
def strings(tmp_path_factory):
    return write(tmp_path_factory.mktemp("strings") / "data", RECORDS)


def intents(loader):
    found = {}
    for batch in loader:
        assert batch["intent"].dtype == torch.int64 and batch["intent"].shape == (batch.size,)
        found |= dict(zip((10 * batch.source + batch.ids).tolist(), batch["intent"].tolist(), strict=True))
    return [found[key] for key in sorted(found)]


@pytest.mark.parametrize("way", WAYS)
def test_a_class_comes_as_an_id_and_a_missing_one_as_minus_100(classes, strings, way):
    assert intents(load(way, classes, 2)) == [0, 1, 0, 2, -100, 0]
    assert intents(load(way, classes, 2, transform=lambda example, rng: example)) == [0, 1, 0, 2, -100, 0]
    vocab = {"intent": Vocab(["tell", "stop", "play"], kind="labels")}
    for path in (classes, strings):
        assert intents(load(way, path, 2, vocab=vocab)) == [2, 1, 2, 0, -100, 2]
    assert intents(load(way, strings, 2, collate=Collate(vocab=vocab))) == [2, 1, 2, 0, -100, 2]


def test_a_class_stays_a_string_without_the_option_or_with_raw(classes, strings):
    for dataset in (
        ShardDataset(strings, batch_size=6, shuffle=False),
        ShardDataset(classes, batch_size=6, shuffle=False, raw="intent"),
    ):
        assert next(iter(Loader(dataset)))["intent"] == INTENTS
        assert [example["intent"] for example in dataset] == INTENTS


def test_unseen_classes_are_refused_or_ignored(classes, strings):
    vocab = {"intent": Vocab(["stop", "play"], kind="labels")}
    for path in (classes, strings):
        with pytest.raises(InputError, match="column 'intent' has labels that vocab does not: 'tell'"):
            list(load(BARE, path, 2, vocab=vocab))
        assert intents(load(BARE, path, 2, vocab=vocab, unseen_labels="ignore")) == [1, 0, 1, -100, -100, 1]


def test_a_vocabulary_for_other_values_than_strings_is_refused(tmp_path):
    path = write(tmp_path / "data", [{"token": ["a"], "intent": {"name": "play"}}])
    with pytest.raises(InputError, match=r"holds \{'name': 'play'\}, not a string"):
        list(ShardDataset(path, vocab={"intent": Vocab(["play"], kind="labels")}))


def test_a_mixture_numbers_classes_jointly(classes, strings, tmp_path):
    other = write(tmp_path / "data", [RECORDS[3], RECORDS[0] | {"intent": "skip"}], labels=["intent"])
    dataset = ShardDataset(mix([classes, other]), batch_size=3)
    assert dataset.vocab["intent"].words == ("play", "stop", "tell", "skip")
    assert intents(Loader(dataset)) == [0, 1, 0, 2, -100, 0, 2, 3]
    with pytest.raises(InputError, match="'intent' cannot be mixed"):
        ShardDataset(mix([other, strings]))
    assert intents(load(BARE, mix([other, strings]), 2, vocab=dataset.vocab)) == [2, 3, 0, 1, 0, 2, -100, 0]


def test_dev_data_with_other_class_ids_gets_a_warning(tmp_path):
    train, dev = (
        write(tmp_path / name, [{"token": ["a"], "mood": mood} for mood in moods], labels=["mood"])
        for name, moods in [("train", ["glad", "sad"]), ("dev", ["sad"])]
    )
    ShardDataset(train)
    with pytest.warns(ShardWarning, match="different ids to .*'mood'"):
        ShardDataset(dev)


PREFERENCES = [
    {"input_ids": [7] * n, "chosen_labels": [-100] + [7] * (n - 1), "offsets": [-100, -5][:n]} for n in (1, 3)
]


@pytest.mark.parametrize("way", WAYS)
def test_ints_that_mark_ignored_items_are_padded_alike_also_if_the_manifest_says_0(tmp_path, way):
    from dataclasses import replace

    from shardio.format.manifest import Manifest

    path = write(tmp_path / "data", PREFERENCES)
    for _ in range(2):
        (batch,) = load(way, path, 2, shuffle=False)
        assert batch["chosen_labels"].tolist() == [[-100] * 3, [-100, 7, 7]]
        assert batch["offsets"].tolist() == [[-100, 0], [-100, -5]]
        manifest = Manifest.decode((path / "manifest.json").read_bytes(), "")
        columns = tuple(replace(column, pad=0) for column in manifest.columns)
        (path / "manifest.json").write_bytes(replace(manifest, columns=columns).encode())


def test_plain_dicts_and_mixtures_pad_such_ints_alike(tmp_path):
    assert Collate()(PREFERENCES)["chosen_labels"][0].tolist() == [-100] * 3
    assert Collate()([{"slot_labels": [1]}, {"slot_labels": [1, 2]}])["slot_labels"][0].tolist() == [1, -100]
    with pytest.warns(ShardWarning, match=r"'y' holds -100 as labels do.*Collate\(pad=\{'y': -100\}\)"):
        Collate()([{"y": [3]}, {"y": [-100, 3]}])
    assert Collate(pad={"y": -100})([{"y": [3]}, {"y": [-100, 3]}])["y"][0].tolist() == [3, -100]
    with pytest.warns(ShardWarning, match="'chosen_labels' will be padded with 0"):
        unmasked = write(tmp_path / "unmasked", [{"input_ids": [7], "chosen_labels": [7]}])
    (batch,) = load(BARE, mix([unmasked, write(tmp_path / "data", PREFERENCES)]), 3, shuffle=False)
    assert batch["chosen_labels"][0].tolist() == [7, -100, -100]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pad", [None, 0])
def test_a_filler_in_evaluation_has_no_labels(classes, way, pad):
    collate = None if pad is None else Collate(pad={"tag": pad})
    vocab = {"tag": Vocab(["X", "O"], kind="labels")}
    options = {"shuffle": False, "world_size": 8, "collate": collate, "vocab": vocab}
    batches = [batch for rank in range(8) for batch in load(way, classes, 2, rank=rank, **options)]
    assert sum(batch.filler.sum() for batch in batches) == 2
    assert sum((batch["tag"] == 1).sum() for batch in batches) == 21
    assert sum((batch["intent"] != -100).sum() for batch in batches) == 5
    for batch in batches:
        assert batch["tag"].shape == batch["token"].shape and (batch["token"] > 0).all()
        assert (batch["tag"][batch.filler] == (-100 if pad is None else pad)).all()


def test_a_filler_has_no_labels_for_another_collate_function_and_keeps_them_in_training(classes):
    def last_rank(shuffle):
        dataset = ShardDataset(classes, shuffle=shuffle, rank=6, world_size=7)
        ((example,),) = DataLoader(dataset, batch_size=2, collate_fn=list)
        assert example.filler
        return set(example["tag"])

    assert (last_rank(shuffle=False), last_rank(shuffle=True)) == ({-100}, {0})
