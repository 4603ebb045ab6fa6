"""The usual names of a data set's training and validation parts."""

import re
from collections.abc import Iterable

# In the order of preference.
_TRAINING = ("train", "training", "trn")
_VALIDATION = (
    *("val", "valid", "validation", "test", "dev", "eval", "evaluation", "testing"),
    *("tst", "holdout"),
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SUFFIX = re.compile(r"(set|data|dataset|split|images|imgs|dir|folder)$")


def for_training(names: Iterable[str]) -> list[str]:
    return _ranked(names, _TRAINING, _VALIDATION)


def for_validation(names: Iterable[str]) -> list[str]:
    return _ranked(names, _VALIDATION, _TRAINING)


def _ranked(names: Iterable[str], wanted: tuple[str, ...], others: tuple[str, ...]) -> list[str]:
    """Those with such a word, as `seg_train` and `CatsTrain` have, best first."""
    keys = {}
    for name in names:
        words = {_SUFFIX.sub("", word.lower()) for word in _WORD.findall(name)}
        if (found := words.intersection(wanted)) and words.isdisjoint(others):
            keys[name] = name.lower() not in wanted, min(map(wanted.index, found)), name
    return sorted(keys, key=keys.__getitem__)
