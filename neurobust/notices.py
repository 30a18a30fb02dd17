"""Silences the notices of Lightning that do not apply to neurobust's own runs."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_HARMLESS = (
    ".*does not have many workers",  # batches are sliced from one tensor; worker processes would only slow that
    ".*args parameter is intended to run from within Python",
    ".*Checkpoint directory .* exists and is not empty",  # the run's own new folder
    ".*The dirpath has changed from",  # a resumed run gets a new folder
    ".*smaller than the logging interval",
    r".*module\(s\) in eval mode at the start of training",  # a purifier's classifier
    ".*Be aware that when using `ckpt_path`",
    ".*Total length of `list` across ranks is zero",  # held_out is 0
    ".*LeafSpec",  # this and the next are deprecations within Lightning's own code
    r"(?s).*(JsonargparseDeprecationWarning|v5\.0\.0)",
)


@contextmanager
def quiet_lightning(level: int = logging.INFO) -> Iterator[None]:
    """A context in which Lightning's routine notices are hidden, as is all that it logs below `level`."""

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno >= level and "Tip:" not in record.getMessage()

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    with warnings.catch_warnings():
        for pattern in _HARMLESS:
            warnings.filterwarnings("ignore", pattern)
        logger.addFilter(keep)
        try:
            yield
        finally:
            logger.removeFilter(keep)


@contextmanager
def quiet_writers() -> Iterator[None]:
    """TensorBoard's thread hands a failed write to the main thread, so it need not print a traceback as well."""
    usual = threading.excepthook
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else usual(failure)
    try:
        yield
    finally:
        threading.excepthook = usual
