"""Reads one record of a data set, in any of the usual layouts, as a document or a chat."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lockstep.errors import BadInput
from lockstep_api.text import listed, plural

Message = dict[str, Any]

FORMS = 'give it "text", "messages", "prompt" and "completion", or "instruction" and "output"'
_TURNS = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "instruction", "question", "query", "problem", "input"
_ANSWERS = "completion", "output", "response", "solution", "answer"
CONTENT_KEYS = frozenset(("text", *_TURNS, *_PROMPTS, *_ANSWERS))
_REASONING = "reasoning_content", "thinking", "reasoning"
_SWITCHES = "weight", "train", "training", "loss", "label", "kto_tag"
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "developer": "system",
    **dict.fromkeys(["gpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython"], "tool"),
}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Training without these would teach something else than the data set means.
_UNSUPPORTED = frozenset(
    [
        "image",
        "images",
        "audio",
        "audios",
        "video",
        "videos",
        "documents",
        "labels",
        "mask",
        "loss_mask",
        "train_detail",
    ]
)
_METADATA = frozenset(
    [
        "id",
        "idx",
        "index",
        "uid",
        "uuid",
        "prompt_id",
        "source",
        "url",
        "title",
        "category",
        "lang",
        "language",
        "meta",
        "metadata",
        "timestamp",
        "date",
        "dataset",
        "split",
        "license",
        "__index_level_0__",
    ]
)


class Text(NamedTuple):
    """A document, or a piece of one."""

    where: str
    text: str
    ends: bool = True


class Chat(NamedTuple):
    """Messages in the layout that chat templates take."""

    where: str
    messages: list[Message]
    answers: list[int]
    """The indices of the messages to train on."""
    options: dict[str, Any]
    """For the template, such as `tools`."""


class Reader:
    """Takes each key out of a record as it is understood, and remembers what was left."""

    def __init__(self) -> None:
        self.unknown_keys: dict[str, str] = {}
        """Each with the first place that has it."""
        self.switched_off = Counter[str]()
        """The records that are marked as not to be trained on, by the key that says so."""

    def read(self, record: Any, where: str) -> Text | Chat | None:
        if not isinstance(record, dict):
            raise BadInput(f"{where}: it must be a JSON object; {FORMS}")
        rest = _present(record)
        found: Text | Chat
        if chat := self._chat(rest, where):
            found = chat
            switch = _switch_off(rest, _SWITCHES, where)
        elif (
            _first(rest, _PROMPTS + _ANSWERS)
            and _first(record, _PROMPTS)
            and _first(record, _ANSWERS)
        ):
            raise BadInput(f"{where}: its prompt or its answer is empty: fill it in, or remove it")
        elif "text" in record:
            found = Text(where, _text(rest.pop("text", ""), where, '"text"'))
            # A document's label is its class.
            switch = _switch_off(rest, ("weight", "train"), where)
        else:
            keys = f"only {', '.join(map(repr, rest)):.200}" if rest else "no keys"
            raise BadInput(f"{where}: it has {keys}; {FORMS}")
        self._note(rest, where)
        if switch:
            self.switched_off[switch] += 1
        return None if switch else found

    def notices(self) -> Iterator[str]:
        for key, count in self.switched_off.items():
            yield f"not training on {plural(count, 'record')} whose {key!r} is 0 or false"
        if self.unknown_keys:
            keys = listed([f"{key!r:.60}" for key in self.unknown_keys])
            first = next(iter(self.unknown_keys.values()))
            yield f"warning: ignoring the keys {keys}, first in {first}: they are not understood"

    def _note(self, rest: dict[str, Any], where: str) -> None:
        for key, value in rest.items():
            if key in _UNSUPPORTED and value != []:
                raise BadInput(
                    f"{where}: {key!r} changes what is to be learned, and language_model does not"
                    " support it: remove the key, or write a recipe of your own"
                )
            if key and key not in _METADATA and len(self.unknown_keys) < 100:
                self.unknown_keys.setdefault(key, where)

    def _chat(self, rest: dict[str, Any], where: str) -> Chat | None:
        first_answer = 0
        if key := _first(rest, _TURNS):
            turns = _turns(_decoded(rest.pop(key)), where, key)
        elif _first(rest, _PROMPTS) and (key := _first(rest, _ANSWERS)):
            turns = _prompt(rest, where)
            first_answer = len(turns)
            answer = _turns_or_text(rest.pop(key))
            reasoning = {name: rest.pop(name) for name in _REASONING if name in rest}
            alone = [{"role": "assistant", "content": answer, **reasoning}]
            turns += _turns(answer if isinstance(answer, list) else alone, where, key)
        else:
            return None
        messages, answers = [], []
        for index, turn in enumerate(turns):
            message, is_target = self._message(_present(turn), where, f"message {index + 1}")
            messages.append(message)
            if is_target and index >= first_answer:
                answers.append(index)
        if all(message["role"] != "assistant" for message in messages[first_answer:]):
            raise BadInput(
                f"{where}: no message has the role assistant: add an answer, or remove it"
            )
        if "rejected" in rest and messages[-1]["role"] != "assistant":
            raise BadInput(f"{where}: 'rejected' is for preference tuning: keep one answer instead")
        if system := _system(rest, messages, where):
            messages.insert(0, system)
            answers = [index + 1 for index in answers]
        _link_calls(messages)
        return Chat(where, messages, answers, _options(rest, where))

    def _message(self, rest: dict[str, Any], where: str, what: str) -> tuple[Message, bool]:
        """Also whether it is to be trained on."""
        given = _text(_take(rest, ("role", "from")), where, f"the role of {what}").strip().lower()
        if given not in _ROLES:
            raise BadInput(f"{where}: {what} must have the role system, user, assistant or tool")
        message: Message = {"role": _ROLES[given]}
        content = _take(rest, ("content", "value"))
        calls = _decoded(_take(rest, ("tool_calls", "function_call")))
        if given == "function_call":
            calls, content = _decoded(content), None
        if calls:
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_call(call, where, what) for call in calls]
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(_text_of_part(part, where) for part in content)
        elif message["role"] == "tool" and content is not None and not isinstance(content, str):
            content = json.dumps(content, ensure_ascii=False)
        content = "" if calls and content is None else content
        message["content"] = _text(content, where, f"the content of {what}")
        if reasoning := _take(rest, _REASONING):
            reasoning = _text(reasoning, where, f"the reasoning of {what}")
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        message |= {key: rest.pop(key) for key in ("name", "tool_call_id") if key in rest}
        is_answer = message["role"] == "assistant"
        if not is_answer and True in (rest.get("train"), rest.get("training")):
            raise BadInput(f"{where}: {what} sets 'train', and only answers can be: remove it")
        is_off = _switch_off(rest, _SWITCHES, where)
        self._note(rest, where)
        return message, is_answer and not is_off


def _present(record: dict[str, Any]) -> dict[str, Any]:
    """A table has every column in every row."""
    return {key: value for key, value in record.items() if value is not None}


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in record), None)


def _take(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return record.pop(key) if (key := _first(record, keys)) else None


def _decoded(value: Any) -> Any:
    """A cell of a table, or a call's arguments, often holds JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _turns_or_text(value: Any) -> Any:
    if type(value) in (int, float):
        return str(value)
    turns = _decoded(value) if isinstance(value, str) and '"role"' in value else None
    is_chat = isinstance(turns, list) and all(isinstance(t, dict) and "role" in t for t in turns)
    return turns if is_chat else value


