"""Class names: their order, and which of two lists mean the same class."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import product


def class_name(text: object) -> str:
    """One spelling for the accents that macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", str(text))


def numerically(names: Iterable[str]) -> list[str]:
    """Sorted with 2 before 10. Where no number decides, this is their order as text."""
    return sorted(sorted(names), key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(255), name))


def _loosely(name: str) -> str:
    return re.sub("(?<![0-9.])0+(?=[0-9])", "", re.sub("(?<=.)[ _-]+", " ", class_name(name).casefold()))


def are_numbers(names: Sequence[str]) -> bool:
    """Whether these are just the labels, from 0, and so say nothing about the classes."""
    return {_loosely(name) for name in names} == {str(label) for label in range(len(names))}


def positions(names: Iterable[str], known: Sequence[str], synonyms: Sequence[Sequence[str]] = ()) -> dict[str, int]:
    """Where each name stands in `known`, or else in the `synonyms` of those, for the names that stand there once.

    Case, leading zeros and the sign between words count only where they tell two classes apart.
    """
    names, found = list(names), dict[str, int]()
    for spellings, spell in product(([[name] for name in known], synonyms), (class_name, _loosely)):
        places, taken = dict[str, list[int]](), set(found.values())
        for place, each in enumerate(spellings):
            for spelling in set(map(spell, each)):
                places.setdefault(spelling, []).append(place)
        for name in names:
            same = places.get(spell(name), [])
            if name not in found and len(same) == 1 and same[0] not in taken:
                found[name] = same[0]
                taken.add(same[0])
    return found


def listed(names: Iterable[object]) -> str:
    """The first few, for a message."""
    words = [str(name) for name in names]
    return ", ".join(words[:12]) + (f" and {len(words) - 12} more" if len(words) > 12 else "")
