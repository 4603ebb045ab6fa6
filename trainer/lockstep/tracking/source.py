"""Reads a function's source: its loops, and which of its variables a later line may still read.

A batch or a model's output is assigned again before its next use. Only the variables that are live,
in a compiler's sense, have to be kept.
"""

import ast
import dis
import functools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

Names = frozenset[str]

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_READ_ANY_NAME = ("locals", "globals", "eval", "exec")
_PROGRESS = ("step", "epoch")


class Loop(NamedTuple):
    """A `for` or `while` statement."""

    header: range
    lines: range
    targets: tuple[str, ...]
    """The names that a `for` assigns."""
    starts_at_progress: bool
    """Whether its header reads `run.step` or `run.epoch`."""
    reads_derived: bool
    """Whether it reads a variable that was assigned from one of those."""
    live: Names
    """Between two iterations."""
    carried: Names
    """Those of `live` that the loop assigns."""


class Site(NamedTuple):
    """A line that is being run."""

    live: Names
    loops: tuple[Loop, ...]
    """Those around it, the outermost first."""
    tail: tuple[range, ...] | None
    """The way to the next statement of the innermost loop: the lines of each `with` that has to be
    entered, and then its own. Empty if none follows, and None if it has no line of its own."""
    from_progress: Names
    """The variables that are assigned from `run.step` or `run.epoch`."""


