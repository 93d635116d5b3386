"""`derive` in one process: what it stores, when it reuses a result, and how it fails."""

import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from shardio import InputError, ShardError, ShardReader, UsageError, derive, head, mix, split
from tests.support import cli, files, write


def run(source, function, **options):
    return derive(source, function, **{"version": 1, "workers": 1, **options})


def numbers(path):
    return [record["n"] for record in ShardReader(path)]


def below(limit, record):
    return record if record["n"] < limit else None


def test_map_filter_and_flat_map_keep_the_order(shards, records):
    def pieces(record):
        reused = {}
        for word in record["token"][:2]:
            reused.update(word=word, size=np.int64(len(word)))
            yield reused

    assert list(ShardReader(run(shards, lambda record: record))) == records
    short = run(shards, lambda record: record if len(record["token"]) < 5 else None)
    assert list(ShardReader(short)) == [record for record in records if len(record["token"]) < 5]
    words = [{"word": word, "size": len(word)} for record in records for word in record["token"][:2]]
    assert list(ShardReader(run(shards, pieces))) == words
    twice = run(shards, lambda record: [record, record], columns="tag")
    assert list(ShardReader(twice)) == [{"tag": record["tag"]} for record in records for _ in "12"]


def test_the_bytes_do_not_depend_on_who_does_the_work(numbered, tmp_path):
    function = partial(below, 50)
    alone = files(Path(run(numbered, function)))
    assert files(Path(run(numbered, function, workers=2, cache_dir=tmp_path / "forked"))) == alone
    for kind in (ThreadPoolExecutor, ProcessPoolExecutor):
        with kind(2) as pool:
            assert files(Path(run(numbered, function, executor=pool, cache_dir=tmp_path / kind.__name__))) == alone


def test_workers_do_not_draw_the_same_numbers(numbered):
    result = run(
        numbered, lambda record: {"draws": [np.random.random(), torch.rand((), dtype=float).item()]}, workers=2
    )
    assert len({draw for record in ShardReader(result) for draw in record["draws"]}) == 120


def test_closures_run_in_the_workers(numbered):
    lock = threading.Lock()  # which no pickle can hold
    result = run(numbered, lambda record: {"pid": os.getpid(), "held": lock.locked()}, workers=2)
    assert os.getpid() not in {record["pid"] for record in ShardReader(result)}
    with ProcessPoolExecutor(1) as pool, pytest.raises(UsageError, match="cannot be sent to the workers"):
        run(numbered, lambda record: {"held": lock.locked()}, executor=pool)


def test_a_result_follows_the_content_the_subset_the_version_and_the_options(numbered, tmp_path, cache):
    calls = []

    def same(record):
        calls.append(record["n"])
        return record

    first = run(numbered, same)
    copy = shutil.copytree(numbered, tmp_path / "copy")
    assert run(copy, same) == first and Path(first).parent == cache and calls == list(range(60))
    others = [run(numbered, same, **options) for options in ({"version": 2}, {"columns": "n"}, {"labels": "n"})]
    write(copy, [{"n": 60}], append=True)
    assert numbers(run(copy, same)) == list(range(61))
    assert numbers(run(head(numbered, 7), same)) == list(range(7))
    sides = [numbers(run(side, same)) for side in split(numbered, 0.9, 0.1)]
    assert len(sides[1]) == 6 and sorted(sides[0] + sides[1]) == list(range(60))
    assert len({first, *others}) == 4 and numbers(first) == list(range(60))


def test_labels_keep_their_kind_and_ids(tmp_path):
    rows = [{"n": n, "pos": ["V"] if n else ["A", "A", "N"], "tag": ["O"] if n else ["X"], "y": n} for n in range(5)]
    source = write(tmp_path / "data", rows, labels={"pos": None, "tag": ["Z", "X", "O"], "y": list("abcde")})
    own = dict(ShardReader(source).vocab)
    assert dict(ShardReader(run(source, partial(below, 1))).vocab) == own
    vocab = ShardReader(run(source, lambda record: {"pos": ["new"], "y": ["text"]})).vocab
    assert (vocab["pos"].words, vocab["y"].words) == (("V", "A", "N", "new"), ("text",)) and "tag" not in vocab
    fresh = run(source, lambda record: {"tag": ["b", "a"], "pos": ["p", "q"]}, labels={"tag": ["b", "a"], "pos": None})
    assert [each.words for each in ShardReader(fresh).vocab.values()] == [("b", "a"), ("p", "q")]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda record: record["n"] < 5, UsageError, "example 0: the function gave True.*None to leave it out"),
        (lambda record: record.update(a=1), InputError, "kept no example"),
        (lambda record: record["token"], InputError, "example 0: a record must be an object"),
        (lambda record: {"a": {1} if record["n"] == 41 else 1}, InputError, "example 41: field 'a' cannot be stored"),
        (lambda record: {**record, "token": ["a"]}, InputError, "example 0: field 'tag' has length 2"),
        (lambda record: ({"a": 1 / (record["n"] - 3)} for _ in "x"), ShardError, "example 3: .*ZeroDivisionError"),
        ("upper", UsageError, "must be a function"),
    ],
)
def test_a_bad_function_is_explained_and_leaves_no_dataset(numbered, cache, function, error, message):
    with pytest.raises(error, match=message):
        run(numbered, function)
    assert not list(cache.glob("*/manifest.json"))


def test_results_go_where_downloads_go(numbered, cache, tmp_path, monkeypatch):
    for value, folder in ((tmp_path / "scratch", tmp_path / "scratch" / "derived"), ("off", cache)):
        monkeypatch.setenv("SHARDIO_CACHE", str(value))
        assert derive(numbered, dict, version=1, workers=1).startswith(f"{folder}/")


def test_bad_arguments_are_refused(numbered):
    with pytest.raises(UsageError, match="version must be"):
        run(numbered, dict, version=None)
    with pytest.raises(UsageError, match="inside the source"):
        run(numbered, dict, cache_dir=numbered / "cache")
    with pytest.raises(UsageError, match="not a mixture: derive each of its sources"):
        run(mix([numbered, numbered]), dict)
    for source in (ShardReader(numbered), [numbered], None):
        with pytest.raises(UsageError, match=f"source must be .* not a {type(source).__name__}"):
            run(source, dict)
    with pytest.raises(InputError, match="no examples"):
        run(head(numbered, 0), dict)


def test_a_run_that_raised_resumes(numbered, tmp_path):
    log, mended = tmp_path / "log", tmp_path / "mended"

    def function(record):
        with log.open("a") as file:
            print(record["n"], file=file)
        if record["n"] == 50 and not mended.exists():
            raise InputError("not yet")
        return record

    with pytest.raises(ShardError, match=r"data, example 50: the function raised InputError: not yet"):
        run(numbered, function, workers=2)
    mended.touch()
    log.unlink()
    result = run(numbered, function)
    assert numbers(result) == list(range(60)) and cli("verify", result).exit_code == 0
    assert 30 < min(map(int, log.read_text().split())) <= 50


def test_finding_a_result_writes_nothing(numbered, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    (shared / "notes.txt").write_text("mine")
    result = run(numbered, dict, cache_dir=shared)
    for folder in (shared, result):
        os.chmod(folder, 0o555)
        os.utime(folder, (0, 0))  # root may write anywhere, but that would move this
    assert run(numbered, dict, cache_dir=shared) == result
    assert os.stat(shared).st_mtime == os.stat(result).st_mtime == 0
    assert sorted(name for name in os.listdir(shared) if name[0] != ".") == [Path(result).name, "notes.txt"]
