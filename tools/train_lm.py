"""The medium LSTM language model of Zaremba, Sutskever and Vinyals (2014). Run it again to resume.

for part in train valid test; do shardio write ptb.$part.txt ptb/$part --format text --eos '<eos>'; done
python -m tools.train_lm ptb/train ptb/valid ptb/test run/
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardio import TokenStream

Hidden = list[tuple[Tensor, Tensor] | None]  # (h, c) of each layer; None is all zeros


class LanguageModel(nn.Module):
    def __init__(self, words: int, size: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, size)
        # One module to a layer: cuDNN's dropout between layers has a generator that no checkpoint can hold.
        self.layers = nn.ModuleList(nn.LSTM(size, size, batch_first=True) for _ in range(layers))
        self.drop = nn.Dropout(dropout)
        self.score = nn.Linear(size, words)
        for weights in self.parameters():
            nn.init.uniform_(weights, -0.1, 0.1)

    def forward(self, x: Tensor, y: Tensor, hidden: Hidden | None) -> tuple[Tensor, Hidden]:
        """The loss summed over all tokens, and the state for the next window, cut off from this one's graph."""
        values, after = self.embed(x), Hidden()
        for layer, before in zip(self.layers, hidden or [None] * len(self.layers), strict=True):
            values, (h, c) = layer(self.drop(values), before)
            after.append((h.detach(), c.detach()))
        scores = self.score(self.drop(values))
        return nn.functional.cross_entropy(scores.flatten(0, 1), y.flatten(), reduction="sum"), after


@torch.no_grad()
def perplexity(model: LanguageModel, stream: TokenStream, device: torch.device) -> float:
    model.eval()
    total, tokens, hidden = 0.0, 0, None
    for x, y in stream:
        loss, hidden = model(x.to(device), y.to(device), hidden)
        total, tokens = total + loss.item(), tokens + y.numel()
    return math.exp(total / tokens)


def save(path: Path, model: LanguageModel, stream: TokenStream, hidden: Hidden | None, device: torch.device) -> None:
    """Plain SGD has no state, and the rate follows from the epoch. The rename keeps the last checkpoint whole."""
    state: dict[str, Any] = {"model": model.state_dict(), "stream": stream.state_dict(), "hidden": hidden}
    state["rng"] = torch.get_rng_state()
    if device.type == "cuda":
        state["cuda_rng"] = torch.cuda.get_rng_state(device)
    torch.save(state, path.with_suffix(".partial"))
    os.replace(path.with_suffix(".partial"), path)


def restore(path: Path, model: LanguageModel, stream: TokenStream, device: torch.device) -> Hidden:
    state = torch.load(path, map_location=device)
    stream.load_state_dict(state["stream"])
    model.load_state_dict(state["model"])
    torch.set_rng_state(state["rng"].cpu())
    if device.type == "cuda" and "cuda_rng" in state:
        torch.cuda.set_rng_state(state["cuda_rng"].cpu(), device)
    return Hidden(state["hidden"])


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "valid", "test"):
        parser.add_argument(name, help="a dataset with the column token")
    parser.add_argument("out", type=Path, help="a folder for the checkpoint and the vocabulary")
    for name, default, about in [
        ("--epochs", 39, "passes over the training text"),
        ("--batch-size", 20, "lanes in training"),
        ("--eval-batch-size", 10, "lanes in evaluation"),
        ("--bptt", 35, "steps in a window"),
        ("--size", 650, "units in the embedding and in each layer"),
        ("--layers", 2, "LSTM layers"),
        ("--dropout", 0.5, "everywhere but on the recurrence"),
        ("--save-every", 100, "windows between checkpoints"),
        ("--seed", 0, "of the weights and the dropout"),
        ("--device", "cuda" if torch.cuda.is_available() else "cpu", "where to train"),
    ]:
        parser.add_argument(name, type=type(default), default=default, help=f"{about} (default: {default})")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> float:
    args = parse(argv)
    device, checkpoint = torch.device(args.device), args.out / "checkpoint.pt"
    train = TokenStream(args.train, batch_size=args.batch_size, bptt=args.bptt, column="token")
    valid, test = (
        TokenStream(path, batch_size=args.eval_batch_size, bptt=args.bptt, column="token", vocab=train.vocab)
        for path in (args.valid, args.test)
    )
    torch.manual_seed(args.seed)
    model = LanguageModel(len(train.vocab["token"]), args.size, args.layers, args.dropout).to(device)
    hidden = restore(checkpoint, model, train, device) if checkpoint.exists() else None
    args.out.mkdir(parents=True, exist_ok=True)
    train.vocab["token"].save(args.out / "vocab.json")

    for epoch in range(train.epoch, args.epochs):
        rate = 1 / 1.2 ** max(epoch - 5, 0)  # 1 for six epochs
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        model.train()
        train.set_epoch(epoch)
        total, tokens = 0.0, 0
        for x, y in train:
            loss, hidden = model(x.to(device), y.to(device), hidden)
            optimizer.zero_grad()
            (loss / len(x)).backward()  # summed over time, averaged over lanes
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            total, tokens = total + loss.item(), tokens + y.numel()
            if train.step % args.save_every == 0 or train.step == len(train):
                save(checkpoint, model, train, hidden, device)
                print(f"epoch {epoch + 1} window {train.step}/{len(train)} loss {total / tokens:.3f}", flush=True)
                total, tokens = 0.0, 0
        hidden = None  # the lanes start again
        print(f"epoch {epoch + 1} rate {rate:.4f} valid perplexity {perplexity(model, valid, device):.1f}", flush=True)

    result = perplexity(model, test, device)
    print(f"test perplexity {result:.1f}")
    return result


if __name__ == "__main__":
    main()
