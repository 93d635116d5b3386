"""Tags that do not match their words in number."""

import pytest

from shardio import InputError, ShardReader, ShardWarning, ShardWriter, write_shards
from tests.sources.support import converted, jsonl, noticed, refusal, save

WORDS = ["Ann", "ran", "home"]


@pytest.mark.parametrize(
    ("words", "tags", "values", "options"),
    [
        ("words", "tags", ["B-PER", "O", "O"], []),
        ("tokens", "labels", ["NNP", "VBD", "NN"], []),
        ("word", "label", ["O", "O", "O"], []),
        ("words", "ner_tags", [1, 0, 0], []),
        ("tokens", "entities", ["B-PER", "I-PER", "O"], ["--labels", "entities"]),
    ],
)
@pytest.mark.parametrize("count", [1, 20_000], ids=["small", "scanned"])
def test_a_plain_mismatch_is_a_bad_record(tmp_path, words, tags, values, options, count):
    good = {words: WORDS, tags: values, "id": "x" * 10}
    path = save(tmp_path / "a.jsonl", jsonl([*[good] * count, good | {tags: values[:2]}, good]))
    assert f"line {count + 1}: field {tags!r} has length 2, but {words!r} has length 3" in refusal(path, *options)
    assert len(converted(path, *options, "--skip-bad")) == count + 1


def test_a_writer_refuses_the_record_and_goes_on(tmp_path):
    with ShardWriter(tmp_path) as writer:
        with pytest.raises(InputError, match="record 0: field 'tags' has length 1"):
            writer.write({"words": WORDS, "tags": ["O"]})
        writer.write({"words": WORDS, "tags": ["O"] * 3})
    assert len(ShardReader(tmp_path)) == 1


@pytest.mark.parametrize(("words", "tags"), [("tokens", "labels"), ("input_ids", "labels"), ("sentence", "gloss")])
def test_lengths_that_agree_in_most_records_get_a_notice_of_the_first_other(tmp_path, words, tags):
    good = {words: [4, 5, 6], tags: [1, 0, 0]}
    records = [good, good, good | {tags: [1]}, good, good | {tags: []}, good | {tags: None}]
    found, notice = noticed("-", input=jsonl(records))
    assert found == records and f"line 3: {tags!r} and {words!r} differ in length, as they do in 2 of 5" in notice
    with pytest.warns(ShardWarning, match="record 2: "):
        write_shards(records, tmp_path / "a")
    with pytest.warns(ShardWarning, match="record 2: "), ShardWriter(tmp_path / "b") as writer:
        for record in records:
            writer.write(record)


def test_the_line_is_counted_across_parts_and_skipped_records(tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 1000)
    good = jsonl([{"tokens": WORDS, "labels": [1, 0, 0]}])
    content = good * 100 + "broken\n" + jsonl([{"tokens": WORDS, "labels": [1]}]) + good
    assert "line 102: 'labels' and 'tokens'" in noticed("-", "--skip-bad", "--workers", 1, input=content)[1]


@pytest.mark.parametrize(
    ("records", "options"),
    [
        ([{"src": WORDS, "tgt": WORDS[:size]} for size in (1, 2, 3)], []),
        ([{"input_ids": [1, 2, 3], "labels": [7] * size} for size in (1, 3, 5)], []),
        (
            [
                {"tokens": WORDS, "labels": classes}
                for classes in (["NUM"], ["NUM", "date"], ["B-movie"], [], ["a", "b", "c"])
            ],
            [],
        ),
        ([{"words": WORDS, "tags": ["news", "local"]}], []),
        ([{"tokens": WORDS, "topics": ["news"]}], ["--labels", "topics"]),
        ([{"words": WORDS, "tokens": ["An", "n", "ran", "home"], "labels": ["B-PER", "I-PER", "O", "O"]}], []),
    ],
)
def test_translations_and_lists_of_classes_are_legal(records, options):
    assert noticed("-", *options, input=jsonl(records)) == (records, "")
