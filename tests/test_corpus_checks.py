"""What `shardio inspect --scan` finds in a corpus: schemes, entities, invalid transitions, duplicates and overlap."""

import random
from collections import Counter

import pytest

from shardio.read.files import _BATCH_BLOCKS
from shardio.write import unify
from tests.support import cat, cli, corpus, write
from tests.test_inspect import inspected

# The prefixes of an entity of one token, and those of the first, an inner and the last token of a longer one.
SPELLINGS = {"IO": "IIII", "IOB1": "IIII", "BIO": "BBII", "BIOES": "SBIE", "BMES": "SBME", "BILOU": "UBIL"}
TYPES = ["PER", "LOC", "creative-work"]


def tagged(*sentences):
    return [{"token": [f"w{index}" for index in range(len(tags.split()))], "tag": tags.split()} for tags in sentences]


def scan(path, rows, **options):
    return inspected(write(path, rows, **options), "--scan")


def random_sentences(scheme, count):
    """Returns valid sentences of a scheme, and the number of entities of each type that they were made of."""
    rng, entities, sentences = random.Random(scheme), Counter(), []
    single, first, inner, last = SPELLINGS[scheme]
    for _ in range(count):
        tags, previous = [], None
        for _ in range(rng.randrange(6)):
            type, length = rng.choice([None, *TYPES]), rng.randrange(1, 5)
            if type is None or (scheme == "IO" and type == previous):
                tags, previous = [*tags, "O"], None
                continue
            prefixes = [single] if length == 1 else [first, *inner * (length - 2), last]
            if scheme == "IOB1" and type == previous:
                prefixes[0] = "B"
            tags, previous = [*tags, *(f"{prefix}-{type}" for prefix in prefixes)], type
            entities[type] += 1
        sentences.append(" ".join(tags))
    return sentences, entities


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_the_scheme_and_the_entities_are_found(tmp_path, scheme):
    sentences, entities = random_sentences(scheme, 100)
    spans = scan(tmp_path / "out", tagged(*sentences))["spans"]
    assert spans == {"tag": {"scheme": scheme, "entities": entities, "invalid": 0, "invalid_transitions": []}}


@pytest.mark.parametrize(
    ("scheme", "faults"),
    [
        ("BIO", {"O I-X": ("O", "I-X", 1), "I-X": (None, "I-X", 0), "B-X I-Y": ("B-X", "I-Y", 1)}),
        ("BIO", {"O S-X": ("O", "S-X", 1), "B-X x O": ("B-X", "x", 1)}),
        ("IOB1", {"O B-X": ("O", "B-X", 1), "I-X B-Y": ("I-X", "B-Y", 1)}),
        ("BIOES", {"O B-X": ("B-X", None, 2), "S-X E-X": ("S-X", "E-X", 1), "B-X I-X O": ("I-X", "O", 2)}),
        ("BMES", {"M-X E-X": (None, "M-X", 0), "B-X E-Y": ("B-X", "E-Y", 1)}),
    ],
)
def test_each_invalid_transition_is_counted_and_shown(tmp_path, scheme, faults):
    valid, _ = random_sentences(scheme, 30)
    spans = scan(tmp_path / "out", tagged(*valid, *faults, *faults))["spans"]["tag"]
    assert (spans["scheme"], spans["invalid"]) == (scheme, 2 * len(faults))
    for position, (tags, (first, second, index)) in enumerate(faults.items(), 30):
        example = {"position": position, "index": index, "tokens": tagged(tags)[0]["token"], "tags": tags.split()}
        assert {"from": first, "to": second, "count": 2, "example": example} in spans["invalid_transitions"]


def test_named_ints_are_read_by_name_and_without_the_ignored_pieces(tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [-100, 1, -100, 2]}, {"input_ids": [5, 6], "labels": [-100, 2]}]
    out = write(tmp_path / "out", rows, labels={"labels": ["O", "B-X", "I-X", "S-unused"]})
    spans = inspected(out, "--scan")["spans"]["labels"]
    assert (spans["scheme"], spans["entities"], spans["invalid"]) == ("BIO", {"X": 2}, 1)
    shown = " ".join(cli("inspect", out, "--scan").stdout.split())
    assert "I-X after the start: 1 time, first in example 1 at token 1 tokens 5 6 tags -100 I-X" in shown


def test_columns_of_span_tags_are_told_by_their_values(tmp_path):
    row = {
        "token": ["I", "B", "O", "O"],
        "slots": ["B-a", "I-a", "O", "O"],
        "bare": ["B", "M", "E", "S"],
        "plain": ["PER", "PER", "O", "O"],
        "tag": ["O", "N", "V", "E"],
        "sizes": ["S", "M", "L", "L"],
    }
    spans = scan(tmp_path / "out", [row, {"token": ["O"]}])["spans"]
    assert {name: (found["scheme"], found["entities"]) for name, found in spans.items()} == {
        "slots": ("BIO", {"a": 1}),
        "bare": ("BMES", {"_": 2}),
        "plain": ("IO", {"PER": 1}),
    }


