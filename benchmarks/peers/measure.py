"""The measurements, and the process of its own that each one runs in."""

import atexit
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.common import seconds
from benchmarks.peers.loaders import MODULES

Result = dict[str, Any]


def describe(peer: Any) -> Result:
    return {"shuffle": peer.SHUFFLE, "settings": peer.SETTINGS}


def write(peer: Any, corpus: Path, folder: Path) -> Result:
    took = seconds(lambda: peer.write(corpus, folder))
    return {"seconds": took, "bytes": sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())}


def speed(peer: Any, folder: Path, size: int, setting: Result, examples: int, limit: float) -> Result:
    """An epoch, opening included. One cut short is projected to its end, so that its start-up weighs no more."""
    began = time.perf_counter()
    batches = iter(peer.batches(folder, size, **setting))
    token, _tag = next(batches)
    first, at_first = time.perf_counter(), token.shape[0]
    seen, now = at_first, first
    for token, _tag in batches:
        seen += token.shape[0]
        now = time.perf_counter()
        if now - first > limit:
            break
    else:
        if seen != examples:
            raise ValueError(f"an epoch gave {seen} of {examples} examples")
    rest = (now - first) * (examples - at_first) / max(seen - at_first, 1)
    return {"rate": examples / (first - began + rest), "first": first - began, "projected": seen < examples}


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble the bits, leaving 0 as 0."""
    for _ in range(2):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values


def checksum(token: NDArray[np.int64], tag: NDArray[np.int64]) -> int:
    """A sum over rows that depends on the order within each, and to which padding adds nothing."""
    places = mix(np.arange(1, token.shape[1] + 1, dtype=np.uint64))
    rows = mix(token.view(np.uint64)) @ places + mix(tag.view(np.uint64)) @ mix(places)
    return int(mix(rows).sum())


def content(peer: Any, folder: Path, size: int, setting: Result) -> Result:
    """What a whole epoch holds. Not timed."""
    examples = cells = total = 0
    for token, tag in peer.batches(folder, size, **setting):
        if not (token.dtype == tag.dtype == torch.int64 and token.shape == tag.shape and len(token) <= size):
            raise ValueError(f"a batch of {token.dtype} {token.shape} and {tag.dtype} {tag.shape}")
        examples += len(token)
        cells += token.numel()
        step = max(1, 2**15 // token.shape[1])  # a few rows at a time, or the check would set the peak of memory
        for start in range(0, len(token), step):
            total += checksum(token.numpy()[start : start + step], tag.numpy()[start : start + step])
    return {"examples": examples, "cells": cells, "checksum": total % 2**64}


def memory() -> int:
    """Bytes held by this process and all below it, mapped files included, with shared pages counted once."""
    psutil = import_module("psutil")
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):  # it has just ended
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


def child(pipe: Connection, log: Path, name: str, job: Callable[..., Result], args: tuple[Any, ...]) -> None:
    os.setsid()
    atexit._clear()  # the parent's handlers would remove the scratch folder
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    result = None
    try:
        peer = import_module(f"benchmarks.peers.loaders.{MODULES[name]}")
        pipe.send("imported")
        pipe.recv()
        result = job(peer, *args)
    except Exception:
        traceback.print_exc()
    atexit._run_exitfuncs()  # a forked process skips them, and mosaicml-streaming frees its shared memory there
    pipe.send(result)


def alone(log: Path, name: str, job: Callable[..., Result], *args: Any) -> Result:
    """Run a job in a fork, which has torch loaded already and imports only this peer."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child, args=(theirs, log, name, job, args))
    gc.freeze()  # or a collection in the fork would copy every page that it shares with this process
    process.start()
    theirs.close()
    result: Result | None = None
    try:
        with suppress(EOFError):
            if ours.recv():
                before = peak = memory()
                ours.send("go")
                while job is content and not ours.poll(0.01):  # sampling would slow a timed job
                    peak = max(peak, memory())
                result = ours.recv()
    finally:
        assert process.pid
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # with any workers that an unfinished epoch left
        process.kill()
        process.join()
    if result is None:
        raise SystemExit(f"{name} failed in {job.__name__}:\n{log.read_text(errors='replace')[-4000:]}")
    return result | {"memory": peak - before} if job is content else result
