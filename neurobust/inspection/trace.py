"""Watches one forward pass at the level of torch calls, for all that can hide a gradient."""

import linecache
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neurobust.inspection.calls import (
    BACKWARD,
    DRAWS,
    EXPORTS,
    IMPORTS,
    SOMETIMES_DRAWS,
    ByTensor,
    Call,
    in_custom_function,
    in_transform,
    name_of,
    tensors_in,
)
from neurobust.inspection.rules import RULES, Cut, Finite, Iterates, Loop, Quiet, Rule
from neurobust.runtime.devices import uncompiled
from neurobust.runtime.seeds import OUTSIDE_GENERATORS, generator_states

_TORCH, _HERE = str(Path(torch.__file__).parent), str(Path(__file__).parent)
_LIBRARIES = (_TORCH, _HERE, str(Path(np.__file__).parent), random.__file__)


class Site(NamedTuple):
    """A place in the model where a rule recognised a call."""

    rule: type[Rule]
    call: str
    module: str | None
    file: str
    line: int
    custom: bool = False  # whether it lies inside an autograd function with a backward pass of its own

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@dataclass
class Trace:
    """What one pass showed.

    Attributes:
        sites: Those that bear on the logits, in the order met.
        weights: The ids of the model's parameters and buffers.
        calls: The number of torch calls.
        products: The multiplications of its layers, for one image.
        backward_passes: Those that the model runs itself.
        loops: For the first weight of each loop, by its id, how many turns of the loop follow each of its uses.
        random: Whether the model drew from a generator.
        shared_draws: Whether it drew where the trace cannot see for which images: outside torch, or in a script.
        draw_sizes: The numbers in each of torch's draws.
        classifier: The innermost submodule, if any, that maps images of the input's shape to logits by itself.
    """

    sites: list[Site] = field(default_factory=list)
    weights: set[int] = field(default_factory=set)
    calls: int = 0
    products: float = 0
    backward_passes: int = 0
    loops: dict[int, list[int]] = field(default_factory=dict)
    random: bool = False
    shared_draws: bool = False
    draw_sizes: list[int] = field(default_factory=list)
    classifier: str | None = None

    @property
    def costly(self) -> bool:
        """Whether one pass is the work of dozens through an ordinary network."""
        return self.backward_passes > 20 or (self.backward_passes > 0 and self.products > 5e8) or self.calls > 10_000

    def shows(self, rule: type[Rule]) -> bool:
        return any(site.rule is rule for site in self.sites)


class _Origin(NamedTuple):
    """Of a tensor that depends on the images: the sites on its way, and how often it has passed each weight."""

    sites: frozenset[Site]
    passed: dict[int, int]


