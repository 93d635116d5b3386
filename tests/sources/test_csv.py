"""CSV and TSV tables."""

import csv
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import ShardReader, ShardWarning, write_shards
from tests.sources.support import (
    RECORDS,
    attempt,
    converted,
    jsonl,
    noticed,
    refusal,
    save,
    table,
    token_rows,
    token_table,
)
from tests.support import cli, files

SENTENCES = [*RECORDS, {"token": ["NA", "007", ",", "None", "1.50", ";", "[", "Word"], "tag": ["O"] * 8}]
TOKEN_ROWS = [["Sentence #", "Word", "Tag"], *token_rows(SENTENCES)]
REVIEWS = [
    {"text": 'It tore "at once",\nin light wind.', "label": "bad", "stars": 1},
    {"text": "Fine; fair\tprices.", "label": "good", "stars": 4.5},
    {"text": "NA", "label": "bad", "stars": None},
    {"text": "", "label": "good", "stars": -2},
]
REVIEW_ROWS = [list(REVIEWS[0]), *(list(review.values()) for review in REVIEWS)]

SAVED = {
    "commas": table,
    "semicolons": lambda rows: table(rows, delimiter=";"),
    "tabs": lambda rows: table(rows, delimiter="\t"),
    "pipes": lambda rows: table(rows, delimiter="|"),
    "all quoted": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "all quoted, with tabs": lambda rows: table(rows, quoting=csv.QUOTE_ALL, delimiter="\t"),
    "title": lambda rows: "My corpus\n\n" + table(rows),
    "title in a cell": lambda rows: table([["My corpus", "", ""], ["", "", ""], *rows]),
    "classic Mac": lambda rows: "".join(table([row])[:-1] + "\r" for row in rows),
    "comments": lambda rows: "# Exported today\n# by a tool\n" + table(rows, delimiter="\t"),
    "sep line": lambda rows: "sep=;\n" + table(rows, delimiter=";"),
    "empty rows": lambda rows: table([*rows[:2], [], rows[2], ["", "", ""], *rows[3:], ["", "", ""]]),
    "empty rows, with tabs": lambda rows: table([*rows[:2], [], *rows[2:]], delimiter="\t"),
    "double spaced": lambda rows: table([each for row in rows for each in (row, [])], delimiter="\t"),
    "delimiter at the end": lambda rows: table([[*row, ""] for row in rows]),
    "pandas index": lambda rows: table([["", *rows[0]], *([n, *row] for n, row in enumerate(rows[1:]))]),
    "capitals": lambda rows: table([[name.upper().replace("STARS", "stars") for name in rows[0]], *rows[1:]]),
    "padded header": lambda rows: table([[f"{name} " for name in rows[0]], *rows[1:]]),
    "joined files": lambda rows: table([*rows[:3], rows[0], *rows[3:]]),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(
    ("rows", "records"), [(TOKEN_ROWS, SENTENCES), (REVIEW_ROWS, REVIEWS)], ids=["tokens", "texts"]
)
def test_however_a_table_is_saved_it_gives_the_same_records(tmp_path, how, rows, records):
    assert noticed("-", input=SAVED[how](rows)) == (records, "")
    assert converted(save(tmp_path / "a.csv", SAVED[how](rows))) == records


def test_a_title_as_wide_as_the_table_is_left_out_with_a_notice():
    records, notice = noticed("-", input="Export, March, 2024\n" + table(TOKEN_ROWS))
    assert records == SENTENCES and "on line 2" in notice
    assert "on line 2" in noticed("-", input='"My" corpus\n' + table(TOKEN_ROWS))[1]


def test_a_header_in_another_encoding_is_named():
    content = "text,catégorie\na,b\n".encode("cp1252")
    assert "line 1: not UTF-8" in refusal("-", input=content)
    assert converted("-", "--encoding", "cp1252", input=content) == [{"text": "a", "catégorie": "b"}]


def test_a_column_with_no_name_is_kept_if_it_has_values():
    assert converted("-", input="text,,,label\na,,1,x\n") == [{"text": "a", "col3": 1, "label": "x"}]


def test_ids_with_a_point_stay_text():
    assert [record["id"] for record in converted("-", input="id,text\n1.1,a\n1.10,b\n")] == ["1.1", "1.10"]


@pytest.mark.parametrize("first", ["Question\tquestion\tNOUN", "name\tname\tNOUN", "The\tthe\tDET\nwords\tword\tNOUN"])
def test_words_that_are_also_headings_do_not_make_a_header(first):
    records = converted("-", input=f"{first}\nran\trun\tVERB\n\nDogs\tdog\tNOUN\nran\trun\tVERB\n")
    assert records[0]["token"][0] == first.split()[0] and records[1] == {
        "token": ["Dogs", "ran"],
        "tag": ["NOUN", "VERB"],
    }


def test_texts_with_no_spaces_are_not_tokens():
    assert len(converted("-", input="text,label\n" + "很好看,正面\n太无聊,负面\n\n" * 3)) == 6


def test_a_column_named_tag_is_the_tags_and_a_rival_gets_a_notice():
    content = "sentence_id,word,tag,ner\n1,Ann,NNP,B-PER\n1,ran,VBD,O\n"
    (record,), notice = noticed("-", input=content)
    assert record["tag"] == ["NNP", "VBD"] and "--rename NAME=tag" in notice
    assert converted("-", "--rename", "ner=tag", input=content)[0]["tag"] == ["B-PER", "O"]


def test_quotes_in_tsv_may_be_plain_text():
    content = "".join("\t".join(map(str, row)) + "\n" for row in TOKEN_ROWS)
    assert converted("-", input=content) == SENTENCES
    texts = ['"Go" he said', '"Never', 'it is 5" long', '"Stop"']
    assert converted("-", input="sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == [
        {"sentence": text, "label": 1} for text in texts
    ]


@pytest.mark.parametrize("quote", ['"', '""""'])
def test_the_first_quote_of_a_tsv_file_may_come_late(quote):
    content = "sentence_id\tword\ttag\n" + "1\tword\tO\n" * 9000 + f"2\t{quote}\tO\n2\ta\tB-X\n2\t{quote}\tO\n"
    assert converted("-", input=content)[1]["token"] == ['"', "a", '"']


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-20"], [1, None, -20]),
        (["0.5", "2", "1e-05"], [0.5, 2, 1e-05]),
        (["1", "007", "3"], ["1", "007", "3"]),
        (["1", "1e5", "+4"], ["1", "1e5", "+4"]),
        (["1" * 30, "2", "NaN"], ["1" * 30, "2", "NaN"]),
        (['["a", "b"]', "['c', \"it's\"]", "[]"], [["a", "b"], ["c", "it's"], []]),
        (["['a' 'b'\n 'c']", "['\\'\"' ',']", ""], [["a", "b", "c"], ["'\"", ","], None]),
        (["[0 1  2]", "[ 3 -4]", "[5]"], [[0, 1, 2], [3, -4], [5]]),
        (["[(0, 2, 'X')]", "[{'a': None}]", "[]"], [[[0, 2, "X"]], [{"a": None}], []]),
        (["[np.int64(1), np.int64(0)]", "[np.str_('a')]", "[]"], [[1, 0], ["a"], []]),
        (["[deleted]", "[1] See", "ok"], ["[deleted]", "[1] See", "ok"]),
    ],
)
def test_a_column_gets_its_type_as_a_whole(cells, values):
    found = converted("-", input=table([["id", "value"], *enumerate(cells)]))
    assert [record["value"] for record in found] == values


