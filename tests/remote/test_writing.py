"""Writing to an object store, as a user does."""

import json
import shutil

import pytest

from shardio import ShardReader, ShardWriter, StorageError, write_shards
from shardio.storage.address import Address
from tests.remote import servers
from tests.storage.support import read, refusal, run
from tests.support import files, python, sentences, write, write_jsonl

pytestmark = pytest.mark.integration
FIRST, SECOND = sentences(300), sentences(200, seed=1)
TRAIN = """
import sys
from torch.utils.data import DataLoader
from shardio import ShardDataset
dataset = ShardDataset(sys.argv[1], columns=["token_idx"], batch_size=16)
loader = DataLoader(dataset, batch_size=16, num_workers=2, multiprocessing_context="fork")
print(sorted(row[:n] for batch in loader for row, n in zip(batch["token_idx"].tolist(), batch.lengths.tolist())))
"""


def stored(s3, name="data"):
    """The files of a folder, but for the commit log."""
    inside = (each.removeprefix(f"{name}/") for each in s3.names() if each.startswith(f"{name}/"))
    return {each: s3.get(f"{name}/{each}") for each in inside if not each.startswith(".shardio-commits/")}


def download(s3, folder):
    for name in s3.names():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(s3.get(name))
    return folder / "data"


def test_write_train_overwrite_read_and_verify(any_s3, tmp_path):
    out, flags = f"{any_s3.url}/data", ["--shard-size", "10KB"]
    source = write_jsonl(tmp_path / "in.jsonl", FIRST)
    assert f"Wrote 300 examples to {out}" in run("write", source, out, *flags).stdout
    assert json.loads(python("-c", TRAIN, out).stdout) == sorted(record["token_idx"] for record in FIRST)
    assert "--overwrite" in refusal("write", write_jsonl(source, SECOND), out)
    for place in (out, tmp_path / "local"):
        run("write", source, place, "--overwrite", *flags)
    assert read(out) == SECOND and "is OK" in run("verify", out).stdout
    assert stored(any_s3) == files(tmp_path / "local")


def test_forked_workers_shuffle_append_and_merge_give_the_bytes_of_a_local_write(s3, tmp_path):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", records) for n, records in enumerate((FIRST, SECOND))]
    for root in (s3.url, tmp_path):
        run("write", *sources, f"{root}/a", "--workers", 2, "--shuffle", "--shard-size", "20KB")
        write_shards(SECOND, f"{root}/a", append=True)
        run("merge", f"{root}/a", write(tmp_path / "b", FIRST, overwrite=True), f"{root}/data")
        run("merge", f"{root}/data", f"{root}/a", f"{root}/data", "--overwrite")
    assert stored(s3, "a") == files(tmp_path / "a") and stored(s3) == files(tmp_path / "data")
    run("merge", f"{s3.url}/data", tmp_path / "down")
    assert read(tmp_path / "down") == read(tmp_path / "data")
    assert "both an input and the output" in refusal("merge", f"{s3.url}/a/", f"{s3.url}/a", "--append")


def test_a_dataset_goes_up_down_and_over_http(s3, web, tmp_path):
    out = s3.upload(write(tmp_path / "local", FIRST))
    write(out, SECOND, append=True)
    down = download(s3, web.root)
    assert read(f"{web.url}/data") == FIRST + SECOND
    s3.upload(write(down, FIRST[:5], append=True))  # now manifest.json is newer than the last commit
    assert read(out) == FIRST + SECOND + FIRST[:5]
    assert read(write(out, SECOND[:5], append=True)) == FIRST + SECOND + FIRST[:5] + SECOND[:5]
    shutil.rmtree(tmp_path / "local")
    write(out, SECOND, overwrite=True)
    assert stored(s3) == files(write(tmp_path / "local", SECOND))


