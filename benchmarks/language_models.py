"""Packed causal batches of 8 rows of 2,048 tokens, beside a dataset that TRL has packed and beside nanoGPT's way.

shardio and TRL give the padding-free layout. shardio's time includes opening the data and planning its rows, whereas
TRL's packing is done beforehand and is not counted. nanoGPT's way cuts random slices from a memory-mapped file, and
neither keeps documents apart nor checks its data. The ratios are of tokens a second.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from benchmarks.common import in_turns, paired_ratio, verdict
from shardio import Collate, Loader, ShardDataset, write_shards

ROWS, WIDTH = 8, 2048
VOCABULARY = 50_257
TRL_BATCHES = 300  # Its speed is steady, so a part of its epoch is timed.


def make_documents(tokens: int) -> pa.ListArray:
    """Returns documents with lengths like those of web text, a median of 600 tokens, and ids that follow Zipf's law."""
    rng = np.random.default_rng(0)
    bounds = np.append(0, rng.lognormal(np.log(600), 1.0, tokens // 100).clip(10, 100_000).astype(int).cumsum())
    bounds = bounds[bounds <= tokens]
    ranks = (VOCABULARY ** rng.random(bounds[-1], np.float32)).astype(np.int32) - 1
    return pa.ListArray.from_arrays(bounds, rng.permutation(VOCABULARY).astype(np.int32)[ranks])


def from_shardio(path: Path) -> Loader:
    dataset = ShardDataset(path, batch_size=ROWS, pack_to=WIDTH, overlong="split")
    return Loader(dataset, collate=Collate(causal=True, flatten=True))


def from_trl(packed: Any, workers: int) -> Iterable[Any]:
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    return islice(DataLoader(packed, ROWS, shuffle=True, collate_fn=collate, num_workers=workers), TRL_BATCHES)


def from_memmap(path: Path, batches: int) -> Iterator[dict[str, torch.Tensor]]:
    """As in nanoGPT, the file is mapped anew for each batch, and the targets are a second slice."""
    for _ in range(batches):
        data = np.memmap(path, np.uint16, mode="r")
        starts = torch.randint(len(data) - WIDTH, (ROWS,)).tolist()
        inputs, targets = (
            torch.stack([torch.from_numpy(data[at + shift : at + shift + WIDTH].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        )
        yield {"input_ids": inputs, "labels": targets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=50_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(prefix="shardio-benchmark-") as name:
        scratch, documents = Path(name), make_documents(args.tokens)
        table = pa.table({"input_ids": documents})
        write_shards(table, scratch / "shards")
        documents.values.to_numpy().astype(np.uint16).tofile(scratch / "train.bin")
        pack_dataset(datasets.Dataset(table), WIDTH, strategy="bfd_split").save_to_disk(scratch / "packed")
        packed = datasets.load_from_disk(scratch / "packed")

        ways: dict[str, Callable[[], Iterable[Any]]] = {
            "shardio": partial(from_shardio, scratch / "shards"),
            "nanoGPT's way": partial(from_memmap, scratch / "train.bin", args.tokens // (ROWS * WIDTH)),
            "TRL, 0 workers": partial(from_trl, packed, 0),
            "TRL, 2 workers": partial(from_trl, packed, 2),
        }
        tokens: dict[str, list[int]] = {way: [] for way in ways}

        def run(way: str) -> None:
            tokens[way].append(sum(batch["input_ids"].numel() for batch in ways[way]()))

        took = in_turns({way: partial(run, way) for way in ways}, args.repeats)
    if set(tokens["shardio"]) != {len(documents.values)}:
        raise SystemExit(f"shardio gave {tokens['shardio']} of {len(documents.values)} tokens")
    speed = {way: [count / time for count, time in zip(tokens[way], took[way], strict=True)] for way in ways}
    for way, speeds in speed.items():
        print(f"{way:<48} {median(speeds) / 1e6:9.1f} million tokens a second")
    over = {way: paired_ratio(speed["shardio"], speed[way]) for way in ways}
    met = [
        verdict("shardio against TRL", min(over["TRL, 0 workers"], over["TRL, 2 workers"]), least=10),
        verdict("shardio against nanoGPT's way", over["nanoGPT's way"], least=0.5),
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
