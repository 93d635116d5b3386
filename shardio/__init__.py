"""Compressed shards and a fast, exact PyTorch loader for token/tag sequences."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardio.errors import CorruptError, InputError, ShardError, ShardWarning, StorageError, UsageError

if TYPE_CHECKING:
    from shardio.derived.derive import derive
    from shardio.derived.subwords import to_words, tokenize
    from shardio.exports.api import export
    from shardio.format.vocab import Vocab
    from shardio.read.mixture import Mixture, mix
    from shardio.read.reader import ShardReader
    from shardio.read.subset import Subset, head, select, split
    from shardio.torch.batch import Batch
    from shardio.torch.collate import Collate
    from shardio.torch.dataset import Batches, ShardDataset
    from shardio.torch.example import Example
    from shardio.torch.indexed import IndexedDataset
    from shardio.torch.loader import Loader
    from shardio.torch.stream import TokenStream
    from shardio.write.api import ShardWriter, write_shards

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Batches",
    "Collate",
    "CorruptError",
    "Example",
    "IndexedDataset",
    "InputError",
    "Loader",
    "Mixture",
    "ShardDataset",
    "ShardError",
    "ShardReader",
    "ShardWarning",
    "ShardWriter",
    "StorageError",
    "Subset",
    "TokenStream",
    "UsageError",
    "Vocab",
    "derive",
    "export",
    "head",
    "mix",
    "select",
    "split",
    "to_words",
    "tokenize",
    "write_shards",
]

# Each name is imported on first use, so that reading, writing and the command line never wait for torch.
_MODULES = {
    "Batch": "torch.batch",
    "Batches": "torch.dataset",
    "Collate": "torch.collate",
    "Example": "torch.example",
    "IndexedDataset": "torch.indexed",
    "Loader": "torch.loader",
    "Mixture": "read.mixture",
    "ShardDataset": "torch.dataset",
    "ShardReader": "read.reader",
    "ShardWriter": "write.api",
    "Subset": "read.subset",
    "TokenStream": "torch.stream",
    "Vocab": "format.vocab",
    "derive": "derived.derive",
    "export": "exports.api",
    "head": "read.subset",
    "mix": "read.mixture",
    "select": "read.subset",
    "split": "read.subset",
    "to_words": "derived.subwords",
    "tokenize": "derived.subwords",
    "write_shards": "write.api",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would otherwise take any misspelt name as valid.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'shardio' has no attribute {name!r}")
        return getattr(import_module(f"shardio.{_MODULES[name]}"), name)
