"""An evaluation's time: its limit, Ctrl-C, and one bar for all of it."""

import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm.auto import tqdm

Reason = Literal["interrupted", "time limit"]

_watching: ContextVar["Clock | None"] = ContextVar("watching", default=None)


class Stopped(BaseException):
    """Unwinds an attack once its time is up. No `except Exception` on the way can catch it."""


class Passes(Counter[str]):
    """Counts a model's passes, and looks at the clock with each, so that no long job outlasts it."""

    def __setitem__(self, name: str, count: int) -> None:
        super().__setitem__(name, count)
        if name == "forward" and (clock := _watching.get()) is not None:
            clock.tick()


class Clock:
    """It starts when it is made, and stops work only inside `watching`.

    Attributes:
        stopped: Why work was cut short, if it was.
        in_job: Whether what is running can be dropped at any moment, with nothing left half done.
        alone: Whether no other rank must stop at the same point.
    """

    def __init__(self, limit: float | None = None) -> None:
        self.limit, self._start = math.inf if limit is None else limit, time.monotonic()
        self.stopped: Reason | None = None
        self.in_job, self.alone = False, True
        self.bar: tqdm[Any] | None = None
        self._reserve, self._pressed = -math.inf, False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    @property
    def due(self) -> Reason | None:
        """Why work should stop now, on this rank."""
        return "interrupted" if self._pressed else "time limit" if self.left < self._reserve else None

    @property
    def may_stop(self) -> bool:
        """Whether it is watching, and the user has not already asked it to stop."""
        return _watching.get() is self and not self._pressed

    def tick(self) -> None:
        if self.bar is not None:
            if self.elapsed > (self.bar.total or 0):
                self.bar.total = 1.25 * self.elapsed
            self.bar.update(self.elapsed - self.bar.n)
        if (reason := self.due) and (self.in_job or self.alone):
            raise Stopped(reason)

    @contextmanager
    def watching(self, reserve: float = -math.inf) -> Iterator[None]:
        """Ends the block, and sets `stopped`, at Ctrl-C or when only `reserve` seconds are left."""
        with ExitStack() as undo:
            undo.callback(_watching.reset, _watching.set(self))
            undo.enter_context(register_optimizer_step_pre_hook(lambda *_: self.tick()))  # a surrogate in training
            receives = threading.current_thread() is threading.main_thread()
            if receives and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_ctrl_c))
            self._reserve = reserve
            try:
                yield
            except Stopped as stop:
                self.stopped = "interrupted" if self.stopped == "interrupted" else stop.args[0]
            finally:
                if self._pressed and self.alone:
                    self.stopped = "interrupted"
                self._reserve, self._pressed = -math.inf, False

    def _on_ctrl_c(self, *_: Any) -> None:
        if self._pressed:
            raise KeyboardInterrupt
        self._pressed = True
        if self.in_job:
            raise Stopped("interrupted")

    @contextmanager
    def showing(self, seconds: float) -> Iterator[None]:
        """One bar that fills in so many seconds from the start, and grows if they pass."""
        form = "{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} to go  {desc}"
        total = max(seconds, self.elapsed)
        with tqdm(total=total, initial=self.elapsed, bar_format=form, leave=False, delay=1, mininterval=0.5) as bar:
            self.bar = bar
            try:
                yield
            finally:
                self.bar = None

    def now_doing(self, name: str) -> None:
        if self.bar is not None:
            self.bar.set_description_str(name, refresh=False)
        self.tick()