@pytest.mark.parametrize("cell", ["['a', 'b'", "[0 1 ... 8 9]", "['a', ...]", "[['a' 'b']]", "a"])
def test_a_broken_list_is_a_bad_record(cell):
    content = table([["id", "words"], [1, "['a']"], [2, "['b']"], [3, cell]])
    assert "line 4: column 'words' holds lists" in refusal("-", input=content)
    assert len(converted("-", "--skip-bad", input=content)) == 2


def test_lists_that_numpy_shortened_are_not_taken_for_text():
    assert "line 2: column 'ids' holds lists, but numpy" in refusal("-", input="id,ids\n1,[1 0 0 ... 0 0 0]\n")


def test_tags_with_spaces_between_become_lists_with_their_words():
    content = "words,tags,note\nAnn saw Rome,B-PER O B-LOC,a b\nHi,O,c d\n"
    assert converted("-", input=content)[1] == {"words": ["Hi"], "tags": ["O"], "note": "c d"}
    assert "line 4: field 'tags' has length 1" in refusal("-", input=content + "Hi Bo,O,e\n")


def test_token_numbers_may_divide_the_sentences():
    rows = [[n, *pair] for r in RECORDS for n, pair in enumerate(zip(r["token"], r["tag"], strict=True), 1)]
    assert converted("-", input=table([["token_id", "token", "tag"], *rows])) == RECORDS


