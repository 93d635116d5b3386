"""What a write says of columns that may have been meant as labels."""

import pytest

from shardio import InputError, ShardWarning, write_shards
from tests.support import write


def test_ints_named_like_labels_and_padded_with_zero_get_one_notice(tmp_path):
    records = [{"slot_labels": [1, 0], "chosen_labels": [-100, 3]}]
    with pytest.warns(ShardWarning, match="'slot_labels' will be padded with 0.*--labels slot_labels") as caught:
        write(tmp_path / "writer", records)
        write_shards(records, tmp_path / "out", workers=1)
    assert len(caught) == 2
    write_shards(records, tmp_path / "out", append=True, workers=1)
    write_shards(records, tmp_path / "named", labels="slot_labels", workers=1)


def test_labels_that_fields_leaves_out_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"no field 'deprel' to take as labels.*--fields leaves out"):
        write_shards([{"token": ["a"], "deprel": ["root"]}], tmp_path / "out", fields="token", labels="deprel")
