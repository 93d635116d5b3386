"""Which columns are labels, what ints that hold -100 are padded with, and the counts of named int labels."""

import pickle
import shutil

import numpy as np
import pytest

from shardio import Loader, ShardDataset, ShardError, ShardReader, ShardWarning, Vocab, head, select, write_shards
from tests.storage.forge import Forgery
from tests.storage.support import FIXTURE, pads, refusal, run, write_parts
from tests.support import files, write, write_jsonl

NAMES = {"label": ["no", "yes", "maybe"], "tag": ["O", "B", "I"]}


def chosen(*rows):
    return [{"chosen": row} for row in rows]


def test_ints_that_hold_the_ignored_label_are_padded_with_it(tmp_path):
    records = [{"chosen": [-100, 5, 6], "ids": [4, 5, 6]}, {"chosen": [7], "ids": [7]}]
    told = run("write", write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out").stderr
    assert "'chosen' holds -100" in told and "'ids' holds" not in told
    (batch,) = Loader(ShardDataset(tmp_path / "out", batch_size=2, shuffle=False, bucket=False))
    assert batch["chosen"].tolist() == [[-100, 5, 6], [7, -100, -100]] and batch["ids"][1].tolist() == [7, 0, 0]


@pytest.mark.parametrize(("other", "pad"), [([3], -100), ([-1], -100), ([-7], 0), ([-500], 0), ([0.5], 0)])
def test_the_padding_is_decided_over_all_parts(tmp_path, other, pad):
    assert pads(write_parts(tmp_path / "out", [chosen(other), chosen([1, -100]), chosen([2])])) == {"chosen": pad}


@pytest.mark.parametrize("rows", [([1], [-100]), ([-100], [1])])
def test_append_and_merge_reach_and_keep_that_padding(tmp_path, rows):
    first, second = (write(tmp_path / str(number), chosen(row)) for number, row in enumerate(rows))
    run("merge", first, second, tmp_path / "merged")
    assert pads(tmp_path / "merged") == pads(write(first, chosen(rows[1]), append=True)) == {"chosen": -100}


def test_append_and_merge_mend_the_padding_of_an_old_dataset(tmp_path):
    forgery = Forgery(write(tmp_path / "new", chosen([-100, 1])))
    old = forgery.save(tmp_path / "old", manifest=lambda manifest: manifest["columns"][0].update(pad=0))
    run("merge", old, tmp_path / "merged")
    assert pads(tmp_path / "merged") == pads(write(old, chosen([1]), append=True)) == {"chosen": -100}


def test_labels_takes_a_list_of_columns_unless_a_column_has_that_name(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"a": ["x"], "b": [1], "c": ["x"], "a,c": ["y"]}])
    run("write", source, tmp_path / "list", "--labels", "a, b")
    run("write", source, tmp_path / "repeated", "--labels", "a", "--labels", "b")
    assert pads(tmp_path / "list") == {"a": -100, "b": -100, "c": 0, "a,c": 0}
    assert files(tmp_path / "list") == files(tmp_path / "repeated")
    run("write", source, tmp_path / "name", "--labels", "a,c")
    assert pads(tmp_path / "name") == {"a": 0, "b": 0, "c": 0, "a,c": -100}
    run("merge", tmp_path / "name", tmp_path / "merged", "--labels", "a=z,x", "--labels", "a,b,c")
    assert set(pads(tmp_path / "merged").values()) == {-100} and ShardReader(tmp_path / "merged").vocab["a"]["x"] == 1
    assert "no field 'd' to" in refusal("write", source, tmp_path / "out", "--labels", "a,d")


def counts(reader):
    return {name: vocab.counts for name, vocab in reader.vocab.items()}


def test_named_int_labels_are_counted_in_a_write_an_append_and_a_merge(tmp_path):
    records = [{"label": 1, "tag": [0, 0, -100]}, {"label": None, "tag": [2]}, {"label": -1}, {"tag": []}]
    out = write(tmp_path / "out", records, labels=NAMES)
    before = ShardReader(out)
    write(out, [*records, {"label": 0, "tag": [1]}], append=True)
    assert counts(before) == {"label": (0, 1, 0), "tag": (2, 0, 1)}
    assert counts(ShardReader(out)) == {"label": (1, 2, 0), "tag": (4, 1, 2)}
    run("merge", out, write(tmp_path / "unnamed", records), tmp_path / "merged")
    for shard in (tmp_path / "merged").glob("*.shard"):  # The counts must come from the dictionaries.
        shard.unlink()
    assert counts(ShardReader(tmp_path / "merged")) == {"label": (1, 3, 0), "tag": (6, 1, 3)}


def test_an_old_dataset_has_its_int_labels_counted_on_demand(tmp_path):
    assert pickle.loads(pickle.dumps(ShardReader(FIXTURE).vocab["label"])).counts == (6, 6)
    out = shutil.copytree(FIXTURE, tmp_path / "out")
    before, outliving = ShardReader(out), ShardReader(out).vocab["label"]
    write(out, [{"label": 1}], append=True)
    assert before.vocab["label"].counts == (6, 6) and ShardReader(out).vocab["label"].counts == (6, 7)
    shutil.rmtree(out)
    with pytest.warns(ShardWarning, match="counts of zero"):
        outliving.save(tmp_path / "labels.json")


@pytest.mark.parametrize("key", [0, np.int64(0), np.array(0), [0, 1], slice(2)])
def test_looking_up_an_id_points_to_decode(key):
    with pytest.raises(ShardError, match="decode") as raised:
        Vocab(["a"])[key]
    assert isinstance(raised.value, TypeError)


def test_a_seed_without_shuffle_gets_a_warning(tmp_path):
    with pytest.warns(ShardWarning, match="without shuffle=True"):
        write_shards(chosen([1]), tmp_path / "out", seed=3, workers=1)


def test_a_subset_is_written_with_its_label_ids_and_padding(tmp_path):
    rare = {"intent": "b", "pos": ["V"], "label": 1, "chosen": [5]}
    common = {"intent": "a", "pos": ["N"], "label": 0, "chosen": [-100]}
    whole = write(tmp_path / "whole", [common, rare, common], labels={"intent": None, "pos": None, "label": ["n", "y"]})
    assert write_shards(select(whole, [1]), tmp_path / "out", rename={"pos": "upos"}, workers=1) == 1
    reader = ShardReader(tmp_path / "out")
    assert list(reader) == [{"intent": "b", "upos": ["V"], "label": 1, "chosen": [5]}]
    assert [vocab.words for vocab in reader.vocab.values()] == [("a", "b"), ("N", "V"), ("n", "y")]
    assert set(counts(reader).values()) == {(0, 1)} and set(pads(tmp_path / "out").values()) == {-100}


def test_a_subset_that_is_appended_takes_the_ids_of_the_output(tmp_path):
    source = write(tmp_path / "source", [{"tag": ["B"], "label": 0}], labels={"tag": ["B"], "label": ["no"]})
    out = write(tmp_path / "out", [{"tag": ["O"], "label": 2}], labels=NAMES)
    write_shards(head(source, 1), out, append=True, workers=1)
    assert counts(ShardReader(out)) == {"tag": (1, 1, 0), "label": (1, 0, 1)}