def test_short_texts_in_the_first_row_are_never_a_header_in_silence(tmp_path):
    content = "Hello\tHallo\nHow are you?\tWie geht es dir?\nI am fine.\tMir geht es gut.\n"
    assert "if its first row names the columns" in refusal("-", input=content)
    assert "taken for the header" in noticed(save(tmp_path / "a.tsv", content))[1]


def test_a_markdown_table_is_text_and_an_empty_table_has_no_examples(tmp_path):
    assert len(converted("-", input="| name | text |\n|---|---|\n| a | b |\n")) == 3
    assert "no examples" in refusal(save(tmp_path / "a.csv", "\n"))


def test_one_late_cell_keeps_a_column_text_with_a_notice():
    records, notice = noticed("-", input=table([["id", "code"], *([n, n] for n in range(20_000)), [0, "007"]]))
    assert [records[0], records[-1]] == [{"id": 0, "code": "0"}, {"id": 0, "code": "007"}]
    assert "column 'code' stays text, because '007'" in notice


def test_decimal_commas_are_read_where_they_are_plain():
    assert converted("-", input="id;score\n1;0,5\n2;3\n") == [{"id": 1, "score": 0.5}, {"id": 2, "score": 3}]
    for cell in ("1,250", "1.250"):
        records, notice = noticed("-", input=f"id;score\n1;{cell}\n2;3\n")
        assert records[0]["score"] == cell and "thousands" in notice


def test_texts_that_are_all_numbers_stay_text():
    assert converted("-", input="text,label\n1,0\n2,1\n") == [{"text": "1", "label": 0}, {"text": "2", "label": 1}]
    assert converted("-", input="sentence_id,word,tag\n1,1,0\n1,2,1\n") == [{"token": ["1", "2"], "tag": [0, 1]}]


def test_other_headers_keep_their_spelling_and_options_match_in_any_case():
    content = "Review,Stars,Tokens\nA fine film,5,['a']\n"
    assert converted("-", input=content) == [{"Review": "A fine film", "Stars": 5, "tokens": ["a"]}]
    assert converted("-", "--fields", "stars,Tokens", input=content) == [{"stars": 5, "Tokens": ["a"]}]


def test_a_table_of_one_column(tmp_path):
    records = [{"text": "One, two"}, {"text": "three"}]
    assert converted(save(tmp_path / "a.csv", 'text\n"One, two"\nthree\n')) == records


# One token to a row


def test_other_columns_of_a_token_table_come_on_request():
    content = "Sentence #,Word,POS,Tag\nSentence: 1,Ann,NNP,B-PER\n,ran,VBD,O\n"
    assert converted("-", "--rename", "pos=tag", input=content) == [{"token": ["Ann", "ran"], "tag": ["NNP", "VBD"]}]
    assert converted("-", "--fields", "Sentence #,tag", input=content) == [
        {"Sentence #": "Sentence: 1", "tag": ["B-PER", "O"]}
    ]


