"""`export` and `shardio export`: what is written reads back the same, and what would not is refused by position."""

import json
import math
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import InputError, ShardReader, ShardWarning, StorageError, UsageError, export, head, split, write_shards
from shardio.exports import parquet
from tests.support import cat, cli, corpus, files, write

FORMATS = ["conll", "jsonl", "parquet"]
TAGGED = [
    {"token": ["#", "Ann", "Lee"], "tag": ["O", "B-PER", "I-PER"]},
    {"token": ["#tbt"], "tag": ["O"]},
    {"token": ["in", "Köln"], "tag": ["O", "B-LOC"]},
]
PREDICTED = {0: ["O", "B-PER", "O"], 1: ["O"], 2: ["O", "B-ORG"]}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tagged") / "out", TAGGED)


def read_back(file, **options):
    out = file.with_name(f"{file.name}-read")
    write_shards(file, out, workers=0, **options)
    return ShardReader(out)


def test_conll_has_the_token_the_true_tag_and_the_prediction(tagged, tmp_path):
    assert export(tagged, tmp_path / "a.conll", add={"pred": PREDICTED}) == 3
    expected = "# O O\nAnn B-PER B-PER\nLee I-PER O\n\n#tbt O O\n\nin O O\nKöln B-LOC B-ORG\n\n"
    assert (tmp_path / "a.conll").read_bytes() == expected.replace(" ", "\t").encode()


@pytest.mark.parametrize("format", FORMATS)
def test_a_subset_is_exported_with_the_predictions_of_its_stored_positions(shards, records, tmp_path, format):
    part = split(shards, 0.3, 0.7)[0]
    export(part, tmp_path / "ids.jsonl", columns="token_idx")
    positions = [record["token_idx"][0] // 1000 for record in read_back(tmp_path / "ids.jsonl")]
    predicted = {position: [f"p{position}"] * len(records[position]["tag"]) for position in reversed(positions)}
    file = tmp_path / f"a.{format}"
    assert export(part, file, columns=["token", "tag"], add={"pred": predicted}) == len(positions) == 300
    options = {"rename": {"col2": "tag", "col3": "pred"}} if format == "conll" else {}
    expected = [{"token": records[at]["token"], "tag": records[at]["tag"], "pred": predicted[at]} for at in positions]
    assert list(read_back(file, **options)) == expected


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_predictions_may_be_arrays_tensors_or_one_value_for_each_example(tagged, tmp_path, format):
    add = {
        "ids": {torch.tensor(0): torch.tensor([1, 2, 3]), np.int32(1): (np.int64(4),), 2: list(torch.tensor([5, 6]))},
        "names": {position: np.array(tags) for position, tags in PREDICTED.items()},
        "score": {0: torch.tensor(0.5), 1: np.float32(0.25), 2: 1.0},
        "intent": {0: "a", 1: np.str_("b"), 2: "c"},
        "top": {position: {"best": np.arange(5)} for position in range(3)},
    }
    export(tagged, tmp_path / f"a.{format}", columns=[], add=add)
    assert list(read_back(tmp_path / f"a.{format}")) == [
        {"ids": ids, "names": PREDICTED[at], "score": score, "intent": "abc"[at], "top": {"best": [0, 1, 2, 3, 4]}}
        for at, (ids, score) in enumerate([([1, 2, 3], 0.5), ([4], 0.25), ([5, 6], 1.0)])
    ]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        ({"pred": {0: PREDICTED[0]}}, "lacks 2 of the 3 positions: 1, 2"),
        ({"pred": PREDICTED | {3: ["O"], -1: ["O"]}}, "not among the 3 examples to export: -1, 3"),
        ({"pred": PREDICTED | {1: ["O", "O"]}}, "2 values at position 1, where 'token' has 1"),
        ({"pred": PREDICTED | {2: ["O", None]}}, "None at position 2 for token 1"),
        ({"pred": PREDICTED | {2: None}}, "None at position 2"),
        ({"pred": PREDICTED | {1: {"O"}}}, "cannot be written at position 1"),
        ({"pred": PREDICTED | {1: ["\ud800"]}}, "cannot be written at position 1"),
        ({"pred": PREDICTED | {torch.tensor(1): ["O"]}}, "position 1 twice"),
        ({"pred": PREDICTED | {"3": ["O"]}}, "key '3'"),
        ({"pred": list(PREDICTED.values())}, "dict by position"),
        (PREDICTED, "string as its name"),
        ({"tag": PREDICTED}, "name of a stored column"),
    ],
)
def test_wrong_predictions_are_refused(tagged, tmp_path, add, message):
    for format in FORMATS:
        with pytest.raises(UsageError, match=message):
            export(tagged, tmp_path / f"a.{format}", add=add)
    assert not files(tmp_path)


