from .plugin import SafeCheckpointIO

__all__ = ["SafeCheckpointIO"]
