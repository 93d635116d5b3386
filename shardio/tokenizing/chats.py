"""Applies a tokenizer's chat template, and labels the pieces that the assistant wrote.

Few templates mark the assistant's turns with `{% generation %}`. With the others, a chat is rendered a second time with
a stand-in for what the assistant says. What comes before and after the stand-in must be in the real text too, and the
turn is what lies between. The text is never searched for a message, so it does not matter if messages repeat, quote
the template's own markers, or are rewritten by the template. Where a stand-in changes the rest of the text, the turn is
found by rendering the chat up to it and through it, and both renderings must begin the real text.
"""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import orjson

from shardio.errors import UsageError
from shardio.format.manifest import TokenizerRecord
from shardio.format.schema import LABEL_PAD
from shardio.sources.parts import BadRecord, Occurrence, Place
from shardio.tokenizing.encoder import Encoder, Fields, Pieces, explain_wrong_type, has_label
from shardio.tokenizing.messages import PROMPT, Message, read_messages, read_prompt_and_completion

TOOLS = "tools"  # A record's field of this name goes to the template, as in `apply_chat_template(tools=)`.

# These are counted, as an `Occurrence` each.
NO_ASSISTANT = "chats have no turn with the role 'assistant' to learn from, so all their labels are -100"
NO_LABELLED_TURN = (
    "chats have only answers that have weight 0, belong to the prompt or are left out by the chat template, so all "
    "their labels are -100"
)
CALLS_LEFT_OUT = "chats have tool_calls that the chat template leaves out, so those turns have no labels"
NO_END_TOKEN = (
    "chats end with an answer that the chat template gives no end token, so it does not teach a model to stop: "
    "add that token to the template"
)

_STAND_IN = "7391046528517"  # Digits survive a template that changes case or escapes its text.
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_MARKING_ADVICE = "mark the assistant's turns in the chat template with {% generation %} and {% endgeneration %}"

Span = tuple[int, int]  # The start and the end of a turn, in characters.


class _Chat(NamedTuple):
    """A rendered chat, where the turns to label are in it, and what is to be counted of it."""

    text: str
    turns: list[Span]
    remarks: list[str]
    has_assistant: bool