class _Tracing(TorchFunctionMode):
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.trace, self.origins = Trace(), ByTensor[_Origin]()
        self.origins[images] = _Origin(frozenset(), {})
        self.met: dict[Site, bool] = {}  # whether each counts wherever its result goes
        self.uses: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each weight: when, and in which turn
        self.turning: dict[int, Site] = {}
        self._paths, self._count = {id(module): path for path, module in model.named_modules()}, len(images)
        self._made = ByTensor[bool]()
        self._outside: _Origin | None = None
        self.trace.weights = set(map(id, (*model.parameters(), *model.buffers())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), args, kwargs or {})
        inputs, self.trace.calls = call.tensors, self.trace.calls + 1
        for each in inputs:  # what torch has not made may have come back from NumPy
            if self._outside is not None and each not in self._made and id(each) not in self.trace.weights:
                self.origins[each] = self._outside
        bases = [each._base for each in inputs if each._base is not None]  # they may have been written to since
        origins = [self.origins[each] for each in (*inputs, *bases) if each in self.origins]
        visible, custom = bool(origins) and not in_transform(), in_custom_function() or in_transform()
        found = [rule for rule in RULES if visible and call.name in rule.calls and rule.recognises(call)]
        if custom:  # it has no graph to cut, and sees to its own slopes at 0
            found = [rule for rule in found if rule not in (Cut, Finite) or call.name in EXPORTS]
        elif visible and call.is_layer and not torch.is_grad_enabled():
            found.append(Cut)
        before = generator_states(inputs[0].device)[0] if call.name in SOMETIMES_DRAWS else None
        result = call.run()
        outputs = list(tensors_in(call.input if call.in_place else result))
        if self._outside and call.name in IMPORTS and not inputs and result.numel() > 4:
            self.origins[result] = self._outside
        for each in outputs:
            self._made[each] = True
        if call.name in BACKWARD:
            self.trace.backward_passes += 1
            self._note(Iterates, call.name, True)
        elif call.name in DRAWS and outputs and (before is None or before != generator_states(inputs[0].device)[0]):
            self._note(Quiet, call.name, True)
            self.trace.draw_sizes.append(outputs[0].numel())
        # A loop's state may start as pure noise, so its turns are counted whether or not it depends on the images yet.
        if (weight := None if custom else Loop.weight_of(call)) is not None:
            turn = 1 + max((origin.passed.get(weight, 0) for origin in origins), default=0)
            self.trace.products += outputs[0].numel() * inputs[min(1, len(inputs) - 1)].shape[1:].numel() / self._count
            self.uses[weight].append((self.trace.calls, turn))
            if turn == 2 and (site := self._note(Loop, call.name)):
                self.turning[weight] = site
        if origins or weight is not None:
            self._follow(call, origins or [_Origin(frozenset(), {})], found, outputs, weight)
        return result

    def _follow(
        self, call: Call, origins: list[_Origin], found: list[type[Rule]], outputs: list[Tensor], weight: int | None
    ) -> None:
        name = "no_grad" if call.is_layer else call.name
        sites = frozenset(filter(None, (self._note(rule, name) for rule in found))).union(*(o.sites for o in origins))
        passed = origins[0].passed
        for other in (origin.passed for origin in origins[1:] if origin.passed is not passed):
            passed = passed | {key: turns for key, turns in other.items() if turns > passed.get(key, 0)}
        if weight is not None:
            passed = passed | {weight: passed.get(weight, 0) + 1}
        if call.name in EXPORTS:
            self._outside = _Origin(sites | (self._outside.sites if self._outside else sites), passed)
        for output in outputs:
            self.origins[output] = _Origin(sites, passed)
            if output._base is not None and (call.in_place or "out" in call.kwargs):
                self.origins[output._base] = self.origins[output]

    @contextmanager
    def finding_draws(self) -> Iterator[None]:
        """Steps through the model's source, and notes the first line that moves each generator outside torch on."""
        undrawn, last = {name: state() for name, state in OUTSIDE_GENERATORS.items()}, ("", 0)

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if not undrawn or frame.f_code.co_filename.startswith(_LIBRARIES):
                return None
            for name in [name for name, state in undrawn.items() if OUTSIDE_GENERATORS[name]() != state]:
                del undrawn[name]
                self._note(Quiet, name, True, last)
            running = frame.f_back if event == "return" and frame.f_back else frame
            last = running.f_code.co_filename, running.f_lineno
            return on_line

        earlier = sys.gettrace()
        sys.settrace(on_line)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _note(
        self, rule: type[Rule], name: str, counts: bool = False, place: tuple[str, int] | None = None
    ) -> Site | None:
        """The innermost line of the model's own source, and the innermost of its modules, on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        module = None
        while frame and not (module and place):
            file, owner = frame.f_code.co_filename, frame.f_locals.get("self")
            if not module and (path := self._paths.get(id(owner))) is not None:
                module = f"{path} ({type(owner).__name__})" if path else type(owner).__name__
            if not place and not file.startswith((_TORCH, _HERE)):
                place = file, frame.f_lineno
            if frame.f_code is trace.__code__:
                break
            frame = frame.f_back
        if module is None:  # not the model's call, but ours around it
            return None
        site = Site(rule, name, module, *(place or ("", 0)), in_custom_function())
        self.met[site] = self.met.get(site, False) or counts
        return site


def trace(model: nn.Module, function: Callable[[Tensor], Tensor], images: Tensor) -> Trace:
    """Runs `function`, which calls the model, with gradients enabled and an input that needs none."""
    before, shapes = generator_states(images.device), dict[str, tuple[Any, ...]]()

    def watch(path: str) -> Any:
        def keep(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            shapes[path] = tuple(getattr(each, "shape", None) for each in (*inputs[:2], output))

        return keep

    hookable = [pair for pair in model.named_modules() if pair[0] and not isinstance(pair[1], torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(watch(path)) for path, module in hookable]
    try:
        with torch.enable_grad(), uncompiled(), _Tracing(model, images) as tracing:
            logits = function(images)
    finally:
        for hook in hooks:
            hook.remove()
    found, after = tracing.trace, generator_states(images.device)
    if before[1:] != after[1:]:
        with torch.enable_grad(), uncompiled(), tracing.finding_draws():
            function(images)
    reached = tracing.origins[logits].sites if logits in tracing.origins else tracing.met
    found.sites = [site for site, counts in tracing.met.items() if counts or site in reached]
    found.random = before != after or found.shows(Quiet)
    found.shared_draws = before[1:] != after[1:] or (found.random and not found.shows(Quiet))
    inside = [path for path, seen in shapes.items() if seen == (images.shape, logits.shape)]
    found.classifier = max(inside, key=len, default=None)
    busy_until = -1
    for weight, site in tracing.turning.items():
        times, turns = zip(*tracing.uses[weight], strict=True)
        if times[0] > busy_until:  # not a later weight of a loop that is under way
            found.loops[weight] = [max(turns) - turn for turn in turns]
            found.sites += [site] * (site not in found.sites)
        busy_until = max(busy_until, times[turns.index(max(turns))])
    return found
