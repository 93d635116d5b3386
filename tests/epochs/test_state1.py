"""Checkpoints of version 1 go on with the same examples. The dataset and the states must never be written again."""

import json
import zlib
from pathlib import Path

import pytest

from shardio import Loader, ShardDataset, TokenStream, Vocab, head, mix, split

FIXTURE = Path(__file__).parent / "state1"
DATA = FIXTURE / "dataset"
SAVED = json.loads((FIXTURE / "states.json").read_text())


def loader(data=DATA, **options):
    return lambda **ranks: Loader(ShardDataset(data, window=300, seed=3, **options, **ranks))


MAKERS = {
    "batch size": loader(batch_size=8),
    "token budget": loader(max_tokens=64),
    "packed": loader(batch_size=2, pack_to=32),
    "stored order": loader(batch_size=8, shuffle=False, distributed=True),
    "lanes": loader(batch_size=8, lanes=6, drop_last=True),
    "split": loader(split(DATA, 0.7, 0.3, seed=1)[0], batch_size=8),
    "mixture": loader(mix([DATA, head(DATA, 100)], weights=[3, 1]), batch_size=8),
    "saved vocabulary": loader(batch_size=8, vocab={"token": Vocab.load(FIXTURE / "vocab.json")}),
    "stream": lambda rank, world_size: TokenStream(
        DATA, batch_size=6 // world_size, bptt=5, rank=rank, world_size=world_size
    ),
}


def rest(name, state, world):
    """For each rank, the steps that are left and a checksum of their values."""
    found = []
    for rank in range(world):
        resumed = MAKERS[name](rank=rank, world_size=world)
        resumed.load_state_dict(state)
        batches = [[column.tolist() for column in batch] for batch in resumed]
        found.append([len(batches), zlib.crc32(json.dumps(batches).encode())])
    return found


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("name", MAKERS)
def test_a_state_that_two_ranks_saved_goes_on_as_it_did(name, world):
    assert rest(name, SAVED[name]["state"], world) == SAVED[name][f"on {world} ranks"]
