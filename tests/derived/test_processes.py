"""`derive` from several ranks that are real processes, and with workers on a cluster."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from shardio import ShardReader, derive
from tests.support import ROOT, files

RANK = """
import os, sys, time
from pathlib import Path
from shardio import derive
from shardio.storage import lease

lease.BEAT, lease.SILENCE = 0.3, 5
WORDS = {"a", "b", "c", "d"}  # in another order in each process

def function(record):
    with open("calls", "a") as file:
        print(os.getpid(), record["n"], file=file)
    while record["n"] == 50 and not os.path.exists("go"):
        time.sleep(0.01)
    return {**record, "known": record["token"][0] in WORDS}

Path(f"started-{os.getpid()}").touch()
print(derive(sys.argv[1], function, version=1, workers=1, cache_dir=sys.argv[2]))
assert "torch" not in sys.modules
"""


def calls(folder):
    lines = (folder / "calls").read_text().split("\n")[:-1] if (folder / "calls").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def run_ranks(tmp_path, killed, source, cache_dir):
    """Three ranks ask for one result. The writer stops at example 50 until all have started."""
    command, env = [sys.executable, "-c", RANK, source, cache_dir], {**os.environ, "PYTHONPATH": str(ROOT)}
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    try:
        while len(calls(tmp_path)) < 51 or len(list(tmp_path.glob("started-*"))) < 3:
            assert all(rank.poll() is None for rank in ranks)
            time.sleep(0.02)
        writer = next(rank for rank in ranks if rank.pid == calls(tmp_path)[0][0])
        if killed:
            time.sleep(1.5)  # longer than one try for the lock
            writer.kill()
            writer.wait()
        (tmp_path / "go").touch()
        alive = [rank for rank in ranks if not (killed and rank is writer)]
        (result,) = {rank.communicate()[0].strip() for rank in alive}
        assert [rank.returncode for rank in alive] == [0] * len(alive)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert [record["n"] for record in ShardReader(result)] == list(range(60))
    assert len({pid for pid, _ in calls(tmp_path)}) == 1 + killed
    again = [n for n, count in Counter(n for _, n in calls(tmp_path)).items() if count > 1]
    assert min(again) > 30 if killed else not again
    return result


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_ranks_wait_for_one_writer_and_take_over_from_a_dead_one(numbered, tmp_path, cache, killed):
    result = run_ranks(tmp_path, killed, numbered, cache)
    assert os.listdir(cache) == [Path(result).name]


@pytest.mark.integration
def test_a_lambda_runs_on_dask(numbered, tmp_path):
    distributed = pytest.importorskip("distributed")
    function, driver = (lambda record: [record] * (os.getpid() != driver)), os.getpid()
    local = derive(numbered, function, version=1, workers=2)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        result = derive(numbered, function, version=1, executor=client.get_executor(), cache_dir=tmp_path / "dask")
    assert files(Path(result)) == files(Path(local)) and len(ShardReader(result)) == 60
