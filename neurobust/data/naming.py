"""Tells from the names of folders or arrays which is for training and which for testing."""

import re
from collections.abc import Collection

# Of the roles after the first, the earliest that is present is scored.
_ROLES = {
    "train": "train|training|trainval|trn",
    "test": "test|testing|tests|tst|t10k",
    "eval": "eval|evaluation|holdout|heldout",
    "val": "val|valid|validation|validate|validating|dev",
}
_JOINED = re.compile(f"(x|y)?({'|'.join(_ROLES.values())})(x|y|set|data|dataset|images|labels)?")
_FILLERS = ("set", "data", "dataset", "split")
_MOST_WORDS = 4  # a longer name is a title


def words_of(name: str) -> list[str]:
    """The words of `X_train`, `trainX` or `trainset` in lower case, without such as "set" that say nothing."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    words: list[str] = []
    for word in re.findall(r"t10k|h[eo]ld[ _-]out|[^\W\d_]+|\d+", spaced):
        joined = _JOINED.fullmatch(re.sub("[ _-]", "", word))
        words += joined.groups() if joined else [word]
    return [word for word in words if word and word not in _FILLERS]


def role_of(name: str) -> str | None:
    """train, test, eval or val, if the name says so."""
    words = words_of(name)
    roles = (role for role, spellings in _ROLES.items() if set(words) & set(spellings.split("|")))
    return next(roles, None) if len(words) <= _MOST_WORDS else None


def choose(names: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The name of the "train" and of the "test" split, and for each that the names leave open, why.

    Among names of one role the bare word wins, as `test` does over `test_blurred`.
    """
    roles = {name: role_of(name) for name in names}
    scored = next((role for role in list(_ROLES)[1:] if role in roles.values()), None)
    chosen, doubts = {}, {}
    for split, role, purpose in (("train", "train", "train on"), ("test", scored, "score")):
        fitting = [name for name in names if roles[name] == role]
        best = [name for name in fitting if len(words_of(name)) == 1] or fitting
        if role and len(best) == 1:
            chosen[split] = best[0]
        elif fitting:
            doubts[split] = f"the names do not say whether to {purpose} {' or '.join(map(repr, fitting))}"
    return chosen, doubts
