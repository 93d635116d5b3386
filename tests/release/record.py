"""Writes the files in `stored/` that are missing, from whichever shardio is imported.

Those files record what release 0.1.0 did, and must never be written again. To pin more, add a file here, and run
`python -m tests.release.record` with the released package first on the path.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from shardio import ShardWriter
from tests.release import cases, derived, interface


def write_dataset():
    """Writes 900 examples in several blocks. Some are long enough for their lengths to be rounded in buckets."""
    rng = random.Random(0)
    with ShardWriter(cases.DATA, shard_size="1KB") as writer:
        for number in range(900):
            length = rng.randint(100, 160) if number % 12 == 0 else rng.randint(1, 20)
            token = [rng.choice("abc")] * length
            writer.write({"n": number, "token": token, "tag": ["B", "I", *["O"] * length][:length]})


def results(programs):
    return {name: program() for name, program in programs.items()}


def stateful_states():
    found = {}
    for name, (source, workers, point) in cases.STATEFUL.items():
        state = cases.stateful_state(source, workers, point)
        assert json.loads(json.dumps(state)) == state
        found[name] = {"state": state, "passes": cases.stateful_passes(source, workers, state)}
    return found


def in_new_caches(describe, calls):
    found = {}
    for name, call in calls.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = describe(call, Path(folder))
    return found


RECORDERS = {
    "orders": lambda: results(cases.ORDERS),
    "draws": lambda: results(cases.DRAWS),
    "states": lambda: results(cases.STATES),
    "torchdata": stateful_states,
    "derived": lambda: in_new_caches(derived.result_names, derived.DERIVE_CALLS | derived.TOKENIZE_CALLS),
    f"fingerprints-{sys.implementation.cache_tag}": lambda: in_new_caches(
        derived.fingerprints, derived.DERIVE_CALLS | derived.BYTECODE_CALLS
    ),
}


def main():
    if not cases.DATA.exists():
        write_dataset()
    path = cases.STORED / "interface.txt"
    if not path.exists():
        path.write_text("\n".join(interface.statements()) + "\n")
    for name, recorder in RECORDERS.items():
        path = cases.STORED / f"{name}.json"
        if not path.exists():
            lines = [f"{json.dumps(case)}: {json.dumps(result)}" for case, result in recorder().items()]
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
