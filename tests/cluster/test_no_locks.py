"""A shared disk without file locks, as Lustre and NFS can be."""

import errno
import fcntl
import os
import time

import pytest

from shardio import ShardReader, ShardWarning, ShardWriter, StorageError, write_shards
from shardio.format.manifest import LOCK
from shardio.storage import lease
from tests.derived import test_processes
from tests.remote.web import Web
from tests.support import files, sentences, write

NO_LOCKS = """
import errno, fcntl
def refuse(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = refuse
"""


def refuse_locks(monkeypatch, code=errno.ENOSYS):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(lease, "BEAT", 0.05)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_write_warns_and_gives_the_same_files(tmp_path, monkeypatch, code):
    expected = files(write(tmp_path / "locked", sentences(20)))
    refuse_locks(monkeypatch, code)
    with pytest.warns(ShardWarning, match="without locks") as caught:
        write(tmp_path / "data", sentences(20))
    assert len(caught) == 1 and files(tmp_path / "data") == expected


@pytest.mark.filterwarnings("ignore:.*without locks")
def test_a_second_writer_is_refused_and_a_dead_one_is_replaced(tmp_path, monkeypatch):
    refuse_locks(monkeypatch)
    with ShardWriter(tmp_path) as first:
        first.write({"a": 1})
        with pytest.raises(StorageError, match="another writer"):
            write_shards([{"a": 2}], tmp_path, overwrite=True)
    (tmp_path / LOCK).write_bytes(b"left by a killed writer")
    monkeypatch.setattr(lease, "SILENCE", 0.1)
    write_shards([{"a": 3}], tmp_path, append=True)
    assert list(ShardReader(tmp_path)) == [{"a": 1}, {"a": 3}] and not (tmp_path / LOCK).exists()


@pytest.mark.filterwarnings("ignore:.*without locks")
@pytest.mark.parametrize("is_first_to_close", [True, False])
def test_a_writer_that_stalled_and_lost_its_lease_fails_and_harms_nothing(tmp_path, monkeypatch, is_first_to_close):
    write_shards([{"a": 0}], tmp_path)
    refuse_locks(monkeypatch)
    monkeypatch.setattr(lease, "SILENCE", 0.1)
    with monkeypatch.context() as stall:
        stall.setattr(lease, "BEAT", 1000)
        stalled = ShardWriter(tmp_path, append=True)
        stalled.write({"a": 1})
        time.sleep(0.1)  # Its thread has now begun the long wait for its first renewal.
    with ShardWriter(tmp_path, append=True) as second:
        second.write({"a": 2})
        if not is_first_to_close:
            second.close()
        with pytest.raises(StorageError, match="taken over by another writer"):
            stalled.close()
        assert (tmp_path / LOCK).exists() == is_first_to_close
    assert list(ShardReader(tmp_path)) == [{"a": 0}, {"a": 2}]


@pytest.mark.filterwarnings("ignore:.*without locks")
def test_a_writer_without_locks_never_replaces_one_that_has_them(tmp_path, monkeypatch):
    with ShardWriter(tmp_path) as first:
        first.write({"a": 1})
        refuse_locks(monkeypatch)
        monkeypatch.setattr(lease, "SILENCE", 0.1)
        with pytest.raises(StorageError, match="made on a machine that has file locks"):
            write_shards([{"a": 2}], tmp_path, overwrite=True)
    assert list(ShardReader(tmp_path)) == [{"a": 1}]


@pytest.mark.filterwarnings("ignore:.*without locks")
def test_a_writer_with_locks_is_kept_out_by_a_lease(tmp_path, monkeypatch):
    flock = fcntl.flock
    refuse_locks(monkeypatch)
    with ShardWriter(tmp_path) as first:
        first.write({"a": 1})
        monkeypatch.setattr(fcntl, "flock", flock)
        with pytest.raises(StorageError, match="another writer"):
            write_shards([{"a": 2}], tmp_path, overwrite=True)
    assert list(ShardReader(tmp_path)) == [{"a": 1}]


def test_another_failure_to_lock_is_an_error(tmp_path, monkeypatch):
    refuse_locks(monkeypatch, errno.EIO)
    with pytest.raises(StorageError, match="cannot lock"):
        write_shards([{"a": 1}], tmp_path)


@pytest.mark.integration
def test_one_of_several_ranks_derives(tmp_path, monkeypatch, capfd):
    source = write(tmp_path / "source", [{**record, "n": n} for n, record in enumerate(sentences(60))], shard_size=1000)
    script = NO_LOCKS + test_processes.RANK
    monkeypatch.setattr(test_processes, "RANK", script)
    test_processes.run_ranks(tmp_path, False, source, tmp_path / "derived")
    assert "without locks" in capfd.readouterr().err


@pytest.mark.integration
def test_downloads_are_cached_with_one_log_line(tmp_path, monkeypatch, caplog):
    pytest.importorskip("aiohttp")
    records = sentences(3000)
    write(tmp_path / "data", records)
    monkeypatch.setenv("SHARDIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    refuse_locks(monkeypatch)
    with Web(tmp_path) as web:
        assert list(ShardReader(f"{web.url}/data")) == records
        web.log.clear()
        assert list(ShardReader(f"{web.url}/data")) == records and not web.requests(r"\.shard")
    assert len(caplog.messages) == 1 and "no file locks" in caplog.text
