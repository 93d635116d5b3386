"""The disk cache for downloads."""

import errno
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from shardio import ShardDataset, ShardReader, UsageError
from tests.remote.support import cached, serve
from tests.support import files

pytestmark = pytest.mark.integration


def read(url):
    return list(ShardReader(url))


def two_shards(folder):
    """A cache size that holds two shards, and so not the whole dataset."""
    return 2 * max(path.stat().st_size for path in folder.glob("*.shard"))


def test_a_second_read_fetches_no_data_even_from_another_address(web, many):
    url = serve(web, many[0])
    assert read(url) == many[1]
    (web.root / "bucket").rename(web.root / "moved")
    web.log.clear()
    assert read(f"{web.url}/moved/data") == many[1]
    assert not web.requests(r"\.(shard|index|dict)")


def test_the_cache_can_be_moved_and_turned_off(web, many, cache, tmp_path, monkeypatch):
    url = serve(web, many[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    assert read(url) == many[1] and not files(tmp_path)
    monkeypatch.setenv("SHARDIO_CACHE", "elsewhere")
    assert read(url) == many[1] and cached(tmp_path / "elsewhere" / "downloads")
    assert not cache.parent.exists()


def test_only_downloads_are_evicted(web, many, cache, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE_SIZE", str(two_shards(many[0])))
    only_copies = [shutil.copytree(many[0], place) for place in (cache.parent / "mine", cache / ("a" * 32))]
    url = serve(web, many[0])
    for path in (url, *only_copies, url):
        assert read(path) == many[1]
    assert all(files(copy) == files(many[0]) for copy in only_copies)
    downloads = [path for path in cached(cache) if path.parent not in only_copies]
    assert 0 < sum(path.stat().st_size for path in downloads) <= two_shards(many[0])


def test_a_limit_that_is_too_small_fails_at_once(web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE_SIZE", "10KB")
    with pytest.raises(UsageError, match=r"too small .* SHARDIO_CACHE_SIZE"):
        ShardDataset(serve(web, many[0]))
    assert not web.requests(r"\.(shard|index|dict)")


def test_many_jobs_share_a_cache_that_is_always_evicting(web, many, cache, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE_SIZE", str(two_shards(many[0])))
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as jobs:
        assert all(records == many[1] for records in jobs.map(read, [serve(web, many[0])] * 8))
    assert 0 < sum(path.stat().st_size for path in cached(cache)) <= two_shards(many[0])


def test_the_cache_may_be_deleted_during_a_read(web, many, cache):
    url = serve(web, many[0])
    read(url)
    records = iter(ShardReader(url))
    first = next(records)
    shutil.rmtree(cache.parent)
    assert [first, *records] == many[1] and cached(cache)


@pytest.mark.parametrize("disk", ["full", "unusable"])
def test_a_bad_disk_costs_one_message(web, many, cache, monkeypatch, caplog, disk):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full) if disk == "full" else cache.parent.write_text("not a folder")
    assert read(serve(web, many[0])) == many[1]
    assert caplog.text.count("cannot cache downloads") == 1 and not cached(cache)
