"""Append, overwrite, and who may write where."""

import pytest

from shardio import InputError, ShardReader, ShardWriter, StorageError
from tests.storage.support import exact, read, refusal, run
from tests.support import files, notices, sentences, write, write_jsonl

FIRST, SECOND = ([{"token": [f"w{number}"], "id": number} for number in range(at, at + 100)] for at in (0, 100))


def test_a_second_write_is_refused_unless_it_appends_or_overwrites(tmp_path):
    out, source = write(tmp_path / "out", FIRST), write_jsonl(tmp_path / "in.jsonl", SECOND)
    before = files(out)
    assert "--overwrite" in refusal("write", source, out) and files(out) == before
    run("write", source, out, "--append")
    assert read(out) == FIRST + SECOND
    run("write", source, out, "--overwrite")
    assert files(out) == files(write(tmp_path / "fresh", SECOND))


def test_a_failed_append_leaves_the_old_data(tmp_path):
    out, source = write(tmp_path / "out", FIRST), write_jsonl(tmp_path / "in.jsonl", SECOND)
    before = files(out)
    source.write_text(source.read_text() + "{broken\n")
    assert "line 101" in refusal("write", source, out, "--append") and files(out) == before


def test_append_keeps_shards_and_ids(tmp_path):
    out = write(tmp_path / "out", sentences(200), shard_size="5KB")
    shards, vocabs = set(out.glob("*.shard")), dict(ShardReader(out).vocab)
    write(out, [{"token": ["new"] * 5000, "tag": ["NEW"] * 5000}], append=True)
    assert shards < set(out.glob("*.shard"))
    assert ShardReader(out).vocab["token"].words == (*vocabs["token"].words, "new")
    assert ShardReader(out).vocab["tag"].words == (*vocabs["tag"].words, "NEW")


def test_append_widens_types_and_adds_columns(tmp_path):
    old, new = [{"x": 1, "v": [1, 2], "e": []}], [{"x": 0.5, "v": [0.25], "e": ["a"], "more": [3]}]
    assert exact(read(write(write(tmp_path / "out", old), new, append=True))) == exact(old + new)


def test_append_refuses_tokens_of_another_type(tmp_path):
    out = write(tmp_path / "out", FIRST)
    with pytest.raises(InputError, match=r"'token' holds lists of strings in .*out, but lists of ints in the input"):
        write(out, [{"token": [1, 2]}], append=True)
    assert read(out) == FIRST


def test_overwrite_deletes_only_what_shardio_wrote(tmp_path):
    out = write(tmp_path / "out", FIRST)
    (out / "sub").mkdir()
    theirs = dict.fromkeys(["README", "mine.shard", "00000.index", "sub/00000-0123456789abcdef.shard"], b"keep")
    for name, data in theirs.items():
        (out / name).write_bytes(data)
    assert files(write(out, SECOND, overwrite=True)) == files(write(tmp_path / "fresh", SECOND)) | theirs


def test_a_link_in_place_of_the_staging_folder_is_not_emptied(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious" / "work").mkdir(parents=True)
    (tmp_path / "precious" / "work" / "notes").write_text("keep")
    (tmp_path / "out" / ".shardio-staging").symlink_to(tmp_path / "precious")
    run("write", write_jsonl(tmp_path / "in.jsonl", FIRST), tmp_path / "out")
    assert (tmp_path / "precious" / "work" / "notes").read_text() == "keep"


@pytest.mark.parametrize("name, flags", [("manifest.json", ["--overwrite"]), ("notes.txt", []), ("a", ["--append"])])
def test_other_peoples_folders_are_refused(tmp_path, name, flags):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"name": "an app"}')
    assert name in refusal("write", write_jsonl(tmp_path / "in.jsonl", FIRST), tmp_path / "out", *flags)
    assert list(files(tmp_path / "out")) == [name]


