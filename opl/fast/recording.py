"""One pass of a network as CUDA graphs, which launch all of its kernels in one call of the host."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neurobust.runtime.gradients import first_order, wanted
from neurobust.runtime.seeds import seeded

Replay = Callable[[], None]
Capture = Callable[[], AbstractContextManager[Replay]]

_side_stream = cache(torch.cuda.Stream)


@contextmanager
def _capturing(device: torch.device) -> Iterator[Capture]:
    """Captures graphs that share their memory.

    cuBLAS is made to take its workspace from that memory too, since any other could be freed while they still use it.
    """
    pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def capture() -> Iterator[Replay]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=_side_stream(device), capture_error_mode="thread_local"):
            yield graph.replay

    with torch.cuda.device(device), ExitStack() as stack:
        if gc.isenabled():  # collecting an old graph would spoil a capture
            stack.callback(gc.enable)
            gc.disable()
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        yield capture


@contextmanager
def _run_as_usual() -> Iterator[Replay]:
    yield lambda: None


class _Pass(nn.Module):
    """Lets `functional_call` run any function of a network."""

    def __init__(self, network: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, function


class Recording:
    """`function` and its gradients, for images like these, in the present modes of torch and of `network`.

    A replay reads the weights where they lie, so it follows their training. It draws and updates what `function` would.
    """

    _backward: dict[int, tuple[Replay, Sequence[Tensor | None]]]  # by how many inputs' gradients it finds

    def __init__(self, network: nn.Module, function: Callable[[Tensor], Tensor], images: Tensor) -> None:
        call, kind, differentiable = _Pass(network, function), images.device.type, torch.is_grad_enabled()
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        self._loan: Callable[[], object] = lambda: None
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable), autocast, seeded(0, images.device):
            self._images = images.detach().clone().requires_grad_(differentiable and images.requires_grad)
            # A rehearsal compiles every kernel, which a capture cannot do.
            self._record(call, {name: each.clone() for name, each in call.named_buffers()}, _run_as_usual)
            self._backward.clear()
            with _capturing(images.device) as capture:
                self._record(call, dict(call.named_buffers()), capture)

    def _record(self, call: _Pass, buffers: dict[str, Tensor], capture: Capture) -> None:
        # The weights themselves may have hooks, and their gradients belong to the caller's stream.
        weights = {name: each.detach().requires_grad_(each.requires_grad) for name, each in call.named_parameters()}
        images = self._images.detach().requires_grad_(self._images.requires_grad)
        with capture() as self._forward:
            output = torch.func.functional_call(call, weights | buffers, images)
        self._output, self._by_output, self._backward = output.detach(), torch.zeros_like(output), {}
        self._read = [*weights.values(), *buffers.values()]  # kept, so that no other tensor takes their addresses
        inputs = [each for each in (images, *weights.values()) if each.requires_grad and output.requires_grad]
        for count in sorted({len(inputs), int(images.requires_grad)} - {0}):  # an attack needs no weight's gradient
            with capture() as replay, torch.autocast(images.device.type, enabled=False):
                found = torch.autograd.grad(output, inputs[:count], self._by_output, True, allow_unused=True)
            self._backward[count] = replay, found

    @property
    def free(self) -> bool:
        """Whether no backward pass can still need the activations of its last replay."""
        return self._loan() is None

    def __call__(self, images: Tensor, weights: Sequence[Tensor]) -> Tensor:
        inputs = [each[...] for each in (images, *weights) if each.requires_grad and self._backward]  # for `wanted`
        self._images.detach().copy_(images.detach())
        return _Replayed.apply(self, *inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *inputs: Tensor) -> Tensor:
        recording._forward()
        ctx.recording, recording._loan = weakref.ref(recording), weakref.ref(loan := np.empty(1).view(_Loan))
        loan.recording = recording
        ctx.save_for_backward(torch.from_numpy(loan), *inputs)
        return recording._output.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, *inputs = ctx.saved_tensors  # refuses if one has been written to since
        recording = ctx.recording()
        needed = len(inputs) if any(wanted(ctx, len(inputs))[1:]) else 1
        replay, found = recording._backward[min(count for count in recording._backward if count >= needed)]
        recording._by_output.copy_(gradient)
        replay()
        return None, *(each if each is None else each.clone() for each in found), *[None] * (len(inputs) - len(found))


class _Loan(np.ndarray):
    """Lives, and keeps a recording alive, for exactly as long as autograd holds the tensors that were saved with it."""

    recording: Recording
