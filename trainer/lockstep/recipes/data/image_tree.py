"""Finds the splits and classes in a tree of image files, and refuses one that is ambiguous."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from lockstep.errors import BadInput
from lockstep.notices import notice, warn
from lockstep.recipes.data import split_names
from lockstep_api.text import listed, plural

_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".jp2", ".png", ".apng", ".bmp", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_LAYOUT = "train/CLASS/ and val/CLASS/, or just CLASS/"
_MAX_WRAPPERS = 8

FilesByClass = dict[str, list[str]]


class ImageTree(NamedTuple):
    """The paths of a data set's images."""

    train: FilesByClass
    validation: FilesByClass | None


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def _is_image(name: str) -> bool:
    return name.lower().endswith(_ENDINGS) and not _is_stray(name)


def _has_images(folder: Path) -> bool:
    return any(map(_is_image, os.listdir(folder)))


def _subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        names = sorted(one.name for one in entries if one.is_dir() and not _is_stray(one.name))
    return {name: folder / name for name in names}


def unwrapped(folder: Path) -> Path:
    """Without the single folders around the data that unpacking an archive leaves."""
    for _ in range(_MAX_WRAPPERS):
        inner = list(_subfolders(folder).values())
        if len(inner) != 1 or _has_images(inner[0]):
            break
        folder = inner[0]
    return folder


def find_images(root: Path) -> ImageTree:
    train_folder, validation_folder = _choose_splits(root)
    skipped = Counter[str]()
    train, validation = _images_by_class(unwrapped(train_folder), skipped), None
    found = f"{plural(sum(map(len, train.values())), 'image')} in {train_folder}"
    found += f", of the classes {listed(list(train))}; "
    if validation_folder:
        is_bare = _subfolders(validation_folder).keys() & train.keys()
        inner = validation_folder if is_bare else unwrapped(validation_folder)
        validation = _images_by_class(inner, skipped)
        if unknown := validation.keys() - train.keys():
            raise BadInput(f"{inner / min(unknown)} is a class with no images in {train_folder}")
        found += f"{sum(map(len, validation.values()))} for validation in {validation_folder}"
    else:
        found += "none for validation"
    ignored = [plural(count, f"{ending} file") for ending, count in sorted(skipped.items())]
    if train_folder != root:
        unused = set(_subfolders(root).values()) - {train_folder, validation_folder}
        ignored = [*sorted(f"{path.name}/" for path in unused), *ignored]
    notice(f"found {found}" + (f"; ignored {listed(ignored)}" if ignored else ""))
    return ImageTree(train, validation)


def _choose_splits(root: Path) -> tuple[Path, Path | None]:
    """A split has folders in it. A folder named `train` that has only images is a class."""
    folders = _subfolders(root)
    nested = {name: inner for name, path in folders.items() if (inner := _subfolders(path))}
    train, validation = split_names.for_training(nested), split_names.for_validation(nested)
    exact = [name for name in train if name.lower() == "train"]
    named = split_names.for_training(folders) + split_names.for_validation(folders)
    # Beside other classes, `train_station` is one too.
    is_alone = len(nested) == 1 and not any(_has_images(folders[n]) for n in folders.keys() - named)
    if len(exact or train) == 1 and (exact or validation or is_alone):
        return folders[(exact or train)[0]], folders[validation[0]] if validation else None
    is_split = bool(split_names.for_training([root.name]))
    looks_split = len(named) == len(folders) > 0 or (not is_split and _repeat_classes(folders))
    if train or validation or looks_split:
        raise BadInput(
            f"params.data: cannot tell the splits from the classes among {listed(list(folders))}"
            f" in {root}: arrange it as {_LAYOUT}"
        )
    for name, inner in nested.items():
        if split_names.for_training(inner) and split_names.for_validation(inner):
            raise BadInput(
                f"params.data: {folders[name]} has splits of its own: name that folder, or"
                f" arrange {root} as {_LAYOUT}"
            )
    return root, None


def _repeat_classes(folders: dict[str, Path]) -> bool:
    """Whether all hold just the same subfolders, as splits of any name would."""
    if len(folders) < 2 or any(map(_has_images, folders.values())):
        return False
    return len(set.intersection(*(set(_subfolders(path)) for path in folders.values()))) > 1


def _images_by_class(folder: Path, skipped: Counter[str]) -> FilesByClass:
    """Adds the files that it leaves out to `skipped`, by ending."""
    classes: FilesByClass = {}
    skipped.update(f"unlabelled {Path(n).suffix}" for n in os.listdir(folder) if _is_image(n))
    for label, subfolder in (subfolders := _subfolders(folder)).items():
        for parent, children, names in os.walk(subfolder, followlinks=True):
            children[:] = sorted(name for name in children if not _is_stray(name))
            for name in sorted(names):
                if _is_image(name):
                    classes.setdefault(label, []).append(os.path.join(parent, name))
                elif not _is_stray(name):
                    skipped[Path(name).suffix.lower() or "other"] += 1
    if not classes:
        raise BadInput(f"{folder} has no images in folders by class: arrange the data as {_LAYOUT}")
    if empty := [label for label in subfolders if label not in classes]:
        warn(f"{folder} has no class {listed(empty)}: no file there is an image of a known type")
    return classes
