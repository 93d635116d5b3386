"""Reading from servers that fail, stall, send wrong bytes, or have their data replaced."""

import json
import pickle
import traceback
from functools import partial
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from shardio import (
    CorruptError,
    Loader,
    ShardDataset,
    ShardError,
    ShardReader,
    StorageError,
    UsageError,
    Vocab,
    mix,
    split,
    write_shards,
)
from tests.remote.servers import KEY
from tests.remote.support import cached, contents, flip, serve
from tests.support import cli, sentences, write

pytestmark = pytest.mark.integration


def shard(web, number=0):
    return next(web.root.glob(f"bucket/data/{number:05}-*.shard"))


def test_a_cut_answer_and_a_503_do_not_end_the_run(served, web, many):
    web.fail(shard(web).name, "cut", 503)
    local, remote = (ShardDataset(path, batch_size=200).batches() for path in (many[0], served))
    assert contents(DataLoader(remote, batch_size=None, num_workers=2, multiprocessing_context="fork")) == contents(
        local
    )
    assert [request.fault for request in web.log if request.fault] == ["cut", 503]


@pytest.mark.parametrize("fault", ["drop", "stall", "flip", "shift", 429, 500])
def test_a_transient_fault_in_any_file_is_survived(served, web, many, monkeypatch, fault):
    monkeypatch.setenv("SHARDIO_TIMEOUT", "1")
    for pattern in (r"\.index", r"\.shard", *([r"\.dict", "manifest"] if isinstance(fault, int) else [])):
        web.fail(pattern, fault)
    assert ShardReader(served)[7] == many[1][7]
    assert sum(request.fault == fault for request in web.log) >= 2


@pytest.mark.parametrize(("fault", "tries", "why"), [(503, 3, "503"), ("stall", 3, "timed out"), (403, 1, "403")])
def test_retries_are_bounded_and_a_later_read_tries_again(served, web, many, monkeypatch, fault, tries, why):
    monkeypatch.setenv("SHARDIO_RETRIES", "2")
    monkeypatch.setenv("SHARDIO_TIMEOUT", "0.7" if fault == "stall" else "30")
    reader = ShardReader(served, columns="tag_idx")
    web.fail(r"\.shard", fault, forever=True)
    with pytest.raises(StorageError, match=rf"{served}/{shard(web).name}: cannot read: .*{why}"):
        reader[0]
    assert len(web.requests(r"\.shard")) == tries
    web.heal()
    assert reader[0] == {"tag_idx": many[1][0]["tag_idx"]}


def test_a_server_that_ignores_ranges_gives_the_right_data(served, web, many):
    web.ranges = False
    assert list(ShardReader(served, columns="tag")) == [{"tag": record["tag"]} for record in many[1]]
    whole = [request.path for request in web.requests(r"\.shard") if "Range" not in request.headers]
    assert len(whole) == len(set(whole)) == len(list(many[0].glob("*.shard")))


