"""Merging datasets, and how their columns and dictionaries are unified."""

import json

import numpy as np
import pytest

from shardio import ShardReader
from shardio.write import recode
from tests.storage.support import read, refusal, run, write_parts
from tests.support import cli, files, sentences, write


def tagged(*tags):
    return [{"token": [tag.lower() for tag in tags], "tag": list(tags)}]


@pytest.fixture
def merged(tmp_path):
    """Merge datasets given as (records, labels), and return the output's reader."""

    def merge(*inputs, flags=(), command=run):
        paths = [write(tmp_path / f"in{n}", records, labels=labels) for n, (records, labels) in enumerate(inputs)]
        result = command("merge", *paths, tmp_path / "out", *flags)
        if command is refusal:
            assert not (tmp_path / "out").exists()
            return result
        assert read(tmp_path / "out") == [record for records, _ in inputs for record in records]
        run("verify", tmp_path / "out")
        return ShardReader(tmp_path / "out")

    return merge


def test_merging_gives_the_bytes_of_one_write(tmp_path, merged):
    parts = [sentences(300), [*tagged("X", "NOUN"), *sentences(50, seed=1)]]
    merged(*((part, ()) for part in parts))
    assert files(tmp_path / "out") == files(write_parts(tmp_path / "whole", parts))


def test_vocabularies_are_joined_by_total_frequency(merged):
    vocab = merged((tagged("A", "A", "B"), ()), (tagged("C", "B", "B", "<UNK>"), ())).vocab
    assert (vocab["token"].words, vocab["token"].counts) == (("<pad>", "<unk>", "b", "a", "c"), (0, 1, 3, 2, 1))
    assert vocab["tag"].words == ("B", "A", "<UNK>", "C")


def test_an_order_that_any_input_sets_is_kept(tmp_path, merged):
    reader = merged((tagged("I", "I", "X"), ()), (tagged("I", "O"), {"tag": ["O", "B", "I"]}))
    assert reader.vocab["tag"].words == ("O", "B", "I", "X")
    run("merge", write(tmp_path / "more", tagged(*"XXXXX")), tmp_path / "out", tmp_path / "again")
    assert ShardReader(tmp_path / "again").vocab["tag"].words == ("O", "B", "I", "X")


def test_an_order_that_the_inputs_share_is_kept(tmp_path):
    grown = write(write(tmp_path / "a", tagged("A")), tagged(*"BBBBB"), append=True)
    run("merge", grown, write(tmp_path / "b", tagged(*"AAB")), tmp_path / "out")
    assert ShardReader(tmp_path / "out").vocab["tag"].words == ("A", "B")


def test_orders_that_clash_need_a_choice(tmp_path, merged):
    message = merged((tagged("A"), {"tag": ["A", "B"]}), (tagged("B"), {"tag": ["B", "A"]}), command=refusal)
    assert "in0" in message and "in1" in message and "--labels tag=" in message
    run("merge", tmp_path / "in0", tmp_path / "in1", tmp_path / "out", "--labels", "tag=B,A")
    assert ShardReader(tmp_path / "out").vocab["tag"].words == ("B", "A")


def test_a_column_that_is_labels_in_one_input_gains_no_special_words(merged):
    assert merged(([{"pos": ["N"]}], ()), ([{"pos": ["V", "V"]}], "pos")).vocab["pos"].words == ("V", "N")


def test_names_of_int_labels_are_kept(merged):
    inputs = [([{"label": 0}], ()), ([{"label": 1}], {"label": ["no", "yes"]})]
    reader = merged(*inputs, ([{"label": 2}], {"label": ["no", "yes", "maybe"]}))
    assert reader.vocab["label"].words == ("no", "yes", "maybe")


@pytest.mark.parametrize(
    "other", [([{"label": 0}], {"label": ["yes", "no"]}), ([{"label": "no"}], ()), ([{"label": 0.5}], ())]
)
def test_names_of_int_labels_are_never_dropped_or_changed(merged, other):
    assert "'label'" in merged(([{"label": 1}], {"label": ["no", "yes"]}), other, command=refusal)


@pytest.mark.parametrize("name", ["token", "tag", "ner_tags"])
@pytest.mark.parametrize("value", [[1], "a"])
def test_tokens_and_tags_of_different_types_are_refused(merged, name, value):
    message = merged(([{name: ["a"]}], ()), ([{name: value}], ()), command=refusal)
    assert repr(name) in message and "in0" in message and "in1" in message


def test_inputs_may_have_different_columns_or_be_empty(merged):
    assert merged(([{"a": [1]}], ()), ([], ()), ([{"b": ["x"]}, {}], ())).columns == ["a", "b"]


@pytest.mark.parametrize("size", [300, 4000])
def test_blocks_are_cut_to_a_smaller_shard_size(tmp_path, merged, size):
    merged((sentences(400), ()), flags=["--shard-size", size])
    shards = cli("inspect", tmp_path / "out", "--json").stdout
    assert all(s["bytes"] <= size or s["examples"] == 1 for s in json.loads(shards)["shards"])


def test_append_and_overwrite(tmp_path):
    a, b, out = (write(tmp_path / name, tagged(*name.upper())) for name in ("aa", "bbb", "o"))
    assert "--overwrite" in refusal("merge", a, b, out)
    assert cli("merge", a, out, "--append", "--overwrite").exit_code == 2
    run("merge", a, b, out, "--append")
    assert read(out) == tagged("O") + read(a) + read(b)
    assert ShardReader(out).vocab["tag"].words == ("O", "B", "A")
    run("merge", b, out, "--overwrite")
    assert files(out) == files(b)


def test_the_output_as_an_input(tmp_path):
    a, b = write(tmp_path / "a", tagged("A")), write(tmp_path / "b", tagged("B"))
    (tmp_path / "link").symlink_to(a)
    for flags in ([], ["--append"]):
        assert "both an input and the output" in refusal("merge", tmp_path / "link", b, a, *flags)
    run("merge", b, a, a, "--overwrite")
    assert read(a) == tagged("B") + tagged("A")


def test_an_input_in_the_staging_folder_is_refused(tmp_path):
    staged = write(tmp_path / "out" / ".shardio-staging" / "00000", tagged("A"))
    assert "staging folder" in refusal("merge", staged, tmp_path / "out") and read(staged) == tagged("A")


def test_a_damaged_or_missing_input_is_named_and_nothing_is_committed(tmp_path):
    a = write(tmp_path / "a", [{"id": number} for number in range(100)])
    assert "nowhere: no such dataset" in refusal("merge", a, tmp_path / "nowhere", tmp_path / "out")
    (shard,) = a.glob("*.shard")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert shard.name in refusal("merge", a, tmp_path / "out") and not (tmp_path / "out").exists()


def test_words_whose_hashes_are_equal_get_the_same_ids_as_otherwise(tmp_path, monkeypatch):
    first = write(tmp_path / "a", [{"token": ["<pad>", "a", "<unk>", "b", "b"], "tag": list("XYXYZ")}])
    second = write(tmp_path / "b", tagged("Z", "Z", "A"))
    run("merge", first, second, tmp_path / "distinct")
    monkeypatch.setattr(recode, "hashes", lambda words: np.array([len(word) for word in words]))
    run("merge", first, second, tmp_path / "equal")
    assert files(tmp_path / "equal") == files(tmp_path / "distinct") != {}
