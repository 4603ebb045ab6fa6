"""Turns documents and chats into sequences of tokens, each marked as a target or not."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2

from lockstep.errors import BadInput
from lockstep.recipes.data.text_files import Chat, Text

PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For a model that has none of its own."""

# Unicode keeps these for a program's own use. They show where a template has put each answer.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
# An answer's end-of-turn token comes within this many tokens of its text.
_END_OF_TURN = 2
_AT_ONCE = 64


class Sequence(NamedTuple):
    """Tokens that fit in one row of a batch."""

    tokens: list[int]
    is_target: list[bool]


class Tokenizing:
    """A long document becomes several sequences, and a long chat is cut."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        added = tokenizer.added_tokens_decoder
        self._special = {id for id, token in added.items() if token.special}
        bos = tokenizer.bos_token_id
        self._start = [bos] if tokenizer("a")["input_ids"][0] == bos else []
        self.cut: list[str] = []
        """Where the chats are that were too long."""

    def sequences(self, records: Iterable[Text | Chat]) -> Iterator[Sequence]:
        records, rest = iter(records), self._start
        while some := list(itertools.islice(records, _AT_ONCE)):
            rendered = [self._render(r) if isinstance(r, Chat) else (r.text, []) for r in some]
            texts = [text for text, _ in rendered]
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings
            for record, (text, answers), encoding in zip(some, rendered, encoded, strict=True):
                if isinstance(record, Chat):
                    yield from self._of_chat(record, answers, encoding)
                elif text.strip():
                    tokens = rest + encoding.ids + [self._tokenizer.eos_token_id] * record.ends
                    stop = len(tokens) - (0 if record.ends else len(tokens) % self._max_length)
                    for start in range(0, stop, self._max_length):
                        if len(part := tokens[start : start + self._max_length]) > 1:
                            yield Sequence(part, [True] * len(part))
                    rest = self._start if record.ends else tokens[stop:]

    def _render(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The chat as text, and the characters of each answer."""
        messages = []
        for message in chat.messages:
            content = _MARKS.sub("", message["content"])
            is_answer = message["role"] == "assistant"
            messages.append(
                message | {"content": f"{_OPEN}{content.strip()}{_CLOSE}" if is_answer else content}
            )
        try:
            marked = self._tokenizer.apply_chat_template(messages, tokenize=False)
        except jinja2.TemplateError as error:
            raise BadInput(f"{chat.where}: the model's chat template refuses it: {error}") from None
        answers, start = [], 0
        for removed, mark in enumerate(_MARKS.finditer(marked)):
            if mark[0] == _CLOSE:
                answers.append((start, mark.start() - removed))
            start = mark.start() - removed
        return _MARKS.sub("", marked), answers

    def _of_chat(
        self, chat: Chat, answers: list[tuple[int, int]], encoding: Any
    ) -> Iterator[Sequence]:
        tokens, spans = encoding.ids, encoding.offsets
        is_target, index = [False] * len(tokens), 0
        for start, stop in answers:
            while index < len(tokens) and spans[index][0] < stop:
                is_target[index] = spans[index][1] > start
                index += 1
            following = tokens[index : index + _END_OF_TURN]
            end = next((n + 1 for n, token in enumerate(following) if token in self._special), 0)
            is_target[index : index + end] = [True] * end
            index += end
        if any(is_target[self._max_length :]):
            self.cut.append(chat.where)
        if any(is_target[1 : self._max_length]):
            yield Sequence(tokens[: self._max_length], is_target[: self._max_length])
