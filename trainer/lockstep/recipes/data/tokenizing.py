"""Turns documents and chats into sequences of tokens, each marked as a target or not."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from lockstep.recipes.data.chat_template import ChatTemplate, Rendered, Span
from lockstep.recipes.data.records import Chat, Text
from lockstep_api.text import plural

_AT_ONCE = 64


class Sequence(NamedTuple):
    """Tokens that fit in one row of a batch."""

    tokens: list[int]
    is_target: list[bool]


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


class Tokenizing:
    """A long document becomes several sequences, and a long chat is cut."""

    def __init__(self, tokenizer: Any, stops: Collection[int], max_length: int) -> None:
        """`stops` are the tokens at which the model's generation ends."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._max_length = max_length
        self._start = [tokenizer.bos_token_id] * adds_bos(tokenizer)
        self._has_chats = False
        self._cut: dict[str, None] = {}

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        self._has_chats = True
        stops = self._tokenizer.convert_ids_to_tokens(list(self._stops))
        return ChatTemplate(self._tokenizer, list(filter(None, stops)))

    @property
    def used_stops(self) -> list[int]:
        """The tokens that end the sequences so far."""
        tokens = self._template.used_stops if self._has_chats else {self._tokenizer.eos_token}
        return sorted(self._tokenizer.convert_tokens_to_ids(list(tokens)))

    def warnings(self) -> Iterator[str]:
        if self._cut:
            chats = plural(len(self._cut), "chat")
            first = next(iter(self._cut))
            yield f"answers are cut off in {chats}, first in {first}: raise max_length"
        for what, where in self._template.omissions.items() if self._has_chats else ():
            yield f"the model's chat template leaves {what} out of training, first in {where}"

    def sequences(self, records: Iterable[Text | Chat]) -> Iterator[Sequence]:
        pairs = ((record, one) for record in records for one in self._render(record))
        rest = self._start
        while some := list(itertools.islice(pairs, _AT_ONCE)):
            texts = [rendered.text for _, rendered in some]
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings
            for (record, (text, answers)), encoding in zip(some, encoded, strict=True):
                if isinstance(record, Chat):
                    yield from self._of_chat(record, answers, encoding)
                elif text.strip():
                    tokens = rest + encoding.ids + [self._tokenizer.eos_token_id] * record.ends
                    stop = len(tokens) - (0 if record.ends else len(tokens) % self._max_length)
                    for start in range(0, stop, self._max_length):
                        if len(part := tokens[start : start + self._max_length]) > 1:
                            yield Sequence(part, [True] * len(part))
                    rest = self._start if record.ends else tokens[stop:]

    def _render(self, record: Text | Chat) -> list[Rendered]:
        if isinstance(record, Text):
            return [Rendered(record.text, [])]
        return self._template.render(record) if record.answers else []

    def _of_chat(self, chat: Chat, answers: list[Span], encoding: Any) -> Iterator[Sequence]:
        tokens, spans = encoding.ids, encoding.offsets
        is_target, index = [False] * len(tokens), 0
        for start, stop in answers:
            while index < len(tokens) and spans[index][0] < stop:
                is_target[index] = spans[index][1] > start
                index += 1
        if any(is_target[self._max_length :]):
            self._cut[chat.where] = None
        if any(is_target[1 : self._max_length]):
            yield Sequence(tokens[: self._max_length], is_target[: self._max_length])
