"""How memory and start-up grow with the data: 0.3 against 3 million sentences, and few against many long examples."""

import sys
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

from benchmarks.common import arguments, in_turns, output_of, paired_ratio, rss_megabytes, verdict, workspace
from shardio import ShardWriter

# Through a small parent: a child's peak starts from the size of the process that forked it.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
EPOCH = """
import sys, time
from shardio import Loader, ShardDataset
began = time.perf_counter()
for batch in Loader(ShardDataset(sys.argv[1], columns=["token_idx", "tag_idx"], batch_size=int(sys.argv[2]))):
    if sys.argv[3:]:
        print(time.perf_counter() - began)
        break
"""
SENTENCES = (300_000, 3_000_000)
# Each has its mean length, batch size and two counts, of which the smaller already fills all that a pass holds.
LONG = {"documents": (1_000, 24, (80_000, 320_000)), "books": (1_000_000, 2, (80, 320))}


def python(*arguments: object) -> str:
    return output_of([sys.executable, *arguments])


def peak(*arguments: object) -> float:
    """Megabytes of the largest process of a Python command."""
    return rss_megabytes(int(python("-c", PEAK, sys.executable, *arguments)))


def growth(what: str, counts: tuple[int, int], peaks: list[float]) -> bool:
    print(f"{what}: {peaks[0]:.0f} MB for {counts[0]:,}, {peaks[1]:.0f} MB for {counts[1]:,}")
    return verdict(f"{what}, growth in MB", peaks[1] - peaks[0], most=100)


def write_long(out: Path, examples: int, mean: int) -> Path:
    rng = np.random.default_rng(0)
    with ShardWriter(out, overwrite=True) as writer:
        for length in rng.integers(mean // 2, mean * 3 // 2, examples):
            writer.write({"token_idx": rng.integers(1, 20_000, length), "tag_idx": rng.integers(1, 18, length)})
    return out


def main() -> None:
    args = arguments(__doc__, examples=SENTENCES[0]).parse_args()
    with workspace(args) as (scratch, corpus):
        source, folders, writes = scratch / "source.jsonl", [scratch / str(count) for count in SENTENCES], []
        for count, folder in zip(SENTENCES, folders, strict=True):
            with source.open("wb") as file:  # the corpus, cut short or repeated
                file.writelines(islice(chain.from_iterable(map(Path.open, repeat(corpus), repeat("rb"))), count))
            writes.append(peak("-m", "shardio", "write", source, folder))
        source.unlink()
        met = [growth("a write", SENTENCES, writes), verdict("a write, peak in MB", max(writes), most=400)]

        print(f"Python with torch and shardio loaded: {peak('-c', 'from shardio import Loader'):.0f} MB")
        met.append(growth("an epoch of sentences", SENTENCES, [peak("-c", EPOCH, folder, 24) for folder in folders]))
        for name, (mean, size, counts) in LONG.items():
            part, peaks = write_long(scratch / "part", counts[0] // 8, mean), []
            for count in counts:
                python("-m", "shardio", "merge", *[part] * (8 * count // counts[0]), scratch / "long", "--overwrite")
                peaks.append(peak("-c", EPOCH, scratch / "long", size))
            met.append(growth(f"an epoch of {name}", counts, peaks))

        inspects = {f"inspect {path.name}": partial(python, "-m", "shardio", "inspect", path) for path in folders}
        small, large = in_turns(inspects, args.repeats).values()
        met.append(verdict("inspect, large over small", paired_ratio(large, small), most=2))
        turns = [[float(python("-c", EPOCH, path, 24, "first")) for path in folders] for _ in range(args.repeats)]
        small, large = map(list, zip(*turns, strict=True))
        print(f"first batch, after the imports: {np.median(small):.3f} s and {np.median(large):.3f} s")
        met.append(verdict("first batch, large over small", paired_ratio(large, small), most=2))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
