"""The usual names of a data set's training and validation parts."""

import re
from collections.abc import Iterable

# In the order of preference.
_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "dev", "eval", "evaluation", "testing")
_NAME = re.compile(
    rf"(?:.*[-_. ])?({'|'.join(_TRAINING + _VALIDATION)})"
    r"(?:[-_. ]?(?:set|data|dataset|split|images|imgs|dir|folder))?[-_. ]?\d*"
)


def for_training(names: Iterable[str]) -> list[str]:
    return _ranked(names, _TRAINING)


def for_validation(names: Iterable[str]) -> list[str]:
    return _ranked(names, _VALIDATION)


def _ranked(names: Iterable[str], words: tuple[str, ...]) -> list[str]:
    """Those that are such a word, or one with a prefix or suffix as in `seg_train`, best first."""
    found = ((name, _NAME.fullmatch(name.lower())) for name in names)
    keys = {
        name: (match[0] != match[1], words.index(match[1]), name)
        for name, match in found
        if match and match[1] in words
    }
    return sorted(keys, key=keys.__getitem__)
