"""Plain DDP. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 -m tools.recipes.with_ddp TRAIN DEV OUT
"""

import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardio import Loader
from tools.recipes.common import (
    EPOCHS,
    SAVE_EVERY,
    accuracy,
    make_optimizer,
    make_tagger,
    open_data,
    restore,
    save,
    summed_loss,
)


def main(train_path: str, dev_path: str, out: str) -> float:
    train, dev = open_data(train_path, dev_path)
    model = DistributedDataParallel(make_tagger(train))
    optimizer, checkpoint = make_optimizer(model), Path(out, "checkpoint.pt")

    loader = Loader(train)
    restore(checkpoint, model=model, optimizer=optimizer, loader=loader)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            (summed_loss(model, batch) / train.tokens_per_batch).backward()
            optimizer.step()
            if loader.step % SAVE_EVERY == 0:
                save(checkpoint, model=model, optimizer=optimizer, loader=loader)
    save(checkpoint, model=model, optimizer=optimizer, loader=loader)
    return accuracy(model, Loader(dev))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"accuracy {main(*sys.argv[1:]):.4f}")
    dist.barrier()  # torch can deadlock if the group ends while it clears up the last sum
    dist.destroy_process_group()
