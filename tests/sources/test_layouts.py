"""One small file in each layout of public corpora, and the column files among them in more detail."""

import gzip
import json
from pathlib import Path

import pytest

from tests.sources.support import RECORDS, conll, converted, noticed, refusal, save, table

INPUTS = Path(__file__).parent / "inputs"
SPANS = {"spans-triples": "label", "spans-objects": "spans", "spans-nested": "annotations", "spans-pairs": "entities"}
FILES = [
    path for path in sorted(INPUTS.iterdir()) if path.is_file() and (INPUTS / f"{path.stem}.expected.jsonl").exists()
]
ENTITIES = [json.loads(line) for line in (INPUTS / "inline-colon.expected.jsonl").read_text().splitlines()]


def check(records, name):
    wanted = [json.loads(line) for line in (INPUTS / f"{name}.expected.jsonl").read_text().splitlines()]
    assert [{field: record[field] for field in wanted[0]} for record in records] == wanted


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_file_gives_its_records_whatever_its_name(path):
    options = ["--spans", SPANS[path.stem]] if path.stem in SPANS else []
    check(converted(path, *options), path.stem)
    saved_on_windows = path.read_text().replace("\n", "\r\n").encode("utf-8-sig")
    check(converted("-", *options, input=gzip.compress(saved_on_windows)), path.stem)


def test_every_expected_result_is_checked():
    assert len(FILES) + 1 == len(list(INPUTS.glob("*.expected.jsonl")))
    paths = [INPUTS / "parallel-seq" / name for name in ("seq.in", "seq.out", "label")]
    check(converted(*paths, "--parallel", "token,tag,label"), "parallel-seq")
    assert "--parallel token,tag,label" in refusal(INPUTS / "parallel-seq")


@pytest.mark.parametrize(
    "name", ["sentence-id.tsv", "token-per-row.csv", "comma-delimited.txt", "inline-pipe-per-sentence.iob"]
)
def test_calling_a_file_conll_does_not_spoil_it(name):
    assert converted(INPUTS / name, "--format", "conll") == ENTITIES


def test_short_tags_are_refused_with_their_line():
    assert "line 2: field 'tags' has length 3, but 'words' has length 4" in refusal(INPUTS / "short-tags.jsonl")


def test_a_file_with_no_sentence_breaks_is_one_example_with_a_notice():
    path = INPUTS / "no-blank-lines.bio"
    (record,), notice = noticed(path)
    assert len(record["token"]) == len(path.read_text().splitlines()) and "where sentences end" in notice
    assert "where sentences end" in noticed("-", input=conll(ENTITIES).replace("\n\n", "\n"))[1]
    assert not noticed("-", input=conll(ENTITIES[:1]))[1]


@pytest.mark.parametrize("row", ["{1}\t{2}\tO\tO", "{0}\t{1}\t{2}\tO", "{1} NN {2} O", "{1}\tO\t{2}\tO\t_"])
def test_empty_inner_layers_are_passed_over(row):
    records, notice = noticed("-", input=conll(ENTITIES, row))
    assert records == ENTITIES and "outer" in notice


def test_the_outer_layer_is_found_below_a_header():
    content = "token\touter_tag\tinner_tag\n" + (INPUTS / "nested-two-layers.tsv").read_text()
    assert converted("-", input=content) == ENTITIES


def test_if_inner_entities_come_first_the_outermost_of_all_layers_are_taken():
    rows = ["her B-PER B-PER", "old O I-PER", "friend O I-PER", "in O O", "the B-FAC O", "old I-FAC O", "inn I-FAC O"]
    content = "".join(f"{row} O\n" for row in rows)
    assert converted("-", input=content)[0]["tag"] == ["B-PER", "I-PER", "I-PER", "O", "B-FAC", "I-FAC", "I-FAC"]
    assert converted("-", "--rename", "col2=tag", input=content)[0]["tag"][:3] == ["B-PER", "O", "O"]


def test_layers_may_join_the_tags_of_a_words_parts():
    assert converted("-", input="we O O\ninRome O^S-GPE O^O\nAnn S-PER O\n")[0]["tag"] == ["O", "O^S-GPE", "S-PER"]


@pytest.mark.parametrize("row", ["{1}\t{2}", "{1} \t{2} \t{2}"])
def test_an_empty_tag_may_stand_for_outside(tmp_path, row):
    content = "<HEADLINE>\t\t\n" + conll(ENTITIES, row).replace("\tO", "\t")
    records, notice = noticed(save(tmp_path / "a.csv", content))
    assert records == ENTITIES and "read as O" in notice


def test_tags_among_empty_cells_may_be_of_any_kind():
    content = "Ann\tper\nsaw\t\nBo\tper\n\nwe\t\nate\t\n"
    assert [record["tag"] for record in converted("-", input=content)] == [["per", "O", "per"], ["O", "O"]]


def test_a_marker_with_empty_tags_is_a_boundary():
    assert converted("-", input="".join("<BODY>\t\t\n" + conll([r], "{1}\t{2}\tO") for r in ENTITIES)) == ENTITIES


