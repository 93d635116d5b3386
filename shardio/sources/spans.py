"""Turns a text with character spans, as annotation tools export it, into tokens and BIO tags.

These are the forms of a span. In all of them, offsets count characters and the end is the first one after the span.

    doccano, spaCy    [0, 6, "PER"]
    doccano           {"start_offset": 0, "end_offset": 6, "label": "PER"}
    Prodigy, spaCy    {"start": 0, "end": 6, "label": "PER"}
    Label Studio      {"start": 0, "end": 6, "labels": ["PER"]}, alone or as a "value" in the "result" of an annotation
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardio.errors import listing
from shardio.sources.parts import BadRecord, Layout, Occurrence, Place, Records

TEXT_FIELDS = ("text", "data", "content", "sentence")
_TOKEN_FIELDS = ("tokens", "token", "words")  # These hold strings, unlike `token_idx`.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written with no spaces between words.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)

_OVERLAPS = "spans overlap a longer one, and are left out"
_CUT_TOKENS = "tokens of the records' own are cut in two at the edge of a span"
_CUT_WORDS = "words are cut in two at the edge of a span; if that is not meant, the offsets are shifted"
_NO_SPANS = "records lack the field of the spans, so all their tags are O"
_OTHER_RESULTS = "results cover some text but have no labels, and are left out"
_MORE_LABELS = "spans have several labels, and only the first is kept"
_MORE_ANNOTATIONS = "tasks have several annotations, and only the first is kept"
_NOT_ACCEPTED = "records are left out, because their annotator rejected or skipped them, or they have no annotation"


class _Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None  # What the span covers, if the export says so.


class _SpanError(Exception):
    """Makes a record bad."""


def is_annotated_pair(value: Any) -> bool:
    """Whether a value is one of spaCy's training pairs, such as ["Hi Ann", {"entities": [[3, 6, "PER"]]}]."""
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], dict)


def as_object(record: Any) -> Any:
    """A training pair as one object with a `text`. Any other record is returned as it is."""
    return {"text": record[0], **record[1]} if is_annotated_pair(record) else record


def find_span_field(record: Any) -> str | None:
    """The field that --spans could name for this record, if there is one."""
    record = as_object(record)
    for name, value in record.items() if isinstance(record, dict) else ():
        try:
            if isinstance(value, list) and _find_spans(value, Counter()) and _find_text(record, TEXT_FIELDS):
                return str(name)
        except _SpanError:
            continue
    return None


@dataclass(frozen=True)
class SpanTagger:
    """Converts runs. The text, the spans in `field` and any tokens become `token` and `tag`, unless they are `kept`."""

    field: str
    kept: tuple[str, ...]
    text_fields: tuple[str, ...]  # The first of these that holds a string is the text.

    def __call__(self, run: Records) -> Records:
        remarks = run.revised_remarks(self._describe)
        records: list[Any] = []
        places: list[Place] = []
        sizes: list[int] = []
        for index, record in enumerate(run.records):
            counts: Counter[str] = Counter()
            try:
                tagged = self._convert(as_object(record), counts)
            except _SpanError as error:
                tagged, counts = BadRecord(str(error)), Counter()
            remarks += [(Occurrence(what, count), run.place(index)) for what, count in counts.items() if count]
            if _NOT_ACCEPTED not in counts:
                records.append(tagged)
                places.append(run.place(index))
                sizes.append(run.sizes[index])
        return Records(records, sizes, places.__getitem__, run.lines, remarks)

    def _describe(self, layout: Layout) -> Layout:
        fields = (("token", "the text, or the record's own tokens"), ("tag", f"the spans in {self.field!r}"))
        return replace(layout, fields=fields)

    def _convert(self, record: Any, counts: Counter[str]) -> Any:
        if not isinstance(record, dict):
            return record
        text_field, text = _find_text(record, self.text_fields)
        annotations = record.get(self.field)
        is_unannotated_task = isinstance(record.get("data"), dict) and annotations == []
        spans = _find_spans(annotations or [], counts)
        if spans is None or is_unannotated_task or record.get("answer") in ("reject", "ignore"):
            counts.clear()
            counts[_NOT_ACCEPTED] += 1
            return None
        spans = _drop_overlaps(_checked(spans, text), len(text), counts)

        token_field = next((name for name in _TOKEN_FIELDS if isinstance(record.get(name), list)), None)
        if token_field:
            whole = _locate_tokens(record[token_field], text)
        else:
            whole = [match.span() for match in _token_pattern().finditer(text)]
        bounds = _cut_at_edges(whole, spans, text)
        counts[_CUT_TOKENS if token_field else _CUT_WORDS] += len(bounds) - len(whole)
        counts[_NO_SPANS] += self.field not in record

        used = {text_field, token_field, self.field} - set(self.kept)
        others = {name: value for name, value in record.items() if name not in used}
        if "data" in used and isinstance(record["data"], dict):  # Label Studio keeps a task's own fields there.
            others |= {name: value for name, value in record["data"].items() if value is not text or name in self.kept}
        if clashes := [name for name in ("token", "tag") if name in others and name not in (token_field, self.field)]:
            raise _SpanError(f"the record already has a field {listing(clashes)}, which --spans would replace")
        tagged = {"token": [text[start:end] for start, end in bounds], "tag": _tag(bounds, spans)}
        return tagged | {name: value for name, value in others.items() if name not in tagged}


