"""DDP with torchdata's StatefulDataLoader. Run it again to resume, on the same numbers of ranks and workers.

torchrun --nproc-per-node 2 -m tools.recipes.with_torchdata TRAIN DEV OUT
"""

import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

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

    loader = StatefulDataLoader(train.batches(), batch_size=None, num_workers=2)
    progress = Progress()
    restore(checkpoint, model=model, optimizer=optimizer, loader=loader, progress=progress)
    while progress.steps < EPOCHS * len(loader):
        for batch in loader:  # each pass is the next epoch, also after a resume
            optimizer.zero_grad()
            (summed_loss(model, batch) / train.tokens_per_batch).backward()
            optimizer.step()
            progress.steps += 1
            if progress.steps % SAVE_EVERY == 0:
                save(checkpoint, model=model, optimizer=optimizer, loader=loader, progress=progress)
    save(checkpoint, model=model, optimizer=optimizer, loader=loader, progress=progress)
    return accuracy(model, Loader(dev))


class Progress:
    """A StatefulDataLoader does not tell how far it has got."""

    steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps = state["steps"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"accuracy {main(*sys.argv[1:]):.4f}")
    dist.barrier()  # torch can deadlock if the group ends while it clears up the last sum
    dist.destroy_process_group()
