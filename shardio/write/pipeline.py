"""The path of a write, from top to bottom, and the ways into it.

    sources -> validate and stage -> unify dictionaries -> encode blocks -> write shards -> commit

`write_source` turns the user's input into parts, and `write_dataset` takes them through all other steps. This process,
the driver, sees only dictionaries, counts and the index. The examples are handled by tasks.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from shardio.errors import InputError, UsageError, whole_number
from shardio.format.manifest import STAGING, Manifest, ShardFile, require_same_tokenizer
from shardio.parallel import cores, map_on_threads, process_pool
from shardio.read.files import read_manifest
from shardio.read.store import Store
from shardio.sources.options import SourceOptions
from shardio.sources.parts import Part, put_back
from shardio.storage.folder import open_folder
from shardio.storage.interface import Folder, PathLike, StorageOptions
from shardio.write.commit import APPEND_SUFFIX, Output
from shardio.write.commit_disk import DiskOutput
from shardio.write.commit_object_store import ObjectStoreOutput
from shardio.write.executors import CheckedExecutor, RunTasks, explain_lost_workers, task_runner
from shardio.write.opening import open_source
from shardio.write.options import Observer, WriteOptions
from shardio.write.recode import cut_sections, load_ahead, plan_recoding, recode_section, reindex_section
from shardio.write.shards import DatasetBuilder, ScratchBlock, Segment, write_shard_files
from shardio.write.shuffle import shuffle_examples
from shardio.write.stage import preview_parts, stage_parts
from shardio.write.unify import InputTally, UnifiedSchema, unify_schemas, unify_tokenizers

_MIN_BYTES_FOR_THREADS = 1 << 20


def write_dataset(
    output: Output,
    options: WriteOptions,
    *,
    parts: Iterable[Part] | None = None,
    datasets: Sequence[Folder] = (),
    shuffle_seed: int | None = None,
    workers: int = 1,
    executor: Executor | None = None,
    observer: Observer,
) -> Manifest:
    """Write either the `parts` of a source or existing `datasets` to a claimed output, and commit them exactly once.

    Given a seed, the examples are shuffled. The tasks run on `executor`, which is taken to run at least `workers` at
    once, or else on that many local workers.
    """
    if shuffle_seed is not None:
        shuffle_seed = whole_number("the seed", shuffle_seed, None)
    if output.base:  # This is checked again below, but by then the whole input has been tokenised.
        require_same_tokenizer(
            [(output.folder.label, output.base.manifest.tokenizer), ("the input", options.tokenizer)]
        )

    # The processes that stage the parts also encode the blocks, since threads would mostly wait for the GIL.
    process_count = 0
    if parts is not None and executor is None and output.staging.visible_to_other_processes:
        parts = iter(parts)
        first = list(islice(parts, workers))  # A small input starts no more processes than it has parts.
        process_count, parts = len(first), put_back(first, parts)

    with process_pool(process_count) as processes:
        # Validate the records, and stage each part as a small dataset. From here on, a write is the same as a merge.
        tally = InputTally(output.base, options.string_tags)
        if parts is None:
            tally.add(_open_inputs(datasets))
        else:
            with task_runner(executor, processes, workers if executor or processes else 1, output.work) as run:
                staged = stage_parts(parts, output, options, observer, run)
                while folders := list(islice(staged, output.staging.concurrency)):
                    tally.add(_open_inputs(folders))
        inputs = tally.inputs

        # An earlier run of this write may have been stopped after its commit.
        if not output.detects_rivals:
            label = output.folder.label
            observer.risk(f"{label} does not enforce create-if-absent, so never write to it twice at once")
        write_id = _write_id(inputs, output, options, shuffle_seed)
        if (manifest := output.finish_earlier_run(write_id)) is not None:
            observer.already_committed()
            return manifest

        is_parallel = processes is not None or _is_worth_threads(tally.stores, output.folder)
        with task_runner(executor, processes, workers if is_parallel else 1, output.work) as run:
            # Unify the inputs' columns and dictionaries.
            tokenizer = unify_tokenizers(tally, options, observer)
            schema = unify_schemas(tally, options, observer, run)
            # Write the shards, the dictionaries and the index. No reader sees them yet.
            manifest = _write_data_files(inputs, schema, output, options.shard_size, shuffle_seed, observer, run)

    # Commit: publish the manifest, and delete what it replaces.
    manifest = replace(manifest, tokenizer=tokenizer)
    output.commit(manifest, write_id)
    return manifest


def _write_data_files(
    inputs: Sequence[Store],
    schema: UnifiedSchema,
    output: Output,
    shard_size: int,
    shuffle_seed: int | None,
    observer: Observer,
    run: RunTasks,
) -> Manifest:
    """Write the inputs' examples after those of the dataset that is appended to, and return the new manifest."""
    base, work, columns = output.base, output.work, schema.columns
    builder = DatasetBuilder(output.folder, columns, output.first_number)

    def recode(stores: Sequence[Store]) -> Iterator[Segment]:
        return run(recode_section, ((task, shard_size) for task in plan_recoding(stores, *schema, work)))

    # An append keeps the old shards, unless the type of one of their columns has widened.
    shards: list[ShardFile] = []
    old_segments: Iterable[Segment] = ()
    if base and all(old.type == new.type for old, new in zip(base.manifest.columns, columns, strict=False)):
        shards += base.manifest.shards
        (loaded,) = load_ahead([base], tables=True, dictionaries=False)
        for entries in run(reindex_section, ((section, len(columns)) for section in cut_sections(loaded))):
            builder.extend(entries)
    elif base:
        old_segments = recode([base])

    if shuffle_seed is None:
        new_segments = recode(inputs)
    else:
        tasks = plan_recoding(inputs, *schema, work)
        new_segments = shuffle_examples(tasks, _shard_bytes(inputs), shuffle_seed, columns, shard_size, work, run)

    def index_and_yield_blocks() -> Iterator[ScratchBlock]:
        """This is lazy, so shards are written, and their scratch files freed, while later segments are encoded."""
        for segment in old_segments:
            builder.extend(segment.entries)
            yield from segment.blocks
        for segment in new_segments:
            builder.extend(segment.entries)
            observer.encoded(sum(segment.entries.examples))
            yield from segment.blocks

    blocks = index_and_yield_blocks()
    shards += write_shard_files(blocks, shard_size, work, output.folder, output.first_number + len(shards), run)
    return builder.finish(shards, schema.vocabs)