def test_conll_2012_with_no_annotation_gets_no_tags():
    content = ontonotes(["_", "_"]).replace(" NN ", " _ ")
    assert converted("-", input=content) == [{"token": ["w0", "w1"]}]


def test_predictions_and_segments_are_no_layers_of_entities():
    gold_and_predicted = "a B-X B-X\nb I-X I-X\nc B-Y O\nd O O\n"
    assert converted("-", input=gold_and_predicted)[0]["tag"] == ["B-X", "I-X", "O", "O"]
    assert converted("-", input=conll(ENTITIES, "{1} B-SEG {2}")) == ENTITIES


def test_phrases_are_no_layer_of_entities():
    assert converted("-", input="It PRP B-NP O\nrained VBD B-VP O\n") == [
        {"token": ["It", "rained"], "tag": ["O", "O"]}
    ]


@pytest.mark.parametrize("row", ["{1}\t{2}\t{0}", "{1} {2} 0.{0}", "{1}\t{2}\t{1}", "{1}\t{2}\t{0}\t-{0}"])
@pytest.mark.parametrize("tags", [["DT", "NN", "VBD"], ["ART", "SUBST", "VVFIN"]])
def test_numbers_and_lemmas_are_not_tags(tmp_path, row, tags):
    records = [{"token": ["the", "dog", "ran"], "tag": tags}] * 2
    assert converted(save(tmp_path / "a.conll", conll(records, row))) == records


def test_numbers_with_nothing_beside_them_are_kept_with_a_notice():
    records, notice = noticed("-", input="a\t0\nb\t1\n\nc\t0\nd\t0\n")
    assert records[0] == {"token": ["a", "b"], "tag": ["0", "1"]} and "numbers" in notice


@pytest.mark.parametrize("separator", [",", ";", "|", "/", ":", ", "])
def test_a_token_may_hold_or_be_another_separator(separator):
    mark = separator[0]
    records = [*ENTITIES, {"token": [mark, f"1{mark}000", '"'], "tag": ["O", "O", "O"]}]
    assert converted("-", input=conll(records, "{1}" + separator + "{2}")) == records


def test_a_spreadsheet_quotes_tokens_and_fills_blank_lines():
    records = [*ENTITIES, *RECORDS, {"token": [","], "tag": ["O"]}]
    rows = [row for r in records for row in (*zip(r["token"], r["token"], r["tag"], strict=True), ("", "", ""))]
    assert converted("-", input=table(rows)) == records


@pytest.mark.parametrize("row", ["a,NN,O", ",O"])
def test_a_row_with_a_cell_too_many_or_too_few_is_bad(row):
    assert "line 21: expected 2 columns with ','" in refusal("-", input=conll(ENTITIES, "{1},{2}") + row)


def test_spaces_around_a_token_are_dropped():
    assert converted("-", input=conll(ENTITIES, "{1},{2}").replace("Wind,", "Wind ,")) == ENTITIES


def test_any_separator_may_be_named():
    assert converted("-", "--separator", "~", input=conll(ENTITIES, "{1}~{2}")) == ENTITIES


def test_words_that_may_be_a_list_or_sentences_ask_which():
    content = "red\ngreen\nblue\n\ncat\ndog\nfox\n"
    assert "--format conll" in refusal("-", input=content) and "--format text" in refusal("-", input=content)
    assert [len(record["token"]) for record in converted("-", "--format", "conll", input=content)] == [3, 3]


def test_prose_with_no_spaces_is_not_one_token_to_a_line():
    verse = "床前明月光\uff0c\n疑是地上霜。\n举头望明月\uff0c\n低头思故乡。\n\n"
    assert len(converted("-", input=verse * 3)) == 12


def ontonotes(entities):
    rows = (f"doc 0 {n} w{n} NN * - - - - {cell} (ARG0*) -\n" for n, cell in enumerate(entities))
    return "#begin document (doc); part 000\n" + "".join(rows) + "\n#end document\n"


def test_the_entities_of_conll_2012_come_on_request():
    content = ontonotes(["(ORG*", "*", "*)", "*", "(GPE)", "(GPE)"])
    (record,) = converted("-", "--rename", "ner=tag", input=content)
    assert record["tag"] == ["B-ORG", "I-ORG", "I-ORG", "O", "B-GPE", "B-GPE"]
    assert "--rename ner=tag" in noticed("-", input=content)[1]
    assert "never closed" in refusal("-", "--rename", "ner=tag", input=ontonotes(["(ORG*", "*"]))
    assert "line 3: the brackets" in refusal("-", "--rename", "ner=tag", input=ontonotes(["*", "*)"]))
    assert "line 4: the number of word '0'" in refusal("-", input=content.replace("doc 0 2 ", "doc 0 0 "))


def test_conllu_with_many_predicates_is_not_conll_2009():
    rows = "".join(f"{n}\tw\tw\tNOUN\tNN\t_\t0\troot\t_\t_\t_\t_\t_\t_\t_\n" for n in (1, 2))
    assert converted("-", input=rows) == [{"token": ["w", "w"], "tag": ["NOUN", "NOUN"]}]
