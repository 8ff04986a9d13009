"""Turns a conversation into the tokens of a chat template, and finds the assistant's among them.

An answer's tokens are what the model would have to generate: all that follows the prompt for an
answer, up to and with the end of the turn. A template with `{% generation %}` marks them itself.
"""

import functools
import hashlib
import re
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import import_extra
from trainer_app.recipes.finetune.conversations import Conversation, Message

_DATE = datetime(2025, 1, 1)
_MARK = "\ue000answer\ue001"  # stands for an answer, to see where the template puts it
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Example(NamedTuple):
    """A conversation's tokens, cut to the limit."""

    tokens: np.ndarray
    is_trained: np.ndarray  # for each token
    full_length: int  # before the cut
    dropped: str | None  # what of the conversation the template has not written, in words


class ChatEncoder:
    """Applies a tokenizer's chat template. `name` is the tokenizer's, for messages."""

    def __init__(self, tokenizer: Any, name: str, max_tokens: int | None) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.max_tokens = max_tokens

    def fingerprint(self) -> str:
        """Returns a hash of all that the examples depend on, other than their files."""
        tokenizer = self.tokenizer
        parts = [tokenizer.chat_template, tokenizer.special_tokens_map, self.max_tokens]
        parts.append(import_extra("transformers", "hf").__version__)
        if tokenizer.is_fast:
            parts.append(tokenizer.backend_tokenizer.to_str())
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def encode(self, conversation: Conversation) -> Example:
        """Returns the tokens that `apply_chat_template` gives, and which of them have a loss."""
        self._check_tokenizer(conversation)
        text = self._render(conversation, conversation.messages)
        self._check_answers_are_written(conversation, text)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(encoded["input_ids"][: self.max_tokens], dtype=np.int32)
        ends = np.array([end for _, end in encoded["offset_mapping"][: self.max_tokens]])

        is_trained = np.ones(len(tokens), dtype=bool)
        is_marked = bool(_GENERATION_TAG.search(self._template(conversation)))
        if is_marked:
            is_trained &= self._marked_by_template(conversation)
        if not is_marked or _has_untrained_answers(conversation):
            is_trained &= self._in_answers(conversation, text, ends)
        is_trained[:1] = False  # Nothing comes before the first token to predict it from.
        if not is_trained.any() and len(tokens) == len(encoded["input_ids"]):
            raise self._cannot_find(conversation, conversation.trained[0])
        dropped = self._what_is_dropped(conversation, text)
        return Example(tokens, is_trained, len(encoded["input_ids"]), dropped)

    def _check_tokenizer(self, conversation: Conversation) -> None:
        if not self.tokenizer.chat_template:
            raise Refused(
                f"{conversation.where}, is a conversation, but the tokenizer of {self.name} has no "
                "chat template.\nSet model.pretrained to a chat model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or model.chat_template to a Jinja file."
            )
        if not self.tokenizer.is_fast:
            raise Refused(
                f"the tokenizer of {self.name} cannot say where in a text its tokens are.\n"
                "For conversations, set data.tokenizer to one that has a tokenizer.json."
            )

    def _check_answers_are_written(self, conversation: Conversation, text: str) -> None:
        """Refuses an answer that the template ignores. The model would learn to say nothing."""
        for number in conversation.trained:
            answer = conversation.messages[number]
            key = "tool_calls" if answer.get("tool_calls") else "content"
            if key == "content" and answer["content"].strip() in text:
                continue
            other = list(conversation.messages)
            other[number] = {name: value for name, value in answer.items() if name != key}
            other[number].setdefault("content", _MARK)
            if self._render(conversation, other) == text:
                raise Refused(
                    f"{conversation.where}: the chat template of {self.name} does not write the "
                    f"{key!r} of message {number + 1}.\n"
                    "Remove the example, or set model.chat_template to a Jinja file that does."
                )

    def _what_is_dropped(self, conversation: Conversation, text: str) -> str | None:
        for message in conversation.messages:
            if not _is_mostly_in(message["content"], text):
                return f"all or most of a message of the {message['role']}"
        if conversation.tools and "tools" not in self._template(conversation):
            return "the tools"
        return None

    def _template(self, conversation: Conversation) -> str:
        return _with_fixed_date(self.tokenizer.get_chat_template(tools=conversation.tools))

    def _marked_by_template(self, conversation: Conversation) -> np.ndarray:
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = self._apply(conversation, conversation.messages, **options)
        return np.array(encoded["assistant_masks"][: self.max_tokens], dtype=bool)

    def _in_answers(self, conversation: Conversation, text: str, ends: np.ndarray) -> np.ndarray:
        """Returns for each token whether it ends in an answer. It may begin with a space before."""
        in_answers = np.zeros(len(ends), dtype=bool)
        for number in conversation.trained:
            start, end = self._span_of(conversation, number, text)
            in_answers |= (start < ends) & (ends <= end)
            if end >= ends[-1]:  # The later answers are cut off.
                break
        return in_answers

    def _span_of(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        """Returns where an answer begins and ends in the text of the whole conversation."""
        messages = conversation.messages
        around_mark = functools.cache(lambda: self._span_by_mark(conversation, number, text))

        prompt = ""
        if number > 0:
            prompt = self._render(conversation, messages[:number], add_generation_prompt=True)
        if prompt and text.startswith(prompt) and self._prompts(conversation, number, prompt):
            start = len(prompt)
        else:
            start, _ = around_mark()

        through_answer = text
        if number + 1 < len(messages):
            through_answer = self._render(conversation, messages[: number + 1])
        if text.startswith(through_answer):
            return start, len(through_answer)
        return start, around_mark()[1]

    def _prompts(self, conversation: Conversation, number: int, prompt: str) -> bool:
        """Returns whether the template has heeded `add_generation_prompt`."""
        return prompt != self._render(conversation, conversation.messages[:number])

    def _span_by_mark(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        """Finds an answer where the template writes a turn differently once others follow it."""
        marked = list(conversation.messages)
        answer = marked[number]
        marked[number] = {"role": answer["role"], "content": _MARK}
        before, *after = self._render(conversation, marked).split(_MARK)
        if not text.startswith(before):  # A tool call may lack the space that precedes a text.
            before = before.rstrip()
        if len(after) != 1 or not text.startswith(before) or not text.endswith(after[0]):
            raise self._cannot_find(conversation, number)
        # The turn ends with what the template writes after it, whether or not more turns follow.
        after_last = self._render(conversation, marked[: number + 1]).partition(_MARK)[2]
        return len(before), len(text) - len(after[0]) + _common_length(after[0], after_last)

    def _render(self, conversation: Conversation, messages: list[Message], **options: Any) -> str:
        return str(self._apply(conversation, messages, tokenize=False, **options))

    def _apply(self, conversation: Conversation, messages: list[Message], **options: Any) -> Any:
        template = self._template(conversation)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, chat_template=template, **options
            )
        except Exception as error:  # A template is code, and raises what it likes.
            raise Refused(
                f"{conversation.where}, does not fit the chat template of {self.name}: {error}\n"
                "Correct the example, or set model.chat_template to a Jinja file that takes it."
            ) from error

    def _cannot_find(self, conversation: Conversation, number: int) -> Refused:
        return Refused(
            f"{conversation.where}: cannot tell where the chat template of {self.name} puts the "
            f"answer in message {number + 1}.\nSet model.chat_template to a Jinja file that has "
            "{% generation %} and {% endgeneration %} around the answers."
        )


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Replaces today's date in a template, with which a run resumed tomorrow would be another."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{letter}" for letter in ["-d", *"aAbBdHmMSyY"]]
    filters = "".join(f" | replace('{code}', '{_DATE.strftime(code)}')" for code in codes)
    macro = "{% macro strftime_now(pattern) %}{{ pattern" + filters + " }}{% endmacro %}"
    return macro + "{{ '' }}" + template  # A line end right after a tag would be dropped.


def _is_mostly_in(content: str, text: str) -> bool:
    """Returns whether a template has written a message, which it may have trimmed or escaped."""
    if content.strip() in text:
        return True
    words = re.findall(r"\w+", content)
    written = set(re.findall(r"\w+", text))
    return 2 * sum(word in written for word in words) >= len(words)


def _common_length(first: str, second: str) -> int:
    """Returns how many characters two texts begin with in common."""
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))


def _has_untrained_answers(conversation: Conversation) -> bool:
    answers = sum(message["role"] == "assistant" for message in conversation.messages)
    return answers > len(conversation.trained)
