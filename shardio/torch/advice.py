"""Warnings about ways of loading that are allowed, but would train or predict on other data than the user means."""

import warnings
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader

from shardio.errors import ShardWarning
from shardio.plan.options import DEFAULT_BATCH_SIZE, PlanOptions
from shardio.read.source import DataSource
from shardio.torch import frameworks
from shardio.torch.collate import Collate
from shardio.torch.pipeline import BatchPipeline

_MOST_REPEATS = 0.05  # A larger share of copies that meet in a batch gets a warning.
_MOST_SHARE_ERROR = 0.01


def warn_of_repeats(pipeline: BatchPipeline, world_size: int) -> None:
    """Warn if the copies of a mixture's repeated examples would often be in the same batch."""
    if not (pipeline.columns.source.repeats_examples and pipeline.options.shuffle):
        return
    share = pipeline.share_of_repeats(world_size)
    if share > _MOST_REPEATS:
        remedy = "give the small dataset a lower weight"
        if pipeline.options.bucket and not pipeline.options.pack_to:  # Packing without buckets pads much more.
            remedy = f"give bucket=False, since buckets bring equal lengths together, or {remedy}"
        warnings.warn(
            f"{pipeline.columns.source.label} repeats examples so often that {share:.0%} of those in a batch are "
            f"copies of another in the same batch: {remedy}",
            ShardWarning,
            stacklevel=3,
        )


def warn_of_token_shares(source: DataSource) -> None:
    """Warn if whole examples cannot give a mixture by tokens its shares."""
    worst = max(source.token_shares(), key=lambda share: abs(share.actual - share.wanted), default=None)
    if worst is not None and abs(worst.actual - worst.wanted) > _MOST_SHARE_ERROR:
        warnings.warn(
            f"{worst.label} gives {worst.actual:.1%} of the first epoch's tokens, not {worst.wanted:.1%}, since the "
            "mixture takes whole examples and some are very long: cut those into shorter ones, as tokenize does with "
            "max_length and overlong='split'",
            ShardWarning,
            stacklevel=3,
        )


def warn_of_shuffled_predictions(options: PlanOptions) -> None:
    """Warn if the caller is `Trainer.predict`, which returns its rows without their ids."""
    if options.shuffle and frameworks.is_called_to_predict():
        warnings.warn(
            "this dataset is shuffled, so the rows that Trainer.predict returns cannot be matched with their "
            "examples: predict on ds.indexed(), or give the dataset shuffle=False",
            ShardWarning,
            stacklevel=3,
        )


def warn_of_unknown_batch_size(dataset: Sized, options: PlanOptions, loader: DataLoader[Any]) -> bool:
    """Warn if a DataLoader's batches would cut across the planned ones. Return whether it did warn."""
    size = loader.batch_size
    if options.defines_batches or not options.shuffle or not size or DEFAULT_BATCH_SIZE % size == 0:
        return False
    effects = ["its batches mix long and short examples and need more padding"] if options.bucket else []
    if loader.num_workers > 1:
        effects.append(f"each worker {'drops' if loader.drop_last else 'ends on'} a short batch of its own")
    if not effects or len(dataset) <= DEFAULT_BATCH_SIZE:
        return False
    warnings.warn(
        f"the dataset does not know that the DataLoader's batch_size is {size}, so {', and '.join(effects)}: "
        f"give it ShardDataset(batch_size={size})",
        ShardWarning,
        stacklevel=3,
    )
    return True


def warn_of_model_inputs(pipeline: BatchPipeline, collate: object) -> None:
    """Warn if `model(**batch)` would give a wrong loss on the batches of a `Collate`."""
    if not isinstance(collate, Collate):
        return
    columns = pipeline.columns
    has_labels = "labels" in columns.fields or pipeline.transform is not None
    if collate.causal and not has_labels and columns.tokenizer and columns.tokenizer.chat_template:
        warnings.warn(
            f"{columns.source.label} holds chats, but columns leaves out 'labels', "
            "so the model will learn the prompts too",
            ShardWarning,
            stacklevel=4,
        )
    is_for_model = "input_ids" in columns.fields and bool(has_labels or columns.tokenizer or pipeline.batch_transform)
    if pipeline.options.pack_to and collate.causal is None and is_for_model:
        warnings.warn(
            "model(**batch) would let the examples of a packed row attend to each other, and train each to predict "
            "the next. For a decoder, give Collate(causal=True). For another model, give Collate(causal=False), "
            "and pass it batch.position_ids and batch.attention_bias(causal=False)",
            ShardWarning,
            stacklevel=4,
        )


def warn_of_global_masks(collate: object) -> None:
    """Warn of a Hugging Face collator that masks at random."""
    if getattr(collate, "mlm", False):
        warnings.warn(
            f"{type(collate).__name__} draws its masks from a generator that no checkpoint of the loader holds, so "
            "they will differ after a resume: mask in a batch_transform, whose rng repeats exactly",
            ShardWarning,
            stacklevel=3,
        )
