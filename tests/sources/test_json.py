"""JSON in every layout, and the places of its faults."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.support import RECORDS, array, attempt, converted, jsonl, pretty, refusal, save

texts = st.text('"\\[]{},\n aé', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=25)
@given(
    st.lists(st.fixed_dictionaries({"a": values, "b": texts}), min_size=1, max_size=4), st.sampled_from([None, 0, 2])
)
def test_any_records_come_back_from_any_layout(records, indent):
    assert converted("-", input=array(records, indent)) == records
    assert converted("-", input="".join(json.dumps(record, indent=indent) for record in records)) == records


@pytest.mark.parametrize("shift", range(4))
def test_an_escape_may_fall_on_the_edge_of_a_chunk(shift):
    records = [{"a": "x" * shift + '\\"},' * 100_000}, {"a": "]"}]
    assert converted("-", input=array(records, None)) == records


@pytest.mark.parametrize("empty", [[], None])
def test_types_do_not_depend_on_the_order_of_rows(empty):
    records = [{"tokens": ["a"], "ents": empty}, {"tokens": ["b"], "ents": [{"start": 0}]}]
    assert converted("-", input=jsonl(records)) == records
    assert converted("-", input=jsonl(records[::-1])) == records[::-1]


def test_a_real_conflict_names_file_line_and_field(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl([*RECORDS, {"token": "one string"}]))
    assert "a.jsonl, line 4: field 'token' is not a list" in refusal(path)


@pytest.mark.parametrize("value", ["18446744073709551616", '"\\ud83d"', "1e999"])
@pytest.mark.parametrize("layout", ['{"id":1}\n{"id":%s}\n', '[{"id":1},\n{"id":%s}]', '\n{\n"id":%s}'])
def test_what_cannot_be_stored_is_refused_with_its_place(tmp_path, layout, value):
    assert "a.json, line 2: " in refusal(save(tmp_path / "a.json", layout % value))


def test_nan_is_refused_as_a_token():
    assert "line 1: field 'token' mixes" in refusal("-", input='{"token":["a",NaN]}\n')
    assert converted("-", input='{"token":["NaN","null"]}\n') == [{"token": ["NaN", "null"]}]


@pytest.mark.parametrize("first", ['{"token": ["cut', "token: 1", "{'token': []}"])
def test_a_broken_first_line_does_not_turn_jsonl_into_text(first):
    content = f"{first}\n{jsonl(RECORDS)}"
    assert "line 1: broken JSON" in refusal("-", input=content)
    result, records = attempt("-", "--skip-bad", input=content)
    assert records == RECORDS
    assert "skipped <stdin>, line 1" in result.stderr and "Skipped 1 bad record" in result.stderr


@pytest.mark.parametrize("form", [array, pretty])
def test_a_fault_in_spread_out_json_names_its_line(form):
    content = form(RECORDS).replace('"Zoë"', "Zoë")
    line = content[: content.index("Zoë")].count("\n") + 1
    assert f"line {line}: broken JSON" in refusal("-", input=content)
    assert converted("-", "--skip-bad", input=content) == [RECORDS[0], RECORDS[2]]


def test_an_array_on_one_line_counts_records():
    assert "record 3: a record must be an object" in refusal("-", input='[{"a":1},{"a":2},3]')


def test_no_cut_of_an_array_goes_unnoticed():
    content = '[{"a":["x"]},\n {"a":[]}]'
    for size in range(1, len(content)):
        assert "broken JSON" in refusal("-", "--format", "json", input=content[:size])


@pytest.mark.parametrize(
    "content", ['[{"a":1} {"a":2}]', '[{"a":1},,{"a":2}]', '[{"a":1}]]', '[{"a":1}] x', '[{"a":1}}']
)
def test_faults_between_records_are_found(content):
    assert "broken JSON" in refusal("-", input=content)
