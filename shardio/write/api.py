"""The two public ways to write a dataset: `write_shards` for a whole source, and `ShardWriter` for single records."""

import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Literal, Self

from shardio.errors import InputError, ShardWarning, UsageError
from shardio.parallel import cores
from shardio.read.subset import Subset
from shardio.sources.objects import snapshot
from shardio.sources.options import SourceOptions
from shardio.sources.parts import PART_BYTES, RUN_RECORDS, Place, Records
from shardio.sources.registry import FormatName
from shardio.storage.interface import Folder, PathLike, StorageOptions
from shardio.write import validate
from shardio.write.options import SHARD_SIZE, Labels, Observer, WriteOptions
from shardio.write.pipeline import claim_output, writable, write_dataset, write_source
from shardio.write.report import ReportReviewer
from shardio.write.stage import PartBuilder

_MAX_OMISSIONS_SHOWN = 10


def write_shards(
    source: PathLike | Iterable[PathLike] | Subset | Iterable[Mapping[str, Any]],
    path: PathLike,
    *,
    format: FormatName | None = None,
    encoding: str | None = None,
    eos: str | None = None,
    group_by: str | None = None,
    separator: str | None = None,
    parallel: str | Iterable[str] | None = None,
    spans: str | None = None,
    tokenizer: Any = None,
    fields: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    labels: Labels = (),
    shard_size: int | str = SHARD_SIZE,
    append: bool = False,
    overwrite: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    skip_bad: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Write files or records to a dataset, as `shardio write` does.

    The dataset appears whole or not at all. If the call is interrupted, the same call again continues it. Files and
    records that are left out are listed in a `ShardWarning`, and each doubtful choice in reading them gets one too.

    Args:
        source: A file, folder, glob or URL, a list of those, a Hugging Face dataset, a pandas DataFrame, a pyarrow
            Table, or any iterable of dicts. It may also be a subset from `split`, `head` or `select`, which keeps its
            dataset's label ids, padding and tokenizer. A `ShardReader` keeps them too, except that lists of strings are
            numbered anew, with a warning if that changes a label's id.
        path: The folder or URL of the dataset. It must be new or empty, unless `append` or `overwrite` is set.
        format: The format of the files. By default it is told from their content.
        encoding: The encoding of text that is not UTF-8 or UTF-16, such as "cp1252".
        eos: A word with which to end each line of plain text.
        group_by: In a table with one token to a row, the column that tells the sentences apart.
        separator: The character between a word and its tag, or between the cells of a row.
        parallel: The sources are files whose lines belong together, one for each of these columns.
        spans: The field that holds character spans. They and the record's text become `token` and `tag`.
        tokenizer: A fast tokenizer from transformers, or its name or folder. The model's inputs are then stored in
            place of the records' `text`, `messages`, or words and tags.
        fields: Keep only these fields, named as in the input.
        rename: New names for fields, by their names in the input.
        labels: The columns that hold labels, besides those with names such as `tag` and `label`. A dict also gives
            each column's labels in the order of their ids. A column of one string for each example must be named here
            to get ids.
        shard_size: The most bytes in a shard, as a number or as text such as "500KB".
        append: Add the examples to the dataset at `path`, whose ids stay the same.
        overwrite: Replace the dataset at `path`.
        shuffle: Store the examples in a random order.
        seed: Decides that order.
        skip_bad: Leave out bad records. By default, the first one raises an `InputError`.
        workers: The number of processes. The default is one for each core. With an `executor`, the least number of
            tasks that it runs at once.
        executor: Runs the work instead, as Dask's `client.get_executor()` does on a cluster. Its workers must see the
            input and the output.
        storage_options: Options for fsspec, such as credentials, for the URLs in `source` and `path`.

    Returns:
        The number of examples that this call wrote.

    Example:
        >>> from shardio import write_shards
        >>> examples = write_shards("corpus.jsonl", "shuffled/", shuffle=True)
        >>> write_shards([{"token": ["Dogs", "bark"], "tag": ["NOUN", "VERB"]}], "shuffled/", append=True)
        1
    """
    options = WriteOptions.of(shard_size, labels, skip_bad)
    if not isinstance(executor, Executor | None):
        raise UsageError(
            f"executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(), "
            f"not a {type(executor).__name__}"
        )
    reading = SourceOptions.of(
        format=format,
        encoding=encoding,
        eos=eos,
        fields=fields,
        rename=rename,
        group_by=group_by,
        separator=separator,
        parallel=parallel,
        spans=spans,
        storage_options=storage_options,
    )
    if seed != 0 and not shuffle:
        warnings.warn("seed has no effect without shuffle=True: the order stays as it is", ShardWarning, stacklevel=2)
    log = _WriteLog()
    write_source(
        source,
        path,
        reading,
        options,
        tokenizer=tokenizer,
        append=append,
        overwrite=overwrite,
        shuffle_seed=seed if shuffle else None,
        workers=workers,
        executor=executor,
        observer=log,
    )
    log.warn_of_notes()
    if log.omissions:
        heading = f"{writable(path, storage_options).label} was written without {log.omissions:,} of its inputs:"
        warnings.warn("\n".join([heading, *log.first_omissions]), ShardWarning, stacklevel=2)
    return log.examples


class _WriteLog(Observer):
    """Collects what a write reports when it ends, so that a warning that is raised as an error cannot cut it short."""

    def __init__(self) -> None:
        super().__init__()
        self.examples = 0
        self.notes: list[str] = []
        self.omissions = 0
        self.first_omissions: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)

    def warn_of_notes(self) -> None:
        for note in self.notes:
            warnings.warn(note, ShardWarning, stacklevel=3)

    def parsed(self, size: int, examples: int) -> None:
        self.examples += examples

    def skipped(self, place: Place, reason: str) -> None:
        self.left_out(f"{place}: {reason}")

    def left_out(self, why: str) -> None:
        self.omissions += 1
        if self.omissions <= _MAX_OMISSIONS_SHOWN:
            self.first_omissions.append(why)


class _ClosingLog(_WriteLog):
    """Collects the notes of `ShardWriter.close`, except those on demoted columns, which only staging reports."""

    def demoted(self, column: str, why: str) -> None:
        pass


class ShardWriter:
    """Writes a dataset one record at a time.

    The dataset appears whole when the `with` block ends or `close` is called. If the block raises, nothing changes.

    Args:
        path: The folder or URL of the dataset. It must be new or empty, unless `append` or `overwrite` is set.
        shard_size: The most bytes in a shard, as a number or as text such as "500KB".
        labels: The columns that hold labels, besides those with names such as `tag` and `label`. A dict also gives
            each column's labels in the order of their ids. A column of one string for each example must be named here
            to get ids.
        append: Add the records to the dataset at `path`, whose ids stay the same.
        overwrite: Replace the dataset at `path`.
        storage_options: Options for fsspec, such as credentials, if `path` is a URL.

    Example:
        >>> from shardio import ShardWriter
        >>> with ShardWriter("tiny/", labels={"tag": ["NOUN", "VERB"]}) as writer:
        ...     writer.write({"token": ["Dogs", "bark"], "tag": ["NOUN", "VERB"]})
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
            claim_output(path, storage_options, append=append, overwrite=overwrite, resumable=False)
        )
        self._state: Literal["open", "closed", "abandoned"] = "open"
        self._position = 0
        self._shapes: validate.Shapes = {}
        # Records gather into a run, runs into a part, and each full part is staged.
        self._records: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._places: list[Place] = []
        self._part = PartBuilder(self._options)
        self._part_bytes = 0
        self._staged: list[Folder] = []
        self._log = _WriteLog()
        self._reviewer = ReportReviewer(self._options, self._log)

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
        """Add a copy of one record. A bad record raises an `InputError`, and the writer stays usable.

        Args:
            record: A dict of JSON values, tuples, numpy arrays or tensors.

        Example:
            >>> from shardio import ShardWriter
            >>> with ShardWriter("numbers/") as writer:
            ...     writer.write({"token_idx": (4, 8, 15), "id": "first"})
        """
        self._require_open()
        place = Place(self._output.folder.label, self._position, "record")
        self._position += 1
        copy, size = snapshot(record)
        validate.learn_shapes(Records([copy], [size], lambda _: place), self._shapes)
        if fault := validate.find_fault(copy, self._shapes, self._options.is_labels):
            raise InputError(f"{place}: {validate.explain(fault, self._shapes)}")
        self._records.append(copy)
        self._places.append(place)
        self._sizes.append(size)
        self._part_bytes += size
        if len(self._records) == RUN_RECORDS or self._part_bytes >= PART_BYTES:
            try:
                self._flush(is_last=False)
            except BaseException as error:  # Records may be lost, so this write must never commit.
                self._abandon(error)
                raise

    def close(self) -> None:
        """Commit the dataset. A `with` block does this when it ends, and a second call does nothing.

        Example:
            >>> from shardio import ShardWriter
            >>> writer = ShardWriter("greeting/")
            >>> writer.write({"token": ["Hello"]})
            >>> writer.close()
        """
        if self._state == "closed":
            return
        self._require_open()
        self._state = "abandoned"  # It stays so if the commit fails.
        closing_log = _ClosingLog()
        with self._claim:
            self._flush(is_last=True)
            self._reviewer.finish()
            write_dataset(self._output, self._options, datasets=self._staged, workers=cores(), observer=closing_log)
        self._state = "closed"
        self._log.warn_of_notes()
        closing_log.warn_of_notes()

    def _flush(self, is_last: bool) -> None:
        """Add the waiting records to the part, and stage that if it is full or the last."""
        self._part.add_run(Records(self._records, self._sizes, self._places.__getitem__))
        self._records, self._sizes, self._places = [], [], []
        if self._part.report.examples and (is_last or self._part_bytes >= PART_BYTES):
            self._reviewer.review(self._part.report)
            folder = self._output.work.scratch(f"{len(self._staged):05}")
            folder.make()
            self._part.write(folder)
            self._staged.append(folder)
            self._part, self._part_bytes = PartBuilder(self._options), 0

    def _abandon(self, error: BaseException) -> None:
        if self._state == "open":
            self._state = "abandoned"
            self._claim.__exit__(type(error), error, error.__traceback__)

    def _require_open(self) -> None:
        if self._state != "open":
            raise UsageError(f"the writer of {self._output.folder.label} is {self._state}")
