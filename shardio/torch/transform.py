"""The transform stage: makes examples, and runs the user's transforms and collate function on each batch.

This is the only stage that runs Python for each example, so it can be spread over threads or processes.
"""

import ctypes
import multiprocessing
import pickle
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch

from shardio import kernels
from shardio.errors import ShardError, UsageError
from shardio.format.chunk import ABSENT, Chunk
from shardio.format.schema import LABEL_PAD
from shardio.parallel import explain_dead_worker, map_in_order, start_processes
from shardio.plan.randomness import Key, hash_key, make_generator
from shardio.read.pad import check_max_tokens
from shardio.torch.batch import Batch
from shardio.torch.example import Example, ExampleSchema

Transform = Callable[[Example, np.random.Generator], Mapping[str, Any]]
BatchTransform = Callable[[Any, np.random.Generator], Any]
CollateFunction = Callable[[list[Example]], Any]


@dataclass(slots=True)
class UnpaddedBatch:
    """The decoded columns of one batch, and the `Origins` of its examples as lists."""

    columns: dict[str, Chunk]
    ids: list[int]
    sources: list[int]
    copies: list[int]
    is_filler: list[bool]


@dataclass(slots=True)
class BatchTask:
    """One batch before the user's code has run on it."""

    data: UnpaddedBatch | Batch  # It is padded already if no code of the user's needs its examples.
    epoch: int  # The epoch, which its random numbers depend on.
    first: tuple[int, int, int]  # The id, source and copy of its first example, with which no other batch begins.


@dataclass(frozen=True)
class BatchBuilder:
    """Turns tasks into examples or batches, in any thread or process."""

    schema: ExampleSchema
    dataset_names: tuple[str, ...]  # There is one for each member of the mixture.
    transform: Transform | None
    batch_transform: BatchTransform | None

    def examples(self, task: BatchTask) -> list[Example]:
        """Return the task's examples, after the transform."""
        data, schema = task.data, self.schema
        assert isinstance(data, UnpaddedBatch)
        if schema.batch_size and len(data.ids) < schema.batch_size:  # The plan made it short, so Collate must not warn.
            schema = replace(schema, batch_size=None)
        origins = zip(data.ids, data.is_filler, data.sources, repeat(schema))
        columns = {name: chunk.to_python() for name, chunk in data.columns.items()}
        examples = kernels.make_examples(Example, origins, columns, ABSENT)
        if self.transform is not None:
            examples = self._transform_examples(self.transform, examples, data.copies, task.epoch, schema)
        if not schema.plan.shuffle and any(data.is_filler):
            _hide_labels_of_fillers(examples, schema)
        return examples

    def batch(self, collate: CollateFunction, task: BatchTask) -> Any:
        """Return the task's batch, after both transforms."""
        batch = task.data if isinstance(task.data, Batch) else collate(self.examples(task))
        if self.batch_transform is None:
            return batch
        try:
            result = self.batch_transform(batch, make_generator(("batch", *self.batch_key(task))))
        except Exception as error:
            example_id, source, _ = task.first
            first = f"example {example_id} of {self.dataset_names[source]}"
            error.add_note(f"in the transform of the batch that begins with {first}")
            raise
        if result is None:
            raise UsageError("batch_transform must return the batch, but gave None")
        return result

    def batch_key(self, task: BatchTask) -> Key:
        """Return the key of a batch's random numbers."""
        return self.schema.plan.seed, task.epoch, *task.first

    def _transform_examples(
        self, transform: Transform, examples: list[Example], copies: list[int], epoch: int, schema: ExampleSchema
    ) -> list[Example]:
        results = []
        replaced: set[str] = set()
        for example, copy in zip(examples, copies, strict=True):
            example_id, _, source, _ = example.origin
            before = {name: example.get(name) for name in schema.list_only} if schema.list_only else None
            rng = make_generator(("transform", schema.plan.seed, epoch, example_id, source, copy))
            try:
                result = transform(example, rng)
            except Exception as error:
                error.add_note(f"in the transform of example {example_id} of {self.dataset_names[source]}")
                raise
            if not isinstance(result, Mapping):
                raise UsageError(
                    f"a transform must return the example, but gave {result!r:.60} for example {example_id}"
                )
            if before:
                replaced.update(name for name, value in before.items() if result.get(name) is not value)
            results.append(Example(result))

        if schema.plan.max_tokens:  # Collate checks this too, but the user's own collate function would not.
            columns = (result.get(name) for result in results for name in schema.length_columns)
            longest = max((len(tokens) for tokens in columns if isinstance(tokens, Sized)), default=0)
            check_max_tokens(len(results), longest, schema.plan, examples[0].id)
        if replaced:  # Stored values that could not be a tensor may have become values that can.
            schema = replace(schema, list_only=tuple(name for name in schema.list_only if name not in replaced))
        for example, result in zip(examples, results, strict=True):
            result.origin = *example.origin[:3], schema
        return results


