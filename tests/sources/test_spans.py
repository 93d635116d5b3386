"""Texts with character spans."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import ShardReader, ShardWarning, write_shards
from tests.sources.support import attempt, converted, jsonl, noticed, refusal, table

TEXT = "Ann left New York."
TAGGED = {"token": ["Ann", "left", "New", "York", "."], "tag": ["B-PER", "O", "B-LOC", "I-LOC", "O"]}
TRIPLES = [[9, 17, "LOC"], [0, 3, "PER"]]
VALUES = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in TRIPLES]
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in TRIPLES]


def task(*annotations):
    return {"data": {"text": TEXT}, "annotations": list(annotations)}


def annotation(values, **more):
    return {"result": [{"type": "labels", "value": value} for value in values], **more}


def tag(text, spans, **more):
    (record,) = converted("-", "--spans", "spans", input=jsonl([{"text": text, "spans": spans, **more}]))
    return list(zip(record["token"], record["tag"], strict=True))


@pytest.mark.parametrize(
    ("field", "record"),
    [
        ("label", {"data": TEXT, "label": TRIPLES}),
        (
            "entities",
            {"text": TEXT, "entities": [{"start_offset": s, "end_offset": e, "label": x} for s, e, x in TRIPLES]},
        ),
        ("ents", {"text": TEXT, "ents": OBJECTS}),
        ("label", {"text": TEXT, "label": VALUES}),
        ("annotations", task({"result": [*annotation(VALUES)["result"], {"type": "relation", "from_id": "a"}]})),
        ("annotations", task(annotation([], was_cancelled=True), annotation(VALUES))),
        ("entities", [TEXT, {"entities": TRIPLES}]),
    ],
)
def test_the_forms_of_each_tool(tmp_path, field, record):
    assert noticed("-", "--spans", field, input=jsonl([record] * 2)) == ([TAGGED] * 2, "")
    write_shards([record], tmp_path / "out", spans=field)
    assert list(ShardReader(tmp_path / "out")) == [TAGGED]


def test_spans_may_be_in_the_cells_of_a_table():
    assert converted("-", "--spans", "label", input=table([["text", "label"], [TEXT, json.dumps(VALUES)]])) == [TAGGED]


@pytest.mark.parametrize("record", [{"review": TEXT, "by": "Bo"}, {"data": {"review": TEXT, "by": "Bo"}}])
def test_the_text_may_have_any_name(record):
    content = jsonl([record | {"label": VALUES}])
    assert "--rename NAME=text" in refusal("-", "--spans", "label", input=content)
    found = converted("-", "--spans", "label", "--rename", "review=text", input=content)
    assert found == [TAGGED | {"text": TEXT, "by": "Bo"}]


def test_other_fields_stay_and_the_text_comes_on_request(tmp_path):
    record = {"id": 7, "text": TEXT, "label": TRIPLES}
    assert converted("-", "--spans", "label", input=jsonl([record])) == [TAGGED | {"id": 7}]
    write_shards([record], tmp_path / "out", spans="label", fields=["tag", "text"], rename={"tag": "ner"})
    assert list(ShardReader(tmp_path / "out")) == [{"ner": TAGGED["tag"], "text": TEXT}]


@pytest.mark.parametrize(
    ("text", "spans", "pairs"),
    [
        ("Anns cat", [[0, 3, "PER"]], "Ann B-PER s O cat O"),
        ("Ann Bo", [[0, 3, "PER"], [4, 6, "PER"]], "Ann B-PER Bo B-PER"),
        ("a  Ann\n b", [[1, 7, "PER"]], "a O Ann B-PER b O"),
        ("我在北京用iPhone。", [[2, 4, "LOC"]], "我 O 在 O 北 B-LOC 京 I-LOC 用 O iPhone O 。 O"),
        ("हिन्दी भाषा।", [[0, 6, "L"]], "हिन्दी B-L भाषा O । O"),
        ("Zoe\u0308, 서울", [[6, 8, 3]], "Zoe\u0308 O , O 서울 B-3"),
        ("😀 Ann", [[2, 5, "PER"]], "😀 O Ann B-PER"),
        ("😀 Ann", [{"start": 3, "end": 6, "text": "Ann", "labels": ["PER"]}], "😀 O Ann B-PER"),
    ],
)
def test_texts_are_split_at_words_and_at_the_edges_of_spans(text, spans, pairs):
    words = pairs.split()
    assert tag(text, spans) == list(zip(words[::2], words[1::2], strict=True))


@pytest.mark.parametrize(
    "tokens",
    [
        ["U.S.", "isn't"],
        [{"text": "U.S.", "start": 0, "end": 4, "id": 0}, {"text": "isn't", "start": 5, "end": 10, "id": 1}],
        [{"start": 0, "end": 4}, {"start": 5, "end": 10}],
    ],
)
def test_a_record_may_have_its_own_tokens(tokens):
    assert tag("U.S. isn't", [[0, 4, "GPE"]], tokens=tokens) == [("U.S.", "B-GPE"), ("isn't", "O")]
    content = jsonl([{"text": "U.S. isn't", "spans": [[5, 7, "V"]], "tokens": tokens}])
    (record,), notice = noticed("-", "--spans", "spans", input=content)
    assert record["token"] == ["U.S.", "is", "n't"] and "cut in two" in notice


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"spans": [[9, 19, "LOC"]]}, "out of range"),
        ({"spans": [[-1, 3, "PER"]]}, "out of range"),
        ({"spans": [[3, 3, "PER"]]}, "empty"),
        ({"spans": [[3, 4, "PER"]]}, "covers no token"),
        ({"spans": [[0, 3]]}, "must have a start, an end and a label"),
        ({"spans": ["positive"]}, "must have a start, an end and a label"),
        ({"spans": "positive"}, "must be a list"),
        ({"spans": [{"start": 1, "end": 4, "text": "Ann", "label": "PER"}]}, "is said to be 'Ann'"),
        ({"tokens": ["Bob"]}, "not in the text"),
        ({"text": None}, "the text must be a string"),
        ({"tag": "news"}, "already has a field 'tag'"),
    ],
)
def test_a_bad_record_is_named_and_can_be_skipped(change, fault):
    good = {"text": TEXT, "spans": TRIPLES}
    content = jsonl([good, good | change])
    message = refusal("-", "--spans", "spans", input=content)
    assert "line 2: " in message and fault in message
    assert converted("-", "--spans", "spans", "--skip-bad", input=content) == [TAGGED]


def test_of_overlapping_spans_the_longest_is_kept_and_the_rest_are_counted(tmp_path):
    plain = {"text": TEXT, "spans": TRIPLES * 2}
    nested = {"text": TEXT, "spans": [[13, 17, "X"], *TRIPLES, [4, 10, "Y"]]}
    with pytest.warns(ShardWarning, match=r"record 1: spans overlap .*\(4 in all\)"):
        write_shards([plain, nested, nested], tmp_path / "out", spans="spans")
    assert list(ShardReader(tmp_path / "out")) == [TAGGED] * 3


def test_offsets_that_cut_words_get_a_notice():
    assert "offsets are shifted" in noticed("-", "--spans", "s", input=jsonl([{"text": TEXT, "s": [[0, 2, "PER"]]}]))[1]


def test_records_that_no_annotator_accepted_are_left_out_with_a_notice():
    records = [task(), task(annotation(VALUES)), task(annotation([], was_cancelled=True)), task(annotation([]))]
    found, notice = noticed("-", "--spans", "annotations", input=jsonl(records))
    assert found == [TAGGED, TAGGED | {"tag": ["O"] * 5}] and "line 1: records are left out" in notice
    answers = [{"text": TEXT, "spans": OBJECTS, "answer": answer} for answer in ("accept", "reject", "ignore")]
    found, notice = noticed("-", "--spans", "spans", input=jsonl(answers))
    assert found == [TAGGED | {"answer": "accept"}] and "(2 in all)" in notice


def test_a_record_may_lack_the_field_but_not_all_of_them():
    content = jsonl([{"text": "Hi"}, {"text": TEXT, "spans": TRIPLES}])
    records, notice = noticed("-", "--spans", "spans", input=content)
    assert records == [{"token": ["Hi"], "tag": ["O"]}, TAGGED] and "line 1: records lack" in notice
    assert "no field 'span'; it has 'text', 'spans'" in refusal("-", "--spans", "span", input=content)


def test_the_option_is_mentioned_where_it_would_help():
    assert "--spans label" in attempt("-", input=jsonl([{"text": TEXT, "label": TRIPLES}]))[0].stderr
    assert "--spans entities" in refusal("-", input=json.dumps([[TEXT, {"entities": TRIPLES}]]))
    assert "--spans" not in refusal("-", input=json.dumps([[TEXT, {"heads": [1, 1]}]]))


@settings(max_examples=60)
@given(st.text("ab .-北\u0301\n", min_size=1, max_size=12), st.data())
def test_the_tokens_of_a_span_spell_it_and_no_character_is_lost(text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    end = data.draw(st.integers(start + 1, len(text)))
    covered = "".join(text[start:end].split())
    pairs = tag(text, [[start, end, "X"]] if covered else [])
    assert "".join(token for token, _ in pairs) == "".join(text.split())
    assert "".join(token for token, label in pairs if label != "O") == covered
