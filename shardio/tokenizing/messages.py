"""Reads the messages of a chat from a record: in the usual form, in ShareGPT's, or as a prompt and a completion."""

from typing import Any

from shardio.errors import listing
from shardio.sources.parts import BadRecord
from shardio.tokenizing.encoder import Fields, explain_wrong_type

Message = dict[str, Any]

PROMPT, COMPLETION = "prompt", "completion"
# A message needs one of these. A lenient template would render any other as empty, and its text would be lost.
_CONTENT_KEYS = ("content", "tool_calls", "function_call", "tool_responses", "thinking", "reasoning_content")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", **{role: role for role in ("user", "assistant", "system")}}


def read_messages(record: Fields, column: str) -> list[Message] | BadRecord:
    """Returns the chat in a field, with `role` and `content` in place of ShareGPT's `from` and `value`."""
    items = record.get(column)
    if not (items and isinstance(items, list) and all(map(_is_message, items))):
        return explain_wrong_type(column, record, "a list of objects that have 'role' and 'content'")
    # A table gives each message the fields of all others, as nulls.
    messages = [{key: value for key, value in item.items() if value is not None} for item in items]
    for message in messages:
        if "role" not in message:
            speaker = message.pop("from")
            if speaker not in _SHAREGPT_ROLES:
                return BadRecord(f"a message is from {speaker!r}, which is none of {listing(_SHAREGPT_ROLES)}")
            message.update(role=_SHAREGPT_ROLES[speaker], content=message.pop("value"))
    return messages


def read_prompt_and_completion(record: Fields) -> list[Message] | BadRecord:
    """Joins the two fields, each a string or a list of messages, into a chat in which only the completion counts."""
    messages: list[Message] = []
    for column, role, weight in ((PROMPT, "user", {"weight": 0}), (COMPLETION, "assistant", {})):
        value = record.get(column)
        found = [{"role": role, "content": value}] if isinstance(value, str) else read_messages(record, column)
        if isinstance(found, BadRecord):
            return found
        messages += (message | weight if message["role"] == "assistant" else message for message in found)
    return messages


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("role") is None:
        return isinstance(item.get("from"), str) and item.get("value") is not None
    return isinstance(item["role"], str) and any(item.get(key) is not None for key in _CONTENT_KEYS)
