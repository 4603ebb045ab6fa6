"""Finds the files of a text data set, and tells its splits and its data from its papers."""

import re
from typing import NamedTuple

import fsspec

from lockstep.errors import BadInput
from lockstep.notices import notice, warn
from lockstep.recipes.data import split_names
from lockstep.storage.folder import Version
from lockstep_api.stores import A_URL, scheme_of
from lockstep_api.text import listed

JSON = ".jsonl", ".ndjson", ".json"
CSV = ".csv", ".tsv"
TABLES = ".parquet", ".arrow"
TEXT = ".txt", ".md"
_KNOWN = (*JSON, *CSV, *TABLES, *TEXT)
_COMPRESSED = ".gz", ".bz2", ".xz"
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_.]\w+)?(\.(md|txt|cff))?"
    r"|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|_success|.*\.(py|ya?ml|lock)"
)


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
        if store.isdir(path):
            root = store._strip_protocol(path).rstrip("/") + "/"
            names = [one.removeprefix(root) for one in store.find(path)]
            visible = [name for name in names if "/." not in f"/{name}"]
            kept, held_out = _split(_data_among(visible, field), field)
            found, held_out = ([root + name for name in some] for some in (kept, held_out))
        elif store.exists(path):
            found = [_named(path, field)]
        else:
            found = _data_among(list(filter(store.isfile, store.glob(path))), field)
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


def _data_among(names: list[str], field: str) -> list[str]:
    names = [n for n in names if not _ABOUT_THE_DATA.fullmatch(_plain_name(n).rpartition("/")[2])]
    known = [name for name in names if _plain_name(name).endswith(_KNOWN)]
    if unknown := sorted(set(names) - set(known)):
        if not known:
            raise BadInput(
                f"{field}: it has only {listed(unknown)}, and no {', '.join(_KNOWN)} file: convert"
                " them, or rename those that are plain text to .txt"
            )
        warn(f"{field}: not reading {listed(unknown)}, which are none of {', '.join(_KNOWN)}")
    return known


def _split(names: list[str], field: str) -> tuple[list[str], list[str]]:
    """The files to train on, and those to validate on. A test split is for neither."""
    training = split_names.for_training(names)
    others = split_names.for_validation(names) if training else []
    # In a collection of documents, such words in a few names mean nothing.
    if not others or len(training) + len(others) < len(names) / 2:
        return names, []
    notice(f"{field}: not training on {listed(sorted(others))}, since they are of other splits")
    validation = [name for name in others if not re.search("(?i)test|tst", name)]
    return sorted(set(names) - set(others)), validation
