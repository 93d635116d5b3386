"""Drive a write: stage the parts on all cores, then combine and commit them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from itertools import chain, islice

from shardio.errors import InputError, whole_number
from shardio.format.manifest import Manifest
from shardio.parallel import map_in_order, processes
from shardio.sources.parts import Part
from shardio.storage.folders import StorageOptions
from shardio.storage.local import Folder, PathLike
from shardio.write import checks
from shardio.write.executors import running
from shardio.write.finish import finish
from shardio.write.observer import Observer
from shardio.write.options import WriteOptions
from shardio.write.output import Output, open_output
from shardio.write.stage import PART_NAME, Report, stage_part


class BadRecordError(InputError):
    """A fault that `skip_bad` would pass over."""


def convert(
    parts: Iterable[Part],
    path: PathLike,
    options: WriteOptions,
    *,
    append: bool = False,
    overwrite: bool = False,
    workers: int = 1,
    shuffle_seed: int | None = None,
    observer: Observer,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> Manifest:
    """Write the parts' records to `path`, in their own order or, given a seed, shuffled.

    With an executor, both phases run there, and `workers` is the least number of tasks that it is taken to run at once.
    """
    if shuffle_seed is not None:
        shuffle_seed = whole_number("the seed", shuffle_seed, None)
    with open_output(
        path, append=append, overwrite=overwrite, resumable=True, storage_options=storage_options
    ) as output:
        staged = _stage(iter(parts), output, options, workers, observer, executor)
        if not staged:  # a producer that failed upstream of a pipe must not replace a dataset with nothing
            raise InputError("the input holds no examples, so nothing was written")
        return finish(
            staged, output, options, workers=workers, shuffle_seed=shuffle_seed, observer=observer, executor=executor
        )


def _stage(
    parts: Iterator[Part],
    output: Output,
    options: WriteOptions,
    workers: int,
    observer: Observer,
    executor: Executor | None,
) -> list[Folder]:
    """The first phase. What an earlier run staged from another input is deleted as its successor arrives."""
    staging = output.staging
    earlier: dict[str, set[str]] = {}
    for name in () if staging.remote else filter(PART_NAME.fullmatch, staging.names()):  # there, it may be a rival's
        earlier.setdefault(name.partition("-")[0], set()).add(name)
    staged, resumed = [], []

    def replacing(results: Iterable[list[Report]]) -> Iterator[Report]:
        for number, reports in enumerate(results):
            yield from reports
            for name in earlier.pop(f"{number:05}", set()) - {report.name for report in reports}:
                staging.scratch(name).remove_all()

    with _staging(parts, output, options, workers, executor) as results:
        for report in _reviewed(replacing(results), options, observer):
            observer.parsed(report.size, report.examples)
            if report.examples:
                staged.append(staging.scratch(report.name))
            if report.resumed:
                resumed.append(report.examples)
    for name in chain.from_iterable(earlier.values()):
        staging.scratch(name).remove_all()
    if resumed:
        observer.resumed(len(resumed), sum(resumed))
    return staged


@contextmanager
def _staging(
    parts: Iterator[Part], output: Output, options: WriteOptions, workers: int, executor: Executor | None
) -> Iterator[Iterator[list[Report]]]:
    # A small input should not pay for processes that it cannot use, and only this process sees its own memory.
    first = [] if executor or output.folder.path.startswith("memory:") else list(islice(parts, workers))
    tasks = ((part, number, output.staging, options) for number, part in enumerate(chain(_drain(first), parts)))
    if executor:
        with running(executor, workers, output.work) as runner:
            yield runner.map(stage_part, tasks)
    else:
        with processes(len(first)) as pool:
            yield map_in_order(pool, stage_part, tasks, workers + 1)


def _drain(parts: list[Part]) -> Iterator[Part]:
    """Let go of each part once it is taken: it may hold its data."""
    while parts:
        yield parts.pop(0)


def _reviewed(reports: Iterable[Report], options: WriteOptions, observer: Observer) -> Iterator[Report]:
    """Give places their true line numbers, and raise or pass on the faults."""
    shapes: checks.Shapes = {}
    lines = 0
    for report in reports:
        earlier = lines if report.continues else 0
        lines = earlier + report.lines
        for name, (shape, place) in report.shapes.items():
            if shapes.setdefault(name, (shape, place.after(earlier)))[0] != shape:
                raise InputError(f"{place.after(earlier)}: {checks.explain((name, shape), shapes)}")
        for place, fault in report.faults:
            reason = checks.explain(fault, shapes)
            if not options.skip_bad:
                raise BadRecordError(f"{place.after(earlier)}: {reason}")
            observer.skipped(place.after(earlier), reason)
        for name, why in report.demoted.items():
            observer.demoted(name, why)
        yield report