def test_a_position_outside_a_subset_is_refused(tagged, tmp_path):
    with pytest.raises(UsageError, match="not among the 2 examples to export: 2"):
        export(head(tagged, 2), tmp_path / "a.jsonl", add={"pred": PREDICTED})


def test_named_ints_are_names_in_conll_and_keep_their_names_in_parquet(tmp_path):
    rows = [{"ner_tags": [1, 0, -100], "words": ["a", "b", "c"], "head": [0, 1, 1]}]
    out = write(tmp_path / "out", rows, labels={"ner_tags": ["O", "B-X"]})
    with pytest.warns(ShardWarning, match=r"vocab\['ner_tags'\].decode") as caught:
        export(out, tmp_path / "a.conll", add={"pred": {0: [1, 1, 0]}})
    assert caught[0].filename == __file__
    assert (tmp_path / "a.conll").read_text() == "a\t0\tB-X\t1\nb\t1\tO\t1\nc\t1\t-100\t0\n\n"
    export(out, tmp_path / "a.parquet")
    back = read_back(tmp_path / "a.parquet")
    assert list(back) == rows and back.vocab["ner_tags"].words == ("O", "B-X")


def test_conll_tells_of_the_columns_that_it_cannot_hold(tagged, tmp_path):
    out = write(tmp_path / "out", [{"id": 7, "token": ["a"], "tag": ["O"], "target": ["b", "c"], "box": [[1, 2]]}])
    result = cli("export", out, tmp_path / "a.conll")
    assert "leaves out 'id', 'target', 'box'" in result.stderr and (tmp_path / "a.conll").read_text() == "a\tO\n\n"
    for columns, message in [("token,id", "'id' holds ints"), ("token,target", "position 0: 'target' has length 2")]:
        result = cli("export", out, tmp_path / "a.conll", "--columns", columns)
        assert result.exit_code == 1 and message in result.stderr
    with pytest.raises(InputError, match="position 0: 'intent' is 'a' in place of a value for each token"):
        export(tagged, tmp_path / "a.conll", add={"intent": dict.fromkeys(range(3), "a")})


@pytest.mark.parametrize("token", ["a b", "a\tb", "a\n", "\r", "\xa0", "\u2028", "", "\0", "-DOCSTART-", "\ufeffa"])
def test_a_token_that_conll_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, token):
    out = write(tmp_path / "out", [*TAGGED, {"token": ["a", token], "tag": ["O", "O"]}])
    (folder := tmp_path / "exports").mkdir()
    (folder / "a.conll").write_text("old")
    with pytest.raises(InputError, match="position 3: token 1 of 'token'"):
        export(out, folder / "a.conll")
    assert files(folder) == {"a.conll": b"old"}


@pytest.mark.parametrize(
    ("record", "format", "message"),
    [
        ({"token": [], "tag": []}, "conll", "no tokens"),
        ({"token": ["a"]}, "conll", "'tag' is None"),
        ({"token": ["word", "a"], "tag": ["label", "O"]}, "conll", "header"),
        ({"token": ["a"], "tag": None, "score": [math.nan]}, "jsonl", "'score' holds NaN"),
    ],
)
def test_an_example_that_a_format_cannot_hold_is_refused(tmp_path, record, format, message):
    out = write(tmp_path / "out", [record, *TAGGED])
    with pytest.raises(InputError, match=f"position 0: .*{message}"):
        export(out, tmp_path / f"a.{format}", columns=ShardReader(out).columns)
    assert os.listdir(tmp_path) == ["out"]


MARKS = ["#", "##", "#end", "#a=b", "###1", "-DOCSTART-,", "<A>", "_", "O", '"', ",", "1", "{", "中"]
TOKENS = st.sampled_from(MARKS) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=3)
SENTENCES = st.lists(st.tuples(TOKENS, st.sampled_from(["O", "B-X", "I-X", "NN", "#"])), min_size=1, max_size=4)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(SENTENCES, max_size=3))
def test_conll_reads_back_the_same_or_is_refused(tmp_path_factory, sentences):
    folder = tmp_path_factory.mktemp("conll")
    rows = TAGGED + [{"token": [token for token, _ in pairs], "tag": [tag for _, tag in pairs]} for pairs in sentences]
    try:
        export(write(folder / "out", rows), folder / "a.conll")
    except InputError as error:
        text = "".join(token for row in rows for token in row["token"])
        assert "position" in str(error) and (not text.isprintable() or " " in text or "-DOCSTART-" in text)
    else:
        assert cli("write", folder / "a.conll", folder / "back", "--workers", 0).exit_code == 0
        assert cat(folder / "back") == rows


