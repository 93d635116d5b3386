"""See from outside which examples a recipe gives its model, and judge them."""

import hashlib
import warnings
from contextlib import contextmanager
from itertools import chain

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from shardio import ShardDataset, ShardError, ShardWarning
from tests.support import english_lengths, sentence, write
from tools.recipes.common import BATCH_SIZE, EPOCHS

# Two ranks take 6 steps an epoch: the last holds one split batch of TRAIN, and DEV does not divide by two.
TRAIN, DEV, STEPS = 85, 21, 6
assert -(-TRAIN // (2 * BATCH_SIZE)) == STEPS


def write_named(path, count):
    """Sentences whose first word names them."""
    records = [sentence(number, 1 + length) for number, length in enumerate(english_lengths(count))]
    return write(path, ({**record, "token": [f"#{n}", *record["token"][1:]]} for n, record in enumerate(records)))


@contextmanager
def watching(train_path, before_step=lambda done: None):
    """Collects each training step's examples as they enter the word embedding, and in the end a digest of that."""
    vocab = ShardDataset(train_path).vocab["token"]
    seen, tables = {"steps": []}, []

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(vocab):
            tables[:] = [module.weight]
            if module.training:
                before_step(len(seen["steps"]))
                seen["steps"].append([int(word[1:]) for word in vocab.decode(inputs[0][:, 0].tolist())])

    with register_module_forward_pre_hook(hook):
        yield seen
    seen["weights"] = hashlib.sha256(tables[0].detach().numpy().tobytes()).hexdigest()


def watch(recipe, train, *args):
    with watching(train) as seen:
        seen["accuracy"] = recipe.main(train, *map(str, args))
    return seen


def outcome(function, *args, **options):
    """What a call returns or the ShardError that it raises, and its ShardWarnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardWarning)
        try:
            result = {"value": function(*args, **options)}
        except ShardError as error:
            result = {"error": str(error)}
    return {**result, "warnings": [str(each.message) for each in caught if each.category is ShardWarning]}


def flat(steps):
    return list(chain.from_iterable(steps))


def assert_epochs(ranks, examples=TRAIN, epochs=EPOCHS, repeats=0):
    """`ranks` holds each rank's steps: equally many, each example once an epoch, and each epoch in a new order."""
    (total,) = {len(steps) for steps in ranks}
    length, rest = divmod(total, epochs)
    assert length and not rest
    orders = [flat(flat(steps[start : start + length]) for steps in ranks) for start in range(0, total, length)]
    for order in orders:
        assert set(order) == set(range(examples))
        assert len(order) == examples + repeats
    assert len(set(map(tuple, orders))) == epochs


def assert_resumed(whole, resumed, done):
    """On every rank, the resumed run took the unbroken one's remaining steps and ended with its weights."""
    for unbroken, again in zip(whole, resumed, strict=True):
        assert again["steps"] == unbroken["steps"][done:]
        assert again["weights"] == unbroken["weights"]
        assert again["accuracy"] == unbroken["accuracy"]


def each(ranks, *keys):
    """One part of every rank's result."""
    for key in keys:
        ranks = [result[key] for result in ranks]
    return ranks


def accuracy_alone(scores, train_path, dev_path):
    """The accuracy by one process that reads one example at a time."""
    vocab = ShardDataset(train_path).vocab
    right = []
    for example in ShardDataset(dev_path, vocab=vocab, shuffle=False, distributed=False):
        right += (scores(torch.tensor([example["token"]]))[0].argmax(-1) == torch.tensor(example["tag"])).tolist()
    return sum(right) / len(right)