def test_unknown_headings_are_told_by_their_cells():
    records, notice = noticed("-", input=table([["Satz", "Wort", "Etikett"], *token_rows(RECORDS)]))
    assert records == RECORDS and "a new 'Satz'" in notice and "taken for the header" in notice


def test_group_by_settles_which_column_tells_sentences_apart():
    content = table([["page", "line", "word", "tag"], *([min(n, 1), n, *pair] for n, *pair in token_rows(RECORDS))])
    assert "--group-by 'page' or --group-by 'line'" in refusal("-", input=content)
    assert converted("-", "--group-by", "LINE", input=content) == RECORDS
    assert len(converted("-", "--group-by", "page", input=content)) == 2
    assert "no column 'lin'" in refusal("-", "--group-by", "lin", input=content)


def test_sentence_ids_may_begin_anew_in_each_document():
    rows = [[f"doc{n}", 0, *pair] for n, *pair in token_rows(RECORDS)]
    assert noticed("-", input=table([["doc_id", "sent_id", "token", "label"], *rows])) == (RECORDS, "")


def test_rows_out_of_order_get_a_notice():
    assert "line 13: sentence ids come back" in noticed("-", input=token_table(RECORDS) + "0,late,O\n")[1]


@pytest.mark.parametrize(("cell", "notice"), [("n/a", "change between numbers"), ("", "rows with no sentence id")])
def test_a_damaged_sentence_id_gets_a_notice(cell, notice):
    assert notice in noticed("-", input=token_table(RECORDS).replace("1,#go", f"{cell},#go"))[1]


def test_empty_rows_may_divide_the_sentences():
    rows = [row for r in RECORDS for row in (*zip(r["token"], r["tag"], strict=True), ["", ""])]
    assert converted("-", input=table([["word", "tag"], *rows])) == RECORDS


def test_tokens_need_no_tags():
    content = table([["sentence_id", "word"], *(row[:2] for row in token_rows(RECORDS))])
    assert converted("-", input=content) == [{"token": record["token"]} for record in RECORDS]


@pytest.mark.parametrize(
    "content",
    [
        "sentence_id,text,word,label\n1,good food but bad staff,good,yes\n1,good food but bad staff,bad,no\n",
        "word,label\ngood,positive\nbad,negative\n",
        "sentence,word,label\nThe bank is shut now,bank,firm\nThe bank is shut now,shut,closed\n",
    ],
)
def test_a_table_of_words_may_have_one_example_to_a_row(content):
    assert [record["word"] for record in converted("-", input=content)] in (["good", "bad"], ["bank", "shut"])


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ("1,,O", "the token is empty"),
        ("1,a,", "the tag is empty"),
        ("1,a", "expected 3 cells"),
        ("1,,,O", "expected 3"),
    ],
)
def test_a_bad_row_costs_its_sentence(row, fault):
    content = f"sentence_id,word,tag\n0,a,B-X\n0,b,O\n{row}\n1,c,O\n2,d,O\n2,e,O\n"
    assert f"line 4: {fault}" in refusal("-", input=content)
    assert [record["token"] for record in converted("-", "--skip-bad", input=content)] == [["a", "b"], ["d", "e"]]


def test_a_lost_quote_never_joins_rows_in_silence():
    content = 'text,label\n"one, two",a\n"three,b\nfour,c\n"five",d\nsix,e\n'
    assert "line 3: broken CSV" in refusal("-", input=content) and "3 lines" in refusal("-", input=content)
    assert [record["label"] for record in converted("-", "--skip-bad", input=content)] == ["a", "e"]
    assert "line 3: the token runs over" in refusal(
        "-", input='sid,word,tag\n1,",",O\n1,",O\n1,a,O\n1,",O\n1,b,B-X\n1,c,O\n'
    )


# Telling tables from other files


