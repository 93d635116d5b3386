"""A crash, a power cut and a full disk at every step of a write."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardio import ShardReader, ShardWriter, StorageError
from shardio.storage import local
from shardio.write import shuffle
from shardio.write.options import Observer
from tests.storage.support import Given, in_parts, read, refusal, run, write_parts
from tests.support import cli, files, notices, sentence, sentences, write, write_jsonl

OLD = [{"token": [f"old{number}", "w1"], "id": number} for number in range(30)]
NEW = [{"token": sentence(number, 9)["token"], "id": number} for number in range(100, 140)]


@contextmanager
def watching(before):
    """Call `before(step, argument)` ahead of every change to the disk. Nothing is really synced, for speed."""

    def watched(step, function):
        def call(*args, **options):
            before(step, args[0])
            return function(*args, **options)

        return call

    def opening(path, mode, **options):
        if mode != "rb":
            before("create" if mode == "xb" else "write", path)
        return open(path, mode, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", watched("sync", lambda descriptor: None))
        for step in ("replace", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, step, watched(step, getattr(os, step)))
        patch.setattr(local, "open", opening, raising=False)
        yield


@dataclass
class Case:
    """One command, what its folder holds before it, and what a clean run leaves there."""

    root: Path
    flags: list
    old: list | None
    new: list | None = None
    clean: dict | None = None

    def prepare(self, name):
        out = self.root / name
        if self.old:
            shutil.copytree(self.root / "old", out)
        return out

    def command(self, out):
        return [out if flag == "OUT" else flag for flag in self.flags] + [out]

    def check_and_finish(self, out):
        """The folder holds the old dataset, the new one or none, and the same command then completes it."""
        if (out / "manifest.json").exists():
            assert read(out) in (self.old, self.new)
            run("verify", out)
        else:
            assert self.old is None
            assert any(advice in refusal("inspect", out) for advice in ("again", "shardio write", "no such"))
        with watching(lambda step, argument: None):
            run(*self.command(out))
        assert files(out) == self.clean
        assert sorted(os.listdir(out)) == sorted(self.clean)


@pytest.fixture(params=["create", "append", "overwrite", "merge in place"])
def case(request, tmp_path):
    write(tmp_path / "old", OLD, shard_size=200)
    if request.param == "merge in place":
        flags = ["merge", "OUT", write(tmp_path / "more", NEW), "--overwrite"]
    else:
        flags = ["write", write_jsonl(tmp_path / "new.jsonl", NEW), "--workers", 1]
        flags += [] if request.param == "create" else [f"--{request.param}"]
    case = Case(tmp_path, [*flags, "--shard-size", 400], None if request.param == "create" else OLD)
    run(*case.command(out := case.prepare("clean")))
    case.new, case.clean = read(out), files(out)
    assert case.new == (NEW if request.param in ("create", "overwrite") else OLD + NEW)
    return case


def is_last_step(argument):
    return str(argument).endswith(".shardio-receipt")


def test_a_crash_or_power_cut_at_every_step(case):
    """A copy of the folder before a step is what a crash there leaves. A power cut also halves what was not synced."""
    out, states, copying, done = case.prepare("out"), {}, [], []
    synced = {path.stat().st_ino for path in out.rglob("*")}

    def copy_state(step, argument):
        if copying or done:
            return
        copying.append(True)
        now = files(out)
        cut = {
            name: data if (out / name).stat().st_ino in synced else data[: len(data) // 2] for name, data in now.items()
        }
        for state in (now, cut) if out.exists() else ():
            if (key := repr((state, sorted(out.rglob("*"))))) not in states:
                states[key] = shutil.copytree(out, case.root / f"crash{len(states)}")
                for name, data in state.items():
                    (states[key] / name).write_bytes(data)
        if step == "sync":
            synced.add(os.fstat(argument).st_ino)
        if step == "unlink" and is_last_step(argument):
            done.append(True)
        copying.clear()

    with watching(copy_state):
        run(*case.command(out))
    assert done and len(states) > 20
    for state in states.values():
        case.check_and_finish(state)


def test_a_full_disk_at_every_step(case):
    steps, counted = [], case.prepare("counted")
    with watching(lambda step, argument: steps.append(step)):
        run(*case.command(counted))
    numbers = [number for number, step in enumerate(steps) if step not in ("unlink", "rmdir")]
    assert {"create", "write", "sync", "replace"} <= set(steps)
    for number in numbers[:-1]:  # the last sync follows a write that is complete
        out, left = case.prepare(f"full{number}"), iter(range(number))

        def fill_up(step, argument, left=left):
            if next(left, None) is None and step not in ("unlink", "rmdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with watching(fill_up):
            (message,) = notices(refusal(*case.command(out)))
        assert "No space left" in message and str(out) in message
        assert not list(out.glob("*.tmp"))
        case.check_and_finish(out)


def test_files_are_safe_before_the_manifest_names_them_and_it_is_safe_before_any_is_deleted(case):
    out, log = case.prepare("out"), []

    def record(step, argument):
        if step == "sync" and os.path.samestat(os.fstat(argument), os.stat(out if out.exists() else ".")):
            log.append("sync")
        elif step == "replace" and Path(argument).parent == out:
            log.append("commit" if Path(argument).read_bytes().startswith(b'{\n  "checksum"') else "rename")
        elif step == "unlink":
            log.append("delete")

    with watching(record):
        run(*case.command(out))
    at = log.index("commit")
    assert log[at - 2 : at + 3] == ["rename", "sync", "commit", "sync", "delete"]


def test_a_shuffled_write_survives_a_full_disk_among_its_piles(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "SORT_BYTES", 2000)
    parts, out = in_parts(sentences(100), 25), tmp_path / "out"

    def fill_up(step, argument):
        if step == "write" and len(list(out.glob(".shardio-staging/work/*/*"))) > 10:
            raise OSError(errno.ENOSPC, "full")

    with watching(fill_up), pytest.raises(StorageError, match="full"):
        write_parts(out, parts, shuffle_seed=1)
    assert not (out / ".shardio-staging" / "work").exists()
    assert files(write_parts(out, parts, shuffle_seed=1)) == files(write_parts(tmp_path / "b", parts, shuffle_seed=1))


def test_sigkill_and_the_same_command_again(tmp_path):
    """The writer reads a pipe that stays open, so it is certain to be alive, with parts staged, when it is killed."""
    line = write_jsonl(tmp_path / "one.jsonl", [{"token": ["a", "b"], "text": "x" * 100_000}]).read_bytes()
    data, out = line * 450, tmp_path / "out"
    command = ["write", "-", str(out), "--workers", "2"]
    with subprocess.Popen([sys.executable, "-m", "shardio", *command], stdin=subprocess.PIPE) as writer:
        try:
            writer.stdin.write(data)
            writer.stdin.flush()
            while not list(out.glob(".shardio-staging/*/report.json")):
                assert writer.poll() is None
                time.sleep(0.01)
            assert "another writer" in refusal("write", tmp_path / "one.jsonl", out)
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL
    assert "run the same write again" in refusal("inspect", out)
    again = cli(*command[:3], "--workers", 1, input=data)
    assert again.exit_code == 0 and "Resumed" in again.stderr
    assert cli("write", "-", tmp_path / "clean", "--workers", 1, input=data).exit_code == 0
    assert files(out) == files(tmp_path / "clean")


class Interrupting(Observer):
    def encoded(self, examples):
        raise KeyboardInterrupt


class Listening(Observer):
    heard = None

    def resumed(self, parts, examples):
        self.heard = parts, examples


@pytest.fixture
def interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_parts(tmp_path / "out", in_parts(NEW, 10), observer=Interrupting())
    return tmp_path / "out"


def test_staged_parts_are_not_read_again(interrupted, monkeypatch):
    monkeypatch.setattr(Given, "read", None)
    write_parts(interrupted, in_parts(NEW, 10), observer=(observer := Listening()))
    assert observer.heard == (4, 40) and read(interrupted) == NEW


def test_only_whole_parts_of_the_same_input_count_as_resumed(interrupted):
    staged = sorted((interrupted / ".shardio-staging").iterdir())
    next(staged[0].glob("*.shard")).write_bytes(b"")
    report = staged[1] / "report.json"
    report.write_bytes(report.read_bytes().replace(b'"examples": 10', b'"examples": 0'))
    changed = [*NEW[:-1], OLD[0]]
    write_parts(interrupted, in_parts(changed, 10), observer=(observer := Listening()))
    assert observer.heard == (1, 10) and read(interrupted) == changed


def test_parts_of_another_input_are_deleted_before_the_shards_are_written(interrupted):
    with pytest.raises(KeyboardInterrupt):
        write_parts(interrupted, [OLD], observer=Interrupting())
    (staged,) = (interrupted / ".shardio-staging").iterdir()
    assert read(staged) == OLD


def test_a_file_that_changed_is_read_again(tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", OLD), tmp_path / "out"

    def fail_at_commit(step, argument):
        if step == "sync" and list(out.glob("*.index")):
            raise OSError(errno.EIO, "broken")

    with watching(fail_at_commit):
        refusal("write", source, out)
    write_jsonl(source, NEW)
    assert "Resumed" not in run("write", source, out).stderr
    assert read(out) == NEW


@contextmanager
def stopped_after_the_commit():
    def stop(step, argument):
        if step == "unlink" and is_last_step(argument):
            raise KeyboardInterrupt

    with watching(stop), pytest.raises(KeyboardInterrupt):
        yield


def test_an_append_is_repeated_only_if_the_first_one_ended(tmp_path):
    out = write(tmp_path / "out", OLD)
    with stopped_after_the_commit():
        write(out, NEW, append=True)
    assert read(write(out, NEW, append=True)) == OLD + NEW
    assert read(write(out, NEW, append=True)) == OLD + NEW + NEW


@pytest.mark.parametrize("replaced", [False, True])
def test_a_stopped_append_is_known_again_after_later_appends_but_not_after_an_overwrite(tmp_path, replaced):
    out = write(tmp_path / "out", OLD)
    with stopped_after_the_commit():
        write(out, NEW, append=True)
    write(write(out, OLD, append=True), OLD, append=not replaced, overwrite=replaced)
    wanted = OLD + NEW if replaced else OLD + NEW + OLD + OLD
    assert read(write(out, NEW, append=True)) == wanted
    assert read(write(out, NEW, append=True)) == wanted + NEW
    assert not list(out.glob(".*"))


def test_another_write_does_not_pass_for_the_one_that_was_stopped(tmp_path):
    with stopped_after_the_commit():
        write(out := tmp_path / "out", OLD)
    with pytest.raises(StorageError, match="already holds a dataset"):
        write(out, NEW)
    assert read(out) == OLD
    assert read(write(out, OLD, append=True)) == OLD + OLD


@pytest.mark.parametrize("mode", [{}, {"append": True}, {"overwrite": True}], ids=str)
def test_an_error_in_the_with_block_leaves_what_was_there(tmp_path, mode):
    out = write(tmp_path / "out", OLD) if mode else tmp_path / "out"
    before = files(tmp_path)
    with pytest.raises(ZeroDivisionError), ShardWriter(out, **mode) as writer:
        writer.write(NEW[0])
        raise ZeroDivisionError
    assert files(tmp_path) == before and out.exists() == bool(mode)


def test_a_file_deleted_under_the_writer_is_never_committed(tmp_path):
    class Tidying(Observer):
        def encoded(self, examples):
            for path in tmp_path.glob("out/*.tmp"):
                path.unlink()

    with pytest.raises(StorageError, match="cannot write"):
        write_parts(tmp_path / "out", [NEW], observer=Tidying())
    with pytest.raises(StorageError, match="unfinished"):
        ShardReader(tmp_path / "out")