# Reading the exports


def _find_text(record: dict[str, Any], text_fields: tuple[str, ...]) -> tuple[str, str]:
    """The field that holds the text, and the text."""
    task = record.get("data")
    if isinstance(task, dict):
        strings = [value for value in task.values() if isinstance(value, str)]
        named = [task[name] for name in text_fields if isinstance(task.get(name), str)]
        if named or len(strings) == 1:
            return "data", (named or strings)[0]
    for name in text_fields:
        if isinstance(record.get(name), str):
            return name, record[name]
    fields = task if isinstance(task, dict) else record
    if text_fields[0] in fields:
        raise _SpanError(f"the text must be a string, not {fields[text_fields[0]]!r:.60}")
    if any(isinstance(value, list) and any(map(is_annotated_pair, value)) for value in record.values()):
        raise _SpanError("the record wraps a list of annotated texts: unwrap it first")
    raise _SpanError(f"there is no field 'text' among {listing(fields)}: name the text with --rename NAME=text")


def _find_spans(value: Any, counts: Counter[str]) -> list[_Span] | None:
    """The spans in the field that --spans names, or None if all its annotations were cancelled."""
    if isinstance(value, dict) and len(value) == 1:  # As in {"entities": [...]}.
        (value,) = value.values()
    if not isinstance(value, list):
        raise _SpanError(f"the spans must be a list, not {value!r:.60}")
    if value and all(isinstance(item, dict) and "result" in item for item in value):
        annotations = [item for item in value if not item.get("was_cancelled")]
        if not annotations:
            return None
        counts[_MORE_ANNOTATIONS] += len(annotations) > 1
        results = annotations[0]["result"]
        if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
            raise _SpanError(f"the result of an annotation must be a list of objects, not {results!r:.60}")
        # Relations and choices for the whole text have no start.
        regions = [
            result["value"]
            for result in results
            if isinstance(result.get("value"), dict) and "start" in result["value"]
        ]
        value = [region for region in regions if "labels" in region]
        counts[_OTHER_RESULTS] += len(regions) - len(value)
    return [_read_span(item, counts) for item in value]


def _read_span(item: Any, counts: Counter[str]) -> _Span:
    start = end = label = text = None
    if isinstance(item, list) and len(item) >= 3:
        start, end, label = item[:3]
    elif isinstance(item, dict):
        start, end = item.get("start", item.get("start_offset")), item.get("end", item.get("end_offset"))
        label = next((item[name] for name in ("label", "labels", "type", "entity", "tag") if name in item), None)
        text = item.get("text")
    if isinstance(label, list) and label:
        counts[_MORE_LABELS] += len(label) > 1
        label = label[0]
    if type(start) is not int or type(end) is not int or type(label) not in (str, int) or label == "":
        raise _SpanError(f"a span must have a start, an end and a label, unlike {item!r:.80}")
    return _Span(start, end, str(label), text if isinstance(text, str) else None)


