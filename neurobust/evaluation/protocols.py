"""Suites that are a fixed list of attacks, as papers report them."""

from collections.abc import Mapping

from neurobust.attacks import Attack

PROTOCOLS: dict[str, Mapping[str, Attack]] = {}