EVERY_TYPE = {
    "token": [["a", "b c"], [], ["\n"]],
    "int": [1, None, -(2**63)],
    "float": [0.1, 2, None],
    "bool": [True, False, None],
    "text": ["a", None, ""],
    "ints": [[1], None, []],
    "floats": [[0.1, 1], [], None],
    "bools": [[True], [], None],
    "vectors": [[[1, 2]], None, []],
    "nulls": [None, None, None],
    "empty": [[], [], None],
    "ragged": [[[1], [2, 3]], [[]], [None]],
    "spans": [[{"start": 0, "type": "X"}], [], [{"type": None, "start": 2**60}]],
}


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_every_type_reads_back_the_same(tmp_path, format):
    rows = [{name: values[row] for name, values in EVERY_TYPE.items()} for row in range(3)]
    export(write(tmp_path / "out", rows), tmp_path / f"a.{format}")
    assert list(read_back(tmp_path / f"a.{format}")) == rows


@pytest.mark.parametrize("values", [[1, "a"], [{"a": 1}, {"b": 1}], [{}, {}], [0.5, 2**60], [True, 1], [[1], {"": 1}]])
def test_values_of_no_one_type_are_json_text_in_parquet(tmp_path, values):
    out = write(tmp_path / "out", [*({"meta": value} for value in values), {}])
    with pytest.warns(ShardWarning, match="'meta', so each is written as JSON text"):
        export(out, tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["meta"].to_pylist() == [*map(json.dumps, values), None]


def test_parquet_is_written_in_row_groups(shards, records, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1)
    export(shards, tmp_path / "a.parquet")
    file = pq.ParquetFile(tmp_path / "a.parquet")
    assert file.num_row_groups > 1 and file.read().to_pylist() == records


@pytest.mark.parametrize("format", FORMATS)
def test_no_examples_give_an_empty_file(tagged, tmp_path, format):
    assert export(head(tagged, 0), tmp_path / "a", format=format, add={"pred": {}}) == 0
    assert len(pq.read_table(tmp_path / "a") if format == "parquet" else (tmp_path / "a").read_bytes()) == 0


def test_the_command_writes_what_cat_prints(shards, tmp_path):
    result = cli("export", shards, tmp_path / "a.txt", "--format", "jsonl", "--columns", "tag,token")
    assert result.stdout == f"Wrote 1,000 examples to {tmp_path / 'a.txt'}\n"
    assert (tmp_path / "a.txt").read_bytes() == cli("cat", shards, "--columns", "tag,token").stdout_bytes
    assert "name the format" in cli("export", shards, tmp_path / "a.conllu").stderr
    assert cli("export", shards, "-", "--format", "jsonl").exit_code == 2


def test_only_a_file_is_replaced_and_a_link_to_it_stays(tagged, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path / "pipe", tmp_path, tmp_path / "nowhere" / "a"):
        with pytest.raises(StorageError, match="cannot write"):
            export(tagged, target, format="jsonl")
    (tmp_path / "link.jsonl").symlink_to("real")
    export(tagged, tmp_path / "link.jsonl")
    assert (tmp_path / "link.jsonl").is_symlink() and (tmp_path / "real").read_text().count("\n") == 3


def test_a_url_gets_the_whole_file_or_keeps_the_old_one(tagged, tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    url = f"memory://{tmp_path.name}/a.conll"
    export(tagged, url)
    with pytest.raises(InputError, match="position 2"):
        export(tagged, url, add={"pred": PREDICTED | {2: ["O", "a b"]}})
    export(tagged, tmp_path / "a.conll")
    assert memory.cat(url) == (tmp_path / "a.conll").read_bytes()


@pytest.mark.integration
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["wnut17-train.conll", "wnut17-dev.conll", "sec-filings-train.txt"])
def test_a_corpus_reads_back_the_same(tmp_path, name, format):
    file = tmp_path / f"a.{format}"
    for command in [("write", corpus(name), tmp_path / "out"), ("export", tmp_path / "out", file)]:
        assert cli(*command).exit_code == 0
    assert list(read_back(file)) == cat(tmp_path / "out")


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_classes_are_exported_as_their_strings(tmp_path, format):
    rows = [{"token": ["a"], "intent": intent} for intent in ("play", None, "stop")]
    export(write(tmp_path / "out", rows, labels=["intent"]), tmp_path / f"a.{format}")
    assert list(read_back(tmp_path / f"a.{format}")) == rows


def test_a_file_inside_the_source_is_refused(tmp_path):
    source = write(tmp_path / "p", TAGGED)
    before = files(source)
    (tmp_path / "link").symlink_to(source / "manifest.json")
    for file in (source / "manifest.json", f"file://{source}/new/a", tmp_path / "link"):
        with pytest.raises(UsageError, match="is inside the source"):
            export(head(source, 1), file, format="jsonl")
    assert files(source) == before and export(source, tmp_path / "p.jsonl") == 3