@pytest.mark.parametrize("content", ["A fine film,1\nDull,0\n", "Good day to you.\tGuten Tag.\nThank you.\tDanke.\n"])
def test_a_table_with_no_header_is_refused_with_no_option_that_would_misread_it(tmp_path, content):
    for name in ("a.csv", "a.txt"):
        message = refusal(save(tmp_path / name, content))
        assert "no header" in message and "--format" not in message
    assert "is taken for the header" in noticed("-", "--format", "csv", input=content)[1]


def test_a_first_row_that_may_be_a_header_asks_or_warns(tmp_path):
    content, records = "en,fr\ncat,chat\ndog,chien\n", [{"en": "cat", "fr": "chat"}, {"en": "dog", "fr": "chien"}]
    assert "--format csv if its first row names the columns" in refusal("-", input=content)
    assert converted("-", "--format", "csv", input=content) == records
    with pytest.warns(ShardWarning, match="taken for the header"):
        assert write_shards(save(tmp_path / "a.csv", content), tmp_path / "out") == 2


def test_two_columns_of_one_name_are_refused():
    assert "two columns of one name" in refusal("-", input="text,label,label\na,b,c\n")


def test_options_of_tables_are_refused_elsewhere():
    assert "--separator is only for" in refusal("-", "--separator", ";", input=jsonl(RECORDS))
    assert attempt("-", "--format", "conll", "--group-by", "id", input="")[0].exit_code == 2
    assert attempt("-", "--separator", "ab", input="")[0].exit_code == 2


def test_tables_are_the_data_of_a_folder_only_where_nothing_else_is(tmp_path):
    for number, record in enumerate(RECORDS):
        save(tmp_path / f"{number}.csv", token_table([record]))
    save(tmp_path / "notes.txt", "to do\n"), save(tmp_path / "label2id.json", '{"O": 0}')
    assert converted(tmp_path) == RECORDS
    save(tmp_path / "a.txt", "some words\n")
    assert "--format csv or --format text" in refusal(tmp_path)
    assert converted(tmp_path, "--format", "csv") == RECORDS
    save(tmp_path / "b.jsonl", jsonl(RECORDS[:1]))
    records, notice = noticed(tmp_path)
    assert records == RECORDS[:1] and "0.csv" in notice


def test_a_table_of_facts_beside_texts_is_left_out(tmp_path):
    save(tmp_path / "a.txt", "one\n"), save(tmp_path / "metadata.csv", "name,title\na.txt,The first book\n")
    assert converted(tmp_path) == [{"token": ["one"]}]


@settings(max_examples=40)
@given(st.lists(st.text('a1 ,;"\t\n[é', max_size=6), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_texts_come_back(texts, delimiter):
    content = table([["id", "text"], *enumerate(texts)], delimiter=delimiter)
    assert converted("-", input=content) == [{"id": n, "text": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("has_tokens", [False, True])
def test_parts_are_cut_only_between_examples(tmp_path, monkeypatch, has_tokens):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 1000)
    rng = random.Random(0)
    if has_tokens:
        records = [{"token": [f"w{n}"] * (size := rng.choice([1, 5, 400])), "tag": ["O"] * size} for n in range(60)]
        content = table([["sentence", "word", "tag"], *token_rows(records)])
    else:
        records = [{"id": n, "text": 'a,"b"\n' * rng.choice([1, 5, 400])} for n in range(60)]
        content = table([["id", "text"], *(record.values() for record in records)])
    path = save(tmp_path / "a.csv", content)
    assert cli("write", path, tmp_path / "a", "--workers", 2).exit_code == 0
    assert cli("write", "-", tmp_path / "b", "--workers", 1, input=content).exit_code == 0
    assert list(ShardReader(tmp_path / "a")) == records and files(tmp_path / "a") == files(tmp_path / "b")
    assert f"line {content.count(chr(10)) + 1}: expected" in refusal("-", "--workers", 1, input=content + "1,2,3,4\n")
