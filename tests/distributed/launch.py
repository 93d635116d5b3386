"""Run a function of a test module as real ranks, on gloo over 127.0.0.1, and collect what each returns."""

import json
import os
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from shardio import ShardWarning
from tests.support import ROOT

PATIENCE = 600  # seconds; only a hang takes this long
LOCAL = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}


def torchrun(job, folder, *args):
    """Two ranks under torchrun. Returns each one's result."""
    return _results(folder, 2, lambda: torchrun_module(folder, *_call(job, folder, args)))


def torchrun_module(folder, *command):
    """Returns the output."""
    launcher = ["torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return run_module(folder, *launcher, "--local-addr=127.0.0.1", f"--master-port={_free_port()}", "-m", *command)


def alone(job, folder, *args, ranks=1):
    """One process with no launcher. It may start other ranks itself."""
    return _results(folder, ranks, lambda: run_module(folder, *_call(job, folder, args)))


def run_module(folder, *command):
    with _started(folder, [{"MASTER_PORT": _free_port()}], command) as processes:
        return finish(processes, folder)


def start(job, folder, ranks, *args):
    """Ranks that are children of this process, so that it can kill them."""
    shared = {"MASTER_PORT": _free_port(), "WORLD_SIZE": ranks}
    own = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    return _started(folder, own, _call(job, folder, args))


def children(job, folder, ranks, *args):
    def run():
        with start(job, folder, ranks, *args) as processes:
            finish(processes, folder)

    return _results(folder, ranks, run)


def finish(processes, folder):
    for process in processes:
        assert process.wait(PATIENCE) == 0, output(folder)
    return output(folder)


def output(folder):
    return (folder / "output.txt").read_text(errors="replace")[-8000:]


@contextmanager
def _started(folder, environments, command):
    folder.mkdir(parents=True, exist_ok=True)
    processes = []
    with open(folder / "output.txt", "w") as log:
        try:
            for own in environments:
                env = {**os.environ, **LOCAL, "HF_HOME": folder / "hub", **own}
                env = {name: str(value) for name, value in env.items()}
                arguments = [sys.executable, "-m", *map(str, command)]
                processes.append(subprocess.Popen(arguments, cwd=ROOT, env=env, stdout=log, stderr=log))
            yield processes
        finally:
            for process in processes:
                process.terminate()  # a launcher passes this on to its ranks
            for process in processes:
                try:
                    process.wait(60)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()


def _call(job, folder, args):
    return [__name__, job.__module__, job.__name__, folder, *args]


def _results(folder, ranks, run):
    run()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _be_a_rank(module, name, folder, *args):
    warnings.simplefilter("error", ShardWarning)
    warnings.filterwarnings("ignore", ".*give different ids")  # a job opens several unrelated datasets
    # Some releases of Python 3.11 deadlock a child that is forked while a gloo thread clears up a collective.
    os.register_at_fork(before=lambda: time.sleep(0.01))
    result = getattr(import_module(module), name)(Path(folder), *args)
    Path(folder, f"rank-{dist.get_rank() if dist.is_initialized() else 0}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