@pytest.mark.parametrize("pattern", ["manifest.json", "*.shard", "*.index"])
def test_overwrite_repairs_a_damaged_dataset(tmp_path, pattern):
    out = write(tmp_path / "out", FIRST)
    whole = files(out)
    next(out.glob(pattern)).write_bytes(b"")
    assert files(write(out, FIRST, overwrite=True)) == whole


def test_a_second_writer_is_refused_and_the_first_is_unharmed(tmp_path):
    with ShardWriter(tmp_path / "out") as writer:
        writer.write(FIRST[0])
        with pytest.raises(StorageError, match="another writer"):
            ShardWriter(tmp_path / "out", overwrite=True)
    assert read(tmp_path / "out") == FIRST[:1]


def test_a_running_reader_never_mixes_versions(tmp_path):
    records = iter(ShardReader(write(tmp_path / "out", FIRST, shard_size=200)))
    seen = [next(records)]
    write(tmp_path / "out", SECOND, overwrite=True)
    with pytest.raises(StorageError, match=r"replaced .* open it again"):
        seen.extend(records)
    assert seen == FIRST[: len(seen)]


@pytest.mark.parametrize(
    "values, kinds",
    [([1, "a"], "numbers with strings"), ([[1], ["a"]], "lists of numbers with lists of strings")],
)
def test_a_column_of_clashing_types_gets_one_notice(tmp_path, values, kinds):
    source = write_jsonl(tmp_path / "in.jsonl", [{"x": value} for value in values])
    (notice,) = notices(run("write", source, source, tmp_path / "out").stderr)
    assert f"field 'x' mixes {kinds}" in notice and "other JSON" in notice


def test_a_clash_with_the_dataset_appended_to_gets_a_notice(tmp_path):
    out = write(tmp_path / "out", FIRST)
    assert "field 'id' mixes" in run("write", write_jsonl(tmp_path / "a.jsonl", [{"id": "a"}]), out, "--append").stderr


def test_columns_that_are_json_by_nature_get_no_notice(tmp_path):
    records = [{"a": "x", "b": {}, "c": [{"d": 1}], "e": 1}, {"a": None, "b": {"k": 1}, "c": [], "e": 0.5}]
    sources = [write_jsonl(tmp_path / f"{number}.jsonl", [record]) for number, record in enumerate(records)]
    assert not notices(run("write", *sources, write_jsonl(tmp_path / "both.jsonl", records), tmp_path / "out").stderr)


@pytest.mark.parametrize("cut", [True, False])
def test_append_refuses_a_dataset_with_a_cut_or_missing_shard(tmp_path, cut):
    out = write(tmp_path / "out", FIRST)
    shard = next(out.glob("*.shard"))
    shard.write_bytes(shard.read_bytes()[:-1]) if cut else shard.unlink()
    before = files(out)
    assert shard.name in refusal("write", write_jsonl(tmp_path / "in.jsonl", SECOND), out, "--append")
    assert files(out) == before


def test_append_refuses_an_int_label_that_has_no_name(tmp_path):
    out = write(tmp_path / "out", [{"label": 1}], labels={"label": ["no", "yes"]})
    with pytest.raises(InputError, match="the label 5"):
        write(out, [{"label": 5}], append=True)


def test_a_folder_that_was_only_looked_at_counts_as_empty(tmp_path):
    (tmp_path / ".DS_Store").write_bytes(b"keep")
    assert read(write(tmp_path, FIRST)) == FIRST and (tmp_path / ".DS_Store").exists()


def test_overwrite_tells_its_files_from_those_that_are_named_like_them(tmp_path):
    out = write(tmp_path / "out", FIRST)
    next(out.glob("*.shard")).write_bytes(b"damaged")
    theirs = {"00007-0123456789abcdef.shard": b"keep"}
    (out / "00007-0123456789abcdef.shard").write_bytes(b"keep")
    assert files(write(out, SECOND, overwrite=True)) == files(write(tmp_path / "fresh", SECOND)) | theirs