def test_overwrite_deletes_only_what_shardio_wrote_and_downloads_no_shard(s3, tmp_path, monkeypatch):
    out = s3.upload(write(tmp_path / "old", FIRST, shard_size="10KB"))
    orphan = next(write(tmp_path / "other", SECOND[:99]).glob("*.shard"))
    theirs = dict.fromkeys(["README", "00007-0123456789abcdef.shard", f"sub/{orphan.name}"], b"keep")
    for name, data in {**theirs, orphan.name: orphan.read_bytes()}.items():
        s3.put(f"data/{name}", data)
    sizes, fetch = [], Address.read

    def counted(self, *args, **options):
        data = fetch(self, *args, **options)
        sizes.extend([len(data)] * (self.label.endswith(".shard") and "staging" not in self.label))
        return data

    monkeypatch.setattr(Address, "read", counted)
    write(out, SECOND, overwrite=True)
    assert stored(s3) == files(write(tmp_path / "new", SECOND)) | theirs and sizes == [4, 4]


def test_what_is_not_an_empty_folder_is_refused(s3, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", FIRST)
    assert "is not a folder" in refusal("write", source, s3.put("notes", b"keep"))
    assert "'notes'" in refusal("write", source, s3.url)
    s3.put("app/manifest.json", b'{"name": "an app"}')
    assert "not shardio's" in refusal("write", source, f"{s3.url}/app", "--overwrite")
    assert s3.names() == ["app/manifest.json", "notes"]


def test_a_bucket_that_is_not_there_is_named(moto, tmp_path):
    assert "bucket does not exist" in refusal("write", write_jsonl(tmp_path / "in.jsonl", FIRST), "s3://no-such/x")


def test_a_failed_write_leaves_what_was_there(s3, tmp_path):
    out, source = f"{s3.url}/data", write_jsonl(tmp_path / "in.jsonl", SECOND)
    (bad := tmp_path / "bad.jsonl").write_text('{"a": 1}\n{broken\n')
    assert "line 2" in refusal("write", source, bad, out) and s3.names() == []
    write(out, FIRST)
    before = s3.names()
    assert "line 2" in refusal("write", source, bad, out, "--overwrite")
    with pytest.raises(ZeroDivisionError), ShardWriter(out, append=True) as writer:
        writer.write(SECOND[0])
        raise ZeroDivisionError
    assert s3.names() == before and read(out) == FIRST


@pytest.mark.parametrize("name", ["manifest.json", ".shardio-commits/00000001.commit"])
def test_overwrite_repairs_damage(s3, name):
    write(f"{s3.url}/data", FIRST)
    whole = stored(s3)
    s3.put(f"data/{name}", b"")
    write(f"{s3.url}/data", FIRST, overwrite=True)
    assert stored(s3) == whole


def test_credentials_are_used_and_never_stored_or_shown(s3, tmp_path, monkeypatch, caplog):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "not-the-one")
    options, sent, call = {"key": servers.KEY, "secret": servers.SECRET}, [], Address.call

    def spying(self, action, work):
        result = call(self, action, work)
        sent.extend([self.read()] if action == "write" else [])
        return result

    source = s3.put("in.jsonl", write_jsonl(tmp_path / "in.jsonl", FIRST).read_bytes())
    flags = ["--storage-option", f"key={servers.KEY}", "--storage-option", f"secret={servers.SECRET}"]
    with monkeypatch.context() as patch:
        patch.setattr(Address, "call", spying)
        shown = run("write", source, f"{s3.url}/data", *flags).output
    write_shards(SECOND, f"{s3.url}/data", append=True, storage_options=options)
    assert list(ShardReader(write(f"{s3.url}/b", SECOND, storage_options=options), storage_options=options)) == SECOND
    shown += run("merge", f"{s3.url}/data", f"{s3.url}/b", "--append", *flags).output
    shown += refusal("write", tmp_path / "in.jsonl", f"{s3.url}/c", *flags[:3], f"secret={servers.SECRET}-wrong")
    everything = b"".join(sent) + (shown + caplog.text).encode()
    assert len(sent) > 10 and servers.KEY.encode() not in everything and servers.SECRET.encode() not in everything


def test_http_is_refused_as_an_output(web, tmp_path):
    url = web.url.replace("://", "://user:password@") + "/out?token=topsecret"
    for command in (["write", write_jsonl(tmp_path / "in.jsonl", FIRST)], ["merge", write(tmp_path / "a", FIRST)]):
        message = refusal(*command, url)
        assert "cannot write over HTTP" in message and "password" not in message and "topsecret" not in message
    with pytest.raises(StorageError, match="over HTTP"):
        ShardWriter(url)
    assert not web.log
