"""Accelerate. Run it again to resume from the latest checkpoint.

torchrun --nproc-per-node 2 -m tools.recipes.with_accelerate TRAIN DEV OUT
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from shardio import Loader
from tools.recipes.common import EPOCHS, SAVE_EVERY, count_right, make_optimizer, make_tagger, open_data, summed_loss


def main(train_path: str, dev_path: str, out: str) -> float:
    accelerator = Accelerator(cpu=True)
    train, dev = open_data(train_path, dev_path)
    model = make_tagger(train)

    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    loader = Loader(train, device=accelerator.device)  # it needs no preparing
    accelerator.register_for_checkpointing(loader)
    if checkpoints := sorted(Path(out).glob("step-*")):
        accelerator.load_state(checkpoints[-1])
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(summed_loss(model, batch) / train.tokens_per_batch)
            optimizer.step()
            if loader.step % SAVE_EVERY == 0:
                accelerator.save_state(Path(out, f"step-{epoch:03}-{loader.step:09}"))

    model.eval()
    counts = torch.stack([count_right(model, batch) for batch in Loader(dev, device=accelerator.device)])
    right, tokens = accelerator.reduce(counts.sum(0), "sum")
    return int(right) / int(tokens)


if __name__ == "__main__":
    print(f"accuracy {main(*sys.argv[1:]):.4f}")
