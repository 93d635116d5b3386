"""What a TokenStream should give, worked out from a plain list of tokens."""

import json

from tests.support import write

TOKENS = list(range(1, 104))


def expected(tokens, batch_size, bptt, rank=0, world=1):
    jump = len(tokens) // (batch_size * world)
    lanes = range(rank * batch_size, (rank + 1) * batch_size)
    return [
        [
            [
                [tokens[(lane * jump + step + on) % len(tokens)] for step in range(at, min(at + bptt, jump))]
                for lane in lanes
            ]
            for on in (0, 1)
        ]
        for at in range(0, jump, bptt)
    ]


def plain(batches):
    return [[x.tolist(), y.tolist()] for x, y in batches]


def saved(stream):
    return json.loads(json.dumps(stream.state_dict()))


def write_tokens(path, tokens, length, **options):
    return write(path, ({"token_idx": tokens[at : at + length]} for at in range(0, len(tokens), length)), **options)
