"""Narrow roles, proxies and private endpoints."""

import json
import socket

import pytest

from shardio import ShardReader, StorageError, derive, write_shards
from tests.remote.gateway import Gateway
from tests.remote.support import serve
from tests.support import sentences

pytestmark = pytest.mark.integration


def outside(prefix):
    """The policy of a role that may use and list only `prefix/*`."""
    return lambda method, key, listed: not (key if listed is None else listed).startswith(f"{prefix}/")


@pytest.mark.parametrize("hides_missing", [False, True])
def test_a_role_limited_to_the_datasets_prefix_writes_and_reads(moto, monkeypatch, hides_missing):
    records = sentences(30)
    with Gateway(moto.endpoint, outside(moto.prefix), hides_missing) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        with pytest.raises(StorageError, match="no such dataset"):
            ShardReader(moto.url)
        write_shards(records[:5], moto.url)
        write_shards(records[5:20], moto.url, overwrite=True)
        write_shards(records[20:], moto.url, append=True)
        assert list(ShardReader(moto.url)) == records[5:]
        with pytest.raises(StorageError, match="403"):
            write_shards(records, f"{moto.url}-other")


def test_a_role_limited_to_a_prefix_reads_folders_and_derives(moto, monkeypatch, tmp_path):
    records = sentences(2)
    for number, record in enumerate(records):
        moto.put(f"{number}.jsonl", json.dumps(record).encode())
    with Gateway(moto.endpoint, outside(moto.prefix), hides_missing=True) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        for source in (moto.url, f"{moto.url}/", f"{moto.url}/*.jsonl"):
            write_shards(source, tmp_path / "out", overwrite=True, workers=1)
            assert list(ShardReader(tmp_path / "out")) == records
        result = derive(tmp_path / "out", lambda record: {"a": 1}, version=1, workers=1, cache_dir=moto.url)
        assert list(ShardReader(result)) == [{"a": 1}] * 2


def test_a_file_that_is_listed_but_forbidden_is_not_called_missing(moto, many, monkeypatch, tmp_path):
    url, source = moto.upload(many[0]), moto.put("a.jsonl", b'{"a": 1}')
    with Gateway(moto.endpoint, lambda method, key, listed: listed is None) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        for use in (lambda: ShardReader(url), lambda: write_shards(source, tmp_path / "out")):
            with pytest.raises(StorageError, match="403"):
                use()


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_every_request_goes_through_the_proxy_unless_it_is_exempt(served, web, many, monkeypatch, variable):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    monkeypatch.delenv("http_proxy", raising=False)
    with Gateway(web.url) as proxy:
        monkeypatch.setenv(variable, proxy.url)
        assert ShardReader(served)[7] == many[1][7] and not proxy.targets
        web.log.clear()
        monkeypatch.delenv("no_proxy")
        monkeypatch.delenv("NO_PROXY")
        assert ShardReader(served)[7] == many[1][7]
        assert len(proxy.targets) == len(web.log) > 0 and all(url.startswith(web.url) for url in proxy.targets)


@pytest.fixture
def nothing_exempt(monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    monkeypatch.setenv("SHARDIO_RETRIES", "0")
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_proxy_gets_its_login_and_netrc_is_not_sent(web, many, nothing_exempt, monkeypatch, tmp_path, scheme):
    serve(web, many[0])
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Gateway(web.url) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", f"{scheme}Me:secret@"))
        assert ShardReader(f"{web.url}/bucket/data")[7] == many[1][7]
    logins = {(seen.headers["Proxy-Authorization"], seen.headers.get("Authorization")) for seen in web.log}
    assert logins == {("Basic TWU6c2VjcmV0", None)}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_proxy_is_named_without_its_password(web, nothing_exempt, monkeypatch, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(f"{scheme}_proxy", f"Me:secret@127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StorageError, match="the proxy cannot be reached") as raised:
            ShardReader(web.url.replace("http", scheme))
    assert "secret" not in str(raised.value)


def test_s3_options_may_stand_under_their_scheme(moto, many, monkeypatch):
    url = moto.upload(many[0])
    with Gateway(moto.endpoint) as gateway:
        assert len(ShardReader(url, storage_options={"s3": {"endpoint_url": gateway.url}})) == len(many[1])
        assert gateway.targets


def test_s3_is_read_at_its_endpoint_with_requests_that_are_signed_for_its_region(web, many, monkeypatch):
    pytest.importorskip("s3fs")
    serve(web, many[0])
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    assert ShardReader("s3://bucket/data")[7] == many[1][7] and web.requests(r"\.shard")
    assert all("/af-south-1/s3/" in request.headers["Authorization"] for request in web.log)
