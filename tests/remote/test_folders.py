"""What readers and writers rely on in a remote folder, on real servers."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec import AbstractFileSystem, register_implementation
from fsspec.spec import AbstractBufferedFile

from shardio import InputError, ShardReader, StorageError
from shardio.storage.address import Address
from shardio.storage.folder import open_folder

pytestmark = pytest.mark.integration


def test_files_are_written_read_listed_and_deleted(any_s3):
    folder = pickle.loads(pickle.dumps(open_folder(f"{any_s3.url}/a[1]/")))
    assert (folder.exists(), folder.names()) == (False, [])
    folder.make()
    file = folder.create()
    file.write(b"01234")
    file.write(b"56789")
    assert folder.names() == []
    file.publish("digits")
    folder.write("empty", b"")
    folder.scratch("deep").scratch("er").write("x", b"x")
    folder.write("deeper", b"kept")
    assert folder.names() == ["deep", "deeper", "digits", "empty"]
    assert folder.is_folder() and folder.exists("deep") and not folder.exists("dig")
    assert (folder.size("digits"), folder.read("digits", 3), folder.read("empty")) == (10, b"012", b"")
    assert folder.read_ranges("digits", [(8, 5), (1, 2), (4, 0), (99_000, 4)]) == [b"89", b"12", b"", b""]
    folder.scratch("deep").remove_all()
    folder.remove("empty")
    folder.remove("empty")
    assert any_s3.names() == ["a[1]/deeper", "a[1]/digits"]


def test_one_of_many_rivals_creates_a_file(s3):
    """With the usual retries: SeaweedFS makes each rival that meets another wait longer, at worst past the timeout."""
    folder = open_folder(s3.url)
    with ThreadPoolExecutor(8) as threads:
        for name in "abcde":
            won = list(threads.map(folder.write_new, name * 8, [bytes([rival]) for rival in range(8)]))
            assert sum(won) == 1 and s3.get(name) == bytes([won.index(True)])


def test_a_write_that_is_refused_needs_no_retry(s3, monkeypatch):
    monkeypatch.setenv("SHARDIO_RETRIES", "0")
    folder = open_folder(s3.url)
    sent = []
    events = Address(s3.url).client().fs.s3.meta.events
    events.register("before-send.s3", lambda request, **_: sent.extend(request.headers))
    assert [folder.write_new("a", bytes([turn])) for turn in range(8)] == [True] + [False] * 7
    assert folder.read("a") == b"\0"
    assert "If-None-Match" in sent and "Expect" not in sent  # a refusal in place of "100 Continue" can stall the next


def test_a_mistyped_bucket_is_not_made(any_s3):
    open_folder("s3://no-such-bucket/x").make()
    assert [bucket["Name"] for bucket in any_s3.client.list_buckets()["Buckets"]] == ["bucket"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_is_read_over_http(web, ranges):
    web.ranges = ranges
    (web.root / "a b").write_bytes(b"0123456789")
    web.fail("a b", 503, "drop", None, "cut")
    folder = open_folder(f"{web.url}?signature=a%2Fb")
    assert (folder.size("a b"), folder.place("a b")) == (10, f"{web.url}/a b")
    assert folder.read_ranges("a b", [(8, 9), (2, 3), (99_000, 1)]) == [b"89", b"234", b""]
    assert {request.query for request in web.log} == {"signature=a%2Fb"}
    with pytest.raises(StorageError, match="cannot write over HTTP"):
        folder.write("x", b"")


def test_input_files_are_listed_and_a_change_is_noticed(s3):
    folder = open_folder(s3.url)
    folder.child("sub").write("a", b"0123456789")
    ((name, info),) = folder.entries(deep=True)
    assert (name, info) == ("sub/a", folder.info("sub/a"))
    assert [(name, info.is_folder) for name, info in folder.entries()] == [("sub", True)]
    with folder.open(name, info) as stream:
        assert (stream.read(2), stream.seek(7), stream.read()) == (b"01", 7, b"789")
    folder.child("sub").write("a", b"longer than before")
    with pytest.raises(InputError, match="sub/a changed while it was being read"), folder.open(name, info) as stream:
        stream.read()


@pytest.mark.parametrize("size", [10, 4 << 20, 9 << 20])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_generous_limit_asks_for_no_long_range_past_the_end(web, size, ranges):
    """A manifest is read like this. gcsfs splits a range into parts of 5 MiB or more, and fails on one past the end."""
    web.ranges = ranges
    (web.root / "a").write_bytes(data := bytes(size))
    assert open_folder(web.url).read("a", 256 << 20) == data
    assert open_folder(web.url).read("a", 5 << 20) == data[: 5 << 20]
    if ranges:
        assert max(int(request.headers["Range"].partition("-")[2]) for request in web.log) <= max(size, 4 << 20)


class BlockingStore(AbstractFileSystem):
    """A store with blocking methods and buffered files, as those of SFTP and HDFS are. It counts what it sends."""

    protocol, sent = "blocking", 0

    def info(self, path, **options):
        return {"name": path, "size": 8 << 20, "type": "file"}

    def cat_range(self, start, end):
        BlockingStore.sent += end - start
        return bytes(end - start)

    def _open(self, path, mode="rb", block_size=None, **options):
        file = AbstractBufferedFile(self, path, mode, block_size or "default", **options)
        file._fetch_range = file.cache.fetcher = self.cat_range
        return file


def test_a_blocking_store_sends_only_the_range_unless_it_is_told_to_cache(tmp_path, monkeypatch):
    register_implementation("blocking", BlockingStore, clobber=True)
    monkeypatch.setattr(BlockingStore, "sent", 0)
    assert Address("blocking://folder/a").read(100, 10) == bytes(10) and BlockingStore.sent == 10
    cached = Address("blockcache::blocking://folder/a", {"blockcache": {"cache_storage": str(tmp_path)}})
    assert cached.read(100, 10) == bytes(10)


def test_a_manifest_is_read_in_one_request_that_no_client_splits(served, web, many):
    assert len(ShardReader(served)) == len(many[1])
    (request,) = web.requests("manifest")
    assert int(request.headers["Range"].partition("-")[2]) < 5 << 20
