"""Python objects as a source, and the options that select and rename fields."""

import numpy as np
import pytest

from shardio import InputError, ShardReader, ShardWarning, UsageError, write_shards
from tests.sources.support import RECORDS, attempt, conll, converted, jsonl, refusal, save
from tests.support import cli, files, sentences


def test_any_iterable_of_dicts_is_written_as_it_was_yielded(tmp_path):
    def reusing():
        record = {}
        for number in range(3):
            record.update(ids=np.arange(number), pair=(number, "a"))
            yield record

    assert write_shards(reusing(), tmp_path / "out") == 3
    assert list(ShardReader(tmp_path / "out")) == [{"ids": list(range(n)), "pair": [n, "a"]} for n in range(3)]


def test_paths_are_read_as_on_the_command_line(tmp_path):
    first, second = save(tmp_path / "1.conll", conll(RECORDS)), save(tmp_path / "2.jsonl", jsonl(RECORDS))
    assert write_shards(first, tmp_path / "one") == 3
    assert write_shards(iter([first, str(second)]), tmp_path / "two") == 6
    cli("write", first, second, tmp_path / "cli")
    assert files(tmp_path / "two") == files(tmp_path / "cli")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("value", [{1: "a"}, 2**64, "\ud83d", b"bytes", {"a"}, nested(300), nested(2000)], ids=type)
def test_a_bad_record_is_named_by_position_and_field(tmp_path, value):
    records = [{"a": 1}, {"a": 2, "odd": value}]
    with pytest.raises(InputError, match="record 1: field 'odd' cannot be stored"):
        write_shards(records, tmp_path / "out")
    with pytest.warns(ShardWarning, match="record 1"):
        assert write_shards(records, tmp_path / "out", skip_bad=True) == 1
    assert write_shards(records, tmp_path / "chosen", fields="a") == 2


def test_positions_are_counted_across_parts(tmp_path):
    with pytest.raises(InputError, match="record 100: a record must be"):
        write_shards([*[{"a": "x" * 100_000}] * 100, 5], tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "options"), [(RECORDS[0], {}), (5, {}), (RECORDS, {"eos": "."}), ("a", {"format": "x"})]
)
def test_bad_usage(tmp_path, source, options):
    with pytest.raises(UsageError):
        write_shards(source, tmp_path / "out", **options)


def test_fields_are_chosen_and_renamed_before_they_are_checked():
    content = jsonl([{"words": ["a"], "tags": ["too", "many"]}, {"words": ["b"], "id": 7}])
    assert converted("-", "--fields", "words,id", "--rename", "words=token", input=content) == [
        {"token": ["a"]},
        {"token": ["b"], "id": 7},
    ]
    assert converted("-", "--rename", "a=b,b=a", input='{"a":1,"b":2}') == [{"b": 1, "a": 2}]


def test_a_misspelt_or_clashing_field_is_refused():
    content = jsonl(RECORDS)
    assert "no field 'tokn'; it has 'token', 'tag'" in refusal("-", "--fields", "tokn,tag", input=content)
    assert "no field 'tokn'" in refusal("-", "--rename", "tokn=word", input=content)
    assert "line 1: field 'token' cannot be renamed" in refusal("-", "--rename", "token=tag", input=content)
    for options in (["--rename", "token"], ["--rename", "token=a,tag=a"], ["--fields", ""], ["--seed", "1"]):
        assert attempt("-", *options, input=content)[0].exit_code == 2


def test_the_seed_decides_the_shuffle(tmp_path):
    records = sentences(50)
    default, one = (converted("-", "--shuffle", *seed, input=jsonl(records)) for seed in ([], ["--seed", 1]))
    assert records != default != one
    assert sorted(one, key=lambda record: record["token_idx"]) == records
    write_shards(records, tmp_path / "out", shuffle=True, seed=0)
    assert list(ShardReader(tmp_path / "out")) == default


def test_spaces_around_names_are_trimmed():
    found = converted("-", "--fields", "a, b", "--rename", "a=c, b = d", input='{"a":1,"b":2,"e":3}')
    assert found == [{"c": 1, "d": 2}]


def test_a_bad_record_names_the_options_that_help():
    (error,) = refusal("-", input=jsonl([{"tokens": ["a"], "tags": ["news", "sport"]}])).splitlines()
    assert "--rename tags=" in error and "--skip-bad" in error


def test_a_closed_stdin_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="<stdin> is closed"):
        write_shards("-", tmp_path / "out")


@pytest.mark.parametrize("command", ["write", "merge"])
def test_the_output_cannot_be_stdout(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert cli(command, save(tmp_path / "a.jsonl", jsonl(RECORDS)), "-").exit_code == 2
    assert not (tmp_path / "-").exists()


def test_a_copy_from_a_reader_warns_if_its_tags_get_other_ids(tmp_path):
    records = [{"token": ["a", "b", "c"], "tag": ["O", "O", "B"]}]
    write_shards(records, tmp_path / "ordered", labels={"tag": ["B", "O"]})
    reader = ShardReader(tmp_path / "ordered")
    with pytest.warns(ShardWarning, match=r"they are 'O', 'B', and were 'B', 'O'.*labels=\{'tag': \[\.\.\.\]\}"):
        write_shards(reader, tmp_path / "anew")
    assert ShardReader(tmp_path / "anew").vocab["tag"].words == ("O", "B")

    # Any further warning would be an error: these copies have the source's ids, or those of the dataset they extend.
    write_shards(reader, tmp_path / "same", labels={"tag": reader.vocab["tag"].words})
    assert ShardReader(tmp_path / "same").vocab["tag"].words == ("B", "O")
    write_shards(ShardReader(tmp_path / "anew"), tmp_path / "again")
    write_shards(reader, tmp_path / "anew", append=True)
