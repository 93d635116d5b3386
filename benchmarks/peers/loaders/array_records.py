# mypy: disable-error-code="import-not-found, import-untyped"
"""grain on an ArrayRecord file with one record to a group, as it asks for random access."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.peers.padding import pad_records, records, tensors

SHUFFLE = "fully"
SETTINGS = [{"workers": 0, "threads": 0}, {"workers": 0, "threads": 16}, {"workers": 2, "threads": 0}]

flags.FLAGS.mark_as_parsed()  # grain reads absl's flags, and this is no absl program


def write(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    writer = ArrayRecordWriter(str(folder / "data.array_record"), "group_size:1,uncompressed")
    for record in records(corpus):
        writer.write(record)
    writer.close()


def batches(folder: Path, size: int, workers: int, threads: int) -> Iterator[Any]:
    options = {"index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(str(folder / "data.array_record"), reader_options=options)
    batched = grain.MapDataset.source(source).shuffle(seed=0).batch(size, batch_fn=pad_records)
    dataset = batched.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=8))
    return tensors(dataset)
