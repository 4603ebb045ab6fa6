"""Lets `enumerate`, `zip` and `islice` around `run.batches` count the batches that a restart skips.

Their counts are in no variable. So from `resume` until the loop is entered again, a restarted
script's own modules get versions of them that can be moved forward.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_islice = itertools.islice
_skips: list[int] = []
_own_starts: set[int] = set()
"""A count that begins at one of these has been moved forward by the script itself."""
_shadowed: list[tuple[dict[str, Any], str, Any]] = []


def note_skipped(batches: int, step: int | None) -> None:
    """Call it within the `next` that gives the first batch after them.

    `step` is for a loop whose header reads a value that comes from `run.step`.
    """
    if step is not None:
        _own_starts.update({batches, batches + 1, step, step + 1} - {0, 1})
    _skips.append(batches)


def _next_and_skipped(iterator: Iterator[Any]) -> tuple[Any, int]:
    before = len(_skips)
    return next(iterator), sum(_skips[before:])


def _zip(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    def pairs(iterators: list[Iterator[Any]]) -> Iterator[tuple[Any, ...]]:
        try:
            firsts = [_next_and_skipped(iterator) for iterator in iterators]
            skipped = max((count for _, count in firsts), default=0)
            items = []
            for iterator, (item, count) in zip(iterators, firsts, strict=True):
                is_behind = (
                    skipped and not count and not (type(item) is int and item in _own_starts)
                )
                items.append(next(_islice(iterator, skipped - 1, None)) if is_behind else item)
        except StopIteration:
            return
        yield from [tuple(items)] * bool(items)
        yield from zip(*iterators, strict=strict)

    return pairs(list(map(iter, iterables)))


def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, ...]]:
    return _zip(itertools.count(start), iterable)


def _slice(iterable: Iterable[Any], *bounds: int | None) -> Iterator[Any]:
    def first_few(iterator: Iterator[Any], stop: int) -> Iterator[Any]:
        try:
            item, skipped = _next_and_skipped(iterator)
        except StopIteration:
            return
        if skipped < stop:
            yield item
            yield from _islice(iterator, stop - skipped - 1)

    stop = bounds[0] if len(bounds) == 1 else None
    return first_few(iter(iterable), stop) if stop else _islice(iterable, *bounds)


def shadow(is_own_module: Callable[[str], bool]) -> None:
    replace: list[tuple[dict[str, Any], str, Any]] = []
    for name, module in list(sys.modules.items()):
        if is_own_module(name) and "__builtins__" in (names := getattr(module, "__dict__", {})):
            replace += [(names, "zip", _zip)] * ("zip" not in names)
            replace += [(names, "enumerate", _enumerate)] * ("enumerate" not in names)
            replace += [(names, "islice", _slice)] * (names.get("islice") is _islice)
    for names, name, replacement in [*replace, (vars(itertools), "islice", _slice)]:
        _shadowed.append((names, name, names.get(name)))
        names[name] = replacement


def unshadow() -> None:
    while _shadowed:
        names, name, original = _shadowed.pop()
        names.pop(name, None)
        names.update({name: original} if original else {})
