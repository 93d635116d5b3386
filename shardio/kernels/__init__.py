"""The innermost loops, compiled from C where a compiler was found, and otherwise in numpy and plain Python.

`reference.py` defines what each function does, and the C files beside it do the same faster. The functions take and
return plain arrays and lists, and make no decisions. `SHARDIO_KERNEL=off` forces the reference.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from shardio.kernels import reference

_IS_OFF = os.environ.get("SHARDIO_KERNEL", "").lower() in ("off", "0", "false", "no", "none")
IS_COMPILED = not _IS_OFF and find_spec("shardio.kernels._compiled") is not None

_loading = reference
if IS_COMPILED and not TYPE_CHECKING:  # mypy takes the signatures from the reference.
    _loading = import_module("shardio.kernels._compiled")

checksums = _loading.checksums
cut_into_views = _loading.cut_into_views
flatten_ints = _loading.flatten_ints
gather_rows = _loading.gather_rows
make_examples = _loading.make_examples
make_lists = _loading.make_lists
pad_ints = _loading.pad_ints
pad_rows = _loading.pad_rows
ranges = _loading.ranges
read_origins = _loading.read_origins
read_ranges = _loading.read_ranges
seed_state = _loading.seed_state
shuffle_keys = _loading.shuffle_keys

if IS_COMPILED:  # The reference of this one is parsing each line with orjson, as sources/scan.py explains.
    from shardio.kernels._compiled import JsonLinesScanner as JsonLinesScanner
