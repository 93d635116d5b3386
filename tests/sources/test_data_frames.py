"""pandas frames and pyarrow tables as sources."""

import numpy as np
import pytest

from shardio import InputError, ShardReader, write_shards
from tests.sources.support import RECORDS, token_rows

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")

TABLES = [pd.DataFrame, pa.Table.from_pylist, pa.RecordBatch.from_pylist]


def written(source, folder, **options):
    write_shards(source, folder / "out", **options)
    return list(ShardReader(folder / "out"))


@pytest.mark.parametrize("make", TABLES)
def test_each_row_is_an_example(tmp_path, make):
    records = [record | {"id": number} for number, record in enumerate(RECORDS * 2000)]
    assert written(make(records), tmp_path) == records


@pytest.mark.parametrize("make", TABLES)
def test_rows_of_tokens_are_joined_as_in_a_csv_file(tmp_path, make):
    rows = [dict(zip(["sentence_id", "words", "labels"], row, strict=True)) for row in token_rows(RECORDS)]
    assert written(make(rows), tmp_path) == RECORDS


@pytest.mark.parametrize("make", [list, *TABLES])
def test_group_by_names_the_sentences(tmp_path, make):
    rows = [dict(zip(["n", "word", "tag"], row, strict=True)) for row in token_rows(RECORDS)]
    assert written(make(rows), tmp_path, group_by="n") == RECORDS
    rows[5]["word"] = None
    with pytest.raises(InputError, match="the token is empty, in row 5"):
        write_shards(make(rows), tmp_path / "bad", group_by="n")


def test_the_values_of_a_frame_become_plain_ones(tmp_path):
    frame = pd.DataFrame(
        {
            "ids": [np.arange(2), None],
            "text": ["a", np.nan],
            "count": pd.array([1, None], "Int64"),
            "kind": pd.Categorical(["x", "y"]),
            "day": pd.to_datetime(["2024-03-01", None]),
            0: [0.5, np.nan],
        },
        index=pd.Index(["p", "q"], name="key"),
    )
    assert written(frame, tmp_path) == [
        {"key": "p", "ids": [0, 1], "text": "a", "count": 1, "kind": "x", "day": "2024-03-01 00:00:00", "0": 0.5},
        {"key": "q", "ids": None, "text": None, "count": None, "kind": "y", "day": None, "0": None},
    ]


def test_a_frame_may_hold_spans_and_an_unnamed_index_is_dropped(tmp_path):
    frame = pd.DataFrame({"text": ["Hi Ann"], "label": [[(3, 6, "PER")]]}, index=[7])
    assert written(frame, tmp_path, spans="label") == [{"token": ["Hi", "Ann"], "tag": ["O", "B-PER"]}]


def test_two_columns_of_one_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="two columns of one name"):
        write_shards(pd.DataFrame([[1, 2]], columns=["a", "a"]), tmp_path)
