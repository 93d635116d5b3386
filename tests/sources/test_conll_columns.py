"""Which cells of a CoNLL file are tokens, tags, numbers and comments."""

import pytest

from shardio import ShardWarning, write_shards
from tests.sources.support import RECORDS, attempt, conll, converted, refusal, save
from tests.support import notices


@pytest.mark.parametrize("row", ["{2}\t{1}", "{2} {1}"])
def test_tags_may_come_first(row):
    assert converted("-", input=conll(RECORDS, row)) == RECORDS


@pytest.mark.parametrize(("token", "tag"), [("I", "PRP"), ("O", "DET"), ("E-mail", "NN"), ("O", "O")])
def test_a_token_may_look_like_a_tag(token, tag):
    assert converted("-", input=f"{token}\t{tag}\n") == [{"token": [token], "tag": [tag]}]


@pytest.mark.parametrize("row", ["{0}\t{1}\t{2}\t-\tstephen", "{0}\t{1}\t{2}\t-\t-", "{1} NN {2} _", "{1}\t{2}\t0.9"])
def test_a_last_column_without_tags_is_passed_over(row):
    assert converted("-", input=conll(RECORDS, row)) == RECORDS


def test_a_last_column_that_can_be_tags_is_kept():
    content = conll(RECORDS, "{0}\t{1}\tO\t{2}")
    assert converted("-", input=content) == RECORDS
    assert converted("-", "--rename", "col3=tag", input=content)[0]["tag"] == ["O"] * 4
    assert converted("-", input=conll(RECORDS, "{1}\t{2}\tNN"))[0]["tag"] == ["NN"] * 4


def test_an_empty_last_column_beside_several_others_asks_which(tmp_path):
    path = save(tmp_path / "a.conll", "dogs dog noun _\nran run verb _\n")
    assert "--rename colN=tag" in refusal(path)
    assert converted(path, "--rename", "col3=tag") == [{"token": ["dogs", "ran"], "tag": ["noun", "verb"]}]


def test_conll_2009_and_conll_x_give_their_parts_of_speech():
    row = "{0}\t{1}\t_\t_\t{2}\tX\t_\t_\t0\t0\tROOT\tROOT\t_\t_"
    assert converted("-", input=conll(RECORDS[:1], row + "\tA0") + conll(RECORDS[1:], row)) == RECORDS
    assert converted("-", input=conll(RECORDS, "{0}\t{1}\t_\t_\t{2}\t_\t0\troot\t_\t_")) == RECORDS


@pytest.mark.parametrize("lead", ["{running}", "{sentence}", "s{sentence}", "{sentence}\t{n}", "{sentence}-{n}"])
def test_numbers_before_the_tokens_are_not_tokens(lead):
    content, running = "", 0
    for sentence, record in enumerate(RECORDS, 7):
        for n, pair in enumerate(zip(record["token"], record["tag"], strict=True), 1):
            running += 1
            content += "\t".join([lead.format(running=running, sentence=sentence, n=n), *pair]) + "\n"
        content += "\n"
    assert converted("-", input=content) == RECORDS


def test_numbered_tokens_need_no_tags():
    assert converted("-", input=conll(RECORDS, "{0}\t{1}")) == [{"token": record["token"]} for record in RECORDS]


@pytest.mark.parametrize("content", ["1\tO\n2\tO\n", "1 CD O\n2 CD O\n", "1 _ _ O\n2 _ _ O\n"])
def test_tokens_may_be_numbers(content):
    assert converted("-", input=content) == [{"token": ["1", "2"], "tag": ["O", "O"]}]


def test_sentence_ids_do_not_stand_for_blank_lines():
    assert "blank line" in refusal("-", input="1\tA\tO\n1\tb\tO\n2\tc\tO\n2\td\tB-X\n")


