"""Reads documents and chats from text files and JSON Lines files."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec

from lockstep.errors import BadInput
from lockstep_api.stores import A_URL, scheme_of

MAX_LINE_CHARACTERS = 64 * 1024 * 1024
# A text file is tokenized in pieces of whole lines, which bounds the tokenizer's memory.
_PIECE_CHARACTERS = 256 * 1024
_JSON = (".jsonl", ".ndjson", ".json")
_IN_FOLDERS = (*_JSON, ".txt", ".md")
_COMPRESSED = (".gz", ".bz2", ".xz")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_FORMS = 'give it "text", "messages", or "prompt" and "completion"'


class File(NamedTuple):
    """A file on a disk or in an object store."""

    url: str
    version: str
    """It changes when the file does."""


class Text(NamedTuple):
    """A document, or a piece of one."""

    where: str
    text: str
    ends: bool = True


class Chat(NamedTuple):
    """Messages, each with a role and its content."""

    where: str
    messages: list[dict[str, str]]


def _plain_name(path: str) -> str:
    stem, dot, suffix = path.lower().rpartition(".")
    return stem if f"{dot}{suffix}" in _COMPRESSED else path.lower()


def _store_of(place: str) -> fsspec.AbstractFileSystem:
    return fsspec.url_to_fs(place)[0] if scheme_of(place) else fsspec.filesystem("file")


def find(places: list[str], field: str) -> list[File]:
    """Each place is a file, a folder or a pattern."""
    files: dict[str, File] = {}
    for place in places:
        if "://" in place and not scheme_of(place):
            raise BadInput(f"{field}: {place} must be a path or {A_URL}")
        store = _store_of(place)
        path = store._strip_protocol(place) if "://" in place else place
        if store.isdir(path):
            root = len(store._strip_protocol(path))
            visible = (one for one in store.find(path) if "/." not in one[root:])
            found = [one for one in visible if _plain_name(one).endswith(_IN_FOLDERS)]
        else:
            found = [path] if store.exists(path) else list(filter(store.isfile, store.glob(path)))
        if not found:
            raise BadInput(
                f"{field}: there is no {', '.join(_IN_FOLDERS)} file at {place}: check the path,"
                " and on a cluster that it is in the project or in spec.mounts"
            )
        for one in sorted(found):
            info, url = store.info(one), store._strip_protocol(one)
            if "://" in place:
                url = "/".join([*place.split("/")[:3], url.partition("/")[2]])
            version = info.get("ETag") or info.get("etag") or info.get("mtime")
            files[url] = File(url, f"{info['size']} {version}")
    return list(files.values())


def read(file: File) -> Iterator[Text | Chat]:
    try:
        yield from (_records if _plain_name(file.url).endswith(_JSON) else _pieces)(file.url)
    except (OSError, EOFError) as error:
        raise BadInput(f"cannot read {file.url}: {error}") from None


def _lines(url: str) -> Iterator[tuple[int, str]]:
    with _store_of(url).open(url, compression="infer") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        # Bytes that do not decode are kept, so that their line can be named.
        stream, number = io.TextIOWrapper(raw, encoding, "surrogateescape"), 0
        try:
            while line := stream.readline(MAX_LINE_CHARACTERS):
                number += 1
                line.encode()
                if "\0" in line:
                    raise UnicodeError
                if len(line) == MAX_LINE_CHARACTERS:
                    raise BadInput(f"{url}, line {number}: it is over 64 MiB long; split it")
                yield number, line.removeprefix("\ufeff")  # as where files have been joined
        except UnicodeError:
            raise BadInput(f"{url}, line {number or 1}: not UTF-8 text; save it as UTF-8") from None


def _pieces(url: str) -> Iterator[Text]:
    lines, size = list[str](), 0
    for _, line in _lines(url):
        if size > _PIECE_CHARACTERS and not line[:1].isspace():
            yield Text(url, "".join(lines), ends=False)
            lines, size = [], 0
        lines.append(line)
        size += len(line)
    if text := "".join(lines).rstrip():
        yield Text(url, text)


def _records(url: str) -> Iterator[Text | Chat]:
    lines = ((number, line) for number, line in _lines(url) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            items = _parse("".join(line for _, line in _lines(url)), url, 1)
            yield from (_record(one, f"{url}, item {n}") for n, one in enumerate(items, 1))
            return
        yield _record(_parse(line.rstrip(), url, number), f"{url}, line {number}")


def _parse(text: str, url: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{url}, line {first_line + error.lineno - 1}"
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError) as error:
        where, cause = f"{url}, line {first_line}", type(error).__name__
    raise BadInput(f"{where}: not JSON ({cause}); write one whole object on each line")


def _record(record: Any, where: str) -> Text | Chat:
    if not isinstance(record, dict):
        raise BadInput(f"{where}: it must be a JSON object; {_FORMS}")
    if (messages := record.get("messages", record.get("conversations"))) is not None:
        return _chat(messages, where)
    if "prompt" in record and "completion" in record:
        turns = (("user", record["prompt"]), ("assistant", record["completion"]))
        listed = (
            one if isinstance(one, list) else [{"role": role, "content": one}]
            for role, one in turns
        )
        return _chat([message for some in listed for message in some], where)
    if "text" in record:
        return Text(where, _text(record["text"], where, '"text"'))
    keys = f"only {', '.join(map(repr, record)):.200}" if record else "no keys"
    raise BadInput(f"{where}: it has {keys}; {_FORMS}")


def _chat(messages: Any, where: str) -> Chat:
    if not (isinstance(messages, list) and all(isinstance(one, dict) for one in messages)):
        raise BadInput(f'{where}: "messages" must be a list of objects with "role" and "content"')
    turns = []
    for number, message in enumerate(messages, 1):
        role = _text(
            message.get("role", message.get("from")), where, f"the role of message {number}"
        )
        role = _ROLES.get(role := role.strip().lower(), role)
        if role not in ("system", "user", "assistant", "tool") or message.get("tool_calls"):
            raise BadInput(
                f"{where}: message {number} must be text with the role system, user, assistant"
                " or tool"
            )
        content = message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(_text(part.get("text"), where, "each part") for part in content)
        turns.append(
            {"role": role, "content": _text(content, where, f"the content of message {number}")}
        )
    if all(turn["role"] != "assistant" for turn in turns):
        raise BadInput(f"{where}: no message has the role assistant: add an answer, or remove it")
    return Chat(where, turns)


def _text(value: Any, where: str, what: str) -> str:
    if not isinstance(value, str):
        raise BadInput(f"{where}: {what} must be a string, not {json.dumps(value):.40}")
    try:
        value.encode()
    except UnicodeError:
        raise BadInput(f"{where}: {what} holds half of a surrogate pair: remove it") from None
    return value
