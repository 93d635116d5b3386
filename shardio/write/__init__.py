"""Writing: from records to a committed dataset. Other packages import only the names below."""

from shardio.write.cluster import dask_executor
from shardio.write.convert import BadRecordError
from shardio.write.convert import convert as write_parts
from shardio.write.merge import merge as merge_datasets
from shardio.write.observer import Observer
from shardio.write.options import Labels, WriteOptions
from shardio.write.output import BusyError, OccupiedError, writable
from shardio.write.write_shards import write_source

__all__ = [
    "BadRecordError",
    "BusyError",
    "Labels",
    "Observer",
    "OccupiedError",
    "WriteOptions",
    "dask_executor",
    "merge_datasets",
    "writable",
    "write_parts",
    "write_source",
]
