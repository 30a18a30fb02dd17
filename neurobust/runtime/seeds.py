"""Seeds the random generators for a block, and leaves them as they were."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    """Seeds the generators of torch, on the host and this device, and of NumPy and Python, for the block.

    After it all generators are as they were, on every device: other libraries' attacks seed them all.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for each in {device, *_accelerators()} if device.type != "cpu" else _accelerators():
            module = torch.get_device_module(each)
            stack.callback(module.set_rng_state, module.get_rng_state(each), each)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        random.seed(seed)
        np.random.seed(seed)
        yield


def _accelerators() -> list[torch.device]:
    """The devices that `torch.manual_seed` reaches. A forked process cannot use its parent's."""
    modules = {kind: torch.get_device_module(kind) for kind in ("cuda", "mps", "xpu")}
    usable = {kind: module for kind, module in modules.items() if not module._is_in_bad_fork()}
    return [torch.device(kind, index) for kind, module in usable.items() for index in range(module.device_count())]


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Those of torch, NumPy and Python, in a form that can be compared."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return (
        [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)],
        *(state() for state in OUTSIDE_GENERATORS.values()),
    )