def _checked(spans: list[_Span], text: str) -> list[_Span]:
    """The spans, each of which lies in the text and covers what it says."""

    def is_shifted(span: _Span) -> bool:
        # Label Studio writes a line end in a span as a backslash and an n.
        covered = text[span.start : span.end].replace("\\n", "\n")
        return span.text is not None and span.text.replace("\\n", "\n").split() != covered.split()

    if any(map(is_shifted, spans)):  # Tools that run in a browser may count an emoji as two characters.
        units = list(accumulate((1 + (char > "\uffff") for char in text), initial=0))
        moved = [
            span._replace(start=bisect_left(units, span.start), end=bisect_left(units, span.end)) for span in spans
        ]
        spans = spans if any(map(is_shifted, moved)) else moved
    for span in spans:
        where = f"the span from {span.start} to {span.end}"
        if not 0 <= span.start < span.end <= len(text):
            raise _SpanError(f"{where} is empty or out of range, in a text of {len(text):,} characters")
        if is_shifted(span):
            raise _SpanError(f"{where} is said to be {span.text!r:.40}, but is {text[span.start : span.end]!r:.40}")
    return spans


def _drop_overlaps(spans: list[_Span], length: int, counts: Counter[str]) -> list[_Span]:
    """Keep the longest of spans that overlap, and of equally long ones the first."""
    distinct = {span[:3]: span for span in spans}.values()
    is_taken, kept = bytearray(length), []
    for span in sorted(distinct, key=lambda span: (span.start - span.end, span.start)):
        if is_taken[span.start] or is_taken[span.end - 1]:  # No longer span can lie between its two ends.
            counts[_OVERLAPS] += 1
        else:
            is_taken[span.start : span.end] = b"\1" * (span.end - span.start)
            kept.append(span)
    return sorted(kept, key=lambda span: span.start)


# Tokens and their tags


@cache
def _token_pattern() -> re.Pattern[str]:
    """Matches a word, or else any other single character. Accents and vowel signs stay with their letters."""
    marks = "".join(char for char in map(chr, range(0x20000)) if unicodedata.category(char).startswith("M"))
    joined = f"[{marks}\u200c\u200d\U0001f3fb-\U0001f3ff]"  # With the joiners, and the skin tones of emoji.
    return re.compile(rf"(?:[^\W{_UNSPACED}]++(?:(?![\x00-\xff]){joined})*+)++|\S(?:(?![\x00-\xff]){joined})*+")


def _locate_tokens(tokens: list[Any], text: str) -> list[tuple[int, int]]:
    """Where each of a record's own tokens is. They are strings, or objects with a start and an end."""
    bounds, position = [], 0
    for token in tokens:
        word = token.get("text") if isinstance(token, dict) else token
        if isinstance(token, dict) and type(token.get("start")) is int and type(token.get("end")) is int:
            start, end = token["start"], token["end"]
        elif isinstance(word, str):
            start = text.find(word, position)
            end = start + len(word)
        else:
            raise _SpanError(f"a token must be a string, or have a start and an end, unlike {token!r:.60}")
        if not position <= start < end <= len(text) or (
            isinstance(word, str) and word.strip() != text[start:end].strip()
        ):
            raise _SpanError(f"the token {token!r:.60} is not in the text after character {position}")
        bounds.append((start, end))
        position = end
    return bounds


def _cut_at_edges(bounds: list[tuple[int, int]], spans: list[_Span], text: str) -> list[tuple[int, int]]:
    """Cut each token in which a span begins or ends."""
    edges = sorted({edge for span in spans for edge in (span.start, span.end)})
    cut = []
    for start, end in bounds:
        inner = edges[bisect_right(edges, start) : bisect_left(edges, end)]
        pieces = list(pairwise([start, *inner, end]))
        cut += [(first, last) for first, last in pieces if len(pieces) == 1 or text[first:last].strip()]
    return cut


def _tag(bounds: list[tuple[int, int]], spans: list[_Span]) -> list[str]:
    tags = ["O"] * len(bounds)
    starts = [start for start, _ in bounds]
    for span in spans:
        first, stop = bisect_left(starts, span.start), bisect_left(starts, span.end)
        if first == stop:
            raise _SpanError(f"the span from {span.start} to {span.end} covers no token")
        tags[first:stop] = [f"B-{span.label}", *[f"I-{span.label}"] * (stop - first - 1)]
    return tags
