"""Run a user's transform, with a generator for each example."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from shardio.errors import UsageError
from shardio.plan.noise import Key, digest
from shardio.torch.example import Example

Transform = Callable[[Example, np.random.Generator], Mapping[str, Any]]


def transformed(transform: Transform, examples: list[Example], key: Key, label: str) -> list[Example]:
    """One batch's examples after the transform. `key` and an example's position seed its generator."""
    schema = examples[0].origin[2]
    listed, results = schema.listed, []
    replaced: set[str] = set()
    for example in examples:
        before = [example.get(name) for name in listed]
        rng = np.random.default_rng(digest(("transform", *key, example.id)))
        try:
            result = transform(example, rng)
        except Exception as error:
            error.add_note(f"in the transform of example {example.id} of {label}")
            raise
        if not isinstance(result, Mapping):
            raise UsageError(f"a transform must return the example, but gave {result!r:.60} for example {example.id}")
        replaced |= {name for name, value in zip(listed, before, strict=True) if result.get(name) is not value}
        results.append(Example(result))
    if schema.max_tokens:  # here too, for a collate function of the user's own
        lengths = [len(value) for result in results if isinstance(value := result.get(schema.main or ""), Sized)]
        schema.check_budget(len(results), max(lengths, default=0), examples[0].id)
    if replaced:  # stored values that could not be a tensor may have become values that can
        schema = replace(schema, listed=tuple(name for name in listed if name not in replaced))
    for example, result in zip(examples, results, strict=True):
        result.origin = example.id, example.filler, schema
    return results
