"""Pretrains or fine-tunes a transformers decoder on packed text or chats. Run it again to resume.

shardio write corpus.jsonl tokens/ --tokenizer NAME
python -m tools.train_causal_lm tokens/ run/ --model NAME
"""

import argparse
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardio import Batch, Collate, Loader, ShardDataset, ShardReader


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset from shardio write --tokenizer")
    parser.add_argument("out", type=Path, help="the folder for the checkpoint and the trained model")
    parser.add_argument("--model", required=True, help="the name or folder of a model with the data's tokenizer")
    parser.add_argument("--from-scratch", action="store_true", help="begin with random weights")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--rows", type=int, default=8, help="rows in a batch; it may change when you resume")
    parser.add_argument("--accumulate", type=int, default=1, help="batches in an update")
    parser.add_argument("--updates", type=int, default=1000, help="updates in all, over as many epochs as that takes")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate after the warm-up")
    parser.add_argument("--warm-up", type=int, default=20, help="updates over which the rate rises")
    parser.add_argument("--save-every", type=int, default=100, help="updates between checkpoints")
    return parser.parse_args(argv)


@torch.no_grad()
def keeps_documents_apart(model: Any, device: torch.device) -> bool:
    """Returns whether a document's scores are the same after any other document in its row. BLOOM's are not."""
    collate, scores = Collate(causal=True, flatten=True), []
    for first in ([1, 2, 3], [4, 5, 6]):
        batch = collate([{"input_ids": first}, {"input_ids": [7, 8]}]).to(device)
        scores.append(batch.unpad(model.eval()(**batch).logits)[1])
    return torch.allclose(scores[0], scores[1], atol=1e-4)


def update(model: Any, optimizer: torch.optim.Optimizer, batches: list[Batch]) -> float:
    """Takes one step down the mean loss over the labelled tokens of all these batches, and returns that loss."""
    labelled = max(sum(int((batch["labels"] != -100).sum()) for batch in batches), 1)
    total = 0.0
    optimizer.zero_grad()
    for batch in batches:
        loss = model(**batch, num_items_in_batch=labelled).loss
        loss.backward()
        total += loss.item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return total


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    if args.from_scratch:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if not keeps_documents_apart(model.to(device), device):
        raise SystemExit(f"{args.model} lets packed documents see each other, so it needs padded batches")
    model.train()
    optimizer = torch.optim.AdamW(model.parameters())

    columns = ["input_ids", "labels"] if "labels" in ShardReader(args.data).columns else ["input_ids"]
    dataset = ShardDataset(args.data, columns=columns, batch_size=args.rows, pack_to=args.length, overlong="split")
    loader = Loader(dataset, collate=Collate(causal=True), device=device)

    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint, done = args.out / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        loader.load_state_dict(state["loader"], strict=False)
        done = state["updates"]

    while done < args.updates:  # Each pass of the loader is the next epoch.
        epoch = iter(loader)
        while done < args.updates and (batches := list(islice(epoch, args.accumulate))):
            done += 1
            torch.manual_seed(done)  # So dropout repeats after a resume, with no generator to save.
            optimizer.param_groups[0]["lr"] = args.rate * min(done / max(args.warm_up, 1), 1)
            print(
                f"update {done}, epoch {loader.epoch}, step {loader.step}: loss {update(model, optimizer, batches):.4f}"
            )
            if done % args.save_every == 0 or done == args.updates:
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                state = {name: part.state_dict() for name, part in parts.items()} | {"updates": done}
                torch.save(state, checkpoint.with_suffix(".partial"))
                os.replace(checkpoint.with_suffix(".partial"), checkpoint)  # The last checkpoint stays whole till now.
    model.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
