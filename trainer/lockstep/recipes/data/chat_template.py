"""Renders a chat with the model's template, and finds the characters that the model should learn.

A template that marks its answers with `{% generation %}` is taken at its word. With any other, an
answer is what rendering adds to the prompt from which the model would generate it. Nothing is put
into an answer to mark it, since templates rewrite answers.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.errors import BadInput
from lockstep.recipes.data.records import Chat, Message

_PLAIN = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.reasoning_content %} <think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content[:1].strip() %} {% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %} <tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% if m.role == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_INDENTATION = re.compile(r"\n*(\t|  )[ \t]*(?=\S)")
# Words that no template has of its own, which show where it puts things.
_ASKED, _ANSWERED, _OTHER = "zqaskedzq", "zqansweredzq", "zqotherzq"
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _ANSWERED}
_RESULT = {"role": "tool", "content": _OTHER, "name": "f", "tool_call_id": "call00001"}

Span = tuple[int, int]


class Rendered(NamedTuple):
    """Text to tokenize, with the characters of each answer."""

    text: str
    answers: list[Span]


class _Refused(Exception):
    """The template has raised an error."""


def plain_template(*, has_bos: bool) -> str:
    """For a model that has none of its own."""
    return "{{ bos_token }}" * has_bos + _PLAIN


class ChatTemplate:
    """Learns the template's habits from a few short chats, and then renders the real ones."""

    def __init__(self, tokenizer: Any, stops: Collection[str]) -> None:
        """`stops` are the tokens at which the model's generation ends."""
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map
        self._stops = sorted({*stops, tokenizer.eos_token}, key=len, reverse=True)
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        self._special = sorted({*special, *self._stops}, key=len, reverse=True)
        self.used_stops: set[str] = set()
        """Those that end some answer."""
        self.omissions: dict[str, str] = {}
        """What the template has left out of training, each with the first such chat."""
        self._has_parts = self._has_text_arguments = False
        self._has_parts = _ANSWERED not in self._try([_QUESTION, _ANSWER])
        calling = self._try(_calling(), tools=_tools())
        self._has_text_arguments = _ANSWERED not in calling or "{'x'" in calling
        self._lacks = self._find_what_it_lacks()
        after = self._try([_QUESTION, _ANSWER]).rpartition(_ANSWERED)[2]
        end = _end_of_first(after, self._stops) or _end_of_first(after, self._special)
        self._closer = self._last_token(after[:end]) if end else None
        self._trailer = after[end:] if end else after
        """What it writes after the last answer's own end."""
        longer = self._try([_QUESTION, _ANSWER, _QUESTION]).rpartition(_ANSWERED)[2]
        self._opener = next(filter(longer.lstrip().startswith, self._stops), None)

    def render(self, chat: Chat) -> list[Rendered]:
        """More than one if the template rewrites earlier turns, as most with reasoning do."""
        self._check(chat)
        try:
            rendered = self._by_own_marks(chat) or self._by_prompts(chat)
        except _Refused as error:
            raise BadInput(f"{chat.where}: the model's chat template refuses it: {error}") from None
        taught = "".join(text[start:stop] for text, spans in rendered for start, stop in spans)
        for answer in (chat.messages[index] for index in chat.answers if index):
            self._note_omissions(answer, taught, chat.where)
        systems = [one for one in chat.messages[: max(chat.answers)] if one["role"] == "system"]
        if not all(any(_start_of(one["content"]) in r.text for r in rendered) for one in systems):
            self.omissions.setdefault("a system message", chat.where)
        return rendered

    def _note_omissions(self, answer: Message, taught: str, where: str) -> None:
        names = Counter(call["function"]["name"] for call in answer.get("tool_calls", ()))
        is_there = {
            "an answer's reasoning": _start_of(_reasoning_of(answer)) in taught,
            "an answer's text": _start_of(_after_reasoning(answer)) in taught,
            "a tool call": all(taught.count(name) >= count for name, count in names.items()),
        }
        for what in (what for what, is_taught in is_there.items() if not is_taught):
            self.omissions.setdefault(what, where)

    def _find_what_it_lacks(self) -> set[str]:
        system = {"role": "system", "content": _OTHER}
        shows = {
            "a system prompt": _OTHER in self._try([system, _QUESTION]),
            "tools": _OTHER in self._try([_QUESTION], tools=_tools(_OTHER)),
            "tool calls": _ANSWERED in self._try(_calling(), tools=_tools()),
            "a tool's result": _OTHER in self._try([*_calling(), _RESULT], tools=_tools()),
        }
        return {what for what, is_shown in shows.items() if not is_shown}

    def _check(self, chat: Chat) -> None:
        """A template leaves out what it has no place for, and the answer then makes no sense."""
        roles = {message["role"] for message in chat.messages}
        has = {
            "a system prompt": "system" in roles,
            "tools": "tools" in chat.options,
            "tool calls": any("tool_calls" in message for message in chat.messages),
            "a tool's result": "tool" in roles,
        }
        for what in (what for what, is_there in has.items() if is_there and what in self._lacks):
            raise BadInput(
                f"{chat.where}: it has {what}, which the model's chat template has no place for:"
                " put that into the text of the messages, or use another model"
            )

    def _by_own_marks(self, chat: Chat) -> list[Rendered] | None:
        """None if it has none, or if they would not teach the whole answers and their ends."""
        if not _GENERATION.search(self._source(chat.options)):
            return None
        text, marked = self._apply(chat.messages, chat.options, marks=True)
        indices = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        systems = (one["content"].strip() for one in chat.messages if one["role"] == "system")
        if len(marked) != len(indices) or not all(system in text for system in systems):
            return None
        spans = []
        for index, (start, stop) in zip(indices, marked, strict=True):
            if index not in chat.answers:
                continue
            answer = text[start:stop]
            last = self._closer and self._last_token(answer.rstrip())
            if not last or _lost_indentation(chat.messages[index], answer):
                return None
            # Another token may also end the reasoning, and must then not stop generation.
            if last != self._closer and not (
                last in self._stops or "tool_calls" in chat.messages[index]
            ):
                return None
            self.used_stops.add(last)
            spans.append((start, stop))
        return [Rendered(text, spans)]

    def _by_prompts(self, chat: Chat) -> list[Rendered]:
        rendered: list[Rendered] = []
        for index in chat.answers:
            if index == 0:  # a greeting, which nothing prompts
                continue
            prompt, answer = self._split(chat, index)
            if lost := _lost_indentation(chat.messages[index], answer):
                place, indentation = lost
                answer = answer[:place] + indentation + answer[place:]
            text = prompt + self._ended(answer, chat, index)
            is_sequel = rendered and prompt.startswith(rendered[-1].text)
            earlier = rendered.pop().answers if is_sequel else []
            rendered.append(Rendered(text, [*earlier, (len(prompt), len(text))]))
        return rendered

    def _split(self, chat: Chat, index: int) -> tuple[str, str]:
        """The text before that answer, and the answer's."""
        before = chat.messages[:index]
        history = self._apply(before, chat.options)[0]
        prompt = self._apply(before, chat.options, prompts=True)[0]
        whole = self._apply(chat.messages[: index + 1], chat.options)[0]
        if prompt != history and whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # There is no generation prompt, or a finished answer is laid out differently.
        heading = self._apply([*before, _ANSWER], chat.options)[0].rpartition(_ANSWERED)[0]
        start = _common_length(whole, heading)
        if prompt != history and _common_length(whole, prompt) > _common_length(whole, history):
            start = min(start, _common_length(whole, prompt))
        if split_tag := re.search(r"<[^<>\s]*\Z", whole[:start]):
            start = split_tag.start()
        context, ending = whole[:start].rstrip(), prompt.rstrip()
        _, is_found, after_question = ending.rpartition(before[-1]["content"].strip() or _OTHER)
        if is_found and after_question and context.endswith(after_question):
            # As where the system prompt goes with the last message, if that is a question.
            return ending + whole[len(context) : start], whole[start:]
        return whole[:start], whole[start:]

    def _ended(self, answer: str, chat: Chat, index: int) -> str:
        """Without what follows its end, and with a token that stops generation."""
        answer = answer.removesuffix(self._trailer)
        if self._closer and (stop := self._last_token(answer.rstrip())):
            answer = answer.rstrip()
        else:
            answer += (stop := self._next_opener(chat, index) or self._tokenizer.eos_token)
        self.used_stops.add(stop)
        return answer

    def _next_opener(self, chat: Chat, index: int) -> str | None:
        """Some models end an answer with the token that opens the next message, as GLM does."""
        if "tool_calls" not in chat.messages[index]:
            return self._opener
        between = self._try([*_calling(), _RESULT]).rpartition(_ANSWERED)[2].partition(_OTHER)[0]
        return next((stop for stop in self._stops if stop in between), self._opener)

    def _last_token(self, text: str) -> str | None:
        return next(filter(text.endswith, self._special), None)

    def _source(self, options: dict[str, Any]) -> str:
        return str(self._tokenizer.get_chat_template(None, options.get("tools")))

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._apply(messages, options)[0]
        except _Refused:
            return ""

    def _apply(
        self,
        messages: list[Message],
        options: dict[str, Any],
        *,
        prompts: bool = False,
        marks: bool = False,
    ) -> tuple[str, list[Span]]:
        """As `apply_chat_template`, which gives the marks only for tokens, and some wrongly."""
        try:
            rendered: Any = render_jinja_template(
                conversations=[[self._in_dialect(message) for message in messages]],
                chat_template=self._source(options),
                add_generation_prompt=prompts,
                return_assistant_tokens_mask=marks,
                **(self._variables | options),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise _Refused(str(error)) from None
        texts, spans = rendered
        return texts[0], spans[0] if marks else []

    def _in_dialect(self, message: Message) -> Any:
        if self._has_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._has_text_arguments and "tool_calls" in message:
            message = message | {
                "tool_calls": list(map(_with_text_arguments, message["tool_calls"]))
            }
        return message


def _calling() -> list[Message]:
    function = {"name": "f", "arguments": {"x": _ANSWERED}}
    call = {"type": "function", "id": "call00001", "function": function}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]


def _tools(description: str = "d") -> list[dict[str, Any]]:
    properties = {"x": {"type": "string", "description": "d"}}
    parameters = {"type": "object", "properties": properties, "required": ["x"]}
    function = {"name": "f", "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _end_of_first(text: str, tokens: list[str]) -> int | None:
    found = re.search("|".join(map(re.escape, tokens)), text)
    return found.end() if found else None


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _reasoning_of(message: Message) -> str:
    thought, has_any, _ = message["content"].rpartition("</think>")
    inline = thought.rpartition("<think>")[2] if has_any else ""
    return str(message.get("reasoning_content") or inline).strip()


def _after_reasoning(message: Message) -> str:
    return str(message["content"].rpartition("</think>")[2])


def _start_of(text: str) -> str:
    """Short enough to be found again, though a template may tidy white space."""
    return text.strip().partition("\n")[0][:40].strip()


def _lost_indentation(message: Message, answer: str) -> tuple[int, str] | None:
    """Where the template has trimmed it off, and what it was."""
    if not (found := _INDENTATION.match(content := _after_reasoning(message))):
        return None
    place = answer.rfind(content.strip())
    indentation = found[0].lstrip("\n")
    return (place, indentation) if place >= 0 and not answer[:place].endswith(indentation) else None
