"""A real scheduler and two worker processes."""

import gzip
import socket
import threading
import time
from concurrent.futures import Future

import pytest

from shardio import ShardError, UsageError, write_shards
from shardio.write.options import Observer
from tests.cluster.conftest import Cluster
from tests.remote import servers
from tests.remote.test_writing import stored
from tests.storage.support import in_parts, refusal, run, write_parts
from tests.support import files, notices, sentences, write_jsonl

pytestmark = pytest.mark.integration
distributed = pytest.importorskip("distributed")
RECORDS = sentences(1200)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_jsonl(tmp_path / "a.jsonl", RECORDS).read_bytes()
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(data, 1))
    return ["a.jsonl", "b.jsonl.gz"]


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster.address, set_as_default=False) as client:
        yield client


def test_the_commands_give_the_bytes_of_a_local_write(cluster, sources, tmp_path):
    for name, flags in (("local", []), ("dask", ["--cluster", cluster.address])):
        assert not notices(run("write", *sources, f"{name}/a", "--shard-size", "30KB", *flags).stderr)
        run("write", *sources, f"{name}/a", "--append", "--shuffle", *flags)
        run("merge", f"{name}/a", f"{name}/a", f"{name}/b", *flags)
    assert files(tmp_path / "dask") == files(tmp_path / "local")


def test_from_s3_to_s3(cluster, s3, sources, tmp_path):
    """The workers' own endpoint is a wrong one, so the options must reach them."""
    urls = [s3.put(name, (tmp_path / name).read_bytes()) for name in sources]
    flags = ["--shuffle", "--shard-size", "30KB"]
    run("write", *sources, "local", *flags)
    out, endpoint = f"{s3.url}/data", f"endpoint_url={s3.endpoint}"
    assert "does not see" in refusal("write", *sources, "memory://out", "--cluster", cluster.address)
    run("write", *urls, out, *flags, "--cluster", cluster.address, "--storage-option", endpoint)
    assert stored(s3) == files(tmp_path / "local")
    secret = ["--storage-option", f"key={servers.KEY}", "--storage-option", f"secret={servers.SECRET}"]
    bad = s3.put("bad.jsonl", b'{"a": 1}\n{broken\n')
    flags = ["--overwrite", "--cluster", cluster.address, "--storage-option", endpoint, *secret]
    assert "bad.jsonl, line 2" in refusal("write", bad, out, *flags)
    assert servers.SECRET not in cluster.log.read_text()


@pytest.mark.parametrize("phase", ["parsed", "encoded"])
def test_a_worker_is_killed_part_way(cluster, client, tmp_path, phase):
    victim = cluster.workers.pop(0)

    class Killing(Observer):
        pass

    setattr(Killing, phase, lambda self, *heard: victim.kill())
    parts, options = in_parts(RECORDS, 20), {"shard_size": "3KB"}
    write_parts(tmp_path / "dask", parts, executor=client.get_executor(), observer=Killing(), **options)
    assert victim.wait() == -9 and files(tmp_path / "dask") == files(write_parts(tmp_path / "local", parts, **options))
    cluster.workers.append(cluster.add_worker())


def test_a_client_is_not_an_executor(client, tmp_path):
    with pytest.raises(UsageError, match="get_executor"):
        write_shards(RECORDS, tmp_path / "out", executor=client)


@pytest.mark.parametrize("address", ["closed", "silent", "nonsense://127.0.0.1:1", ""])
def test_a_scheduler_that_cannot_be_reached(sources, tmp_path, monkeypatch, address):
    monkeypatch.setattr("shardio.write.executors._CONNECT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = {"closed": servers.free_ports(1)[0], "silent": silent.getsockname()[1]}
        address = f"tcp://127.0.0.1:{ports[address]}" if address in ports else address
        assert f"cannot reach a Dask scheduler at {address}" in refusal("write", *sources, "out", "--cluster", address)
    assert not (tmp_path / "out").exists()


def test_a_result_that_a_lost_scheduler_never_sends_is_not_waited_for(client, tmp_path):
    executor = client.get_executor()
    executor.submit = lambda *task: threading.Timer(0.2, client.close).start() or Future()
    with pytest.raises(ShardError, match="run the same write again"):
        write_shards(RECORDS[:10], tmp_path / "out", executor=executor)


def test_a_scheduler_that_dies_ends_the_write(sources, tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.write.executors._CONNECT_SECONDS", 2)
    with Cluster(tmp_path) as empty:
        killer = threading.Thread(target=lambda: time.sleep(2) or empty.scheduler.kill())
        killer.start()
        message = refusal("write", sources[0], "out", "--cluster", empty.address)
        killer.join()
    assert "no workers yet" in message and "run the same write again" in message
