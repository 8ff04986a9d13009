"""Reads a record as a conversation, and refuses one that is malformed."""

import json
import re
from dataclasses import dataclass
from typing import Any

from trainer_app.errors import Refused
from trainer_app.recipes.common.reading.record import Record, normal_name, shortened

COLUMNS = ("messages", "prompt", "completion", "system", "tools")
ROLES = ("system", "user", "assistant", "tool")
_DEFAULT_TEXT_FIELD = "text"
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""", re.IGNORECASE)
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
_WHICH_COLUMNS = (
    "A conversation has 'messages', or 'prompt' and 'completion'. "
    "A document has 'text', or the column that data.text_field names."
)

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages as a chat template takes them."""

    messages: list[Message]
    trained: list[int]  # the numbers, from 0, of the messages that have a loss
    tools: list[Any] | None
    where: str  # for a message about it


def has_conversation(record: Record, field: str) -> bool:
    """Returns whether a record is a conversation, and refuses one that is no document either.

    It is a document if it has text in `field`, whatever other columns it has.
    """
    if field in record:
        return isinstance(record.get(field), list) or normal_name(field) == "messages"
    if field != _DEFAULT_TEXT_FIELD:
        return False
    if "messages" in record or "prompt" in record or "completion" in record:
        return True
    raise record.lacks(field, _WHICH_COLUMNS)


def read_conversation(record: Record, field: str) -> Conversation:
    """Returns the messages under `field` or `messages`, or else `prompt` and `completion`."""
    first_trained = 0
    if field in record and has_conversation(record, field):
        messages = _messages_in(record, field)
    elif record.get("messages") not in (None, ""):
        messages = _messages_in(record, "messages")
    else:
        messages = _turns_in(record, "prompt", "user")
        first_trained = len(messages)
        messages += _turns_in(record, "completion", "assistant")
    if record.get("system") and all(message["role"] != "system" for message in messages):
        messages = _turns_in(record, "system", "system") + messages
        first_trained += 1

    trained = [
        number
        for number, message in enumerate(messages)
        if number >= first_trained and _is_trained(message)
    ]
    if not trained:
        raise Refused(
            f"{record.where}, has no assistant turn to learn from.\n"
            'Add a message with "role": "assistant" and some content, or remove the example.'
        )
    tools = None
    if record.get("tools"):
        tools = _list_in(record, "tools")
    return Conversation(messages, trained, tools, record.where)


def _is_trained(message: Message) -> bool:
    """A weight of 0 is how OpenAI's files mark an answer that is only context."""
    has_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(has_something) and message.get("weight") != 0


def _turns_in(record: Record, column: str, role: str) -> list[Message]:
    """Returns a column's text as one message in that role, or the messages that it lists."""
    if column not in record:
        raise record.lacks(column, _WHICH_COLUMNS)
    value = record.get(column)
    if isinstance(value, list) or (record.is_all_text and _MESSAGES_AS_TEXT.match(value)):
        return _messages_in(record, column)
    return [{"role": role, "content": record.as_text(value, repr(column))}]


def _messages_in(record: Record, column: str) -> list[Message]:
    return [
        _message(item, f"{record.where}, message {number} of {column!r}")
        for number, item in enumerate(_list_in(record, column), 1)
    ]


def _list_in(record: Record, column: str) -> list[Any]:
    """Returns a column's list. A table holds one as JSON text."""
    value = record.get(column)
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise Refused(
                f"{record.where}: {column!r} is a text that is not JSON: {error}.\n"
                f"Write it with double quotes, as in {_EXAMPLE}."
            ) from error
    if not isinstance(value, list):
        raise Refused(
            f"{record.where}: {column!r} is {shortened(value)}.\n"
            f"It must be a list, as in {_EXAMPLE}."
        )
    return value


def _message(item: Any, where: str) -> Message:
    """Returns a message whose keys and role are in lower case, and whose content is a text."""
    if not isinstance(item, dict):
        raise Refused(f"{where}, is {shortened(item)}.\nList objects, as in {_EXAMPLE}.")
    message = {normal_name(key): value for key, value in item.items() if value is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in "role", "content":
        if key not in message:
            raise Record(message, where).lacks(key, f"Write {_EXAMPLE}.")
    role = normal_name(message["role"])
    if role not in ROLES:
        raise Refused(
            f"{where}, has the unknown role {shortened(message['role'])}.\n"
            f"Rename it to one of {', '.join(ROLES)}."
        )
    if message.get("weight", 1) not in (0, 1):
        raise Refused(
            f"{where}, has the weight {shortened(message['weight'])}.\n"
            "Write 0 to leave an answer out of the loss, and otherwise 1 or nothing."
        )
    return message | {"role": role, "content": _text_of(Record(message, where))}


def _text_of(message: Record) -> str:
    """Returns the content, which is a text or a list of `{"type": "text", "text": ...}`."""
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    return message.as_text(content, "'content'")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
