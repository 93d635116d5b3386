"""Runs the CUDA tests, times pinning and the overlap of copies, and prints a report to paste into a bug report."""

import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import shardio
from benchmarks.common import arguments, in_turns, paired_ratio, workspace, write
from shardio import Loader, ShardDataset
from shardio.kernels import IS_COMPILED

CUDA_TESTS = Path(__file__).parent.parent / "tests" / "loading" / "test_cuda.py"
ALONE = "steps alone, on batches that are on the device"


def compare_loaders(shards: Path, device: torch.device, batch_size: int, width: int, repeats: int) -> None:
    """Times an epoch of small training steps from each loader. One that hides all its work adds nothing to them."""
    dataset = ShardDataset(shards, columns=["token", "tag"], batch_size=batch_size)
    dataset.set_epoch(0)
    words, tags = (len(dataset.vocab[name]) for name in dataset.columns)
    layers = torch.nn.Embedding(words, width), torch.nn.Linear(width, width), torch.nn.Linear(width, tags)
    model = torch.nn.Sequential(*layers).to(device)
    is_cuda = device.type == "cuda"

    def epoch(start: Callable[[], Iterable[Any]]) -> None:
        for batch in start():
            token, tag = batch.to(device, non_blocking=True)
            torch.nn.functional.cross_entropy(model(token).flatten(0, 1), tag.flatten()).backward()
        if is_cuda:
            torch.cuda.synchronize(device)

    ready = list(Loader(dataset, device=device))
    ways: dict[str, Callable[[], Iterable[Any]]] = {
        ALONE: lambda: ready,
        "Loader(device=), pinned": lambda: Loader(dataset, device=device),
        "Loader(device=), not pinned": lambda: Loader(dataset, device=device, pin_memory=False),
        "DataLoader(pin_memory=True), 2 workers": lambda: DataLoader(
            dataset.batches(), batch_size=None, num_workers=2, pin_memory=is_cuda
        ),
    }
    epoch(ways[ALONE])  # The first steps also load kernels and allocate memory.
    took = in_turns({name: partial(epoch, start) for name, start in ways.items()}, repeats)
    for name in list(ways)[1:]:
        print(f"{name:<48} {paired_ratio(took[name], took[ALONE]):9.2f} times the steps alone")


def main() -> None:
    args = arguments(__doc__, examples=300_000).parse_args()
    print(f"shardio {shardio.__version__}, {'with' if IS_COMPILED else 'without'} its kernel, on {platform.platform()}")
    print(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}")
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device, so nothing was checked.")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}", flush=True)
    tests = subprocess.run([sys.executable, "-m", "pytest", "--quiet", "--tb=short", CUDA_TESTS])
    with workspace(args) as (scratch, corpus):
        compare_loaders(write(corpus, scratch / "shards"), torch.device("cuda"), 512, 1024, args.repeats)
    raise SystemExit(tests.returncode)


if __name__ == "__main__":
    main()
