"""Servers that ask for patience, and servers that are dead. The pauses pass on a simulated clock."""

import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from shardio import Loader, ShardDataset, ShardReader, StorageError, write_shards
from tests.remote.gateway import Gateway

pytestmark = pytest.mark.integration


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between the attempts of blocking requests, which move the clock on and take no time."""
    address, pauses = pytest.importorskip("shardio.storage.address"), []
    monkeypatch.setattr(address, "sleep_unless_cancelled", pauses.append)
    monkeypatch.setattr(address, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    return pauses


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_is_waited_out_for_minutes_with_one_log_line(served, web, many, pauses, caplog, status):
    web.fail("manifest", *[status] * 24, 500)  # Throttling leaves the retries for other faults unused.
    web.fail(r"\.shard", status)
    assert ShardReader(served)[7] == many[1][7]
    assert sum(pauses) > 90
    (message,) = caplog.messages
    assert "throttling" in message and str(status) in message


def test_the_downloads_of_an_epoch_wait_out_more_refusals_than_there_are_retries(served, web, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_RETRIES", "0")
    monkeypatch.setenv("SHARDIO_THROTTLE_WAIT", "60")
    web.fail(r"\.shard", 503, 429, 503)
    ids = [number for batch in Loader(ShardDataset(served, batch_size=200)) for number in batch.ids.tolist()]
    assert sorted(ids) == list(range(len(many[1])))


def test_a_throttled_write_goes_on(moto, monkeypatch, pauses):
    with Gateway(moto.endpoint) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        gateway.fail(r"PUT .*\.shard", *[503] * 10)
        write_shards([{"a": 1}], moto.url)
        assert list(ShardReader(moto.url)) == [{"a": 1}] and len(pauses) == 10


@pytest.mark.parametrize(("setting", "seconds"), [("", 300), ("1000", 1000)])
def test_endless_throttling_ends_in_an_error(served, web, pauses, monkeypatch, setting, seconds):
    monkeypatch.setenv("SHARDIO_THROTTLE_WAIT", setting)
    web.fail("manifest", 429, forever=True)
    with pytest.raises(StorageError, match="HTTP 429"):
        ShardReader(served)
    assert sum(pauses) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("header", "least", "most"), [("90", 90, 91), ("date", 80, 91), ("9999", 300, 300), ("?", 0, 1)]
)
def test_retry_after_is_obeyed(served, web, many, pauses, header, least, most):
    web.retry_after = formatdate(time.time() + 90, usegmt=True) if header == "date" else header
    web.fail("manifest", 503)
    assert len(ShardReader(served)) == len(many[1])
    assert least <= sum(pauses) <= most


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("is_listening", [False, True])
def test_a_dead_server_fails_quickly(pauses, monkeypatch, caplog, scheme, is_listening):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("SHARDIO_TIMEOUT", "0.05")
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if is_listening:
            dead.listen(0)  # Once its queue is full, connecting times out.
        endpoint = f"http://127.0.0.1:{dead.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(StorageError, match=("timed out.*" if is_listening else "") + "tried 8 times"):
            ShardReader("s3://bucket/data" if scheme == "s3" else endpoint)
    assert sum(pauses) < 20
    assert ["timed out" in message for message in caplog.messages] == ([True] if is_listening else [])