@dataclass(frozen=True)
class ChatTemplate:
    """One chat template, and what it puts around the assistant's words.

    Attributes:
        variables: The special tokens that the template names, such as `bos_token`.
        opening: What comes between the generation prompt and the assistant's words, such as an empty <think> block.
        closing: What follows the assistant's words, up to and including the end token.
        other_closings: What may follow them instead, since some templates close the last turn unlike the others.
            In a template that closes no turn, the token that opens the next one is what stops a model.
    """

    source: str
    variables: dict[str, Any]
    opening: str = ""
    closing: str = ""
    other_closings: tuple[str, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any, *, with_tools: bool) -> "ChatTemplate":
        """Takes a tokenizer's template, and learns its form from a short chat. Raises if it is of no use."""
        try:
            source = tokenizer.get_chat_template(tools=[] if with_tools else None)
        except ValueError as error:
            raise UsageError(
                f"the tokenizer {tokenizer.name_or_path!r} has no default chat template: "
                "use that of a chat model, or set tokenizer.chat_template"
            ) from error
        variables = {name: token for name, token in sorted(tokenizer.special_tokens_map.items()) if name in source}
        bare = cls(source, variables)

        question = [{"role": "user", "content": "Hello"}]
        try:
            text = bare._render([*question, {"role": "assistant", "content": _STAND_IN}], None)
            prompt = bare._render(question, None, add_generation_prompt=True)
            has_prompt = prompt != bare._render(question, None)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UsageError(f"the chat template fails on a question and its answer: {error}") from error
        if text.count(_STAND_IN) != 1 and not bare._marks_turns:
            raise UsageError(f"the chat template does not give an answer exactly once: {_MARKING_ADVICE}")

        before, _, after = text.partition(_STAND_IN)
        opening = before.removeprefix(prompt) if has_prompt and before.startswith(prompt) else ""
        added = _added_tokens(tokenizer)
        end_token = min((token for token in added if token in after), key=after.index, default="")
        plain = after[: after.index(end_token)] if end_token else after
        plain_closing = plain.rstrip() or plain
        closing = plain + end_token if end_token else plain_closing
        return replace(bare, opening=opening, closing=closing, other_closings=(*added, plain_closing))

    @property
    def _marks_turns(self) -> bool:
        return bool(_GENERATION_TAG.search(self.source))

    def apply(self, messages: list[Message], tools: Any) -> _Chat | BadRecord:
        """Renders a chat and finds the assistant's turns, each with its end token, except for those of weight 0."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [turn for turn in turns if messages[turn].get("weight") != 0]
        remarks = []
        found: list[Span] | None
        try:
            (text,), marks = self._call(messages, tools, return_assistant_tokens_mask=self._marks_turns)
            calls = [turn for turn in wanted if messages[turn].get("tool_calls")]
            if calls and self._try_render(_without(messages, "tool_calls"), tools) == text:
                wanted = [turn for turn in wanted if turn not in calls]
                remarks.append(CALLS_LEFT_OUT)
            if self._marks_turns:
                found = [self._close_marked(text, *span) for span in marks[0]]
            else:
                found = self._find_plain_turns(text, messages, tools, turns)
            if found is None:
                spans = [span for turn in wanted if (span := self._find_turn(text, messages, tools, turn))]
            elif wanted == turns:
                spans = found
            elif len(found) == len(turns):
                spans = [span for turn, span in zip(turns, found, strict=True) if turn in wanted]
            else:
                return BadRecord("some turns must have no labels, but the chat template does not mark each turn once")
        except _TurnNotFoundError as error:
            return BadRecord(f"the text around the assistant's message {error} depends on it: {_MARKING_ADVICE}")
        except Exception as error:
            return BadRecord(f"the chat template fails: {error}")
        if not self.closing and spans and spans[-1][1] == len(text):
            remarks.append(NO_END_TOKEN)
        return _Chat(text, spans, remarks, has_assistant=bool(turns))

    def _find_plain_turns(self, text: str, messages: list[Message], tools: Any, turns: list[int]) -> list[Span] | None:
        """Finds all turns with one rendering, if the template only copies or trims what the assistant says."""
        contents = [messages[turn].get("content") for turn in turns]
        if set(map(type, contents)) - {str} or any(messages[turn].get("tool_calls") for turn in turns):
            return None
        frames = self._render(_with_stand_ins(messages, turns, _STAND_IN), tools).split(_STAND_IN)
        if len(frames) != len(turns) + 1:
            return None
        for form in (str, str.strip):
            spans: list[Span] = []
            parts: list[str] = []
            end = 0
            for frame, content in zip(frames, map(form, map(str, contents)), strict=False):
                start, end = end + len(frame.removesuffix(self.opening)), end + len(frame) + len(content)
                spans.append((start, end))
                parts += frame, content
            if "".join(parts) + frames[-1] == text:
                return [(start, self._end_of_turn(text, end)) for start, end in spans]
        return None

    def _find_turn(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span | None:
        """Finds one turn, whatever the template makes of it, such as calls of tools. None if it leaves the turn out."""
        stand_in = _STAND_IN
        while stand_in in text:
            stand_in += "3"
        frame = self._try_render(_with_stand_ins(messages, [turn], stand_in), tools)
        before, found, after = frame.partition(stand_in)
        before = before.removesuffix(self.opening)
        # A template may trim the space around an empty turn.
        if not text.startswith(before):
            before = before.rstrip()
        if not text[len(before) :].endswith(after):
            after = after.lstrip()
        if found and text.startswith(before) and text[len(before) :].endswith(after):
            return len(before), self._end_of_turn(text, len(text) - len(after))
        if self._try_render(messages[:turn] + messages[turn + 1 :], tools) == text:
            return None
        # Templates drop the reasoning of a turn once a later one has given the answer.
        for version in (messages, _without(messages, "thinking", "reasoning", "reasoning_content")):
            prompt = self._try_render(version[:turn], tools, add_generation_prompt=True)
            through_turn = self._try_render(version[: turn + 1], tools).rstrip()
            if prompt and through_turn.startswith(prompt) and text.startswith(through_turn):
                return len(prompt), len(through_turn)
        raise _TurnNotFoundError(turn)

    def _end_of_turn(self, text: str, end: int) -> int:
        """Returns where a turn ends whose words end at `end`."""
        closings = filter(None, (self.closing, *self.other_closings))
        return end + next((len(closing) for closing in closings if text.startswith(closing, end)), 0)

    def _close_marked(self, text: str, start: int, end: int) -> Span:
        """Adds the end token to a marked turn that lacks it, since a model would not learn to stop without it."""
        is_open = not text[start:end].rstrip().endswith(self.closing.strip()) and text.startswith(self.closing, end)
        return start, end + len(self.closing) if is_open else end

    def _render(self, messages: list[Message], tools: Any, **options: bool) -> str:
        (text,), _ = self._call(messages, tools, **options)
        return str(text)

    def _try_render(self, messages: list[Message], tools: Any, **options: bool) -> str:
        """Renders a chat that has been changed or cut. The text is empty if the template refuses it."""
        try:
            return self._render(messages, tools, **options)
        except Exception:
            return ""

    def _call(self, messages: list[Message], tools: Any, **options: bool) -> Any:
        """Does what `apply_chat_template` does before it tokenizes. That needs no tokenizer in the workers."""
        from transformers.utils.chat_template_utils import render_jinja_template

        return render_jinja_template([messages], tools=tools, chat_template=self.source, **options, **self.variables)


class _TurnNotFoundError(Exception):
    """The rest of a chat's text changes with the assistant's message at this index."""


def _added_tokens(tokenizer: Any) -> tuple[str, ...]:
    """Returns the strings that are always one piece, longest first, except for runs of spaces."""
    return tuple(sorted(filter(str.strip, tokenizer.get_added_vocab()), key=lambda token: (-len(token), token)))


def _without(messages: list[Message], *keys: str) -> list[Message]:
    return [{key: value for key, value in message.items() if key not in keys} for message in messages]


def _with_stand_ins(messages: list[Message], turns: list[int], stand_in: str) -> list[Message]:
    """Returns the chat with a stand-in for all that the assistant says in these turns."""
    replaced = list(messages)
    for turn in turns:
        has_parts = isinstance(messages[turn].get("content"), list)
        replaced[turn] = {
            "role": "assistant",
            "content": [{"type": "text", "text": stand_in}] if has_parts else stand_in,
        }
        if "name" in messages[turn]:
            replaced[turn]["name"] = messages[turn]["name"]
    return replaced


@dataclass(frozen=True, kw_only=True)
class ChatEncoder(Encoder):
    """Gives the `input_ids` of a list of messages, and `labels` that are -100 outside the assistant's turns.

    Attributes:
        template: For chats without tools.
        tools_template: For chats with tools. Most tokenizers have one template for both.
        escaped_tokens: Special tokens that `apply_chat_template` would spell out in a message. This does not, so it
            refuses a chat that holds one.
        has_prompts: Whether the column holds only the completion of the field `prompt`.
    """

    template: ChatTemplate
    tools_template: ChatTemplate
    escaped_tokens: tuple[str, ...] = ()
    has_prompts: bool = False
    _adds_special_pieces = False  # The template writes them.

    @classmethod
    def of(cls, tokenizer: Any, **options: Any) -> "ChatEncoder":
        """An encoder with the templates of a loaded tokenizer. The `options` are the fields of `Encoder`."""
        plain, for_tools = (ChatTemplate.of(tokenizer, with_tools=with_tools) for with_tools in (False, True))
        escaped = _added_tokens(tokenizer) if getattr(tokenizer, "sanitize_control_tokens", False) else ()
        return cls(template=plain, tools_template=for_tools, escaped_tokens=escaped, **options)

    @property
    def inputs(self) -> list[str]:
        return [PROMPT, self.column, TOOLS] if self.has_prompts else [self.column, TOOLS]

    @property
    def record(self) -> TokenizerRecord:
        templates = [(template.source, template.variables) for template in (self.template, self.tools_template)]
        return replace(self.settings.record, chat_template=hashlib.sha256(orjson.dumps(templates)).hexdigest())

    @property
    def label_columns(self) -> list[str]:
        return ["labels"]

    def _prepare(self, record: Fields) -> _Chat | BadRecord:
        messages = read_prompt_and_completion(record) if self.has_prompts else read_messages(record, self.column)
        if isinstance(messages, BadRecord):
            return messages
        tools = record.get(TOOLS)
        if isinstance(tools, str):  # Tables hold the schemas of tools as JSON text.
            try:
                tools = orjson.loads(tools or "null")
            except orjson.JSONDecodeError:
                return explain_wrong_type(TOOLS, record, "a list of tools")
        if self.escaped_tokens and any(map(str([messages, tools]).__contains__, self.escaped_tokens)):
            return BadRecord(
                "the chat holds a special token: set tokenizer.sanitize_control_tokens = False to allow it"
            )
        chat = (self.template if tools is None else self.tools_template).apply(messages, tools)
        if isinstance(chat, _Chat):
            chat.text.encode()  # This raises for a lone surrogate, which `_prepare_safely` reports.
        return chat

    def _run(self, backend: Any, prepared: list[_Chat]) -> list[Any]:
        return list(backend.encode_batch([chat.text for chat in prepared]))

    def _rows(self, prepared: _Chat, encoding: Any, place: Place) -> Iterator[Pieces | Occurrence]:
        input_ids = encoding.ids
        labels, positions = [LABEL_PAD] * len(input_ids), range(len(input_ids))
        for start, end in prepared.turns:  # A piece that is partly in a turn belongs to it.
            first = bisect_right(positions, start, key=lambda piece: encoding.token_to_chars(piece)[1])
            stop = bisect_left(positions, end, key=lambda piece: encoding.token_to_chars(piece)[0])
            labels[first:stop] = input_ids[first:stop]
        yield from map(Occurrence, prepared.remarks)
        if not has_label(labels):
            yield Occurrence(NO_LABELLED_TURN if prepared.has_assistant else NO_ASSISTANT)
        yield from self._fit({"input_ids": input_ids, "labels": labels}, place)