def _open_inputs(folders: Sequence[Folder]) -> list[Store]:
    """Open each input once, so that every step sees the same version of it."""
    threads = max((folder.concurrency for folder in folders), default=1)
    return list(map_on_threads(partial(Store, cache=False), folders, threads))


def _write_id(inputs: Sequence[Store], output: Output, options: WriteOptions, shuffle_seed: int | None) -> str:
    """A hash of the input and the options, by which a write is recognised. It is stored, so it must not change."""
    # An input that is also the output changes with the commit, so its content cannot identify it.
    contents = ["itself" if store.folder.path == output.folder.path else store.manifest.digest for store in inputs]
    digest = hashlib.sha256(ascii((contents, options, shuffle_seed, output.append)).encode()).hexdigest()
    return digest + APPEND_SUFFIX if output.append else digest


def _shard_bytes(stores: Iterable[Store]) -> int:
    return sum(shard.bytes for store in stores for shard in store.manifest.shards)


def _is_worth_threads(stores: Sequence[Store], out: Folder) -> bool:
    waits = out.high_latency or any(store.folder.high_latency for store in stores)
    return waits or _shard_bytes(stores) > _MIN_BYTES_FOR_THREADS


def writable(path: PathLike, storage_options: StorageOptions) -> Folder:
    """Open a folder, and refuse it if it is of a kind that cannot be written to."""
    folder = open_folder(path, storage_options)
    folder.require_writable()
    return folder


def claim_output(
    path: PathLike,
    storage_options: StorageOptions,
    *,
    append: bool = False,
    overwrite: bool = False,
    resumable: bool = True,
) -> AbstractContextManager[Output]:
    """Claim a folder for one write, under the commit protocol that it supports. See `Output.claim`."""
    if append and overwrite:
        raise UsageError("choose either append or overwrite, not both")
    folder = writable(path, storage_options)
    protocol = DiskOutput if folder.supports_locking else ObjectStoreOutput
    return protocol(folder, append, overwrite).claim(resumable)


def write_source(
    source: Any,
    path: PathLike,
    reading: SourceOptions,
    options: WriteOptions,
    *,
    tokenizer: Any = None,
    append: bool,
    overwrite: bool,
    shuffle_seed: int | None,
    workers: int | None,
    executor: Executor | None,
    observer: Observer,
) -> Manifest:
    """Write files or records to `path`. This is what `write_shards` and `shardio write` have in common."""
    if workers is None:
        workers = 1 if executor else cores()
    workers = max(whole_number("workers", workers, 0), 1)
    out = writable(path, reading.storage_options)
    if executor is not None:
        reading = replace(reading, executor=CheckedExecutor(executor))
    with explain_lost_workers():
        found, options = open_source(source, out, reading, options, tokenizer, 1 if executor else workers, observer)
    observer.expect(found.size)
    with claim_output(path, reading.storage_options, append=append, overwrite=overwrite) as output:
        return write_dataset(
            output,
            options,
            parts=found.parts,
            shuffle_seed=shuffle_seed,
            workers=workers,
            executor=executor,
            observer=observer,
        )


def preview_source(
    source: Any,
    path: PathLike,
    reading: SourceOptions,
    options: WriteOptions,
    observer: Observer,
    tokenizer: Any = None,
) -> bool:
    """Read the start of the input as `write_source` would, and write nothing. Returns whether more input follows."""
    out = open_folder(path, reading.storage_options)
    found, options = open_source(source, out, replace(reading, is_dry_run=True), options, tokenizer, 1, observer)
    return preview_parts(found.parts, options, observer)


def merge_datasets(
    datasets: Sequence[PathLike],
    path: PathLike,
    options: WriteOptions,
    *,
    append: bool = False,
    overwrite: bool = False,
    workers: int = 1,
    observer: Observer,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> Manifest:
    """Join datasets at `path`. With `overwrite` that may be one of them, as files are deleted only after the commit."""
    folders = [open_folder(dataset, storage_options) for dataset in datasets]
    out = writable(path, storage_options)
    for folder in folders:
        if folder.path == out.path and not overwrite:
            raise InputError(
                f"{out.label} is both an input and the output: "
                "to add the others to it, leave it out of the inputs and use --append; to replace it, use --overwrite"
            )
        if (folder.path + os.sep).startswith(out.locate(STAGING) + os.sep):
            raise InputError(f"{folder.label} is in the staging folder of {out.label}, which a write deletes")
        observer.parsed(0, read_manifest(folder).examples)
    with claim_output(path, storage_options, append=append, overwrite=overwrite) as output:
        return write_dataset(output, options, datasets=folders, workers=workers, executor=executor, observer=observer)
