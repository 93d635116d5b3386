"""Files whose lines belong together."""

import gzip
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardio import ShardReader, UsageError, write_shards
from tests.sources.support import RECORDS, attempt, converted, refusal, save
from tests.support import files

EXAMPLES = [record | {"label": label} for record, label in zip(RECORDS, ["find cafe", "greet", "7"], strict=True)]
PAIRS = [{"src": ["Good", "day"], "tgt": ["Tag"]}, {"src": ["I", "thank", "you"], "tgt": ["Danke", "sehr"]}]


def column(records, name):
    return "".join((r[name] if isinstance(r[name], str) else " ".join(r[name])) + "\n" for r in records)


def save_set(folder, records, names=None):
    names = names or list(records[0])
    return [save(folder / name, column(records, field)) for name, field in zip(names, records[0], strict=True)]


@pytest.mark.parametrize("records", [EXAMPLES, PAIRS, [{"text": ["a", "b"], "intent": "x"}] * 2])
def test_each_file_is_a_column(tmp_path, records):
    assert converted(*save_set(tmp_path, records), "--parallel", ",".join(records[0])) == records


def test_labels_are_tags_if_there_is_one_for_each_word(tmp_path):
    found = converted(*save_set(tmp_path, RECORDS), "--parallel", "words,labels")
    assert found == [{"words": record["token"], "labels": record["tag"]} for record in RECORDS]


def test_each_file_may_be_saved_in_its_own_way(tmp_path):
    words = save(tmp_path / "a.gz", gzip.compress(column(EXAMPLES, "token").encode("utf-16")))
    tags = save(tmp_path / "b", (column(EXAMPLES, "tag") + "\n\n").replace("\n", " \r\n").encode("utf-8-sig"))
    classes = column(EXAMPLES, "label").rstrip()
    assert converted(words, tags, "-", "--parallel", "token,tag,label", input=classes) == EXAMPLES


@pytest.mark.parametrize("short", [0, 1])
def test_unequal_line_counts_stop_the_write_even_when_skipping(tmp_path, short):
    paths = save_set(tmp_path, PAIRS)
    save(paths[short], "one line\n")
    message = refusal(*paths, "--parallel", "src,tgt", "--skip-bad")
    assert f"{paths[1 - short]}, line 2: {paths[short]} has ended" in message


@pytest.mark.parametrize(
    ("name", "line", "fault"), [("tag", "O O", "2 tags"), ("tag", "", "0 tags"), ("label", " ", "no class")]
)
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, name, line, fault):
    paths = save_set(tmp_path, [EXAMPLES[0], EXAMPLES[1] | {name: line}, EXAMPLES[2]])
    assert f"{name}, line 2: the line has {fault}" in refusal(*paths, "--parallel", "token,tag,label")
    assert converted(*paths, "--parallel", "token,tag,label", "--skip-bad") == EXAMPLES[::2]


def test_an_empty_translation_keeps_its_place(tmp_path):
    records = [PAIRS[0], {"src": ["Hm"], "tgt": []}, PAIRS[1]]
    assert converted(*save_set(tmp_path, records), "--parallel", "src,tgt") == records


def test_many_parts_give_the_same_bytes_on_any_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.sources.parallel_files.PART_BYTES", 300)
    paths, columns = save_set(tmp_path, EXAMPLES * 30), ["token", "tag", "label"]
    write_shards(paths, tmp_path / "a", parallel=columns, workers=2)
    with ThreadPoolExecutor(2) as executor:
        write_shards(paths, tmp_path / "b", parallel="token,tag,label", executor=executor)
    assert list(ShardReader(tmp_path / "a")) == EXAMPLES * 30 and files(tmp_path / "a") == files(tmp_path / "b")
    save(paths[1], column(EXAMPLES * 30, "tag")[:-3] + "\n")
    assert "tag, line 90: " in refusal(*paths, "--parallel", "token,tag,label", "--workers", 1)


@pytest.mark.parametrize(
    ("records", "names"),
    [
        (RECORDS, ["train.words.txt", "train.tags.txt"]),
        ([record | {"label": "greet"} for record in RECORDS], ["seq.in", "seq.out", "label"]),
        ([{"token": record["token"], "label": "greet"} for record in RECORDS], ["sentences.txt", "labels.txt"]),
        (PAIRS, ["train.source", "train.target"]),
        (PAIRS, ["news.de", "news.en"]),
    ],
)
def test_a_folder_of_parallel_files_gets_the_command_that_reads_it(tmp_path, records, names):
    save_set(tmp_path / "my data" / "train", records, names)
    paths, _, option = refusal(tmp_path).partition("give ")[2].partition(" as the sources, with ")
    assert converted(*shlex.split(paths), *option.split()) == records
    assert len(converted(tmp_path, "--format", "text")) == len(records) * len(names)


def test_words_and_tags_that_are_named_one_by_one_ask_too(tmp_path):
    assert "--parallel token,tag" in refusal(*save_set(tmp_path, RECORDS))
    assert len(converted(*save_set(tmp_path, PAIRS, ["a.de", "a.en"]))) == 4


@pytest.mark.parametrize("names", [["part.aa", "part.ab"], ["en", "en.txt"]])
def test_texts_of_equally_many_lines_are_not_a_set(tmp_path, names):
    save_set(tmp_path, PAIRS, names)
    assert len(converted(tmp_path)) == 4


def test_the_splits_of_a_conll_corpus_are_not_a_set(tmp_path):
    save(tmp_path / "ner_a.txt", "a O\nb O\nc B-X\n"), save(tmp_path / "ner_b.txt", "a O\na O\na O\n")
    assert len(converted(tmp_path)) == 2


def test_tags_that_are_shifted_by_a_line_are_neither_text_nor_classes(tmp_path):
    paths = save_set(tmp_path, RECORDS[:2], ["seq.in", "seq.out"])
    save(paths[1], column(RECORDS[1:2], "tag"))
    assert "--parallel token,tag" in refusal(tmp_path)
    save(paths[1], column(RECORDS[1::-1], "tag"))
    assert "seq.out, line 1: the line has 3 tags" in refusal(*paths, "--parallel", "token,label")


def test_bad_usage(tmp_path):
    paths = save_set(tmp_path, PAIRS)
    for options in (["src"], ["src,src"], ["a,b,c"], ["src,tgt", "--format", "csv"]):
        assert attempt(*paths, "--parallel", *options)[0].exit_code == 2
    assert "is not a file" in refusal(tmp_path, paths[0], "--parallel", "src,tgt")
    with pytest.raises(UsageError, match="are for files"):
        write_shards(PAIRS, tmp_path / "out", parallel="src,tgt")