@pytest.mark.parametrize("kind", ["codes", "strings", "ints"])
def test_duplicates_and_overlap_follow_the_tokens(tmp_path, monkeypatch, kind):
    rng = random.Random(0)
    words = [0, 1, 2, -1, 2**40] if kind == "ints" else ["ab", "\u6261", "", "<unk>", "<pad>"]
    dev, train = ([tuple(rng.choices(words, k=rng.randrange(6))) for _ in range(count)] for count in (600, 300))
    other = write(tmp_path / "train", [{"tags": [0] * len(tokens), "input": tokens} for tokens in train])
    if kind == "strings":
        monkeypatch.setattr(unify, "MAX_WORDS", 2)
    rows = [{"tags": [number] * len(tokens), "input": tokens} for number, tokens in enumerate(dev)]
    found = inspected(write(tmp_path / "dev", [*rows, {}, {}]), "--scan", "--vocab", other)
    assert (found["columns"]["input"]["vocab_size"] is None) == (kind != "codes")
    assert found["duplicates"] == len(dev) - len(set(dev))
    assert found["overlap"] == sum(tokens in train for tokens in dev)


def test_the_tokens_need_not_be_the_first_column(tmp_path):
    found = scan(tmp_path / "out", [{"attention_mask": [1], "input_ids": [token]} for token in (5, 6, 7, 5)])
    assert (found["token_column"], found["duplicates"]) == ("input_ids", 1)


def test_an_overlap_that_cannot_be_counted_is_not_zero(tmp_path):
    dev = write(tmp_path / "dev", tagged("O"))
    train = write(tmp_path / "train", [{"token": [1], "tag": ["O"]}])
    assert inspected(dev, "--scan", "--vocab", train)["overlap"] is None
    assert "overlap: not counted" in cli("inspect", dev, "--scan", "--vocab", train).stdout
    result = cli("inspect", train, "--vocab", write(tmp_path / "ints", [{"token": [1]}]))
    assert result.exit_code == 1 and "--scan" in result.stderr


@pytest.mark.integration
def test_counts_and_positions_hold_across_many_blocks(tmp_path):
    sentences, entities = random_sentences("BIO", 40_000)
    rows = tagged(*sentences, "O I-PER")
    found = inspected(write(tmp_path / "out", rows), "--scan", "--vocab", write(tmp_path / "other", rows[::-1]))
    assert found["shards"][0]["blocks"] > _BATCH_BLOCKS and found["overlap"] == len(rows)
    assert found["duplicates"] == len(rows) - len({len(row["token"]) for row in rows})
    assert found["spans"]["tag"]["entities"] == entities + Counter(PER=1)
    assert [kind["example"]["position"] for kind in found["spans"]["tag"]["invalid_transitions"]] == [40_000]


def seqeval_entities(sentences):
    labeling = pytest.importorskip("seqeval.metrics.sequence_labeling")
    return Counter(type for type, _, _ in labeling.get_entities(sentences))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*seems not to be NE tag")
@pytest.mark.parametrize("scheme", ["IO", "IOB1", "BIO", "BIOES", "BMES"])
def test_the_entities_of_valid_tags_are_those_of_seqeval(tmp_path, scheme):
    rows = tagged(*random_sentences(scheme, 2000)[0])
    assert scan(tmp_path / "out", rows)["spans"]["tag"]["entities"] == seqeval_entities([row["tag"] for row in rows])


@pytest.mark.integration
@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES", "BMES", "BILU"])
def test_the_entities_of_any_tags_are_those_of_seqeval(tmp_path, prefixes):
    rng, tags = random.Random(0), ["O", *prefixes, *(f"{prefix}-{type}" for prefix in prefixes for type in TYPES)]
    rows = tagged(*(" ".join(rng.choices(tags, k=rng.randrange(12))) for _ in range(2000)))
    known = str.maketrans("MLU", "IES")  # seqeval's default mode knows only B, I, E and S.
    expected = seqeval_entities([[tag[0].translate(known) + tag[1:] for tag in row["tag"]] for row in rows])
    assert scan(tmp_path / "out", rows)["spans"]["tag"]["entities"] == expected


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "scheme", "duplicates"), [("wnut17-train.conll", "BIO", 103), ("sec-filings-train.txt", "IO", 22)]
)
def test_a_corpus_is_checked(tmp_path, name, scheme, duplicates):
    assert cli("write", corpus(name), tmp_path / "out").exit_code == 0
    found, rows = inspected(tmp_path / "out", "--scan"), cat(tmp_path / "out")
    assert found["duplicates"] == duplicates == len(rows) - len({tuple(row["token"]) for row in rows})
    assert found["spans"]["tag"]["scheme"] == scheme
    assert ("no B- tags" in cli("inspect", tmp_path / "out", "--scan").stdout) == (scheme == "IO")
    assert found["spans"]["tag"]["entities"] == seqeval_entities([row["tag"] for row in rows])


def test_tags_with_the_type_first_are_read_as_such(tmp_path):
    spans = scan(tmp_path / "out", tagged("PER-B PER-I O O O PER-B", "LOC-B O O O LOC-I"))["spans"]["tag"]
    assert (spans["scheme"], spans["entities"], spans["invalid"]) == ("BIO", {"PER": 2, "LOC": 2}, 1)
