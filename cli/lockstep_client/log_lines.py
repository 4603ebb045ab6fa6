"""Labels and merges the lines of workers' logs, and reads those that a run's folder keeps."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lockstep_api import logs
from lockstep_api.text import printable


class Line(NamedTuple):
    """`time` is in UTC, in a form that sorts as text."""

    time: str
    label: str
    text: str


def label_of(spec: Mapping[str, Any], source: logs.Source) -> str:
    has_one_rank = (spec.get("processesPerWorker") or spec.get("gpusPerWorker") or 1) == 1
    attempt = f", attempt {source.attempt}" if source.attempt else ""
    return f"[{'rank' if has_one_rank else 'worker'} {source.worker}{attempt}]"


def shown(lines: Iterable[Line], *, timestamps: bool) -> Iterator[str]:
    for line in sorted(lines, key=lambda line: line.time):
        yield printable(f"{line.time} " * timestamps + f"{line.label} {line.text}")


def read_folder(
    run: Path,
    spec: Mapping[str, Any],
    worker: int | None,
    tail: int | None,
    but: Collection[logs.Source] = (),
) -> list[Line]:
    by_source: dict[logs.Source, list[Line]] = defaultdict(list)
    for path in sorted((run / logs.FOLDER).glob("*")):
        source = logs.source_of(path.name)
        if source and worker in (None, source.worker) and source not in but:
            label = label_of(spec, source)
            rows = (row.partition(" ") for row in path.read_text("utf-8", "replace").split("\n"))
            by_source[source] += (Line(time, label, text) for time, _, text in rows if time)
    is_cut = tail is not None and tail >= 0
    return [
        line
        for lines in by_source.values()
        for line in lines[max(len(lines) - (tail or 0), 0) if is_cut else 0 :]
    ]
