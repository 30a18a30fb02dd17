"""Lets SIGTERM end long work inside a callback."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning.pytorch import Trainer

TERMINATED = 128 + signal.SIGTERM


@contextmanager
def terminable(trainer: Trainer) -> Iterator[None]:
    """SIGTERM ends the block at once, with the status that shells expect. Lightning would wait for its next batch."""

    def stop(*_: Any) -> NoReturn:
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        raise SystemExit(TERMINATED)

    if threading.current_thread() is not threading.main_thread():  # which alone receives signals
        yield
        return
    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        if trainer.received_sigterm:
            stop()
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
