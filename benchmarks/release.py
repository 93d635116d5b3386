"""The time that the working tree takes to load and to write, over that of a git commit. Under 1 is faster.

The two take turns, each time in a new process. An epoch includes its start-up, but not the imports. A write is the
whole command. Both read the same dataset, which the commit wrote. The first batch is timed on documents of 1,000
tokens. The commit runs without a compiled kernel.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import timed_epoch
from benchmarks.common import arguments, output_of, verdict, workspace
from shardio import kernels
from tools.make_corpus import make_corpus

ROOT = Path(__file__).parent.parent
RELEASE = "26b085b"
MEASURES = [*timed_epoch.WAYS_TO_LOAD, timed_epoch.FIRST_BATCH, "write"]
# These are the most time that a measure may take, over the release's. Any other must be no slower.
TARGETS = {"transform": 1 / 2, "batch-transform": 1 / 3, timed_epoch.FIRST_BATCH: 1 / 4}
REFERENCE_TARGETS = dict.fromkeys(MEASURES, 2.0)  # These apply instead when the kernel is not in use.


class Timing(NamedTuple):
    wall: float
    cpu: float


def extract(commit: str, folder: Path) -> Path:
    """Puts the package, as it was at a commit, into a new folder."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, "shardio"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x"], cwd=folder, check=True, input=archive.stdout)
    return folder


def run_python(tree: Path, *command: object) -> str:
    """Runs Python with the shardio in `tree`. -P keeps the working folder off the import path."""
    return output_of([sys.executable, "-P", *command], os.environ | {"PYTHONPATH": str(tree)})


def prepare(tree: Path) -> None:
    """Compiles the package, so that no run pays for that, and checks that it is the one that gets imported."""
    run_python(tree, "-m", "compileall", "-q", tree / "shardio")
    imported = Path(run_python(tree, "-c", "import shardio; print(shardio.__file__)").strip())
    if imported.parent != tree / "shardio":
        raise SystemExit(f"Python imports {imported}, and not the shardio in {tree}")


def time_epoch(way: str, shards: Path, tree: Path) -> Timing:
    return Timing(**json.loads(run_python(tree, timed_epoch.__file__, way, shards)))


def time_write(corpus: Path, out: Path, tree: Path) -> Timing:
    shutil.rmtree(out, ignore_errors=True)
    wall_start, cpu_start = time.perf_counter(), timed_epoch.cpu_seconds()
    run_python(tree, "-m", "shardio", "write", corpus, out)
    return Timing(time.perf_counter() - wall_start, timed_epoch.cpu_seconds() - cpu_start)


def medians_in_turns(measure: Callable[[Path], Timing], trees: list[Path], repeats: int) -> list[Timing]:
    """Returns each tree's median timing. The trees also take turns at going first."""
    timings: dict[Path, list[Timing]] = {tree: [] for tree in trees}
    for repeat in range(repeats):
        for tree in reversed(trees) if repeat % 2 else trees:
            timings[tree].append(measure(tree))
    return [Timing(median(t.wall for t in runs), median(t.cpu for t in runs)) for runs in timings.values()]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--commit", default=RELEASE, help="to compare with; by default the release")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--clock", choices=Timing._fields, default="wall", help="to judge by; cpu for a busy machine")
    args = parser.parse_args()

    ratios = {}
    with workspace(args) as (scratch, corpus):
        trees = [extract(args.commit, scratch / "commit"), ROOT]
        for tree in trees:
            prepare(tree)
        shards = scratch / "shards"
        if args.measures != ["write"]:
            run_python(trees[0], "-m", "shardio", "write", corpus, shards)

        print(f"Median seconds of {args.commit}, then of the working tree")
        for name in args.measures:
            if name == "write":
                measure = partial(time_write, corpus, scratch / "written")
            elif name == timed_epoch.FIRST_BATCH:
                make_corpus(scratch / "documents.jsonl", 30_000, mean_length=1000)
                write = ["write", scratch / "documents.jsonl", scratch / "documents", "--fields", "token_idx,tag_idx"]
                run_python(trees[0], "-m", "shardio", *write)
                measure = partial(time_epoch, name, scratch / "documents")
            else:
                measure = partial(time_epoch, name, shards)
            old, new = medians_in_turns(measure, trees, args.repeats)
            print(
                f"{name:<20} wall {old.wall:8.3f} {new.wall:8.3f} ({new.wall / old.wall:.2f})"
                f"    cpu {old.cpu:8.3f} {new.cpu:8.3f} ({new.cpu / old.cpu:.2f})",
                flush=True,
            )
            ratios[name] = getattr(new, args.clock) / getattr(old, args.clock)

    print()
    release_targets = TARGETS if kernels.IS_COMPILED else REFERENCE_TARGETS
    targets = release_targets if args.commit == RELEASE else {}
    met = [
        verdict(f"{name}, {args.clock} time over {args.commit}", ratio, most=targets.get(name, 1))
        for name, ratio in ratios.items()
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
