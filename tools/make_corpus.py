"""Write a synthetic token/tag corpus as JSONL, with sentence lengths and word frequencies like those of English.

Tags follow a Markov chain and each tag has its own words, some of them shared, so a tagger has something to learn.
"""

import argparse
from pathlib import Path

import numpy as np
import orjson

TAGS = {
    "NOUN": 6000,
    "VERB": 3000,
    "ADJ": 2000,
    "PROPN": 5000,
    "ADV": 500,
    "ADP": 40,
    "DET": 12,
    "PRON": 30,
    "PUNCT": 8,
}
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
AT_ONCE = 20_000


def spell(number: int) -> str:
    rest, syllable = divmod(number, len(SYLLABLES))
    return (spell(rest - 1) if rest else "") + SYLLABLES[syllable]


def make_corpus(path: Path, examples: int, seed: int = 0, mean_length: float = 16) -> None:
    language = np.random.default_rng(0)  # the same for every seed, so that one corpus can be another's dev set
    follows = language.dirichlet(np.full(len(TAGS), 0.4), len(TAGS)).cumsum(axis=1)
    sizes = np.array(list(TAGS.values()))
    lexicon = language.integers(sizes.sum(), size=(len(TAGS), sizes.max()))
    words, names = np.array([spell(number) for number in range(sizes.sum())], object), np.array(list(TAGS), object)
    rng = np.random.default_rng(seed)
    at_once = max(1, int(AT_ONCE * 16 / mean_length))
    with path.open("wb") as file:
        for done in range(0, examples, at_once):
            lengths = 1 + rng.gamma(1.7, (mean_length - 0.5) / 1.7, min(at_once, examples - done)).astype(int)
            grid = np.zeros((len(lengths), lengths.max()), int)
            for time in range(grid.shape[1]):
                grid[:, time] = (rng.random((len(grid), 1)) < follows[grid[:, time - 1]]).argmax(axis=1)
            tags = grid[np.arange(grid.shape[1]) < lengths[:, None]]
            tokens = lexicon[tags, (sizes[tags] ** rng.random(len(tags))).astype(int) - 1]  # Zipf's law
            columns = {"token": words[tokens], "token_idx": tokens + 2, "tag": names[tags], "tag_idx": tags + 1}
            lists = {name: values.tolist() for name, values in columns.items()}
            for stop, length in zip(lengths.cumsum().tolist(), lengths.tolist(), strict=True):
                record = {name: values[stop - length : stop] for name, values in lists.items()}
                file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--examples", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mean-length", type=float, default=16)
    args = parser.parse_args()
    make_corpus(args.out, args.examples, args.seed, args.mean_length)
