"""Real corpora, where they are at hand."""

import pytest

from tests.sources.support import converted
from tests.support import corpus


@pytest.mark.parametrize(
    ("name", "sentences", "tokens"),
    [
        ("ewt-train.conllu.gz", 12_544, 204_577),
        ("ewt-dev.conllu.gz", 2_001, 25_147),
        ("ewt-train.jsonl", 12_544, 204_577),
        ("zh-gsdsimp-dev.conllu", 500, 12_663),
        ("wnut17-train.conll", 3_394, 62_730),
        ("wnut17-dev.conll", 1_009, 15_733),
        ("sec-filings-train.txt", 1_164, 41_010),
    ],
)
def test_real_corpora_need_no_options(name, sentences, tokens):
    records = converted(corpus(name))
    assert len(records) == sentences
    assert sum(len(record["token"]) for record in records) == sum(len(record["tag"]) for record in records) == tokens


def test_a_treebank_equals_its_jsonl():
    assert converted(corpus("ewt-train.conllu.gz")) == converted(corpus("ewt-train.jsonl"), "--fields", "token,tag")


def test_a_corpus_needs_no_name():
    path = corpus("wnut17-train.conll")
    records = converted("-", input=path.read_bytes())
    assert records == converted(path)
    assert sum(token.startswith("#") for record in records for token in record["token"]) == 828
