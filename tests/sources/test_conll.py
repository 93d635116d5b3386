"""The dialects, comments and faults of CoNLL and CoNLL-U."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.support import RECORDS, attempt, conll, conll2003, conllu, converted, refusal
from tests.storage.support import pads
from tests.support import cli, notices


def pairs(content, *options):
    records = converted("-", *options, input=content)
    return [list(zip(record["token"], record["tag"], strict=True)) for record in records]


@pytest.mark.parametrize(
    "row", ["{1} {2}", "{1}   NN\u0020 {2}", "{1}\tNN\t{2}\t", "{0}\t{1}\t{2}", "{0} {1} _ {2}", "{1}\t\t{2}"]
)
def test_dialects(row):
    assert converted("-", input=conll(RECORDS, row)) == RECORDS


@pytest.mark.parametrize("gap", ["\t", " "])
def test_tokens_may_begin_with_a_hash(gap):
    content = "#tag O\n# O\n\n# O\n= O\n\n## B-X\n".replace(" ", gap)
    assert pairs(content) == [[("#tag", "O"), ("#", "O")], [("#", "O"), ("=", "O")], [("##", "B-X")]]


@pytest.mark.parametrize("comment", ["# sent_id = 1", "# id 5ab\tdomain=en", "# newdoc", "#\thttp://x\t[2009]", "#"])
@pytest.mark.parametrize("row", ["{1}\t{2}", "{1} {2}", "{1} _ _ {2}"])
def test_comments_are_not_tokens(comment, row):
    assert converted("-", input="".join(f"{comment}\n{conll([record], row)}" for record in RECORDS)) == RECORDS


@pytest.mark.parametrize("gap", ["\t", " "])
def test_tokens_may_hold_or_be_a_space(gap):
    rows = [("in", "O"), ("New York", "B-LOC"), ("\xa0", "O"), (" ", "O"), ("\u3000", "O"), ("\ufeff", "O"), (".", "O")]
    assert pairs("".join(f"{token}{gap}{tag}\n" for token, tag in rows)) == [rows]


def test_a_document_marker_is_only_a_boundary():
    marker = "-DOCSTART- -X- -X- O\n"
    content = f"{marker}\na X X O\n{marker}b X X O\n\n{marker}\nc X X B-PER"
    assert pairs(content) == [[("a", "O")], [("b", "O")], [("c", "B-PER")]]


@pytest.mark.parametrize(
    ("header", "row"),
    [("token\ttag", "{1}\t{2}"), ("# by me\nLabel\tWord", "{2}\t{1}"), ("id word ner notes", "{0} {1} {2} -")],
)
def test_a_header_says_which_column_is_which(header, row):
    assert converted("-", input=f"{header}\n{conll(RECORDS, row)}" * 2) == RECORDS * 2


def test_tags_need_not_be_spans():
    assert pairs("The DT\ndog NN\n. .\n") == [[("The", "DT"), ("dog", "NN"), (".", ".")]]
    assert pairs("a\tdet\ndog\tnoun\n\nit\tpron\nran\tverb\n")[1] == [("it", "pron"), ("ran", "verb")]


@pytest.mark.parametrize("gap", ["\t", " "])
@pytest.mark.parametrize("row", ["lonely", "#lonely", "one O extra", "one O two O"])
def test_a_row_of_the_wrong_width_is_a_fault_of_its_sentence(gap, row):
    content = f"a O\nb O\n\n{row}\nc O\n\nd O\n".replace(" ", gap)
    assert "line 4: expected 2 columns" in refusal("-", input=content)
    assert pairs(content, "--skip-bad") == [[("a", "O"), ("b", "O")], [("d", "O")]]


def word(id, form="_", upos="_", head="_"):
    return f"{id}\t{form}\t{form.lower()}\t{upos}\tx{upos}\t_\t{head}\t_\t_\t_\n"


TREEBANK = "# sent_id = s1\n" + word("1-2", "Del") + word(1, "De", "ADP", 2) + word(2, "# 1", "DET", 0) + word(2.1, "y")


def test_ranges_and_empty_nodes_are_not_tokens():
    assert pairs(TREEBANK) == [[("De", "ADP"), ("# 1", "DET")]]


def test_other_columns_come_on_request():
    assert converted("-", "--fields", "lemma,head,sent_id", input=TREEBANK) == [
        {"lemma": ["de", "# 1"], "head": [2, 0], "sent_id": "s1"}
    ]
    assert pairs(TREEBANK, "--rename", "xpos=tag") == [[("De", "xADP"), ("# 1", "xDET")]]
    assert pairs("EU NNP B-NP B-ORG\n", "--rename", "col2=tag") == [[("EU", "NNP")]]
    assert "no field 'pos'; its fields are" in refusal("-", "--fields", "token,pos", input=TREEBANK)


def test_conllu_plus_names_its_columns():
    assert pairs("# global.columns = ID UPOS FORM\n1\tNOUN\tdog\n") == [[("dog", "NOUN")]]


def test_a_lost_line_in_conllu_is_noticed():
    assert "line 3: expected word 3, found '1'" in refusal("-", input=word(1) + word(2) + word(1))
    assert "line 3: expected 10 columns" in refusal("-", input=word(1) + word(2) + word(3)[:6])


tokens = st.text('#=-_1aO"{é\xa0\u2028', min_size=1, max_size=3)
rows = st.lists(st.tuples(tokens, st.sampled_from(["O", "B-X", "I-X"])), min_size=1, max_size=4)


@settings(max_examples=60)
@given(st.lists(rows, min_size=1, max_size=3), st.sampled_from([conll, conll2003, conllu]), st.sampled_from(["", "\r"]))
def test_any_sentences_come_back(sentences, form, cr):
    records = [{"token": [token for token, _ in rows], "tag": [tag for _, tag in rows]} for rows in sentences]
    assert converted("-", "--format", "conll", input=form(records).replace("\n", cr + "\n")) == records


@pytest.mark.parametrize("form", [conll, conll2003, conllu])
def test_a_mangled_line_harms_only_its_own_sentence(form):
    """Whatever is done to the middle of a file, it is refused in one line or the sentences around it are intact."""
    rng = random.Random(0)
    junk = [b"", b"\t", b" ", b"\n", b"\r", b"#", b"\0", b"\xff", b"-DOCSTART-", b"1-2", b"\xef\xbb\xbf", b"# a = "]
    around, outcomes = form(RECORDS).encode(), set()
    for _ in range(50):
        middle = bytearray(form(RECORDS[:1]).encode().rstrip())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(middle))
            middle[start : start + rng.randint(0, 4)] = rng.choice(junk)
        result, records = attempt("-", input=around + middle + b"\n\n" + around)
        outcomes.add(result.exit_code)
        if records is None:
            assert re.fullmatch(r"Error: <stdin>, line \d+: .*\n", result.stderr)
        else:
            assert records[:3] == records[-3:] == RECORDS
    assert outcomes == {0, 1}


def test_a_treebanks_targets_are_said_to_be_padded_with_0(tmp_path):
    def write(out, *flags):
        result = cli("write", "-", tmp_path / out, "--fields", "token,lemma,upos,head,deprel", *flags, input=TREEBANK)
        assert result.exit_code == 0, result.stderr
        return notices(result.stderr)

    (notice,) = write("plain")
    assert "padded with 0" in notice and "root" in notice and "--labels upos,head,deprel," in notice
    (notice,) = write("renamed", "--rename", "deprel=relation", "--labels", "upos,head")
    assert "--labels relation," in notice and "root" not in notice
    assert write("labels", "--labels", "upos,head,deprel") == write("labels", "--append") == []
    assert pads(tmp_path / "labels") == {"token": 0, "lemma": 0, "upos": -100, "head": -100, "deprel": -100}


def test_a_treebanks_columns_are_read_if_they_are_named_as_labels():
    (record,) = converted("-", "--labels", "xpos,head", input=TREEBANK)
    assert record == {"token": ["De", "# 1"], "tag": ["ADP", "DET"], "xpos": ["xADP", "xDET"], "head": [2, 0]}
