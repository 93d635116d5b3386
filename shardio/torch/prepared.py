"""Guards against a DataLoader that Accelerate has prepared, as the Hugging Face Trainer does with every dataset.

Accelerate splits what it reads over the processes, and tells the dataset nothing. But its loaders are on the call stack
whenever they use the dataset, and they call `set_epoch` on every rank before each pass and before they exchange any
batch. An error raised then stops all ranks alike.
"""

import sys
import warnings
from types import FrameType
from typing import Any

from torch.utils.data import default_collate, default_convert

from shardio.errors import ShardWarning, UsageError
from shardio.torch.collate import Collate

_MODULE = "accelerate.data_loader"
_DISPATCHER, _READER, _SPLITTER = "DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard"
_USE_LOADER = (
    "Iterate over shardio.Loader(ds, device=accelerator.device) in place of the prepared DataLoader; "
    "with a Trainer, return it from get_train_dataloader (see docs/distributed.md)"
)
_NO_DISPATCH = "dispatch_batches=False in Accelerate's DataLoaderConfiguration or in the Trainer's accelerator_config"


def refuse_second_split(world: int) -> None:
    """For a dataset that gives each of `world` ranks its share."""
    if world == 1:
        return
    splitters = _callers(_SPLITTER) + [getattr(loader, "state", None) for loader in _callers(_DISPATCHER)]
    if any(getattr(splitter, "num_processes", 1) > 1 for splitter in splitters):
        raise UsageError(
            f"this dataset gives each of {world} ranks its share, and Accelerate's prepared DataLoader would split "
            f"that share again and lose the rest. {_USE_LOADER}. Or let Accelerate split: give the dataset "
            f"distributed=False, and set {_NO_DISPATCH}"
        )


def is_calling() -> bool:
    return bool(_callers(_DISPATCHER, _READER))


def check_loader(dataset: object, examples: int, collate: object = None) -> None:
    """For a dataset that is read whole. It delivers batches if it has a `collate`, else examples."""
    for loader in _callers(_DISPATCHER):
        if loader.dataset is dataset and _gets_batch(loader.collate_fn, collate):
            raise UsageError(
                f"Accelerate's dispatcher takes only dicts and tuples of tensors, not a shardio Batch. {_USE_LOADER}. "
                f"Or set {_NO_DISPATCH}"
            )
    for loader in _callers(_READER):
        splitter = loader.dataset
        if not _is_a(splitter, _SPLITTER) or splitter.dataset is not dataset:
            continue
        if collate is not None:
            raise UsageError(f"Accelerate cannot split ds.batches() over processes. {_USE_LOADER}")
        step = (splitter.batch_size or 1) * (1 if splitter.split_batches else splitter.num_processes)
        if (examples % step or loader.num_workers > 1) and not splitter.drop_last:
            warnings.warn(
                "Accelerate fills up each worker's last step by repeating examples, which not even gather_for_metrics "
                f"leaves out, so metrics and len() may be off. {_USE_LOADER}",
                ShardWarning,
                stacklevel=2,
            )


def _gets_batch(collate_fn: object, collate: object) -> bool:
    if collate is not None:
        return type(collate) is Collate and collate_fn is default_convert
    collate_fn = getattr(collate_fn, "data_collator", collate_fn)  # the Trainer wraps it to remove columns
    return type(collate_fn) is Collate or collate_fn is default_collate


def _callers(*kinds: str) -> list[Any]:
    """Accelerate's objects of these classes that have a method on the call stack. A forked worker inherits it."""
    found = {}
    frame: FrameType | None = sys._getframe() if _MODULE in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__") == _MODULE and _is_a(caller := frame.f_locals.get("self"), *kinds):
            found[id(caller)] = caller
        frame = frame.f_back
    return list(found.values())


def _is_a(value: object, *kinds: str) -> bool:
    return any(base.__module__ == _MODULE and base.__name__ in kinds for base in type(value).__mro__)
