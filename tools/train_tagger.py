"""A BiLSTM tagger over words and their characters. Run the same training command again to resume.

python -m tools.train_tagger train out/ run/ --dev dev/
echo 'Dogs bark .' | python -m tools.train_tagger tag run/
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from shardio import Batch, Collate, Loader, ShardDataset, ShardError, ShardReader, Vocab, head, split

COLUMNS = "token", "chars", "tag"
CHARS = 12  # of each word
UNKNOWN, NO_TAG = 1, -100
OTHER_COLUMNS = 3  # an exit status that `make demo` lets pass


class Tagger(nn.Module):
    def __init__(self, words: int, chars: int, tags: int, size: int) -> None:
        super().__init__()
        self.sizes = words, chars, tags, size
        self.word, self.char = nn.Embedding(words, size), nn.Embedding(chars, 16)
        nn.init.normal_(self.word.weight, std=0.1)  # a rare word gets too few steps to undo a large random start
        self.trigram = nn.Conv1d(16, size, 3, padding=1)
        self.lstm = nn.LSTM(2 * size, size, bidirectional=True)
        self.drop = nn.Dropout(0.2)
        self.score = nn.Linear(2 * size, tags)

    def forward(self, token: Tensor, chars: Tensor, lengths: Tensor) -> Tensor:
        """Scores as [batch, time, tags]. It takes tensors, not the Batch, so that DataParallel can split them."""
        if not token.shape[1]:  # every sentence is empty
            return self.score.bias.expand(len(token), 0, -1)
        lengths = lengths.cpu().clamp(min=1)  # an empty row cannot be packed, so it reads one step of padding
        words, letters = (pack_padded_sequence(ids, lengths, True, enforce_sorted=False) for ids in (token, chars))
        spelling = self.trigram(self.char(letters.data).transpose(1, 2)).max(dim=2).values
        packed, _ = self.lstm(words._replace(data=self.drop(torch.cat([self.word(words.data), spelling], dim=1))))
        packed = packed._replace(data=self.score(self.drop(packed.data)))
        # A part of a batch may lack its longest row. Without total_length, the parts would not fit together again.
        return pad_packed_sequence(packed, batch_first=True, total_length=token.shape[1])[0]


class Epoch(NamedTuple):
    loss: float
    accuracy: float
    seconds: float  # of training alone, as is the next
    cpu_seconds: float


def drop_words(batch: Batch, rng: np.random.Generator) -> Batch:
    """Make a tenth of the words unknown, so that the model learns to do with letters and context."""
    dropped = torch.from_numpy(rng.random(batch.mask.shape) < 0.1)
    batch["token"] = batch["token"].masked_fill(dropped & batch.mask, UNKNOWN)
    return batch


def open_data(args: argparse.Namespace) -> tuple[ShardDataset, ShardDataset]:
    data, stored = args.data, ShardReader(args.data)
    if not ("token" in stored.vocab and "tag" in stored.vocab):
        print(f"No tagger is trained: {data} lacks the columns token and tag as lists of strings.", file=sys.stderr)
        raise SystemExit(OTHER_COLUMNS)
    vocab = {"token": stored.vocab["token"].fold().trim(min_count=2, max_size=args.words), "tag": stored.vocab["tag"]}
    options: dict[str, Any] = {"columns": ["token", "tag"], "chars": CHARS, "vocab": vocab}
    if args.tokens:
        mean_length = ShardDataset(data, batch_size=1, **options).tokens_per_batch
        data = head(data, max(10, round(args.tokens / max(mean_length, 1))))
    dev = args.dev
    if not dev and len(stored) >= 10:
        data, dev = split(data, 0.9, 0.1)
    elif not dev:
        print("Too few examples to hold out a tenth: the accuracy is that on the training data.")
    training = ShardDataset(
        data, batch_size=args.batch_size, bucket=args.bucket, seed=args.seed, batch_transform=drop_words, **options
    )
    options["vocab"] = training.vocab  # the characters' ids too
    return training, ShardDataset(dev or data, batch_size=64, shuffle=False, **options)


@torch.no_grad()
def predict(model: Tagger, batch: Batch) -> Tensor:
    scores: Tensor = model.eval()(batch["token"], batch["chars"], batch.lengths)
    return scores.argmax(dim=2)


def lines_of(tags: Vocab, ids: Tensor, lengths: Tensor) -> Iterator[str]:
    for row, length in zip(ids.tolist(), lengths.tolist(), strict=True):
        yield " ".join(tags.decode(row[:length])) + "\n"


def evaluate(model: Tagger, dev: Loader, path: Path) -> float:
    """The accuracy. The predictions go to `path`, a line for each example in stored order."""
    right = total = 0
    with path.open("w", encoding="utf-8") as file:
        for batch in dev:
            ids = predict(model, batch)
            right, total = right + int((ids == batch["tag"]).sum()), total + int((batch["tag"] != NO_TAG).sum())
            file.writelines(lines_of(dev.dataset.vocab["tag"], ids, batch.lengths))
    return right / total if total else math.nan


def save(path: Path, model: Tagger, optimizer: torch.optim.Optimizer, loader: Loader, device: torch.device) -> None:
    """The rate follows from the loader's position. The rename keeps the last checkpoint whole."""
    state: dict[str, Any] = {"sizes": model.sizes, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    state |= {"loader": loader.state_dict(), "rng": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda_rng"] = torch.cuda.get_rng_state(device)
    torch.save(state, path.with_suffix(".partial"))
    os.replace(path.with_suffix(".partial"), path)


def restore(path: Path, model: Tagger, optimizer: torch.optim.Optimizer, loader: Loader, device: torch.device) -> None:
    state = torch.load(path, map_location="cpu")
    loader.load_state_dict(state["loader"])  # refuses other data, ids or options
    if state["sizes"] != model.sizes:
        raise SystemExit(f"Error: {path} was trained with --size {state['sizes'][-1]}")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["rng"])
    if device.type == "cuda" and "cuda_rng" in state:
        torch.cuda.set_rng_state(state["cuda_rng"], device)


def train(args: argparse.Namespace) -> list[Epoch]:
    device, checkpoint = torch.device(args.device), args.run / "checkpoint.pt"
    loader, dev = (Loader(dataset, device=device) for dataset in open_data(args))
    vocab, results = loader.dataset.vocab, []
    torch.manual_seed(args.seed)
    model = Tagger(len(vocab["token"]), len(vocab["chars"]), len(vocab["tag"]), args.size).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if checkpoint.exists():
        restore(checkpoint, model, optimizer, loader, device)
    else:
        args.run.mkdir(parents=True, exist_ok=True)
        for name in COLUMNS:
            vocab[name].save(args.run / f"{name}.json")

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        loader.set_epoch(epoch)
        total, tokens, began, cpu_began = 0.0, 0, time.perf_counter(), time.process_time()
        for batch in loader:
            scores = model(batch["token"], batch["chars"], batch.lengths)
            loss = nn.functional.cross_entropy(scores.flatten(0, 1), batch["tag"].flatten(), reduction="sum")
            optimizer.zero_grad()
            (loss / loader.tokens_per_batch).backward()  # a mean would give the tokens of short batches more weight
            done = (epoch + (loader.step - 1) / len(loader)) / args.epochs
            optimizer.param_groups[0]["lr"] = args.rate * (1 - done)
            optimizer.step()
            total, tokens = total + loss.item(), tokens + int(batch.lengths.sum())
            if loader.step % args.save_every == 0 or loader.step == len(loader):
                save(checkpoint, model, optimizer, loader, device)
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
        accuracy = evaluate(model, dev, args.run / "predictions.txt")
        results.append(Epoch(total / tokens if tokens else math.nan, accuracy, seconds, cpu_seconds))
        trained = f" loss {results[-1].loss:.3f} in {seconds:.1f} s," if tokens else ""
        print(f"epoch {epoch + 1}{trained} accuracy {accuracy:.2%}", flush=True)
    return results


def tag(run: Path, lines: Iterable[str], device: str = "cpu") -> Iterator[str]:
    """A line of tags for each line of words. It needs nothing but the files in `run`."""
    words, chars, tags = (Vocab.load(run / f"{name}.json") for name in COLUMNS)
    state = torch.load(run / "checkpoint.pt", map_location="cpu")
    model = Tagger(*state["sizes"]).to(device)
    model.load_state_dict(state["model"])
    collate, sentences = Collate(vocab={"token": words}), (line.split() for line in lines)
    while some := list(islice(sentences, 64)):
        batch = collate([{"token": sentence, "chars": chars.spell(sentence, CHARS)} for sentence in some])
        yield from lines_of(tags, predict(model, batch.to(device)), batch.lengths)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    training, tagging = modes.add_parser("train", help="train or resume"), modes.add_parser("tag", help="tag raw text")
    training.add_argument("data", help="a dataset with the columns token and tag")
    for mode in (training, tagging):
        mode.add_argument("run", type=Path, help="the folder of the checkpoint and the vocabularies")
        mode.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    tagging.add_argument("text", nargs="?", type=Path, help="a sentence on each line, split on spaces (default: stdin)")
    training.add_argument("--dev", help="a dataset to score (default: a tenth of the data, held out)")
    training.add_argument("--no-bucket", dest="bucket", action="store_false", help="shuffle with no regard to length")
    for name, default, about in [
        ("--epochs", 3, "passes over the data"),
        ("--batch-size", 32, "sentences in a step"),
        ("--size", 64, "units in a word's embedding, in its spelling's, and in each direction"),
        ("--words", 30_000, "the most words in the vocabulary"),
        ("--rate", 0.01, "Adam's, which falls to 0 in a straight line"),
        ("--tokens", 0, "read only about this many, from the start of the data; 0 is all"),
        ("--save-every", 100, "steps between checkpoints"),
        ("--seed", 0, "of the weights, the order and the dropout"),
    ]:
        training.add_argument(name, type=type(default), default=default, help=f"{about} (default: {default})")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        if args.mode == "train":
            train(args)
        else:
            with args.text.open(encoding="utf-8-sig") if args.text else sys.stdin as lines:
                sys.stdout.writelines(tag(args.run, lines, args.device))
    except (ShardError, OSError, UnicodeError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
