"""What a write says about how it read its input, and the dry run."""

import pytest

from shardio import ShardWarning, write_shards
from tests.sources.support import FORMS, RECORDS, attempt, conll2003, jsonl, save, token_table
from tests.sources.test_conll import TREEBANK
from tests.sources.test_large import interrupt
from tests.support import cli, files


def summary(*options, input):
    result, _ = attempt("-", *options, input=input)
    assert result.exit_code == 0 and result.stdout.startswith("Wrote") and result.stdout.count("\n") == 1
    return result.stderr.splitlines()


def test_the_format_the_columns_and_the_first_example_are_shown():
    assert summary(input=conll2003(RECORDS)) == [
        "Reading <stdin> as CoNLL, in 4 columns with spaces between",
        "  fields: token from column 1; tag from column 4",
        "  left out: column 2; column 3",
        "  first example:",
        "    token  Café  is open .",
        "    tag    B-LOC O  O    O",
    ]


def test_chosen_and_renamed_fields_are_shown():
    assert summary("--fields", "token,b", "--rename", "b=c", input='{"token": ["a"], "b": 1, "d": 2}\n')[1:3] == [
        "  fields: token; c from 'b'",
        "  left out: 'd'",
    ]
    assert "token from FORM; tag from XPOS" in summary("--rename", "xpos=tag", input=TREEBANK)[1]


def test_ranges_and_empty_nodes_are_counted_but_are_no_warning(tmp_path):
    assert summary(input=(TREEBANK + "\n") * 3)[-2:] == [
        "  left out: ranges of words, such as 1-2 (3 in all)",
        "  left out: empty nodes, such as 2.1 (3 in all)",
    ]
    assert write_shards(save(tmp_path / "a", TREEBANK), tmp_path / "out") == 1


def test_the_summary_is_short_and_printable_whatever_the_data():
    record = {"token": ["\x1b[2J", "x" * 500, *["a"] * 5000]} | {f"field{n}": "[red]\n" * 500 for n in range(300)}
    lines = summary(input=jsonl([record]))
    assert len(lines) < 20 and max(map(len, lines)) <= 80 and all(map(str.isprintable, lines))


def test_each_layout_of_a_folder_is_shown_once(tmp_path):
    for number in range(6):
        save(tmp_path / f"{number}.txt", (jsonl, conll2003)[number % 2](RECORDS))
    message = attempt(tmp_path)[0].stderr
    assert (message.count("Reading "), message.count("first example")) == (2, 1)


def test_a_resumed_write_says_all_that_the_first_would_have(tmp_path, monkeypatch):
    path = save(tmp_path / "a.csv", token_table(RECORDS) + "0,late,O\n")
    interrupt(monkeypatch, path, tmp_path / "out")
    *lines, last = cli("write", path, tmp_path / "out").stderr.splitlines()
    assert last.startswith("Resumed") and lines == cli("write", path, tmp_path / "fresh").stderr.splitlines()


@pytest.mark.parametrize(
    ("content", "notice"),
    [('{"x": 1}\n{"x": "a"}\n', "field 'x' mixes"), ('{"data": [{"a": 1}, {"a": 2}]}', "unwrap it")],
)
def test_python_callers_get_notices_as_warnings_and_no_summary(tmp_path, capfd, content, notice):
    with pytest.warns(ShardWarning, match=notice) as caught:
        write_shards(save(tmp_path / "a.json", content), tmp_path / "out")
    assert [warning.filename for warning in caught] == [__file__] and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", FORMS)
def test_a_dry_run_shows_the_same_and_writes_nothing(tmp_path, form):
    path = save(tmp_path / "data", form(RECORDS))
    dry = cli("write", path, tmp_path / "out", "--dry-run")
    assert dry.exit_code == 0 and "3 examples in the input" in dry.stdout and not (tmp_path / "out").exists()
    assert dry.stderr == cli("write", path, tmp_path / "out").stderr
    before = files(tmp_path)
    assert cli("write", path, tmp_path / "out", "--dry-run", "--overwrite").exit_code == 0
    assert files(tmp_path) == before


@pytest.mark.parametrize("form", [jsonl, token_table])
def test_a_dry_run_reads_only_the_start(tmp_path, monkeypatch, form):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 1000)
    result = cli("write", "-", tmp_path / "out", "--dry-run", input=form(RECORDS * 500) + "broken\n")
    assert result.exit_code == 0 and "at the start of the input" in result.stdout


def test_a_dry_run_shows_the_layout_before_a_fault(tmp_path):
    result = cli("write", "-", tmp_path / "out", "--dry-run", input=conll2003(RECORDS) + "lonely\n")
    assert result.exit_code == 1 and result.stderr.startswith("Reading") and "line 17: expected 4" in result.stderr
