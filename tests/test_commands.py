"""The command line: `write` and `cat` on JSONL, messages, exit statuses, pipes and terminals."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import cat, cli, files, notices, python, sentences, write, write_jsonl

GOOD = '{"token": ["a"], "tag": ["X"]}\n'


def test_cat_equals_the_input_from_files_or_stdin(tmp_path, records):
    first, second = write_jsonl(tmp_path / "a.jsonl", records[:600]), write_jsonl(tmp_path / "b.jsonl", records[600:])
    assert cli("write", first, second, tmp_path / "files", "--shard-size", "10KB").exit_code == 0
    assert (
        cli("write", first, "-", tmp_path / "stdin", "--shard-size", "10KB", input=second.read_bytes()).exit_code == 0
    )
    assert cat(tmp_path / "files") == cat(tmp_path / "stdin") == records
    sizes = [shard.stat().st_size for shard in (tmp_path / "files").glob("*.shard")]
    assert len(sizes) > 4 and max(sizes) <= 10_000


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A file with enough lines to be cut into three parts."""
    path = write_jsonl(tmp_path_factory.mktemp("large") / "in.jsonl", sentences(6000))
    path.write_bytes(path.read_bytes() * 7)
    return path


def test_the_bytes_do_not_depend_on_the_workers(large, tmp_path):
    for workers in (1, 3):
        assert cli("write", large, tmp_path / str(workers), "--workers", workers).exit_code == 0
    assert files(tmp_path / "1") == files(tmp_path / "3")
    assert cat(tmp_path / "3") == sentences(6000) * 7


@pytest.mark.parametrize("last", ['{"token": ["a"', '{"token": [1]}'])
def test_a_fault_far_into_a_file_gets_its_true_line(large, tmp_path, last):
    source = tmp_path / "in.jsonl"
    source.write_bytes(b"\n" + large.read_bytes() + last.encode())
    result = cli("write", source, tmp_path / "out", "--workers", 2)
    assert result.exit_code == 1 and "in.jsonl, line 42002: " in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"token": ["a", "b"', ["broken JSON"]),
        ('{"token": ["a", "b"], "tag": ["X"]}', ["'tag' has length 1", "'token' has length 2"]),
        ('{"token": ["a"], "ner_tags": []}', ["'ner_tags' has length 0"]),
        ('{"token": [1], "tag": ["X"]}', ["'token' is a list of numbers", "line 1"]),
        ('{"token": ["a", null], "tag": ["X", "Y"]}', ["'token'", "null"]),
        ('{"token": ["a"], "id": 18446744073709551616}', ["'id'", "64"]),
        ("[1, 2]", ["must be an object"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, line, words):
    (tmp_path / "in.jsonl").write_text(GOOD * 2 + line + "\n" + GOOD)
    result = cli("write", tmp_path / "in.jsonl", tmp_path / "out")
    assert result.exit_code == 1 and result.stdout == "" and result.stderr.count("\n") == 1
    assert all(word in result.stderr for word in ["in.jsonl, line 3", *words])
    assert not (tmp_path / "out").exists()


def test_existing_data_is_replaced_only_on_request(tmp_path):
    out = tmp_path / "out"
    assert cli("write", "-", out, input=GOOD).exit_code == 0
    before = files(out)
    refused = cli("write", "-", out, input=GOOD * 2)
    assert refused.exit_code == 1 and "--overwrite" in refused.stderr
    assert [cli("write", "-", out, "--overwrite", input=text).exit_code for text in ("", GOOD + "{")] == [1, 1]
    assert files(out) == before
    assert cli("write", "-", out, "--overwrite", input=GOOD * 2).exit_code == 0 and len(cat(out)) == 2


def test_a_forgotten_output_does_not_harm_the_last_source(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(GOOD)
    result = cli("write", tmp_path / "a", tmp_path / "b", "--overwrite")
    assert result.exit_code == 1 and "not a folder" in result.stderr and (tmp_path / "b").read_text() == GOOD


def test_an_object_that_wraps_the_examples_gets_a_notice(tmp_path):
    assert "unwrap" in cli("write", "-", tmp_path / "wrapped", input=f'{{"data": [{GOOD}, {GOOD}]}}').stderr
    assert not notices(cli("write", "-", tmp_path / "plain", input=GOOD).stderr)


@pytest.mark.parametrize("command", ["write", "inspect", "cat"])
def test_a_missing_path_is_named(tmp_path, command):
    output = [tmp_path / "out"] if command == "write" else []
    result = cli(command, tmp_path / "nowhere", *output)
    assert result.exit_code == 1 and "nowhere" in result.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "args",
    [
        ["write", "only"],
        ["write", "a", "b", "--shard-size", "huge"],
        ["write", "a", "b", "--append", "--overwrite"],
        ["inspect", "a", "--batch-size", "0"],
        ["inspect", "a", "--batch-size", "8", "--max-tokens", "80"],
    ],
)
def test_bad_usage_exits_with_2(args):
    assert cli(*args).exit_code == 2


def test_inspect_into_a_closed_pipe_is_no_failure(shards):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "shardio", "inspect", shards], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_write_and_inspect_tell_the_size_of_the_folder(tmp_path):
    out = tmp_path / "out"
    wrote = cli("write", write_jsonl(tmp_path / "in.jsonl", sentences(20)), out).stdout
    size = f"{sum(file.stat().st_size for file in out.iterdir()) / 1000:.1f} kB"
    assert size in wrote and size in cli("inspect", out).stdout.splitlines()[1]


def test_cat_into_a_closed_pipe_is_quiet(shards):
    command = [sys.executable, "-m", "shardio", "cat", shards]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'{"token"')
        process.stdout.close()
        assert process.stderr.read() == b""


def on_a_terminal(*args):
    """Runs a command whose stderr is a terminal. Returns what it printed into a pipe, and what it showed there."""
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "shardio", *args], b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as file:
            while data := file.read(4096):
                shown += data
        return process.stdout.read(), shown


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path, records):
    source = write_jsonl(tmp_path / "in.jsonl", records)
    assert not notices(cli("write", source, tmp_path / "piped").stderr)
    printed, shown = on_a_terminal("write", source, tmp_path / "out")
    assert printed.startswith(b"Wrote 1,000 examples")
    assert b"100%" in shown and b"1,000 examples" in shown


def test_a_scan_shows_its_progress_beside_clean_json(tmp_path):
    out = write(tmp_path / "out", [{"token": ["a"], "label": 1}])
    piped = cli("inspect", out, "--scan", "--json")
    printed, shown = on_a_terminal("inspect", out, "--scan", "--json")
    assert b"Counting values" in shown and b"Planning batches" in shown
    assert (printed.decode(), "") == (piped.stdout, piped.stderr)


def test_help_does_not_wait_for_the_large_libraries():
    script = """
import sys
from shardio.cli.main import main
main(["write", "--help"], standalone_mode=False)
print(sorted({"fsspec", "numpy", "rich"} & set(sys.modules)))
"""
    assert python("-c", script).stdout.endswith("\n[]\n")


def test_the_version_says_when_the_reference_is_in_use(monkeypatch):
    monkeypatch.setenv("SHARDIO_KERNEL", "off")
    assert python("-m", "shardio", "--version").stdout.endswith(" (numpy reference, no compiled kernel)\n")
