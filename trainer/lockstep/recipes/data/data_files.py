"""Finds the files of a text data set, and tells its splits and its data from its papers."""

import posixpath
import re
from typing import NamedTuple

import fsspec

from lockstep.errors import BadInput
from lockstep.notices import notice, warn
from lockstep.recipes.data import split_names
from lockstep.storage.version import Version
from lockstep_api.stores import A_URL, scheme_of
from lockstep_api.text import listed

JSON = ".jsonl", ".ndjson", ".json"
CSV = ".csv", ".tsv"
TABLES = ".parquet", ".arrow"
TEXT = ".txt", ".md"
_KNOWN = (*JSON, *CSV, *TABLES, *TEXT)
_COMPRESSED = ".gz", ".bz2", ".xz"
_METADATA = re.compile(
    r"readme|licen[cs]e|copying|notice|_success|(dataset_(infos?|dict)|state)\.json"
    r"|cache-\w+\.arrow|.*\.(py|ya?ml|lock|cff)"
)
_PAPER = re.compile(r"(readme([-_.][-\w]+)?|licen[cs]e|copying|notice|changelog)\.(md|txt)")
_PAPER_OF_RECORDS = re.compile(r".*\.md|(requirements|licen[cs]e|citation|notes?)\b.*\.txt")
_ONLY_A_SPLIT = re.compile(r"(?i)(^|\.)(train|val|valid|validation|dev|test)[-_\d]*(\.|$)")


class File(NamedTuple):
    """A file on a disk or in an object store."""

    url: str
    version: str
    """It changes when the file does."""

    def is_one_of(self, suffixes: tuple[str, ...]) -> bool:
        return _plain_name(self.url).endswith(suffixes)


class Splits(NamedTuple):
    """A folder whose files are named for their splits, as on the Hub, has both."""

    training: list[File]
    validation: list[File]


def _plain_name(path: str) -> str:
    stem, dot, suffix = path.lower().rpartition(".")
    return stem if f"{dot}{suffix}" in _COMPRESSED else path.lower()


def store_of(place: str) -> fsspec.AbstractFileSystem:
    return fsspec.url_to_fs(place)[0] if scheme_of(place) else fsspec.filesystem("file")


def find(places: list[str], field: str) -> Splits:
    """Each place is a file, a folder or a pattern."""
    training: list[File] = []
    validation: list[File] = []
    for place in places:
        if "://" in place and not scheme_of(place):
            raise BadInput(f"{field}: {place} must be a path or {A_URL}")
        store = store_of(place)
        path = store._strip_protocol(place) if "://" in place else place
        held_out: list[str] = []
        if store.exists(path) and not store.isdir(path):
            found = [_named(path, field)]
        else:
            root, names = _listing(store, path)
            kept, held_out = _split(_data_among(names, field), field)
            found, held_out = ([root + name for name in some] for some in (kept, held_out))
        if not found:
            raise BadInput(
                f"{field}: there is no {', '.join(_KNOWN)} file at {place}: check the path,"
                " and on a cluster that it is in the project or in spec.mounts"
            )
        training += (_file(store, place, one) for one in sorted(found))
        validation += (_file(store, place, one) for one in sorted(held_out))
    return Splits(list(dict.fromkeys(training)), list(dict.fromkeys(validation)))


def _file(store: fsspec.AbstractFileSystem, place: str, path: str) -> File:
    version, url = Version.of(store.info(path)), store._strip_protocol(path)
    if "://" in place:
        url = "/".join([*place.split("/")[:3], url.partition("/")[2]])
    return File(url, f"{version.size} {version.tag}")


def _named(path: str, field: str) -> str:
    if not _plain_name(path).endswith(_KNOWN):
        raise BadInput(
            f"{field}: {path} is none of {', '.join(_KNOWN)}: convert it, or if it is plain text,"
            " rename it to .txt"
        )
    return path


def _listing(store: fsspec.AbstractFileSystem, path: str) -> tuple[str, list[str]]:
    """The files of a folder or a pattern, by their names below the folder that they share."""
    if store.isdir(path):
        root = store._strip_protocol(path).rstrip("/") + "/"
        names = [one.removeprefix(root) for one in store.find(path)]
        return root, [name for name in names if "/." not in f"/{name}"]
    paths = list(filter(store.isfile, store.glob(path)))
    root = posixpath.commonpath(map(posixpath.dirname, paths)).rstrip("/") + "/" if paths else ""
    return root, [one.removeprefix(root) for one in paths]


def _data_among(names: list[str], field: str) -> list[str]:
    names = [n for n in names if not _METADATA.fullmatch(_plain_name(posixpath.basename(n)))]
    known = [name for name in names if _plain_name(name).endswith(_KNOWN)]
    if unknown := sorted(set(names) - set(known)):
        if not known:
            raise BadInput(
                f"{field}: it has only {listed(unknown)}, and no {', '.join(_KNOWN)} file: convert"
                " them, or rename those that are plain text to .txt"
            )
        warn(f"{field}: not reading {listed(unknown)}, which are none of {', '.join(_KNOWN)}")
    has_records = not all(map(_is_text, known))
    papers = [name for name in known if _is_paper(name, has_records=has_records)]
    if papers:
        notice(f"{field}: not training on {listed(sorted(papers))}, which describe the data")
    return sorted(set(known) - set(papers))


def _is_text(name: str) -> bool:
    return _plain_name(name).endswith(TEXT)


def _is_paper(name: str, *, has_records: bool) -> bool:
    """Beside records, more names are taken for papers than in a collection of documents."""
    plain = _plain_name(posixpath.basename(name))
    return bool(_PAPER.fullmatch(plain) or (has_records and _PAPER_OF_RECORDS.fullmatch(plain)))


def _split(names: list[str], field: str) -> tuple[list[str], list[str]]:
    """The files to train on, and those to validate on. A test split is for neither."""
    others = {name: part for name in names if (part := _other_split_in(name))}
    if len(others) in (0, len(names)):
        return names, []
    notice(f"{field}: not training on {listed(sorted(others))}, since they are of other splits")
    validation = [name for name, part in others.items() if not re.search("(?i)test|tst", part)]
    return [name for name in names if name not in others], validation


def _other_split_in(name: str) -> str | None:
    """The part of its path that puts it in another split than `train`. The innermost decides."""
    for part in reversed(name.split("/")):
        # A document may be called anything, so only a split's own name counts for it.
        if _is_text(name) and not _ONLY_A_SPLIT.search(part):
            continue
        if split_names.for_training([part]):
            return None
        if split_names.for_validation([part]):
            return part
    return None
