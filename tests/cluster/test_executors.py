"""Both phases of a write on an executor that the user brings."""

import gzip
import os
import pickle
import secrets
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from shardio import InputError, ShardError, StorageError, write_shards
from shardio.storage.local import LocalFolder
from shardio.write import executors, recode, shuffle
from shardio.write.options import Observer, WriteOptions
from shardio.write.pipeline import merge_datasets
from tests.storage.support import in_parts, read, refusal, write_parts
from tests.support import files, sentences, write, write_jsonl

RECORDS = sentences(120)


class Wire(Executor):
    """Pickles each task and its result as a cluster would, and runs it so many times, at once."""

    def __init__(self, times=1):
        self.times, self.sent, self.received, self.working = times, [], [], False

    def submit(self, function, *arguments):
        self.sent.append(pickle.dumps((function, arguments)))
        future, self.working = Future(), True
        try:
            first, *_ = (self.run(self.sent[-1]) for _ in range(self.times))
            self.received.append(pickle.dumps(first))
            future.set_result(pickle.loads(self.received[-1]))
        except ShardError as error:
            future.set_exception(pickle.loads(pickle.dumps(error)))
        self.working = False
        return future

    def run(self, data):
        function, arguments = pickle.loads(data)
        return function(*arguments)


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(recode, "SECTION_BYTES", 1)
    monkeypatch.setattr(shuffle, "SORT_BYTES", 6000)
    monkeypatch.setattr(shuffle, "MAX_PILES", 3)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("seed", [None, 1], ids=["in order", "shuffled"])
def test_tasks_that_run_twice_or_late_change_nothing(tmp_path, small_tasks, seed):
    for name, executor in (("local", None), ("twice", wire := Wire(times=2))):
        options = {"shuffle_seed": seed, "shard_size": "2KB", "executor": executor}
        write_parts(tmp_path / name, in_parts(RECORDS, 40), **options)
        write_parts(tmp_path / name, [RECORDS[:20]], append=True, **options)
        write_parts(tmp_path / name, [[{"tag_idx": [0.5]}]], append=True, **options)  # the old blocks are widened
    for task in wire.sent:
        with pytest.raises(StorageError):
            wire.run(task)
    assert files(tmp_path / "twice") == files(tmp_path / "local") and len(read(tmp_path / "twice")) == 141
    assert sorted(os.listdir(tmp_path / "twice")) == sorted(files(tmp_path / "local"))


@pytest.mark.parametrize("shuffled", [False, True])
def test_no_record_passes_through_the_driver(tmp_path, monkeypatch, shuffled):
    """The records are 2 MB that cannot be compressed. Labels and a mix of ints and floats make unifying read too."""
    records = [{"text": secrets.token_hex(10_000), "label": number % 2, "x": number} for number in range(200)]
    sources = [write_jsonl(tmp_path / "a.jsonl", records[:100]), tmp_path / "b.jsonl.gz"]
    second = write_jsonl(tmp_path / "b.jsonl", [*records[100:], {"x": 0.5}])
    sources[1].write_bytes(gzip.compress(second.read_bytes(), 1))
    wire, opened, read_ranges = Wire(), [], LocalFolder.read_ranges

    def watched(folder, name, ranges):
        opened.extend([] if wire.working else [name])
        return read_ranges(folder, name, ranges)

    monkeypatch.setattr(LocalFolder, "read_ranges", watched)
    options = {"executor": wire, "shuffle": shuffled, "shard_size": "500KB", "labels": {"label": ["no", "yes"]}}
    write_shards(sources, tmp_path / "a", **options)
    write_shards(sources, tmp_path / "a", append=True, **options)
    merge_datasets([tmp_path / "a"], tmp_path / "b", WriteOptions.of(), executor=wire, observer=Observer())
    assert sum(map(len, wire.sent + wire.received)) < 150_000  # of the 8 MB that were written
    assert {name.rpartition(".")[2] for name in opened} <= {"index", "dict"}
    assert len(read(tmp_path / "b")) == 402


def test_no_dictionary_is_sent_with_a_task(tmp_path, small_tasks):
    words = [{"token": [f"{n * 7919 % 20_011:x}"], "text": "x" * 300} for n in range(20_000)]
    inputs, wire = [write(tmp_path / "a", words), write(tmp_path / "b", words[::-3])], Wire()
    for name, executor in (("local", None), ("wire", wire)):
        merge_datasets(inputs, tmp_path / name, WriteOptions.of(), executor=executor, observer=Observer())
    assert len(wire.sent) > 10 and max(map(len, wire.sent)) < 4000
    assert files(tmp_path / "wire") == files(tmp_path / "local") and read(tmp_path / "wire") == words + words[::-3]


def test_every_worker_of_a_wide_executor_gets_a_task_at_once(tmp_path):
    all_busy = threading.Barrier(40, timeout=60)
    with ThreadPoolExecutor(40, initializer=all_busy.wait) as threads:
        assert read(write_parts(tmp_path / "out", in_parts(RECORDS, 3), executor=threads)) == RECORDS


def test_processes_report_the_first_bad_line(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (bad := tmp_path / "b.jsonl").write_text('{"a": 1}\n{broken\n')
    with ProcessPoolExecutor(2) as processes:
        with pytest.raises(InputError, match=r"b\.jsonl, line 2"):
            write_shards([source, bad], tmp_path / "out", executor=processes)
        assert not (tmp_path / "out").exists()
        write_shards(source, tmp_path / "out", executor=processes)
        processes.submit(os._exit, 1).exception()
        with pytest.raises(ShardError, match="lost its workers"):
            write_shards(source, tmp_path / "out", executor=processes, overwrite=True)
    assert read(tmp_path / "out") == RECORDS


@pytest.mark.parametrize("hidden", ["in", "out"])
def test_a_worker_with_another_disk_says_so(tmp_path, hidden):
    class Apart(Wire):
        def run(self, data):
            return super().run(data.replace(f"/{hidden}/".encode(), f"/{hidden.upper()}/".encode()))

    (tmp_path / "in").mkdir()
    with pytest.raises(StorageError, match="every worker must see the input and the output"):
        write_shards(write_jsonl(tmp_path / "in" / "a.jsonl", RECORDS), tmp_path / "out" / "a", executor=Apart())
    assert not (tmp_path / "OUT").exists() and not (tmp_path / "out" / "a").exists()


def test_a_worker_with_another_version_says_so(tmp_path, monkeypatch):
    class Older(Wire):
        def run(self, data):
            monkeypatch.setattr(executors, "__version__", "0.0.0")
            return super().run(data)

    with pytest.raises(ShardError, match=r"has shardio 0\.0\.0"):
        write_shards(RECORDS, tmp_path / "out", executor=Older())


def test_without_dask_the_command_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    source = write_jsonl(tmp_path / "in.jsonl", RECORDS)
    assert 'pip install ".[dask]"' in refusal("write", source, tmp_path / "out", "--cluster", "tcp://127.0.0.1:9")
