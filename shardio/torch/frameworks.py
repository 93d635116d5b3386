"""Guards for training frameworks that would otherwise lose examples in silence.

None of them tells a dataset or a loader that it is being used. But their objects are on the call stack whenever they
call one, so this module looks for them there.
"""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from shardio.errors import ShardWarning, UsageError
from shardio.torch.collate import Collate

_ACCELERATE = "accelerate.data_loader"
_DISPATCHER = "DataLoaderDispatcher"  # With this loader, rank 0 reads and sends the others their batches.
_READER = "DataLoaderShard"  # With this one, every rank reads.
_SPLITTER = "IterableDatasetShard"  # This dataset wraps ours, and keeps one rank's part of it.

_USE_LOADER = (
    "Iterate over shardio.Loader(ds, device=accelerator.device) in place of the prepared DataLoader; "
    "with a Trainer, return it from get_train_dataloader, or pass ds.indexed() (see docs/distributed.md)"
)
_NO_DISPATCH = "dispatch_batches=False in Accelerate's DataLoaderConfiguration or in the Trainer's accelerator_config"


def is_called_by_accelerate() -> bool:
    """Return whether a DataLoader that Accelerate has prepared is calling. The Trainer prepares one for every dataset.

    Such a loader calls `set_epoch` on every rank before the ranks exchange any batch, so an error that is raised there
    stops all ranks alike.
    """
    return bool(_callers(_ACCELERATE, _DISPATCHER, _READER))


def refuse_second_split(world_size: int) -> None:
    """Refuse to let Accelerate split a dataset that already gives each rank its share."""
    if world_size == 1:
        return
    splitters = _callers(_ACCELERATE, _SPLITTER)
    splitters += [getattr(loader, "state", None) for loader in _callers(_ACCELERATE, _DISPATCHER)]
    if any(getattr(splitter, "num_processes", 1) > 1 for splitter in splitters):
        raise UsageError(
            f"this dataset gives each of {world_size} ranks its share, and Accelerate's prepared DataLoader would "
            f"split that share again and lose the rest. {_USE_LOADER}. Or let Accelerate split: give the dataset "
            f"distributed=False, and set {_NO_DISPATCH}"
        )


def check_prepared_loader(dataset: object, examples: int, collate: object) -> None:
    """Check how Accelerate uses a dataset that every rank reads whole. With a `collate`, it delivers batches."""
    for loader in _callers(_ACCELERATE, _DISPATCHER):
        if loader.dataset is dataset and _yields_shardio_batches(loader.collate_fn, collate):
            raise UsageError(
                f"Accelerate's dispatcher takes only dicts and tuples of tensors, not a shardio Batch. {_USE_LOADER}. "
                f"Or set {_NO_DISPATCH}"
            )
    for loader in _callers(_ACCELERATE, _READER):
        splitter = loader.dataset
        if not _is_instance(splitter, _ACCELERATE, _SPLITTER) or splitter.dataset is not dataset:
            continue
        if collate is not None:
            raise UsageError(f"Accelerate cannot split ds.batches() over processes. {_USE_LOADER}")
        step_size = (splitter.batch_size or 1) * (1 if splitter.split_batches else splitter.num_processes)
        if (examples % step_size or loader.num_workers > 1) and not splitter.drop_last:
            warnings.warn(
                "Accelerate fills up each worker's last step by repeating examples, which not even gather_for_metrics "
                f"leaves out, so metrics and len() may be off. {_USE_LOADER}",
                ShardWarning,
                stacklevel=2,
            )


def lightning_fit_loop() -> Any:
    """Return Lightning's training loop if it is the caller, and otherwise None."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for loop in _callers(f"{package}.loops.fit_loop", "_FitLoop"):
            return loop
    return None


def set_lightning_step(fit_loop: Any, step: int) -> None:
    """Tell Lightning that it is this many batches into the epoch.

    Lightning ends an epoch when its own count reaches `len(loader)`, and takes that length before it loads the loader's
    state. After a resume on other ranks, the count that it saved no longer says how many batches are left.
    """
    progress = fit_loop.epoch_loop.batch_progress.current
    shift = step - progress.ready
    for counter in ("ready", "started", "processed", "completed"):
        setattr(progress, counter, getattr(progress, counter) + shift)


def is_called_by_fetcher() -> bool:
    """Return whether a DataLoader worker is in the middle of fetching a batch."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_worker_loop":  # Beyond it is the stack that a forked worker inherited.
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            return True
        frame = frame.f_back
    return False


def is_called_by_trainer() -> bool:
    """Return whether the Hugging Face Trainer is the caller."""
    return bool(_callers("transformers.trainer", "Trainer"))


def is_called_to_predict() -> bool:
    """Return whether the Hugging Face Trainer's `predict` is the caller."""
    return any(frame.f_code.co_name == "predict" for frame in _frames_in("transformers.trainer"))


def starting_data_loader() -> DataLoader[Any] | None:
    """Return the DataLoader that is beginning a pass or starting its workers, if one is the caller."""
    loaders = _callers("torch.utils.data.dataloader", "DataLoader")
    loaders += _callers("torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader")
    return next(iter(loaders), None)


def warn_of_trainer_resume(saved_world_size: int, world_size: int) -> None:
    """Warn that the Trainer miscounts on other ranks. Its counts are local variables, so they cannot be mended."""
    warnings.warn(
        f"this state was saved on {saved_world_size} rank(s) and is loaded on {world_size}. The Trainer works out its "
        "epoch and step by dividing the saved global step by the new len(loader), so it will skip or repeat examples. "
        f"Resume on {saved_world_size} rank(s), or load only the model's weights and begin a new run",
        ShardWarning,
        stacklevel=4,
    )


def _yields_shardio_batches(collate_fn: object, collate: object) -> bool:
    if collate is not None:
        return type(collate) is Collate and collate_fn is default_convert
    collate_fn = getattr(collate_fn, "data_collator", collate_fn)  # The Trainer wraps it to remove columns.
    return type(collate_fn) is Collate or collate_fn is default_collate


def _callers(module: str, *class_names: str) -> list[Any]:
    """Return the objects of these classes that have a method on the call stack. A forked worker inherits the stack."""
    callers = (frame.f_locals.get("self") for frame in _frames_in(module))
    return list({id(caller): caller for caller in callers if _is_instance(caller, module, *class_names)}.values())


def _frames_in(module: str) -> Iterator[FrameType]:
    """Yield the frames of the call stack whose code is in this module."""
    frame = sys._getframe(1) if module in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def _is_instance(value: object, module: str, *class_names: str) -> bool:
    return any(base.__module__ == module and base.__name__ in class_names for base in type(value).__mro__)
