"""Lightning, which starts its own ranks. Name a checkpoint to resume from it.

python -m tools.recipes.with_lightning TRAIN DEV OUT [CHECKPOINT]
"""
# mypy: allow-subclassing-any

import sys

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from shardio import Batch, Loader, ShardDataset
from tools.recipes.common import EPOCHS, SAVE_EVERY, count_right, make_optimizer, make_tagger, open_data, summed_loss


class Tagger(LightningModule):
    def __init__(self, train: ShardDataset) -> None:
        super().__init__()
        self.data, self.model = train, make_tagger(train)
        self.counts: list[Tensor] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.model)

    def training_step(self, batch: Batch) -> Tensor:
        return summed_loss(self.model, batch) / self.data.tokens_per_batch

    def validation_step(self, batch: Batch) -> None:
        self.counts.append(count_right(self.model, batch))

    def on_validation_epoch_end(self) -> None:
        right, tokens = self.trainer.strategy.reduce(torch.stack(self.counts).sum(0), reduce_op="sum")
        self.log("accuracy", right / tokens, sync_dist=True)
        self.counts.clear()


def main(train_path: str, dev_path: str, out: str, checkpoint: str | None = None) -> float:
    train, dev = open_data(train_path, dev_path)
    savers = [
        ModelCheckpoint(out, "{step}", every_n_train_steps=SAVE_EVERY, save_top_k=-1),
        ModelCheckpoint(out, "{epoch}", save_on_train_epoch_end=True, save_top_k=-1),
    ]
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, callbacks=savers, logger=False)
    trainer.fit(Tagger(train), Loader(train), Loader(dev), ckpt_path=checkpoint)
    return float(trainer.validate(trainer.lightning_module, Loader(dev))[0]["accuracy"])


if __name__ == "__main__":
    print(f"accuracy {main(*sys.argv[1:]):.4f}")
