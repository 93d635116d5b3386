"""A remote dataset gives what the local one does, and costs few requests and bytes."""

import json
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset, ShardReader, StorageError, TokenStream
from shardio.parallel import cancel_io
from shardio.read import fetch, files
from tests.remote.support import column_bytes, contents, fetching, serve, until
from tests.remote.web import in_sequence
from tests.support import cat, cli, python

pytestmark = pytest.mark.integration
OPTIONS = {"columns": ["token_idx", "tag"], "batch_size": 200, "window": 2000}


def epoch(path, **options):
    return contents(Loader(ShardDataset(path, **OPTIONS | options)))


def test_every_way_of_reading_works_on_s3(any_s3, many):
    folder, records = many
    url = any_s3.upload(folder)
    assert epoch(url) == epoch(folder)
    assert cat(url) == records
    assert ShardReader(url)[[11_999, 0, 5000]] == [records[11_999], records[0], records[5000]]
    assert "is OK" in cli("verify", url).stdout
    local, remote = (json.loads(cli("inspect", path, "--json", "--batch-size", 24).stdout) for path in (folder, url))
    assert remote == local | {"path": url}


def test_a_copy_opens_over_http_without_listing(web, many):
    folder, records = many
    url = serve(web, folder)
    assert cat(url + "/") == records
    assert epoch(url, batch_size=None, max_tokens=4000) == epoch(folder, batch_size=None, max_tokens=4000)
    local, remote = (TokenStream(path, batch_size=8, bptt=2000, column="token_idx") for path in (folder, url))
    assert [x.tolist() for x, _ in remote] == [x.tolist() for x, _ in local]
    assert all(request.path.startswith("/bucket/data/") and "." in request.path for request in web.log)


def test_any_fsspec_file_system_works(many, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    folder, records = many
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}", recursive=True)
    python("-m", "zipfile", "-c", tmp_path / "all.zip", folder)
    for url in (f"memory://{tmp_path.name}", f"zip://data::file://{tmp_path}/all.zip", f"file://{folder}"):
        assert ShardReader(url)[::997] == records[::997]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_make_their_own_clients(s3, many, start):
    local, remote = (ShardDataset(path, **OPTIONS) for path in (many[0], s3.upload(many[0])))
    loader = DataLoader(remote.batches(), batch_size=None, num_workers=2, multiprocessing_context=start, timeout=120)
    assert contents(loader) == contents(local.batches())
    assert contents(remote.batches()) == contents(local.batches())  # The parent's client still works.
    assert b"fsspec" not in pickle.dumps(remote) and b"s3fs" not in pickle.dumps(remote)