def _hide_labels_of_fillers(examples: list[Example], schema: ExampleSchema) -> None:
    """Set the labels of fillers to -100, so that no metric counts them twice, whichever function collates them."""
    names = [name for name, field in schema.fields.items() if field.holds_labels]
    for example in examples:
        if not example.filler:
            continue
        for name in names:
            if isinstance(example.get(name), list):
                example[name] = [LABEL_PAD] * len(example[name])
            elif isinstance(example.get(name), int):
                example[name] = LABEL_PAD


def seed_global_generators(*key: int | str) -> None:
    """Give the global random generators of a worker process streams of their own."""
    random.seed(hash_key(("random", *key)))
    np.random.seed(np.frombuffer(hash_key(("numpy", *key)).to_bytes(16, "little"), "<u4"))
    torch.default_generator.manual_seed(hash_key(("torch", *key)) % 2**63)


class TransformPool:
    """Builds the batches of one pass in order. Any free worker takes the next task.

    With no processes and at most one worker, the batches are built in the calling thread.
    """

    def __init__(self, builder: BatchBuilder, collate: CollateFunction, workers: int, processes: bool) -> None:
        self._workers = workers
        self._uses_processes = processes and workers > 0
        self._is_stopped = multiprocessing.RawValue(ctypes.c_bool) if self._uses_processes else ctypes.c_bool()
        if builder.transform and workers:  # Otherwise stopping would wait for a whole batch of a slow transform.
            builder = replace(builder, transform=partial(_unless_stopped, self._is_stopped, builder.transform))
        self._build = partial(builder.batch, collate)
        self._executor: Executor | None = None
        if self._uses_processes:
            self._executor = start_processes(workers, partial(_prepare_process, builder, collate))
            self._executor.submit(int)  # This forks now, before the pass has threads that could hold a lock.
        elif workers > 1:
            self._executor = ThreadPoolExecutor(workers, "shardio-worker")

    def map(self, tasks: Iterable[BatchTask]) -> Iterator[Any]:
        """Yield the batch of each task."""
        build = _build_in_process if self._uses_processes else self._build
        with explain_dead_worker():
            for batch in map_in_order(self._executor, build, zip(tasks), 2 * self._workers):
                yield pickle.loads(batch) if self._uses_processes else batch

    def stop(self) -> None:
        """Make the running transforms give up at their next example."""
        self._is_stopped.value = True

    def join(self, wait: bool) -> None:
        """End the workers."""
        if self._executor:
            self._executor.shutdown(wait, cancel_futures=True)


def _unless_stopped(is_stopped: ctypes.c_bool, transform: Transform, example: Example, rng: np.random.Generator) -> Any:
    if is_stopped.value:
        raise UsageError("the loader was closed during this pass")
    return transform(example, rng)


# These are set in each worker process of a TransformPool.
_process_builder: BatchBuilder
_process_collate: CollateFunction


def _prepare_process(builder: BatchBuilder, collate: CollateFunction) -> None:
    global _process_builder, _process_collate
    _process_builder, _process_collate = builder, collate
    torch.set_num_threads(1)  # A forked thread pool would hang, and the cores are shared out by process anyway.


def _build_in_process(task: BatchTask) -> bytes:
    """Return the pickled batch. The pool's own pickler would send each tensor through shared memory, which is slow."""
    seed_global_generators(*_process_builder.batch_key(task))  # So the draws do not depend on which worker runs it.
    try:
        batch = _process_builder.batch(_process_collate, task)
    except Exception as error:
        if _survives_pickling(error):
            raise
        description = "".join(traceback.format_exception(error)).strip()
    else:
        try:
            return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise UsageError(f"a batch cannot be sent from a worker process: {error}") from error
    # An error that cannot be unpickled would break the pool. It is sent as text, and is not even this one's context.
    raise ShardError(f"a worker process raised an error that cannot be sent as it is:\n{description}")


def _survives_pickling(error: Exception) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True