def _text_of_part(part: dict[str, Any], where: str) -> str:
    if (kind := part.get("type") or "text") not in ("text", "input_text", "output_text"):
        raise BadInput(
            f"{where}: a part has the type {kind!r:.40}, and only text is supported: put reasoning"
            ' in "reasoning_content"'
        )
    return _text(part.get("text"), where, "each part")


def _switch_off(rest: dict[str, Any], keys: tuple[str, ...], where: str) -> str | None:
    """The key that marks it as not to be trained on, if any does."""
    off = None
    for key in (key for key in keys if key in rest):
        truth = _TRUTH.get(str(rest[key]).strip().lower())
        if truth is None and key in ("weight", "label"):
            raise BadInput(
                f"{where}: {key!r} must be 0 or 1, false or true, not {rest[key]!r:.40}: if it does"
                " not say whether to train on this, remove the key"
            )
        if truth is not None:
            off = off if truth else key
            del rest[key]
    return off


def _turns(value: Any, where: str, key: str) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        raise BadInput(f'{where}: "{key}" must be a list of objects with "role" and "content"')
    return list(value)


def _prompt(rest: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """With Alpaca's `input` and `history`, and Dolly's `context`."""
    key = str(_first(rest, _PROMPTS))
    if isinstance(prompt := _turns_or_text(rest.pop(key)), list):
        return _turns(prompt, where, key)
    parts = [_text(prompt, where, f'"{key}"')]
    further = [_text(rest.pop(k), where, f'"{k}"') for k in (*_PROMPTS, "context") if k in rest]
    # A prompt that is formatted already often stands beside its raw parts.
    parts += [part for part in further if key != "prompt" or part not in parts[0]]
    history = _decoded(rest.pop("history", []))
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise BadInput(f'{where}: "history" must be a list of pairs of a question and its answer')
    earlier = [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _system(rest: dict[str, Any], messages: list[Message], where: str) -> Message | None:
    if not (system := _take(rest, ("system", "system_prompt"))):
        return None
    message = {"role": "system", "content": _text(system, where, '"system"')}
    if messages[0]["role"] != "system":
        return message
    if messages[0]["content"] != system:
        raise BadInput(f'{where}: "system" differs from its system message: keep one of them')
    return None


def _options(rest: dict[str, Any], where: str) -> dict[str, Any]:
    options = _decoded(rest.pop("chat_template_kwargs", {}))
    if not isinstance(options, dict):
        raise BadInput(f'{where}: "chat_template_kwargs" must be an object')
    tools = _decoded(_take(rest, ("tools", "functions")) or [])
    tools = [_decoded(tool) for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadInput(f'{where}: "tools" must be a list of objects that describe functions')
    wrapped = [one if "function" in one else {"type": "function", "function": one} for one in tools]
    return _present(options) | ({"tools": wrapped} if wrapped else {})


def _call(call: Any, where: str, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadInput(f'{where}: each tool call of {what} must be an object with a "name"')
    if not isinstance(arguments := _decoded(function.get("arguments") or {}), dict):
        raise BadInput(f'{where}: the "arguments" of a tool call of {what} must be a JSON object')
    named = {"name": function["name"], "arguments": arguments}
    return {"type": "function", "id": call.get("id"), "function": named}


def _link_calls(messages: list[Message]) -> None:
    """Gives each call an id, and each result its call's id and name, as some templates need."""
    count = 0
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"
        elif message["role"] == "tool" and waiting:
            named = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            waiting.remove(call := next(named, waiting[0]))
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _text(value: Any, where: str, what: str) -> str:
    if not isinstance(value, str):
        raise BadInput(
            f"{where}: {what} must be a string, not {json.dumps(value, default=repr):.40}"
        )
    try:
        value.encode()
    except UnicodeError:
        raise BadInput(f"{where}: {what} holds half of a surrogate pair: remove it") from None
    return value
