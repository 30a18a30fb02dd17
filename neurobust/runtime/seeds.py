"""Seeds the random generators for a block, and leaves them as they were."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# For each global generator outside torch, its state in a form that can be compared.
OUTSIDE_GENERATORS: dict[str, Callable[[], Any]] = {
    "numpy.random": lambda: pickle.dumps(np.random.get_state()),
    "random": random.getstate,
}


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone."""
    return zlib.crc32(repr(parts).encode())


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of torch, NumPy and Python for the block, and restores them after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            torch.default_generator.manual_seed(seed)
            if devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            random.seed(seed)
            np.random.seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Those of torch, NumPy and Python, in a form that can be compared."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return (
        [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)],
        *(state() for state in OUTSIDE_GENERATORS.values()),
    )
