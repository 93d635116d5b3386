"""The user's tokenizer: how it is loaded, recognised again, sent to workers and run there."""

import hashlib
import multiprocessing
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from shardio.errors import StorageError, UsageError
from shardio.format.manifest import TokenizerRecord

_STAND_IN_ID = 2**31 - 1  # No vocabulary has this id.


def load_tokenizer(tokenizer: Any) -> Any:
    """Loads a tokenizer if it is given by name, and checks that it can be used."""
    if isinstance(tokenizer, str | os.PathLike):
        name = os.fspath(tokenizer)
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise UsageError(
                'a tokenizer needs transformers: run pip install ".[subwords]" in the shardio checkout'
            ) from error
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise StorageError(f"cannot load the tokenizer {name!r}: {error}") from error
    if not getattr(tokenizer, "is_fast", False):
        raise UsageError(f"tokenizer must be a fast one from transformers, or its name, not {tokenizer!r:.60}")
    return tokenizer


@dataclass(frozen=True)
class TokenizerSettings:
    """A copy of all that shapes the output of the user's tokenizer, so that the original is never changed.

    Attributes:
        record: Its digest is equal for tokenizers that give equal ids, however they were loaded or have been used.
        json: The definition that the tokenizers library runs.
        word_prefix: What to put before each word of a text that is already split into words.
        before: The special pieces that the tokenizer puts before a text.
        after: Those that it puts after it.
        final_eos: The end-of-text id, if the tokenizer has one and puts nothing after a text.
        pads: The pad value of each input of the model that needs one.
    """

    record: TokenizerRecord
    json: str
    splits_special_tokens: bool
    word_prefix: str
    before: tuple[int, ...]
    after: tuple[int, ...]
    final_eos: tuple[int, ...]
    model_max_length: int
    pads: dict[str, int]

    def __repr__(self) -> str:
        """This goes into the keys of cached results and staged parts, which must not depend on the tokenizer's name."""
        return f"TokenizerSettings({self.record.digest}, {self.splits_special_tokens}, {self.pads})"

    @classmethod
    def of(cls, tokenizer: Any, *, for_words: bool = False) -> "TokenizerSettings":
        """Copies a loaded tokenizer. With `for_words`, the copy is for texts that are already split into words."""
        # Each call of a tokenizer leaves its truncation and padding behind in it.
        definition = {**orjson.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        before, after = _special_pieces(tokenizer.backend_tokenizer)
        eos = tokenizer.eos_token_id
        final_eos = () if after or eos is None else (eos,)
        splits_special_tokens = bool(tokenizer.split_special_tokens)

        # A byte-level tokenizer knows the start of a word by the space before it, which split words have lost.
        pre_tokenizer = definition["pre_tokenizer"] or {}
        adds_space = for_words and pre_tokenizer.get("type") == "ByteLevel"
        # Words get that space however the tokenizer was loaded, so its own setting does not count in the digest.
        hashed = {**definition, "pre_tokenizer": {**pre_tokenizer, "add_prefix_space": False}} if adds_space else None
        digest = _digest(hashed or definition, splits_special_tokens, [before, after, final_eos])
        if adds_space:
            pre_tokenizer["add_prefix_space"] = True
        # Within a sequence of pre-tokenizers, that setting would put spaces inside words too, so a prefix is used.
        steps = pre_tokenizer.get("pretokenizers", ())
        needs_prefix = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps)

        # Masks hide the padding, so any id will do for a tokenizer that has no pad token.
        pads = {"input_ids": next(found for found in (tokenizer.pad_token_id, eos, 0) if found is not None)}
        if for_words and "token_type_ids" in tokenizer.model_input_names:
            pads["token_type_ids"] = tokenizer.pad_token_type_id
        return cls(
            record=TokenizerRecord(tokenizer.name_or_path or type(tokenizer).__name__, digest),
            json=orjson.dumps(definition, option=orjson.OPT_SORT_KEYS).decode(),
            splits_special_tokens=splits_special_tokens,
            word_prefix=" " if needs_prefix else "",
            before=before,
            after=after,
            final_eos=final_eos,
            model_max_length=int(tokenizer.model_max_length),
            pads=pads,
        )

    @property
    def special_pieces(self) -> int:
        """How many pieces the tokenizer adds to each row."""
        return len(self.before) + len(self.after)

    def backend(self, *, post_processes: bool) -> Any:
        """Returns this process's `tokenizers.Tokenizer`. Post-processing adds special pieces, and trims offsets."""
        if multiprocessing.parent_process():  # Its threads do not survive a fork, and the workers fill the cores.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        return _build_backend(self.json, self.splits_special_tokens, post_processes)


@lru_cache(1)
def _build_backend(json: str, splits_special_tokens: bool, post_processes: bool) -> Any:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(json)
    backend.encode_special_tokens = splits_special_tokens
    if not post_processes:
        backend.post_processor = None
    return backend


def _special_pieces(backend: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the ids that a tokenizer puts before and after a text, as seen around a text of one stand-in piece."""
    from tokenizers import Encoding

    encoding = Encoding()
    encoding.pad(1, pad_id=_STAND_IN_ID)
    ids = (backend.post_processor.process(encoding) if backend.post_processor else encoding).ids
    position = ids.index(_STAND_IN_ID)
    return tuple(ids[:position]), tuple(ids[position + 1 :])


def _digest(definition: dict[str, Any], splits_special_tokens: bool, added_ids: list[tuple[int, ...]]) -> str:
    """Returns a hash of what decides the ids. It is stored in datasets, so it must not change.

    Saving a tokenizer, or setting its pad token, rewrites its post-processor and the flags of its added tokens. So only
    the effect of the first is hashed, and only those flags that have an effect.
    """
    flags = ["id", "content", "single_word", "lstrip", "rstrip"]
    if definition["normalizer"]:
        flags.append("normalized")
    if splits_special_tokens:
        flags.append("special")
    added_tokens = sorted([token[flag] for flag in flags] for token in definition["added_tokens"])
    steps = [definition[step] for step in ("normalizer", "pre_tokenizer", "model")]
    text = orjson.dumps([steps, added_tokens, added_ids], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(text).hexdigest()
