"""Whoever has opened a dataset finishes on that version, however the dataset is appended to."""

import pickle
import threading

import pytest
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset, ShardReader, StorageError, TokenStream
from tests.remote.conftest import cache, s3, seaweed_endpoint  # noqa: F401 - fixtures
from tests.remote.support import contents
from tests.support import sentences, write

OLD = sentences(3000)
OPTIONS = {"columns": ["token", "tag", "token_idx"], "batch_size": 100, "window": 500}
NEW_WORDS = {"token": ["never", "seen", "w3", "<unk>"], "token_idx": [1] * 4, "tag": ["NEW"] * 4, "tag_idx": [9] * 4}
APPENDS = {
    "one record": [OLD[:1]],
    "new words": [[NEW_WORDS] * 500],
    "new columns": [[{**NEW_WORDS, "lemma": list("abcd"), "score": 0.5}]],
    "fewer columns": [[{"token": ["w1"]}]],
    "several": [[NEW_WORDS], [{"extra": [1, 2]}], sentences(1500, seed=1), [{"more": "text"}]],
}


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.integration)])
def out(request, tmp_path, monkeypatch):
    """A place for a dataset. The download cache is off, since it would hide that a file is gone."""
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    return tmp_path / "out" if request.param == "disk" else f"{request.getfixturevalue('s3').url}/out"


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return write_old(tmp_path_factory.mktemp("untouched") / "out")


def write_old(path):
    return write(path, OLD, shard_size="20KB")


def append(path, appends):
    for records in appends:
        write(path, records, append=True)


def words_and_counts(opened):
    return {name: (vocab.words, vocab.counts) for name, vocab in opened.vocab.items()}


@pytest.mark.parametrize("kind", APPENDS)
def test_readers_finish_on_their_version(out, untouched, kind):
    unused, running = ShardReader(write_old(out)), iter(ShardReader(out))
    loader = Loader(ShardDataset(out, **OPTIONS))
    batches = iter(loader)
    first_record, first_batch = next(running), next(batches)
    append(out, APPENDS[kind])

    expected = Loader(ShardDataset(untouched, **OPTIONS))
    assert [first_record, *running] == OLD
    assert contents([first_batch, *batches]) == contents(expected)
    assert contents(loader) == contents(expected)  # This is the next epoch.
    assert words_and_counts(unused) == words_and_counts(ShardReader(untouched))
    assert list(unused) == OLD
    assert len(ShardReader(out)) == len(OLD) + sum(map(len, APPENDS[kind]))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_start_after_an_append_read_the_old_version(out, untouched, start):
    dataset, expected = (ShardDataset(path, **OPTIONS) for path in (write_old(out), untouched))
    loader = DataLoader(dataset.batches(), batch_size=None, num_workers=1, multiprocessing_context=start, timeout=200)
    for epoch, appends in enumerate([APPENDS["new words"], APPENDS["new columns"]]):
        append(out, appends)
        dataset.set_epoch(epoch)
        expected.set_epoch(epoch)
        assert contents(loader) == contents(expected.batches())


def test_plans_from_lengths_and_token_streams_stay_the_same(out, untouched):
    paths = write_old(out), untouched
    datasets = [ShardDataset(path, columns=["token"], max_tokens=2000) for path in paths]
    streams = [TokenStream(path, batch_size=4, bptt=500, column="token") for path in paths]
    append(out, APPENDS["several"])
    assert contents(datasets[0].batches()) == contents(datasets[1].batches())
    assert [x.tolist() for x, _ in streams[0]] == [x.tolist() for x, _ in streams[1]]


def test_a_reader_follows_one_append_after_another(out, monkeypatch):
    monkeypatch.setattr("shardio.read.files.SMALL_INDEX", 0)  # So a remote index is not held in memory.
    reader = ShardReader(write_old(out))
    for position in range(0, 3000, 600):
        append(out, [[{**NEW_WORDS, f"column{position}": [position]}]])
        assert reader[position] == OLD[position]
        assert pickle.loads(pickle.dumps(reader))[position] == OLD[position]


def test_reading_while_appends_are_committed(tmp_path):
    opened = pickle.dumps(ShardReader(write_old(tmp_path / "out")))
    appender = threading.Thread(target=append, args=(tmp_path / "out", [[NEW_WORDS]] * 30))
    appender.start()
    try:
        while appender.is_alive():
            assert pickle.loads(opened)[::700] == OLD[::700]
    finally:
        appender.join()
    assert list(pickle.loads(opened)) == OLD


def test_columns_that_some_blocks_lack_and_named_int_labels(tmp_path):
    out = write(tmp_path / "out", [{"token": ["a", "b"], "label": 1}], labels={"label": ["no", "yes"]})
    append(out, [[{"token": ["c"], "lemma": ["c"], "label": 0}]])
    expected, reader = ShardReader(out), ShardReader(out)
    records, vocabs = list(expected), words_and_counts(expected)
    write(out, [{"token": ["a"], "label": 2}], labels={"label": ["no", "yes", "maybe"]}, append=True)
    assert (list(reader), words_and_counts(reader)) == (records, vocabs)


def test_an_append_that_writes_the_old_shards_again_ends_the_reader(out):
    reader = ShardReader(write(out, [{"score": 1}]))
    append(out, [[{"score": 0.5}]])
    with pytest.raises(StorageError, match=r"replaced .* open it again"):
        list(reader)


@pytest.mark.parametrize("then_append", [False, True])
@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("other", [[["x", "y"], ["z"]], [["a"], ["b", "c"]]], ids=["words", "lengths"])
def test_an_overwrite_that_leaves_the_same_shards_is_not_taken_for_an_append(tmp_path, other, has_table, then_append):
    out = write(tmp_path / "out", [{"token": ["a", "b"]}, {"token": ["c"]}])
    (shard,) = out.glob("*.shard")
    reader = ShardReader(out)
    if has_table:
        assert len(reader._store.table.examples) == 1
    write(out, [{"token": tokens} for tokens in other], overwrite=True)
    if then_append:
        append(out, [[{"token": ["a"]}]])
    assert shard.exists()
    with pytest.raises(StorageError, match=r"replaced .* open it again"):
        list(reader)
