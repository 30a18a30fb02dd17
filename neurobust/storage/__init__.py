"""Checkpoints, other programs' weights, and files that appear whole."""

from typing import TYPE_CHECKING

from neurobust.runtime.lazy import exports

if TYPE_CHECKING:
    from neurobust.storage.plugin import SafeCheckpointIO

__all__ = ["SafeCheckpointIO"]

__getattr__ = exports(__name__, {"plugin": __all__})
