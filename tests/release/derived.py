"""Calls of `derive` and `tokenize` whose results the release may have left in a user's cache."""

import shutil
import sys
from functools import partial
from pathlib import Path

from shardio import Vocab, derive, head, split, tokenize
from tests.release.cases import DATA

SOURCE = head(DATA, 5)
FORMAT_1 = Path(__file__).parent.parent / "storage" / "format1" / "dataset"


def shorten(record, length=3, *, reverse=False):
    return {name: values[:length] for name, values in record.items() if isinstance(values, list)}


def shortener(length):
    def shorten_to_length(record):
        return shorten(record, length)

    return shorten_to_length


class Shorten:
    def __call__(self, record):
        return shorten(record)


def small_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[PAD]": 1, "a": 2, "b": 3}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=inputs)


def tokenized(cache_dir, **options):
    return tokenize(SOURCE, small_tokenizer(), cache_dir=cache_dir, workers=1, **options)


def derived(function, cache_dir, source=SOURCE, version=1, **options):
    return derive(source, function, version=version, cache_dir=cache_dir, workers=1, **options)


DERIVE_CALLS = {
    "function": partial(derived, shorten),
    "partial": partial(derived, partial(shorten, length=2, reverse=True)),
    "closure": partial(derived, shortener(4)),
    "callable object": partial(derived, Shorten()),
    "whole dataset": partial(derived, dict, source=DATA, columns="n", version="one"),
    "split": partial(derived, dict, source=split(DATA, 0.99, 0.01)[1]),
    "labels": partial(derived, shorten, labels={"token": None, "tag": ["O", "I", "B"]}),
    "every type of column": partial(derived, dict, source=FORMAT_1),
}
TOKENIZE_CALLS = {
    "tokenize": tokenized,
    "tokenize with options": partial(
        tokenized, vocab=Vocab(["X", "O", "I", "B"], kind="labels"), max_length=4, overlong="split"
    ),
}
# A lambda is named by its bytecode, and a function's fingerprint is a hash of it, so these hold for one Python only.
BYTECODE_CALLS = {"lambda": partial(derived, lambda record: {"n": record["n"] + 1})}


def result_names(call, cache_dir):
    """Returns the name of the call's result, and those of all the datasets that it wrote."""
    result = Path(call(cache_dir=cache_dir))
    return {"result": result.name, "written": sorted(path.parent.name for path in cache_dir.glob("*/manifest.json"))}


def fingerprints(call, cache_dir):
    """Returns the files that tell a later call whether the function has changed."""
    call(cache_dir=cache_dir)
    return {path.name: path.read_text() for path in sorted(cache_dir.glob(f".*.{sys.implementation.cache_tag}"))}


def leave_release_result(cache_dir, file_name, fingerprint):
    """Puts a dataset into a cache under the name that the release gave, beside the release's fingerprint file."""
    (cache_dir / file_name).write_text(fingerprint)
    return str(shutil.copytree(DATA, cache_dir / file_name.split(".")[1]))
