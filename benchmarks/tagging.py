"""The tagger's accuracy and time an epoch, with and without buckets.

python -m benchmarks.tagging ewt-train.conllu.gz ewt-dev.conllu.gz
Options that it does not know, such as --epochs, go to tools/train_tagger.py.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch

from benchmarks.common import verdict, write
from shardio import ShardReader
from tools import train_tagger

WAYS = {"buckets": [], "no buckets": ["--no-bucket"]}


def baseline(train: Path, dev: Path) -> float:
    """The accuracy of each word's most frequent tag, and of the most frequent of all for an unseen word."""
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in ShardReader(train):
        for word, tag in zip(record["token"], record["tag"], strict=True):
            seen[word][tag] += 1
    best = {word: tags.most_common(1)[0][0] for word, tags in seen.items()}
    commonest = ShardReader(train).vocab["tag"].words[0]
    pairs = (pair for record in ShardReader(dev) for pair in zip(record["token"], record["tag"], strict=True))
    return statistics.fmean(best.get(word, commonest) == tag for word, tag in pairs)


def show(name: str, epochs: list[train_tagger.Epoch], accuracy: float) -> None:
    wall, cpu = (statistics.median(getattr(epoch, time) for epoch in epochs) for time in ("seconds", "cpu_seconds"))
    print(f"{name:<24} {accuracy:7.2%}   an epoch: {wall:6.1f} s, {cpu:6.1f} s of CPU", flush=True)


def compare(folder: Path, train: Path, dev: Path, seeds: int, options: list[str]) -> bool:
    print(f"{'most frequent tag':<24} {baseline(train, dev):7.2%}", flush=True)
    runs: dict[str, list[list[train_tagger.Epoch]]] = {name: [] for name in WAYS}
    for seed in range(seeds):
        for name, way in WAYS.items():  # in turn, so that a slow minute on the machine falls on both alike
            given = ["train", train, folder / f"{name} {seed}", "--dev", dev, "--seed", seed, *way, *options]
            with contextlib.redirect_stdout(io.StringIO()):
                epochs = train_tagger.train(train_tagger.parse(list(map(str, given))))
            runs[name].append(epochs)
            show(f"{name}, seed {seed}", epochs, epochs[-1].accuracy)
    means = {name: statistics.fmean(run[-1].accuracy for run in runs[name]) for name in WAYS}
    for name in WAYS:
        show(f"{name}, mean", [epoch for run in runs[name] for epoch in run], means[name])
    reached = verdict("accuracy with buckets, in percent", 100 * means["buckets"], least=90)
    return verdict("points that buckets cost", 100 * (means["no buckets"] - means["buckets"]), most=0.3) and reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "dev"):
        parser.add_argument(name, type=Path, help="a corpus that gives the columns token and tag")
    parser.add_argument("--seeds", type=int, default=3)
    args, options = parser.parse_known_args()
    torch.set_num_threads(1)  # the order of a sum, and so the accuracy, may depend on the threads
    with tempfile.TemporaryDirectory(prefix="shardio-benchmark-") as name:
        train, dev = write(args.train, Path(name, "train")), write(args.dev, Path(name, "dev"))
        raise SystemExit(not compare(Path(name), train, dev, args.seeds, options))


if __name__ == "__main__":
    main()