def test_a_whole_file_is_fetched_once_even_with_the_cache_off(served, web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    web.ranges = False
    reader = ShardReader(served)
    for _ in range(2):
        assert [reader[0], reader[-1]] == [many[1][0], many[1][-1]]
    assert sum("Range" not in request.headers for request in web.requests(r"\.shard")) == 2


def test_a_damaged_cached_copy_is_fetched_again(web, many, cache):
    url = serve(web, many[0])
    assert list(ShardReader(url)) == many[1]
    good = {path: path.read_bytes() for path in cached(cache)}
    for number, path in enumerate(good):
        flip(path, -1) if number % 2 else path.write_bytes(good[path][:-1])
    assert list(ShardReader(url)) == many[1]
    assert {path: path.read_bytes() for path in cached(cache)} == good


@pytest.mark.parametrize("rank", [0, 1])
def test_a_damaged_source_is_fetched_once_more_and_then_raised(served, web, cache, rank):
    flip(shard(web), 20)
    dataset = ShardDataset(served, batch_size=200, rank=rank, world_size=2)
    with pytest.raises(CorruptError, match=f"{served}/{shard(web).name} .*checksum"):
        list(Loader(dataset))
    assert sum(request.start == 0 for request in web.requests(shard(web).name)) == 2
    assert not any(path.read_bytes()[:30] == shard(web).read_bytes()[:30] for path in cached(cache))


def test_verify_checks_the_store_and_not_the_cache(served, web, cache):
    web.fail(r"\.shard", None, None, None, None, "flip")
    assert cli("verify", served).exit_code == 0 and not cached(cache)
    list(ShardReader(served))
    flip(shard(web), 20)
    shard(web, 1).unlink()
    result = cli("verify", served)
    assert result.exit_code == 1 and f"{shard(web).name} is damaged" in result.stderr and "is missing" in result.stderr


@pytest.mark.parametrize("ranges", [True, False])
def test_data_replaced_at_one_address_is_never_stale(web, tmp_path, ranges):
    web.ranges = ranges
    old, new = sentences(300), sentences(300, seed=1)
    url = serve(web, write(tmp_path / "old", old))
    assert list(ShardReader(url, columns="token")) == [{"token": record["token"]} for record in old]
    opened = ShardReader(url)
    serve(web, write(tmp_path / "new", new))
    assert list(ShardReader(url)) == new
    with pytest.raises(StorageError, match="was replaced"):
        list(opened)


def everything_shown(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(error.__context__)


@pytest.mark.parametrize("fault", [403, 404, "drop", "flip"])
def test_credentials_in_a_url_are_sent_and_never_shown(web, many, monkeypatch, caplog, fault):
    monkeypatch.setenv("SHARDIO_RETRIES", "0")
    plain, word = serve(web, many[0]), "HUSH"
    url = plain.replace("//", f"//me:{word}-password@") + f"?Signature={word}%2Fsigned"
    dataset = ShardDataset(url, batch_size=200, storage_options={"headers": {"X-Key": f"{word}-header"}})
    loader = Loader(dataset)
    shown = [repr(dataset), repr(ShardReader(url)), json.dumps(loader.state_dict())]
    assert {"Authorization", "X-Key"} <= set(web.log[0].headers) and web.log[0].query == f"Signature={word}%2Fsigned"
    shown += [cli(*command).output for command in (["verify", url], ["inspect", url, "--json"], ["cat", url, url])]
    web.fail(r"\.shard", fault, forever=True)
    with pytest.raises((StorageError, CorruptError), match=plain) as caught:
        list(pickle.loads(pickle.dumps(dataset)))
    shown += [everything_shown(caught.value), cli("verify", url).output, caplog.text]
    assert word not in "".join(shown)


def test_storage_options_reach_the_server_and_no_message(s3, many, monkeypatch):
    url, word = s3.upload(many[0]), "HUSH"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
    assert cli("inspect", url).exit_code == 1
    right = ["--storage-option", f"key={KEY}", "--storage-option", "secret=dummy-secret-key"]
    assert cli("inspect", url, *right, "--storage-option", "anon=false").exit_code == 0
    for options in ({"key": f"{word}-key", "secret": f"{word}-secret"}, {"endpoint_url": f"{word}://me:{word}@"}):
        with pytest.raises(StorageError, match=url) as caught:
            ShardReader(url, storage_options=options)
        assert word not in everything_shown(caught.value)
    result = cli("cat", url, "--storage-option", word)
    assert result.exit_code == 2 and word not in result.output


@pytest.mark.parametrize(("name", "value"), [("CACHE_SIZE", "big"), ("TIMEOUT", "0"), ("RETRIES", "-1")])
def test_a_wrong_setting_is_named(web, monkeypatch, name, value):
    monkeypatch.setenv(f"SHARDIO_{name}", value)
    with pytest.raises(UsageError, match=f"SHARDIO_{name} must be"):
        ShardReader(web.url)


@pytest.mark.parametrize("kind", [Path, lambda url: str(Path(url))])
def test_a_url_that_went_through_pathlib_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = kind("http://me:HUSH@127.0.0.1:9/data")
    writers = partial(write_shards, [{"a": 1}]), partial(write_shards, path="out"), Vocab(["a"]).save
    for use in (ShardReader, ShardDataset, Vocab.load, *writers):
        with pytest.raises(UsageError, match="as a str") as caught:
            use(url)
        assert "HUSH" not in everything_shown(caught.value) and not list(tmp_path.iterdir())


def test_parts_mixtures_and_wrong_arguments_show_no_credentials(web):
    url = web.url.replace("//", "//me:HUSH@") + "/data?token=HUSH-token"
    shown = [repr(split(url, 0.5, 0.5)), repr(mix([url, url]))]
    for use, value in ((ShardDataset, [url]), (ShardReader, mix([url])), (Vocab.load, url), (Vocab(["a"]).save, url)):
        with pytest.raises(ShardError) as caught:
            use(value)
        shown.append(everything_shown(caught.value))
    assert "HUSH" not in "".join(shown)


def test_a_vocabulary_is_saved_to_and_loaded_from_a_url(any_s3, tmp_path):
    vocab = Vocab(["a", "b"], fold_case=True)
    for url in (f"{any_s3.url}/words.json", f"file://{tmp_path}/words.json"):
        vocab.save(url)
        assert Vocab.load(url, storage_options={}) == vocab


def test_a_manifest_that_is_damaged_on_its_way_is_fetched_again(served, web, many):
    web.fail("manifest", "flip")
    assert len(ShardReader(served)) == len(many[1])


@pytest.mark.parametrize("name", ["a//b", "a/./b", "a/.."])
def test_a_name_that_servers_read_differently_is_not_written_to(s3, name):
    with pytest.raises(StorageError, match="servers differ"):
        write_shards([{"a": 1}], f"{s3.url}/{name}")
    assert not s3.names()
