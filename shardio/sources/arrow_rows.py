"""Arrow record batches as parts, whether they come from a file or from a Hugging Face dataset.

A part holds an Arrow stream, so that the slow step of making Python values is left to the workers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardio.errors import InputError, ShardError, listing
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    LabelNames,
    Parser,
    Place,
    Records,
    group_into_runs,
)

BATCH_BYTES = 1 << 20
BATCH_ROWS = 1024


@contextmanager
def using_pyarrow(source: str) -> Iterator[Any]:
    """Yield the pyarrow module, which is optional, and turn its errors into InputErrors that name `source`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ShardError(
            f"{source}: Parquet and Arrow need the arrow extra: run `pip install '.[arrow]'` in shardio's source "
            "folder, or `pip install pyarrow`"
        ) from error
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The fault is the disk's, not the table's.
            raise
        raise InputError(f"{source}: the table is damaged or cut short: {str(error).strip()}") from error


@dataclass(frozen=True)
class ArrowParser(Parser):
    """Gives each row of an Arrow stream as a record."""

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        with using_pyarrow(source) as pa:
            batches = list(pa.ipc.open_stream(data))
            yield from group_into_runs(self._entries(batches, source), sum(map(len, batches)))

    def _entries(self, batches: list[Any], source: str) -> Iterator[tuple[Any, int, Place]]:
        number = 0
        for batch in batches:
            batch.validate(full=True)  # Arrow files have no checksums, and pyarrow would follow damaged offsets.
            size = batch.nbytes // len(batch)
            for row in batch.to_pylist():
                number += 1
                yield row, size, Place(source, number, "row")


def pack_batches(
    batches: Iterable[Any], source: str, fields: Sequence[str] | None, count_earlier_rows: Callable[[], int] = lambda: 0
) -> Iterator[bytes]:
    """Pack these fields of the batches into Arrow streams of about PART_BYTES, for `ArrowParser`."""
    with using_pyarrow(source) as pa:
        held: list[Any] = []
        size = rows = 0
        for whole in batches:
            for batch in _small_slices(_storable_columns(pa, whole, source, fields)):
                if batch.nbytes > MAX_RECORD_BYTES:
                    raise InputError(f"{source}, row {count_earlier_rows() + rows + 1}: {TOO_LARGE}")
                held.append(batch)
                size += batch.nbytes + len(batch)
                rows += len(batch)
                if size >= PART_BYTES:
                    yield _serialize(pa, held)
                    held, size = [], 0
        if held:
            yield _serialize(pa, held)


def _small_slices(batch: Any) -> Iterator[Any]:
    if len(batch) > 1 and (batch.nbytes > 2 * BATCH_BYTES or len(batch) > 4 * BATCH_ROWS):
        yield from _small_slices(batch.slice(0, len(batch) // 2))
        yield from _small_slices(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch


def _serialize(pa: Any, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


def _storable_columns(pa: Any, batch: Any, source: str, fields: Sequence[str] | None) -> Any:
    """A batch of the wanted columns, with dates and decimals as text. Refuses what JSON could not hold."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise InputError(f"{source} has two columns of one name, among {listing(names, 40)}")
    wanted = names if fields is None else [name for name in fields if name in names]
    if fields and not wanted:
        raise InputError(f"{source} has no field {listing(fields)}; its fields are {listing(names, 40)}")
    columns = {}
    for name in wanted:
        values = batch.column(name)
        if pa.types.is_dictionary(values.type):  # Otherwise every slice would carry the whole dictionary.
            values = values.dictionary_decode()
        stored_type = _with_dates_as_text(pa, values.type)
        if not _is_json_type(pa, stored_type):
            raise InputError(
                f"{source}: field {name!r} holds {stored_type}, which cannot be stored: leave it out with --fields"
            )
        columns[name] = values if stored_type == values.type else values.cast(stored_type)
    return pa.RecordBatch.from_pydict(columns)


def _with_dates_as_text(pa: Any, arrow_type: Any) -> Any:
    """The type with strings in the place of its dates, times and decimals, at any depth."""
    if pa.types.is_temporal(arrow_type) or pa.types.is_decimal(arrow_type):
        return pa.string()
    old_fields = [arrow_type.field(number) for number in range(arrow_type.num_fields)]
    fields = [field.with_type(_with_dates_as_text(pa, field.type)) for field in old_fields]
    if fields == old_fields or pa.types.is_union(arrow_type):
        return arrow_type
    if pa.types.is_map(arrow_type):
        return pa.map_(*fields[0].type)
    return pa.struct(fields) if pa.types.is_struct(arrow_type) else pa.large_list(fields[0])


def _is_json_type(pa: Any, arrow_type: Any) -> bool:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if pa.types.is_dictionary(arrow_type):
        return _is_json_type(pa, arrow_type.value_type)
    if pa.types.is_nested(arrow_type):
        return all(_is_json_type(pa, arrow_type.field(number).type) for number in range(arrow_type.num_fields))
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    return is_number or str(arrow_type) in ("null", "bool", "string", "large_string", "string_view")


def class_label_names(features: Mapping[str, Any]) -> LabelNames:
    """The names of each ClassLabel, or list of them, among Hugging Face features or their JSON form."""
    found = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        item = _attribute(feature, "feature") or feature
        names = _attribute(item, "names")
        if isinstance(names, list) and set(map(type, names)) == {str}:
            unique: dict[str, int] = {}  # A name that is repeated gets its id added.
            found[column] = tuple(
                name if unique.setdefault(name, number) == number else f"{name} ({number})"
                for number, name in enumerate(names)
            )
    return found


def _attribute(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) else getattr(feature, name, None)
