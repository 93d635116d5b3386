"""ShardWriter: a dataset from records handed over one at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from shardio.errors import InputError, UsageError
from shardio.parallel import cores
from shardio.sources.objects import snapshot
from shardio.sources.parts import PART_BYTES, RUN_RECORDS, Place, Records
from shardio.storage.folders import StorageOptions
from shardio.storage.local import Folder, PathLike
from shardio.write import checks
from shardio.write.finish import finish
from shardio.write.observer import Observer
from shardio.write.options import SHARD_SIZE, Labels, WriteOptions
from shardio.write.output import open_output
from shardio.write.stage import Stage


class ShardWriter:
    """Writes records to a new dataset, which appears whole when the `with` block ends, or not at all.

    `labels` names more columns of labels, or maps columns to their labels in the order of their ids.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        shard_size: int | str = SHARD_SIZE,
        labels: Labels = (),
        append: bool = False,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._options = WriteOptions.of(shard_size, labels)
        self._claim = ExitStack()
        self._output = self._claim.enter_context(
            open_output(path, append=append, overwrite=overwrite, resumable=False, storage_options=storage_options)
        )
        self._state = "open"
        self._offered = 0
        self._shapes: checks.Shapes = {}
        self._records: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._stage, self._size = Stage(self._options), 0
        self._staged: list[Folder] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    def write(self, record: Mapping[str, Any]) -> None:
        """Add a record: JSON values, tuples, numpy arrays or tensors. A bad one raises and leaves the writer usable."""
        self._require_open()
        place = Place(self._output.folder.label, self._offered, "record")
        self._offered += 1
        copy, size = snapshot(record)
        checks.learn_shapes(Records([copy], [size], lambda _: place), self._shapes)
        if fault := checks.fault(copy, self._shapes):
            raise InputError(f"{place}: {checks.explain(fault, self._shapes)}")
        self._records.append(copy)
        self._sizes.append(size)
        self._size += size
        if len(self._records) == RUN_RECORDS or self._size >= PART_BYTES:
            try:
                self._flush(last=False)
            except BaseException as error:  # records are lost, so this write must never commit
                self._abandon(error)
                raise

    def close(self) -> None:
        """Commit the dataset."""
        if self._state == "closed":
            return
        self._require_open()
        self._state = "abandoned"
        with self._claim:
            self._flush(last=True)
            finish(self._staged, self._output, self._options, workers=cores(), observer=Observer())
        self._state = "closed"

    def _flush(self, last: bool) -> None:
        place = Place(self._output.folder.label)
        self._stage.add(Records(self._records, self._sizes, lambda _: place))
        self._records, self._sizes = [], []
        if self._stage.report.examples and (last or self._size >= PART_BYTES):
            self._staged.append(self._output.work.scratch(f"{len(self._staged):05}"))
            self._stage.write(self._staged[-1])
            self._stage, self._size = Stage(self._options), 0

    def _abandon(self, error: BaseException) -> None:
        if self._state == "open":
            self._state = "abandoned"
            self._claim.__exit__(type(error), error, error.__traceback__)

    def _require_open(self) -> None:
        if self._state != "open":
            raise UsageError(f"the writer of {self._output.folder.label} is {self._state}")