@pytest.mark.parametrize("suffix", [".conll", ".txt"])
@pytest.mark.parametrize(
    ("row", "tiny", "token", "tag"),
    [
        ("{0}\t{1}\t{2}", "1\tYes\tO", "Yes", "O"),
        ("{0}\t{1}\t{2}", "12\t-\tO", "-", "O"),
        ("{1} {2}", "Los Angeles B-LOC", "Los Angeles", "B-LOC"),
        ("{2}\t{1}", "O\tI", "I", "O"),
        ("{1} {2}", "Peter NNP B-PER", "Peter", "B-PER"),
        ("{2}\t{1}", "Peter\tB-PER", "Peter", "B-PER"),
        ("{0}\t{1}\t{2}", "Peter\tNNP\tB-PER", "Peter", "B-PER"),
    ],
)
def test_a_tiny_file_is_read_like_its_siblings_where_it_can_be(tmp_path, suffix, row, tiny, token, tag):
    save(tmp_path / f"1{suffix}", tiny + "\n")
    save(tmp_path / f"2{suffix}", conll(RECORDS, row))
    assert converted(tmp_path) == [{"token": [token], "tag": [tag]}, *RECORDS]


@pytest.mark.parametrize("comment", ["# id 17", "# 1", "#doc 1", "# Document: ABC", "# 文本", "###MEDLINE:95369245\n"])
@pytest.mark.parametrize("row", ["{1}\t{2}", "{1} {2}", "{1} NN {2}", "{0} {1} {2}"])
@pytest.mark.parametrize("records", [RECORDS, [{"token": ["a", "dog"], "tag": ["DT", "NN"]}] * 2])
def test_comments_may_be_as_wide_as_a_row(comment, row, records):
    assert converted("-", input="".join(f"{comment}\n{conll([record], row)}" for record in records)) == records


@pytest.mark.parametrize(("token", "tag"), [("#", "#"), ("#", "SYM"), ("#go", "HT"), ("#go", "hashtag")])
def test_a_hash_may_have_a_tag_of_its_own(token, tag):
    records = [{"token": [token, "a", "dog", "ran"], "tag": [tag, "DT", "NN", "VBD"]}]
    assert converted("-", input=conll(records, "{1} {2}")) == records


def test_a_header_may_have_unknown_names_and_comments_below_it():
    content = "TOKEN\tNE-COARSE\tNE-FINE\tMISC\n# language = fr\n" + conll(RECORDS, "{1}\t{2}\tO\t_")
    assert converted("-", input=content) == RECORDS


@pytest.mark.parametrize("rows", ["Peter NNP B-PER\nsaid VBD O", "Peter name B-PER\nsaid verb O", "Peter NNP B-PER"])
def test_another_column_is_not_part_of_the_token(rows):
    assert "line 15: expected 2 columns" in refusal("-", input=conll(RECORDS, "{1} {2}") + rows)


@pytest.mark.parametrize("indent", [" ", "  "])
def test_an_indent_is_not_a_token(indent):
    assert "line 3: expected 3 columns" in refusal("-", input=f"{indent}a NN O\n{indent}b NN O\n{indent}c O\n")


def test_an_endless_sentence_is_reported_at_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 1000)
    monkeypatch.setattr("shardio.sources.cuts.MAX_RECORD_BYTES", 1000)
    content = "a\tO\n\n\n" + "b\tO\n" * 1000
    assert "line 4: the record is larger" in refusal(save(tmp_path / "a.conll", content), "--workers", 1)
    assert "line 4: the record is larger" in refusal("-", "--workers", 1, input=content)


def test_an_ordinary_file_gets_no_notice():
    assert not notices(attempt("-", input=conll(RECORDS, "{1} NN I-NP {2}"))[0].stderr)


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ("{2}\t{1}", "tags are from column 1"),
        ("{0}\t{1}\t{2}\t-\tstephen", "they are from column 3; --rename colN=tag"),
        ("{0}\t{1}\tO\t{2}", "the last column, 4; --rename colN=tag"),
        ("{0}\t{1}\t{2}\tO", "the outer one, column 3; --rename colN=tag"),
        ("{0}\t{1}", "no tags"),
        ("{0}\t{1}\t_\t_\t{2}\t_\t0\troot\t_\t_", "column 5, xpos"),
    ],
)
def test_a_choice_of_columns_is_told_once(tmp_path, row, notice):
    content, folder = conll(RECORDS, row), tmp_path / "in"
    for name in ("1.conll", "2.conll"):
        save(folder / name, content)
    assert attempt(folder)[0].stderr.count(notice) == attempt("-", input=content)[0].stderr.count(notice) == 1
    assert not notices(attempt(folder, "--fields", "token")[0].stderr)
    with pytest.warns(ShardWarning, match=notice):
        write_shards(folder, tmp_path / "out")
