"""Drive a write: stage the parts on all cores, then combine and commit them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from shardio.errors import InputError
from shardio.format.manifest import Manifest
from shardio.sources.base import Part, Place
from shardio.storage.local import PathLike
from shardio.write import checks
from shardio.write.combine import combine
from shardio.write.options import Options
from shardio.write.output import open_output
from shardio.write.pool import in_order, processes
from shardio.write.stage import Report, stage_part


class Observer:
    """Hears how a write is going. This one ignores it."""

    def parsed(self, size: int, examples: int) -> None:
        """One more part is staged."""

    def skipped(self, place: Place, reason: str) -> None:
        """A bad record was left out."""

    def combined(self, examples: int) -> None:
        """More examples have reached their shards."""


def convert(
    parts: Iterable[Part],
    path: PathLike,
    options: Options,
    *,
    append: bool = False,
    overwrite: bool = False,
    workers: int = 1,
    shuffle_seed: int | None = None,
    observer: Observer,
) -> Manifest:
    """Write the parts' records to `path`, in their own order or, given a seed, shuffled."""
    with open_output(path, append=append, overwrite=overwrite, resumable=True) as output:
        parts = iter(parts)
        first = list(islice(parts, workers))  # a small input should not pay for processes that it cannot use
        staged = []
        with processes(len(first)) as pool:
            tasks = ((part, number, output.staging, options) for number, part in enumerate(chain(_drain(first), parts)))
            for report in _reviewed(in_order(pool, stage_part, tasks, workers + 1), options, observer):
                observer.parsed(report.size, report.examples)
                if report.examples:
                    staged.append(output.staging.scratch(report.name))
        if not staged:  # a producer that failed upstream of a pipe must not replace a dataset with nothing
            raise InputError("the input holds no examples, so nothing was written")
        new = combine(
            staged,
            output.folder,
            options,
            base=output.base,
            workers=workers,
            shuffle_seed=shuffle_seed,
            advance=observer.combined,
        )
        output.commit(new)
        return new


def _drain(parts: list[Part]) -> Iterator[Part]:
    """Let go of each part once it is taken: it may hold its data."""
    while parts:
        yield parts.pop(0)


def _reviewed(reports: Iterable[Report], options: Options, observer: Observer) -> Iterator[Report]:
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
                raise InputError(f"{place.after(earlier)}: {reason}")
            observer.skipped(place.after(earlier), reason)
        yield report
