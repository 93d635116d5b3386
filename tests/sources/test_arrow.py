"""Parquet and Arrow."""

import datetime
import decimal
import gzip
import json
import sys

import pytest

from shardio import ShardReader, write_shards
from tests.sources.support import RECORDS, converted, refusal, save

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def encoded(table, form="parquet"):
    sink = pa.BufferOutputStream()
    if form == "parquet":
        pq.write_table(table, sink, row_group_size=max(2, len(table) // 2))
    else:
        with (pa.ipc.new_file if form == "file" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table)
    return bytes(sink.getvalue())


def labelled(names):
    features = {"ner": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}}
    return pa.table({"ner": [[0, 1]]}, metadata={"huggingface": json.dumps({"info": {"features": features}})})


every_form = pytest.mark.parametrize("form", ["parquet", "file", "stream"])


@every_form
def test_tables_are_read_from_files_and_streams(tmp_path, form):
    data = encoded(pa.Table.from_pylist(RECORDS), form)
    assert converted(save(tmp_path / "data", data)) == converted("-", input=gzip.compress(data)) == RECORDS


@every_form
def test_a_cut_table_is_an_error(form):
    data = encoded(pa.Table.from_pylist(RECORDS), form)
    assert "damaged or cut short" in refusal("-", input=data[:-30])


@every_form
def test_rows_are_counted_across_parts(tmp_path, form):
    records = [{"token": [f"{number:5000}"], "tag": ["O"] * (number != 1990)} for number in range(2000)]
    path = save(tmp_path / "data", encoded(pa.Table.from_pylist(records), form))
    assert "row 1991: field 'tag' has length 0" in refusal(path, "--workers", 1)
    assert converted(path, "--skip-bad", "--workers", 2) == records[:1990] + records[1991:]


def test_column_types():
    row = {"n": None, "spans": [{"at": 1}], "day": datetime.date(2020, 1, 2), "price": decimal.Decimal("1.10")}
    table = pa.Table.from_pylist([row | {"audio": b"\0"}]).append_column("kind", pa.array(["a"]).dictionary_encode())
    assert "field 'audio' holds binary" in refusal("-", input=encoded(table))
    assert converted("-", "--fields", "n,spans,day,price,kind", input=encoded(table)) == [
        row | {"day": "2020-01-02", "price": "1.10", "kind": "a"}
    ]


@every_form
def test_label_names_follow_their_column(tmp_path, form):
    path = save(tmp_path / "data", encoded(labelled(["O", "B-PER", "unused"]), form))
    write_shards(path, tmp_path / "out", rename={"ner": "y"})
    reader = ShardReader(tmp_path / "out")
    assert list(reader) == [{"y": [0, 1]}]
    assert reader.vocab["y"].decode([0, 1, 2]) == ["O", "B-PER", "unused"]


def test_tables_that_number_their_labels_differently_are_not_joined(tmp_path):
    save(tmp_path / "1.parquet", encoded(labelled(["O", "B-PER"])))
    save(tmp_path / "2.parquet", encoded(labelled(["B-PER", "O"])))
    assert "2.parquet names the labels of 'ner'" in refusal(tmp_path)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    data = encoded(pa.Table.from_pylist(RECORDS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install '.[arrow]'" in refusal("-", input=data)


def test_given_labels_may_not_change_what_the_ints_mean(tmp_path):
    path = save(tmp_path / "data", encoded(labelled(["O", "B", "I"])))
    assert "would change their meaning" in refusal(path, "--labels", "ner=I,B,O")
    for order in ("O,B,I", "O,B,I,E", "out,begin,in"):
        assert converted(path, "--labels", f"ner={order}") == [{"ner": [0, 1]}]


def test_a_repeated_label_name_keeps_its_id(tmp_path):
    write_shards(save(tmp_path / "data", encoded(labelled(["O", "crane", "crane"]))), tmp_path / "out")
    vocab = ShardReader(tmp_path / "out").vocab["ner"]
    assert (vocab.kind, vocab.words) == ("labels", ("O", "crane", "crane (2)"))


def test_an_int_label_needs_a_name_unless_it_is_negative(tmp_path):
    def saved(ids):
        return save(tmp_path / "data", encoded(pa.table({"ner": [ids]}, labelled(["O", "B"]).schema)))

    assert "the label 2" in refusal(saved([0, 2]))
    assert converted(saved([-100, -1, 1])) == [{"ner": [-100, -1, 1]}]


@every_form
@pytest.mark.parametrize("rows", [1, 3, 300])
def test_joined_tables_are_refused(form, rows):
    first, second = (encoded(pa.table({"n": range(size)}), form) for size in (3, rows))
    assert "joined with cat" in refusal("-", input=first + second)


def test_a_stream_cut_between_batches_is_an_error():
    data = encoded(pa.table({"n": pa.array([-1, 0], pa.int32())}), "stream")  # its values look like the marker
    assert "no end marker" in refusal("-", input=data[:-8])


@every_form
def test_dates_become_strings_at_any_depth(form):
    def row(day):
        return {"days": [day, None], "event": {"on": day, "n": 1}, "events": [{"on": [day]}]}

    table = pa.Table.from_pylist([row(datetime.date(2020, 1, 2))])
    assert converted("-", input=encoded(table, form)) == [row("2020-01-02")]
