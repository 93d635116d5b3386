"""What the recipes share: the data, a small tagger, its loss and its evaluation."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardio import Batch, ShardDataset

COLUMNS, BATCH_SIZE, EPOCHS, SAVE_EVERY = ["token", "tag"], 8, 3, 4


def open_data(train_path: str, dev_path: str) -> tuple[ShardDataset, ShardDataset]:
    train = ShardDataset(train_path, columns=COLUMNS, batch_size=BATCH_SIZE)
    dev = ShardDataset(
        dev_path, columns=COLUMNS, batch_size=BATCH_SIZE, vocab=train.vocab, shuffle=False, distributed=True
    )
    return train, dev


def make_tagger(train: ShardDataset) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(len(train.vocab["token"]), 16), nn.Linear(16, len(train.vocab["tag"])))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=0.02)


def summed_loss(model: nn.Module, batch: Batch) -> Tensor:
    scores = model(batch["token"])
    return nn.functional.cross_entropy(scores[batch.mask], batch["tag"][batch.mask], reduction="sum")


def step_mean(loss: Tensor, batch: Batch) -> Tensor:
    """A summed loss, scaled so that DDP's average is the mean over this step's tokens on all ranks."""
    tokens = batch.mask.sum()
    dist.all_reduce(tokens)
    return loss * dist.get_world_size() / tokens


@torch.no_grad()
def count_right(model: nn.Module, batch: Batch) -> Tensor:
    """The tokens tagged right, and all tokens."""
    right = model(batch["token"]).argmax(-1) == batch["tag"]
    return torch.stack([right[batch.mask].sum(), batch.mask.sum()])


def accuracy(model: nn.Module, batches: Iterable[Batch]) -> float:
    model.eval()
    counts = torch.stack([count_right(model, batch) for batch in batches]).sum(0)
    dist.all_reduce(counts)
    return int(counts[0]) / int(counts[1])


def save(path: Path, **parts: Any) -> None:
    """Rank 0 saves for all. The rename keeps the last checkpoint whole if the job is killed meanwhile."""
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".partial"))
        os.replace(path.with_suffix(".partial"), path)


def restore(path: Path, **parts: Any) -> None:
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
