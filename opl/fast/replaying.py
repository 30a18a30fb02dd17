"""Chooses when to record a network's pass on a GPU, and when a recording may stand in for it.

The host takes longer to launch AKOrN's kernels one by one than a fast GPU takes to run them.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from opl.fast.convolution import is_stock
from opl.fast.recording import Recording

_WORTH_RECORDING = 12  # passes of one kind; recording takes about as long as so many replays save
_MOST_KINDS = 256
_BYTES = 160  # that a recording holds, for each element of the first layer's state
_SHARE = 0.15  # of a GPU's memory, for one recording. All those of a network may take twice as much
_STOCK = (nn.Conv2d, nn.Linear, nn.GroupNorm, nn.BatchNorm2d, nn.ReLU, nn.ModuleList)
_SETTINGS = (bool, int, float, str, type(None))

replayed_devices = {"cuda"}


@dataclass
class _Shelf:
    """A network's recordings with their kinds and bytes, the last used last. `missed` counts passes that had none."""

    recordings: dict[Recording, tuple[Hashable, int]] = field(default_factory=dict)
    missed: Counter[Hashable] = field(default_factory=Counter)


_shelves = WeakKeyDictionary[nn.Module, _Shelf]()


def run(network: nn.Module, function: Callable[[Tensor], Tensor], images: Tensor, channels: int) -> Tensor:
    """`function(images)`, which is a pass of `network` whose first state has so many channels."""
    if images.device.type not in replayed_devices or _is_watched(images):
        return function(images)
    size, room = _BYTES * channels * images.numel() // images.shape[-3], _SHARE * _memory_of(images.device)
    if not 0 < size <= room or not all(map(_is_plain, modules := list(network.modules()))):
        return function(images)
    if next(network.parameters()).is_inference():  # only inference mode can use such weights, and a capture leaves it
        return function(images)
    shelf, kind = _shelves.setdefault(network, _Shelf()), _kind_of(modules, images)
    recording = next((each for each, (its, _) in shelf.recordings.items() if each.free and its == kind), None)
    if recording is None:
        if len(shelf.missed) > _MOST_KINDS:
            shelf.missed.clear()
        shelf.missed[kind] += 1
        if shelf.missed[kind] <= _WORTH_RECORDING or not _make_room(shelf, 2 * room - size):
            return function(images)
        del shelf.missed[kind]
        try:
            recording = Recording(network, function, images)
        except torch.OutOfMemoryError:
            forget(network)
    if recording is None:
        return function(images)
    shelf.recordings[recording] = shelf.recordings.pop(recording, (kind, size))
    return recording(images, list(network.parameters()))


def forget(network: nn.Module) -> None:
    """Lets go of the network's recordings, and so of their memory."""
    _shelves.pop(network, None)


def _make_room(shelf: _Shelf, most: float) -> bool:
    """Drops the recordings that have lain longest, until all take at most so many bytes. One that is in use stays."""
    for recording in [each for each in shelf.recordings if each.free]:
        if sum(size for _, size in shelf.recordings.values()) > most:
            del shelf.recordings[recording]
    return sum(size for _, size in shelf.recordings.values()) <= most


def _memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _is_watched(images: Tensor) -> bool:
    """Whether something must see each operation, or may not be disturbed by a capture."""
    return bool(
        type(images) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch.nn.modules.module._has_any_global_hook()
        or torch.is_anomaly_enabled()
        or torch.jit.is_tracing()
        or threading.current_thread() is not threading.main_thread()
        or (images.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _is_plain(module: nn.Module) -> bool:
    """Whether it only launches kernels. A BatchNorm without a momentum reads its count on the host."""
    known = type(module) in _STOCK or type(module).__module__.startswith("opl.")
    return known and is_stock(module, type(module)) and vars(module).get("momentum", 0) is not None


def _kind_of(modules: list[nn.Module], images: Tensor) -> Hashable:
    """All that decides which kernels a pass launches, and on what addresses."""
    backends: Any = torch.backends
    device, cudnn = images.device.type, backends.cudnn
    tensors = chain.from_iterable((*module._parameters.values(), *module._buffers.values()) for module in modules)
    return (
        (images.shape, images.stride(), images.dtype, images.device, images.requires_grad),
        (torch.is_grad_enabled(), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)),
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        (cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision),
        images.is_cuda and torch.cuda.current_stream(images.device).cuda_stream,
        tuple((each.data_ptr(), each.requires_grad) for each in tensors if each is not None),
        tuple(map(type, modules)),
        tuple(value for module in modules for value in vars(module).values() if type(value) in _SETTINGS),
    )
