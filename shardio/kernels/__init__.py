"""The innermost loops, compiled from C where a compiler was found, and otherwise in numpy and plain Python.

`reference.py` defines what each function does, and the C files beside it do the same faster. The functions take and
return plain arrays and lists, and make no decisions. `SHARDIO_KERNEL=off` forces the reference.
"""

import os
from importlib.util import find_spec

from shardio.kernels.reference import copy_rows, longest_in_batches, pad_batch, transpose_batches

__all__ = ["IS_COMPILED", "copy_rows", "longest_in_batches", "pad_batch", "transpose_batches"]

IS_COMPILED = os.environ.get("SHARDIO_KERNEL") != "off" and find_spec("shardio.kernels._compiled") is not None
