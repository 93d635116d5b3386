"""Format 1 stays readable, and stays what docs/format.md says. The fixture must never be written again."""

import json
import shutil

from shardio import ShardReader, Vocab
from shardio.format.manifest import Manifest
from shardio.write.options import WriteOptions
from tests.storage import stock_reader
from tests.storage.support import FIXTURE, exact, read, run
from tests.support import write

RECORDS = list(map(json.loads, (FIXTURE.parent / "records.jsonl").read_bytes().splitlines()))


def test_the_fixture_has_every_column_type():
    columns = json.loads((FIXTURE / "manifest.json").read_bytes())["columns"]
    numbers = {item + shape for item in ("int", "float", "bool") for shape in ("", "[]")}
    others = {"int[][2]", "float[][3]", "bool[][2]", "code[]", "str[]", "json", "none", "none[]"}
    assert {column["type"] for column in columns} == numbers | others


def test_shardio_reads_the_fixture():
    assert exact(read(FIXTURE)) == exact(RECORDS)
    vocab = ShardReader(FIXTURE).vocab
    assert vocab["label"].words == ("no", "yes") and vocab["token"].words[:3] == ("<pad>", "<unk>", "the")
    assert "is OK" in run("verify", FIXTURE).stdout


def test_stock_libraries_read_the_fixture():
    assert exact(stock_reader.read(FIXTURE)) == exact(RECORDS)


def test_stock_libraries_read_what_is_written_today(shards, records):
    assert list(stock_reader.read(shards)) == records


def test_a_manifest_is_encoded_with_the_keys_of_the_fixture():
    stored = (FIXTURE / "manifest.json").read_bytes()
    assert Manifest.decode(stored, "the fixture").encode() == stored


def test_a_vocabulary_is_saved_as_it_always_was(tmp_path):
    Vocab(["a"], counts=[3]).save(tmp_path / "vocab.json")
    assert (tmp_path / "vocab.json").read_text() == (
        '{"format":"shardio-vocab","version":1,"kind":"words","words":["<pad>","<unk>","a"],"counts":[0,0,3],'
        '"fold_case":false}\n'
    )


def test_the_options_in_the_id_of_an_interrupted_write_keep_their_spelling():
    assert ascii(WriteOptions.of("1KB", {"tag": ["\xe9"]})) == (
        "Options(shard_size=1000, labels={'tag': ('\\xe9',)}, skip_bad=False, pads={}, inherited={})"
    )


def test_the_fixture_can_be_appended_to(tmp_path):
    out = write(shutil.copytree(FIXTURE, tmp_path / "out"), RECORDS, append=True)
    assert exact(read(out)) == exact(RECORDS * 2)
