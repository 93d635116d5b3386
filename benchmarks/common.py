"""What the benchmarks share: arguments, a corpus, timing and the table of results."""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardio.parallel import cores
from tools.make_corpus import make_corpus


def arguments(description: str | None, examples: int = 1_000_000) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", nargs="?", type=Path, help="JSONL with token, token_idx, tag and tag_idx")
    parser.add_argument("--examples", type=int, default=examples, help="of the synthetic corpus, if none is given")
    parser.add_argument("--repeats", type=int, default=5)
    return parser


@contextmanager
def workspace(args: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and the corpus."""
    print(f"{platform.machine()}, {cores()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="shardio-benchmark-") as name:
        corpus = args.corpus or Path(name, "corpus.jsonl")
        if not args.corpus:
            make_corpus(corpus, args.examples)
        yield Path(name), corpus


def output_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    """Runs a command and returns its stdout. Its stderr, where a write describes its input, is shown if it fails."""
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def write(corpus: Path, out: Path, *options: str) -> Path:
    output_of([sys.executable, "-m", "shardio", "write", corpus, out, *options])
    return out


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rss_megabytes(ru_maxrss: int) -> float:
    """Converts the peak memory that `resource.getrusage` reports, which is in bytes on macOS and in KiB elsewhere."""
    return ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_turns(paths: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Time the paths in turn, so that a slow minute on the machine falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(repeats):
        for name, work in paths.items():
            times[name].append(seconds(work))
    for name, taken in times.items():
        print(f"{name:<48} {statistics.median(taken):9.3f} s  ({min(taken):.3f} to {max(taken):.3f})", flush=True)
    return times


def paired_ratio(over: list[float], under: list[float]) -> float:
    """The median of the ratios within a turn, which holds where the machine's speed drifts between turns."""
    return statistics.median(a / b for a, b in zip(over, under, strict=True))


def verdict(what: str, value: float, *, least: float | None = None, most: float | None = None) -> bool:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"{what:<64} {value:8.3f}  {target:<14} {'met' if met else 'MISSED'}")
    return met
