"""A dataset records its tokenizer, and ids from two tokenizers never meet in one."""

import json
from dataclasses import replace

import pytest

from shardio import InputError, ShardReader, ShardWarning, head, write_shards
from shardio.format.manifest import TokenizerRecord
from shardio.read.files import read_manifest
from shardio.storage.folder import open_folder
from shardio.write.options import Observer, WriteOptions
from shardio.write.pipeline import claim_output, write_dataset
from tests.storage import stock_reader
from tests.storage.support import Given, read, refusal, run
from tests.support import write

GPT, BERT = TokenizerRecord("gpt", "aa"), TokenizerRecord("bert", "bb")
RECORDS = [{"input_ids": [1, 2]}]


def write_ids(path, tokenizer, append=False):
    options = replace(WriteOptions.of(), tokenizer=tokenizer)
    with claim_output(path, None, append=append) as output:
        write_dataset(output, options, parts=[Given(RECORDS)], observer=Observer())
    return path


def recorded(path):
    return read_manifest(open_folder(path, None)).tokenizer


def test_the_record_is_an_optional_key_of_format_1(tmp_path):
    out = write_ids(tmp_path / "out", GPT)
    stored = json.loads((out / "manifest.json").read_bytes())
    assert (stored["version"], stored["tokenizer"]) == (1, {"name": "gpt", "digest": "aa"})
    assert list(stock_reader.read(out)) == RECORDS
    assert b"tokenizer" not in (write_ids(tmp_path / "none", None) / "manifest.json").read_bytes()


def test_append_and_merge_keep_the_record_whatever_the_tokenizer_is_called(tmp_path):
    first = write_ids(write_ids(tmp_path / "a", GPT), TokenizerRecord("./copy", "aa"), append=True)
    run("merge", first, write_ids(tmp_path / "b", GPT), tmp_path / "out")
    assert recorded(first).name == recorded(tmp_path / "out").name == "gpt"


def test_a_written_subset_keeps_the_record(tmp_path):
    write_shards(head(write_ids(tmp_path / "whole", GPT), 1), tmp_path / "out", workers=1)
    assert recorded(tmp_path / "out") == GPT


def test_different_tokenizers_are_refused_by_name(tmp_path):
    gpt, bert = write_ids(tmp_path / "a", GPT), write_ids(tmp_path / "b", BERT)
    with pytest.raises(InputError, match=r"'gpt'.*the input is 'bert'"):
        write_ids(gpt, BERT, append=True)
    for arguments in ([bert, gpt, tmp_path / "out"], [bert, gpt, "--append"]):
        message = refusal("merge", *arguments)
        assert "'gpt'" in message and "'bert'" in message
    assert read(gpt) == RECORDS and recorded(write(gpt, RECORDS, overwrite=True)) is None


def test_ids_with_no_record_are_accepted_with_a_warning(tmp_path):
    out = write_ids(tmp_path / "out", GPT)
    with pytest.warns(ShardWarning, match="the input records no tokenizer.*'gpt'"):
        write(out, RECORDS, append=True)
    assert recorded(out) == GPT and read(out) == RECORDS * 2


def test_examples_without_ids_are_not_joined_with_tokenized_ones(tmp_path):
    out, raw = write_ids(tmp_path / "out", GPT), write(tmp_path / "raw", [{"text": "a"}])
    for records in ([{"text": "a"}], [*RECORDS, {"text": "a"}]):
        with pytest.raises(InputError, match=r"the input has examples without 'input_ids'.*--tokenizer"):
            write_shards(records, out, append=True, workers=1)
    for arguments in ([raw, out, "--append"], [out, raw, "--append"], [out, raw, tmp_path / "new"]):
        assert "raw has examples without 'input_ids'" in refusal("merge", *arguments)
    assert read(out) == RECORDS


def test_a_reader_brings_the_record_of_its_ids(tmp_path):
    gpt, bert = write_ids(tmp_path / "a", GPT), write_ids(tmp_path / "b", BERT)
    with pytest.raises(InputError, match="make both with one tokenizer"):
        write_shards(ShardReader(gpt), bert, append=True, workers=1)
    write_shards(ShardReader(gpt), tmp_path / "copy", workers=1)
    assert recorded(tmp_path / "copy") == GPT


def test_a_reader_brings_the_names_of_int_labels_and_its_string_tags_are_numbered_anew(tmp_path):
    labels = {"labels": ["a", "b"], "tag": ["B", "O"]}
    source = write(tmp_path / "a", [{"labels": [1, 1, 0], "tag": list("OOB")}], labels=labels)
    with pytest.warns(ShardWarning, match="the labels of 'tag' get other ids"):
        write_shards(ShardReader(source), tmp_path / "copy", workers=1)
    vocab = ShardReader(tmp_path / "copy").vocab
    assert (vocab["labels"].words, vocab["tag"].words) == (("a", "b"), ("O", "B"))