def global_names(code: CodeType) -> Iterator[str]:
    """Those that it, or a function within it, reads or assigns."""
    yield from (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    for inner in inner_codes(code):
        yield from global_names(inner)


def inner_codes(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.cache
def _parsed(filename: str) -> ast.Module | None:
    try:
        return ast.parse(text) if (text := "".join(linecache.getlines(filename))) else None
    except (SyntaxError, ValueError):
        return None


@functools.cache
def _function(code: CodeType, filename: str) -> "_Function | None":
    if (module := _parsed(filename)) is None:
        return None
    if code.co_name == "<module>":
        return _Function(code, module.body)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = (
                min(one.lineno for one in node.decorator_list)
                if node.decorator_list
                else node.lineno
            )
            if first == code.co_firstlineno:
                return _Function(code, node.body)
    return None


_sites: dict[tuple[int, int], tuple[CodeType, Site | None]] = {}


def site(code: CodeType, line: int) -> Site | None:
    """None if there is no source, as under `python -c`."""
    if (key := (id(code), line)) not in _sites:  # hashing a module's code takes long
        function = _function(code, code.co_filename)
        _sites[key] = code, function.site(line) if function else None
    return _sites[key][1]


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, _DEFINITIONS):
        return []
    branches = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = (getattr(node, field, []) for field in ("body", "orelse", "finalbody"))
    return [block for block in (*own, *(branch.body for branch in branches)) if block]


def _header(node: ast.stmt) -> range:
    """Its lines, up to its first block."""
    if not (blocks := _blocks(node)):
        return _lines(node)
    return range(node.lineno, max(blocks[0][0].lineno, node.lineno + 1))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Without its blocks, unless it is a definition."""
    if isinstance(node, _DEFINITIONS):
        yield from ast.walk(node)
        return
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _own_nodes(child)


def _names(nodes: Iterable[ast.AST], context: type) -> Names:
    return frozenset(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context))


def _comprehended(nodes: Sequence[ast.AST]) -> set[int]:
    """The nodes that stand for the targets of comprehensions, which are no variables."""
    uses: set[int] = set()
    for node in nodes:
        if generators := getattr(node, "generators", None):
            own = _names((n for one in generators for n in ast.walk(one.target)), ast.Store)
            outside = set(map(id, ast.walk(generators[0].iter)))
            uses |= {id(n) for n in ast.walk(node) if getattr(n, "id", None) in own} - outside
    return uses


def _reads_and_writes(node: ast.stmt) -> tuple[Names, Names]:
    nodes = list(_own_nodes(node))
    inner = _comprehended(nodes)
    nodes = [one for one in nodes if id(one) not in inner]
    reads = _names(nodes, ast.Load)
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return reads, frozenset([node.name])
    writes = _names(nodes, ast.Store)
    if isinstance(node, ast.AugAssign | ast.Delete):
        return reads | writes | _names(nodes, ast.Del), frozenset()
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    return reads, frozenset() if is_declaration else writes


def _reads_progress(node: ast.stmt) -> bool:
    return any(isinstance(one, ast.Attribute) and one.attr in _PROGRESS for one in _own_nodes(node))


class _Exits(NamedTuple):
    """What is live where control can jump to."""

    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_error: Names = frozenset()


class _Function:
    """A backward data-flow analysis over one function's statements, or a module's."""

    def __init__(self, code: CodeType, body: list[ast.stmt]) -> None:
        self._code = code
        self._body = body
        self._effects = functools.cache(_reads_and_writes)
        self._after: dict[ast.stmt, Names] = {}
        self._at_header: dict[ast.stmt, Names] = {}
        self._block(body, frozenset(), _Exits())

    def _block(self, block: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for node in reversed(block):
            self._after[node] = live | exits.on_error
            live = self._statement(node, live, exits) | exits.on_error
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        reads, writes = self._effects(node)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live, exits)
        if isinstance(node, ast.Break | ast.Continue):
            return exits.on_break if isinstance(node, ast.Break) else exits.on_continue
        if isinstance(node, ast.Return | ast.Raise):
            return reads
        if isinstance(node, ast.Try):
            live = self._block(node.finalbody, live, exits)
            errors = exits.on_error | self._block(node.finalbody, frozenset(), exits)
            errors = errors.union(*(self._block(one.body, live, exits) for one in node.handlers))
            live = self._block(node.orelse, live, exits)
            return reads | self._block(node.body, live, exits._replace(on_error=errors))
        if blocks := _blocks(node):
            is_exhaustive = isinstance(node, ast.With) or getattr(node, "orelse", None)
            entered = [self._block(block, live, exits) for block in blocks]
            live = self._after[node] = frozenset().union(*entered, () if is_exhaustive else live)
        return reads | (live - writes)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        reads, writes = self._effects(node)
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
        header = frozenset() if is_endless else self._block(node.orelse, live, exits)
        header |= reads if isinstance(node, ast.While) else frozenset()
        for _ in range(2):  # the second pass sees what the next iteration reads
            header |= self._block(node.body, header, _Exits(live, header, exits.on_error)) - writes
        self._at_header[node] = self._after[node] = header
        return header | reads

    def _path(self, line: int) -> list[tuple[ast.stmt, list[ast.stmt]]]:
        """The statements around the line, each with those that follow it in its block."""
        path = []
        blocks = [self._body]
        while found := [
            (node, block[index + 1 :])
            for block in blocks
            for index, node in enumerate(block)
            if line in _lines(node)
        ]:
            commits = [one for one in found if "commit" in ast.dump(one[0])] if found[1:] else []
            path.append((commits or found)[0])
            blocks = _blocks(path[-1][0])
        return path

    def _statements(self, block: list[ast.stmt]) -> Iterator[ast.stmt]:
        for node in block:
            yield node
            for inner in _blocks(node):
                yield from self._statements(inner)

    def _shared(self, loop: ast.stmt | None) -> Names:
        """What other functions may read at any time."""
        code = self._code
        if code.co_name == "<module>":
            functions = (one for one in inner_codes(code) if one.co_name not in _COMPREHENSIONS)
            return frozenset(name for one in functions for name in global_names(one))
        definitions = (
            inner
            for node in self._statements(self._body)
            if loop is None or node.lineno not in _lines(loop)
            for inner in _own_nodes(node)
            if isinstance(inner, _DEFINITIONS)
        )
        captured = _names((n for one in definitions for n in ast.walk(one)), ast.expr_context)
        return captured & frozenset(code.co_cellvars) | frozenset(code.co_freevars)

    def site(self, line: int) -> Site | None:
        if not (path := self._path(line)):
            return None
        loops = [one for one, _ in path if one in self._at_header]
        loops = [one for one in loops if line <= _lines(_blocks(one)[0][-1])[-1]]  # not in `else`
        shared = self._shared(loops[0] if loops else None)
        everything = list(self._statements(self._body))
        live = self._after[path[-1][0]] | shared
        if not live.isdisjoint(_READ_ANY_NAME):
            shared = live = live.union(*(self._effects(one)[1] for one in everything))
        derived = (
            self._effects(one)[1]
            for one in everything
            if _reads_progress(one) and one not in self._at_header
        )
        from_progress: Names = frozenset().union(*derived)
        described = tuple(self._describe(loop, shared, from_progress) for loop in loops)
        return Site(live, described, self._tail(path, loops), from_progress)

    def _describe(self, loop: ast.stmt, shared: Names, from_progress: Names) -> Loop:
        target = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
        targets = tuple(one.id for one in target if isinstance(one, ast.Name))
        live = self._at_header[loop] | shared
        assigned = (_names(_own_nodes(one), ast.Store) for one in self._statements([loop]))
        carried = live & frozenset().union(*assigned)
        reads_derived = not from_progress.isdisjoint(self._effects(loop)[0])
        is_resumed = reads_derived or _reads_progress(loop)
        return Loop(_header(loop), _lines(loop), targets, is_resumed, reads_derived, live, carried)

    def _tail(
        self, path: list[tuple[ast.stmt, list[ast.stmt]]], loops: list[ast.stmt]
    ) -> tuple[range, ...] | None:
        nodes = [node for node, _ in path]
        inside = path[nodes.index(loops[-1]) + 1 :] if loops else path
        for depth in reversed(range(len(inside))):
            node, following = inside[depth]
            if following and isinstance(following[0], ast.Continue):
                break
            if following:
                if following[0].lineno in _lines(node):
                    return None
                entered = (one for one, _ in inside[:depth] if isinstance(one, ast.With))
                return (*map(_header, entered), _lines(following[0]))
        return ()