def test_a_fork_amid_downloads_harms_neither_side(served, web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    dataset, expected = ShardDataset(served, **OPTIONS), epoch(many[0])
    dataset.set_epoch(0)
    batches = iter(dataset.batches())
    first = next(batches)
    until(lambda: not fetching())
    web.fail(r"\.shard", 503, forever=True)  # This keeps the parent's next requests in flight.
    loader = DataLoader(dataset.batches(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120)
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, batches)
        until(lambda: any(request.fault for request in web.log))
        workers = iter(loader)
        web.heal()
        assert contents(workers) == expected
        assert contents([first, *rest.result()]) == expected


def test_workers_share_their_downloads(web, many):
    web.delay = 0.05
    dataset = ShardDataset(serve(web, many[0]), columns=["token_idx"], batch_size=200)  # All read its one window.
    loader = DataLoader(dataset.batches(), batch_size=None, num_workers=3, multiprocessing_context="fork")
    assert sum(batch.size for batch in loader) == 12_000
    assert len({(request.path, request.start) for request in web.log}) == len(web.log)
    assert web.sent(r"\.shard") <= 4 / 3 * column_bytes(many[0], ["token_idx"])


@pytest.mark.parametrize("columns", [["tag"], ["token", "tag"], ["token_idx", "tag_idx"]])
def test_ranks_fetch_little_more_than_their_columns(web, many, monkeypatch, columns):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    url = serve(web, many[0])
    ranks = [epoch(url, columns=columns, window=6000, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(id for rank in ranks for ids, _ in rank for id in ids) == list(range(12_000))
    assert web.sent(r"\.shard") <= 1.5 * column_bytes(many[0], columns)


def test_a_large_index_is_read_by_the_page(web, many, monkeypatch):
    monkeypatch.setattr(files, "SMALL_INDEX", 0)
    options = {"shuffle": False, "rank": 0, "world_size": 1, "window": 1000}
    url = serve(web, many[0])
    assert ShardReader(url)[5000] == many[1][5000]
    assert web.sent(r"\.index") < next(many[0].glob("*.index")).stat().st_size / 3
    assert epoch(url, **options) == epoch(many[0], **options)


def test_the_first_batch_takes_few_round_trips(served, web):
    web.delay = 0.3
    next(iter(ShardDataset(served, batch_size=200).batches()))
    assert in_sequence(web.log) <= 6


@pytest.mark.parametrize("read", [cat, lambda url: ShardReader(url)[::1000], lambda url: cli("verify", url)])
def test_reading_in_order_does_not_wait_for_each_block(web, many, read):
    web.delay = 0.3
    read(serve(web, many[0]))
    assert len(web.requests(r"\.shard")) <= 3 * len(list(many[0].glob("*.shard")))
    assert in_sequence(web.requests(r"\.shard")) <= 4


def test_fetching_runs_ahead_but_not_far(web, many, monkeypatch):
    monkeypatch.setattr(fetch, "_MIN_BYTES_AHEAD", 0)
    options = {"columns": ["token_idx"], "shuffle": False, "batch_size": 512, "window": 1024}
    batches = iter(ShardDataset(serve(web, many[0]), **options).batches())
    for taken, least, most in ((1, 0, 3), (2, 5, 9)):  # The bounds count blocks, of 12.
        list(islice(batches, taken))
        until(lambda: not fetching())
        assert least < 12 * web.sent(r"\.shard") / column_bytes(many[0], ["token_idx"]) < most


def test_a_closed_pass_stops_fetching(web, many, monkeypatch):
    until(lambda: not fetching())
    monkeypatch.setenv("SHARDIO_RETRIES", "1000")
    web.fail(r"\.shard", None, None, *[503] * 1000)
    options = {"columns": ["token_idx"], "shuffle": False, "batch_size": 512, "window": 1024}
    batches = iter(ShardDataset(serve(web, many[0]), **options).batches())
    list(islice(batches, 3))
    until(lambda: len(web.requests(r"\.shard")) > 2)
    del batches
    until(lambda: not fetching())
    assert len(web.requests(r"\.shard")) < 100  # Each download that went on would have made 1,000 attempts.


def test_a_cancelled_thread_stops_waiting_for_a_dead_server(web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_RETRIES", "1000")
    web.fail(r"\.shard", 503, forever=True)
    reader = ShardReader(serve(web, many[0]))
    with ThreadPoolExecutor(1) as pool:
        thread, reading = pool.submit(threading.current_thread).result(), pool.submit(list, reader)
        until(lambda: web.requests(r"\.shard"))
        cancel_io(thread)
        assert "cancelled" in str(reading.exception(60))
    until(lambda: not fetching())


def test_a_loader_closes_while_the_server_is_down(web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_RETRIES", "1000")
    web.fail(r"\.shard", None, *[503] * 1000)
    options = {"columns": ["token_idx"], "shuffle": False, "batch_size": 512, "window": 1024}
    loader = Loader(ShardDataset(serve(web, many[0]), **options), prefetch=4)
    batches = iter(loader)
    next(batches)
    until(lambda: len(web.requests(r"\.shard")) > 10)
    loader.close()
    until(lambda: not fetching())


def test_a_script_exits_quietly_while_its_downloads_are_stalled(served, web, monkeypatch):
    monkeypatch.setenv("SHARDIO_TIMEOUT", "500")
    web.fail(r"\.shard", None, *["stall"] * 1000)
    code = f"""
import time, shardio
dataset = shardio.ShardDataset({served!r}, columns=["token_idx"], shuffle=False, batch_size=512, window=1024)
batches = iter(shardio.Loader(dataset, prefetch=4))
next(batches)
time.sleep(2)
"""
    assert python("-c", code).stderr == ""
    assert any(request.fault == "stall" for request in web.log)


def test_retries_leave_the_global_random_generator_alone(web, many):
    web.fail("", 503, None, 503, None, 503)
    state = random.getstate()
    assert ShardReader(serve(web, many[0]))[0] == many[1][0]
    assert random.getstate() == state and sum(request.fault == 503 for request in web.log) == 3


def test_the_proxy_variable_is_obeyed(web, monkeypatch):
    for name, value in {"http_proxy": web.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match="no such dataset"):
        ShardReader(f"{web.url}/data")
    assert web.log[0].path == f"{web.url}/data/manifest.json"  # Only a proxy is sent the whole URL.


def test_a_blocking_file_system_does_not_read_ahead(many):
    fsspec = pytest.importorskip("fsspec")
    fetched = []

    class BufferedFile(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            data = (many[0] / self.path.rpartition("/")[2]).read_bytes()[start:end]
            fetched.append(len(data) if self.path.endswith(".shard") else 0)
            return data

    class BlockingFileSystem(fsspec.AbstractFileSystem):
        protocol = "blocking"

        def info(self, path):
            return {"name": path, "type": "file", "size": (many[0] / path.rpartition("/")[2]).stat().st_size}

        def _open(self, path, mode="rb", **options):
            return BufferedFile(self, path, mode, **options)

    fsspec.register_implementation("blocking", BlockingFileSystem, clobber=True)
    assert list(ShardReader("blocking://data", columns="tag")) == [{"tag": record["tag"]} for record in many[1]]
    assert sum(fetched) <= 4 / 3 * column_bytes(many[0], ["tag"])


def test_a_url_without_a_dataset_is_named(served, web):
    result = cli("inspect", f"{served}-typo")
    assert result.exit_code == 1 and f"{served}-typo: no such dataset" in result.stderr
    with pytest.raises(StorageError, match="nonsense://x: cannot open"):
        ShardReader("nonsense://x")


def test_local_use_imports_no_client_and_a_missing_extra_is_named(shards):
    code = f"""
import sys, shardio
list(shardio.ShardReader({str(shards)!r}))
assert not {{"fsspec", "aiohttp", "s3fs"}} & set(sys.modules)
sys.modules.update(s3fs=None, aiohttp=None)
for url in ("s3://bucket/x", "http://127.0.0.1:9/x"):
    try:
        shardio.ShardReader(url)
    except shardio.StorageError as error:
        print(error)
"""
    s3, http = python("-c", code).stdout.splitlines()
    assert 'pip install ".[s3]"' in s3 and 'pip install ".[http]"' in http
