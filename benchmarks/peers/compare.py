"""Shardio beside its peers, on short sentences and on documents of about 1,000 tokens."""

import argparse
import json
import os
import platform
import shutil
import tempfile
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import orjson

from benchmarks.common import arguments, paired_ratio, verdict, workspace
from benchmarks.peers import measure, report
from benchmarks.peers.loaders import MODULES
from benchmarks.peers.measure import Result
from benchmarks.peers.padding import COLUMNS
from shardio.parallel import cores
from tools.make_corpus import make_corpus

LIBRARIES = ["litdata", "mosaicml-streaming", "webdataset", "datasets", "grain"]
PACKAGES = [*LIBRARIES, "array-record", "pylance", "pyarrow", "numpy", "torch"]
SLOW_WRITE = 20  # seconds; a slower one is not repeated
LAZY = ["numpy.random", "pandas", "pyarrow.compute"]  # or their first use would time their import


def keep_private(scratch: Path) -> None:
    """No telemetry, no version checks, and no files outside the scratch folder."""
    switches = ["DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"]
    switches += ["HF_DATASETS_DISABLE_PROGRESS_BARS", "LITDATA_DISABLE_VERSION_CHECK"]
    os.environ.update(dict.fromkeys(switches, "1"), HF_UPDATE_DOWNLOAD_COUNTS="0")
    caches = ["HF_HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "LITDATA_CACHE_DIR", "DATA_OPTIMIZER_CACHE_FOLDER"]
    os.environ.update({name: str(scratch / name.lower()) for name in [*caches, "DATA_OPTIMIZER_DATA_CACHE_FOLDER"]})
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)


def strip(source: Path, corpus: Path) -> Result:
    """Keep the two columns, so that all parse and store the same, and note what an epoch must hold."""
    examples = tokens = total = 0
    with source.open("rb") as lines, corpus.open("wb") as out:
        for record in map(orjson.loads, lines):
            out.write(orjson.dumps({name: record[name] for name in COLUMNS}, option=orjson.OPT_APPEND_NEWLINE))
            token, tag = (np.array([record[name]], np.int64) for name in COLUMNS)
            examples, tokens, total = examples + 1, tokens + token.size, total + measure.checksum(token, tag)
    return {"examples": examples, "tokens": tokens, "checksum": total % 2**64}


def compare(source: Path, scratch: Path, args: argparse.Namespace) -> Result:
    scratch.mkdir()
    corpus, log = scratch / "corpus.jsonl", scratch / "log"
    truth = strip(source, corpus)
    names = [name for name in MODULES if name == "shardio" or name in args.peers]
    peers: Result = {name: measure.alone(log, name, measure.describe) | {"writes": [], "batch": {}} for name in names}

    def speed(name: str, size: int, setting: Result) -> Result:
        return measure.alone(log, name, measure.speed, scratch / name, size, setting, truth["examples"], args.seconds)

    for turn in range(args.repeats):
        print(f"{source.name}: writing, turn {turn + 1}", flush=True)
        for name, peer in peers.items():
            if turn and peer["writes"][0]["seconds"] > SLOW_WRITE:
                continue
            shutil.rmtree(scratch / name, ignore_errors=True)
            peer["writes"].append(measure.alone(log, name, measure.write, corpus, scratch / name))
            os.sync()  # or the kernel would still be writing during the next measurement
    for size in map(int, report.SIZES):
        for name, peer in peers.items():
            settings = peer["settings"]
            trials = [speed(name, size, setting)["rate"] for setting in settings] if len(settings) > 1 else []
            best = settings[trials.index(max(trials)) if trials else 0]
            for setting, rate in zip(settings, trials, strict=False):
                print(f"{source.name}: batch {size}, {name} with {setting}: {rate:,.0f} a second in one trial")
            found = measure.alone(log, name, measure.content, scratch / name, size, best)
            if any(found[key] != truth[key] for key in ("examples", "checksum")):
                raise SystemExit(f"{name} with {best} gave other examples: {found}, and the corpus has {truth}")
            print(f"{source.name}: batch {size}, {name} gives the right examples", flush=True)
            peer["batch"][str(size)] = {
                "trials": trials,
                "setting": best,
                "padding": 1 - truth["tokens"] / found["cells"],
                "memory": found["memory"],
                "runs": [],
            }
        for turn in range(args.repeats):
            print(f"{source.name}: batch {size}, timing, turn {turn + 1}", flush=True)
            for name, peer in peers.items():
                chosen = peer["batch"][str(size)]
                chosen["runs"].append(speed(name, size, chosen["setting"]))
    shutil.rmtree(scratch)
    return truth | {"peers": peers}


def lead(corpus: Result, size: str, rivals: list[str], least: float, what: str) -> bool:
    """Judge shardio against the fastest of the rivals, unless one of them was left out."""
    if not set(rivals) <= set(corpus["peers"]):
        print(f"No verdict on {what} at batch {size}: it needs {', '.join(rivals)}")
        return True
    rates = {name: report.values(corpus["peers"][name], size, "rate") for name in ["shardio", *rivals]}
    ratio, best = min((paired_ratio(rates["shardio"], rates[name]), name) for name in rivals)
    return verdict(f"Loader against {best}, {what}, batch {size}", ratio, least=least)


def main() -> None:
    others = [name for name in MODULES if name != "shardio"]
    parser = arguments(__doc__)
    parser.prog = "python -m benchmarks.peers"
    parser.set_defaults(repeats=3)
    parser.add_argument("--documents", type=int, default=30_000, help="how many long documents")
    parser.add_argument("--seconds", type=float, default=3, help="after which a timed epoch is cut short")
    parser.add_argument("--peers", nargs="+", choices=others, default=others)
    parser.add_argument("--out", type=Path, default=Path("build/peers/results"), help="for the JSON, table and chart")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with workspace(args) as (scratch, corpus):
        keep_private(scratch)
        for name in LAZY:
            import_module(name)
        make_corpus(scratch / "documents.jsonl", args.documents, mean_length=1000)
        sentences = compare(corpus, scratch / "short", args)
        documents = compare(scratch / "documents.jsonl", scratch / "long", args)
    results = {
        "machine": f"{platform.machine()}, {cores()} cores, Python {platform.python_version()}",
        "versions": {found.name: found.version for name in PACKAGES for found in distributions(name=name)},
        "repeats": args.repeats,
        "seconds": args.seconds,
        "corpora": {"Sentences": sentences, "Documents": documents},
    }
    (args.out / "peers.json").write_text(json.dumps(results, indent=1) + "\n")
    (args.out / "peers.md").write_text(report.tables(results))
    (args.out / "peers.svg").write_text(report.chart(results))
    print(f"\n{report.tables(results)}\nThe figures, these tables and a chart are in {args.out}\n")
    met = [lead(sentences, "24", LIBRARIES, 25, "sentences"), lead(sentences, "256", ["lance"], 3, "sentences")]
    met += [lead(documents, size, others, 2.5, "documents") for size in report.SIZES]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
