"""Writing: from records to a committed dataset. Begin with `write_dataset` in pipeline.py, which calls every step.

Other packages import only the names below.
"""

from shardio.write.commit import BusyError, OccupiedError
from shardio.write.executors import dask_executor
from shardio.write.options import Labels, Observer, WriteOptions
from shardio.write.pipeline import claim_output, merge_datasets, writable, write_dataset, write_source
from shardio.write.validate import BadRecordError

__all__ = [
    "BadRecordError",
    "BusyError",
    "Labels",
    "Observer",
    "OccupiedError",
    "WriteOptions",
    "claim_output",
    "dask_executor",
    "merge_datasets",
    "writable",
    "write_dataset",
    "write_source",
]
