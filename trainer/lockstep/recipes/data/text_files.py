"""Reads the records of a file: plain text, JSON, CSV, Parquet or Arrow."""

import csv
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

from lockstep.errors import BadInput
from lockstep.recipes.data import data_files
from lockstep.recipes.data.data_files import File, store_of
from lockstep.recipes.data.records import CONTENT_KEYS, FORMS, Chat, Reader, Text

MAX_LINE_CHARACTERS = 64 * 1024 * 1024
# A text file is tokenized in pieces of whole lines, which bounds the tokenizer's memory.
_PIECE_CHARACTERS = 256 * 1024
_ROWS_AT_ONCE = 1024

Records = Iterator[tuple[Any, str]]
"""Each with its place, for messages."""


def read(file: File, reader: Reader) -> Iterator[Text | Chat]:
    try:
        if file.is_one_of(data_files.TEXT):
            yield from _pieces(file.url)
            return
        if file.is_one_of(data_files.TABLES):
            records = _table(file)
        else:
            records = (_csv if file.is_one_of(data_files.CSV) else _json)(file.url)
        yield from filter(None, (reader.read(record, where) for record, where in records))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BadInput(f"cannot read {file.url}: {error}") from None


def _lines(url: str) -> Iterator[tuple[int, str]]:
    with store_of(url).open(url, compression="infer") as raw:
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


def _json(url: str) -> Records:
    lines = ((number, line) for number, line in _lines(url) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            items = _parse("".join(line for _, line in _lines(url)), url, 1)
            yield from ((one, f"{url}, item {n}") for n, one in enumerate(items, 1))
            return
        yield _parse(line.rstrip(), url, number), f"{url}, line {number}"


def _parse(text: str, url: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{url}, line {first_line + error.lineno - 1}"
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError) as error:
        where, cause = f"{url}, line {first_line}", type(error).__name__
    raise BadInput(f"{where}: not JSON ({cause}); write one whole object on each line")


def _csv(url: str) -> Records:
    """Spreadsheets separate with semicolons in many countries."""
    header = next((line for _, line in _lines(url) if line.strip()), None)
    if header is None:
        return
    delimiter = max(",;\t", key=lambda one: len(CONTENT_KEYS & set(_columns(header, one))))
    if CONTENT_KEYS.isdisjoint(columns := _columns(header, delimiter)):
        raise BadInput(f"{url}: its first line must name the columns; {FORMS}")
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise BadInput(f"{url}: two columns are called {repeated[0]!r}: rename one")
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    # A space after the separator is layout only if the header has one too. Else it is indentation.
    is_spaced = f"{delimiter} " in header
    lines = (line for _, line in _lines(url))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    filled = (row for row in rows if any(map(str.strip, row)))
    cure = "put quotes around a cell that holds a separator or a quote, and double its own"
    try:
        next(filled)
        for row in filled:
            where = f"{url}, line {rows.line_num}"
            if len(row) != len(columns):
                raise BadInput(
                    f"{where}: it has {len(row)} cells for {len(columns)} columns: {cure}"
                )
            yield {name: cell or None for name, cell in zip(columns, row, strict=True)}, where
    except csv.Error as error:
        raise BadInput(f"{url}, line {rows.line_num}: not CSV ({error}): {cure}") from None


def _columns(header: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _table(file: File) -> Records:
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise BadInput(f"{file.url} needs pyarrow: add it to spec.requirements") from None
    with store_of(file.url).open(file.url, compression="infer") as stream:
        try:
            if file.is_one_of((".parquet",)):
                batches = pyarrow.parquet.ParquetFile(stream).iter_batches(_ROWS_AT_ONCE)
            elif stream.read(6) == b"ARROW1":  # as Feather has it; `datasets` writes a stream
                batches = pyarrow.ipc.open_file(stream).read_all().to_batches()
            else:
                stream.seek(0)
                batches = pyarrow.ipc.open_stream(stream)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                record = {name: _without_nulls(cell) for name, cell in row.items()}
                yield record, f"{file.url}, row {number}"
        except pyarrow.ArrowException as error:
            cure = "download it again, with git lfs if it is from a repository"
            raise BadInput(f"cannot read {file.url} ({error}): {cure}") from None


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each tool call has the arguments of all, most of them null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
