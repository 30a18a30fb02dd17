"""argmax, top-k, medians, and the lookups that follow them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule, axis_of

_LOOKUPS = {"one_hot", "scatter", "embedding", "getitem", "index_select"}


@dataclass(frozen=True)
class Selection(Rule):
    """Picking by rank is a softmax, at a temperature of `softness` times the spread of what is picked from."""

    kind = "selection"
    telling: ClassVar = {"argmax", "argmin", "topk", "median", "nanmedian", "kthvalue"}
    calls: ClassVar = {*telling, "max", "min", "sort", *_LOOKUPS}
    seen = "`{call}` picks by rank, so the gradient sees only the present winner and not the change to another."
    advice = "Attack it with a softmax in place of the choice in the backward pass."
    softness: float = 0.3

    def __str__(self) -> str:
        return f"choices softened ({self.softness:.2g})"

    @classmethod
    def recognises(cls, call: Call) -> bool:
        along_an_axis = call.name in ("topk", "kthvalue", "sort") or isinstance(axis_of(call, 1, None), int)
        return call.name not in _LOOKUPS and along_an_axis and call.input.is_floating_point()

    def takes(self, call: Call, run: Rewiring) -> bool:
        if call.name in _LOOKUPS:
            return any(
                not each.is_floating_point() and each.dtype != torch.bool and (each in run.choices or run.follows(each))
                for each in call.tensors
            )
        return call.name in self.calls and self.recognises(call)

    def proxy(self, call: Call, run: Rewiring) -> Any:
        if call.name in _LOOKUPS:
            return self._lookup(call, run)
        x, result = call.input, call.run()
        dim = axis_of(call, 2 if call.name in ("topk", "kthvalue") else 1) % x.ndim
        temperature = self.softness * run.width(x, dim)
        values: Any
        values, indices = (None, result) if isinstance(result, Tensor) else result
        if call.name == "sort":  # each rank takes from the values near its own, if there are few
            if x.shape[dim] > 49:
                return result
            near = -(values.detach().unsqueeze(dim + 1) - x.detach().unsqueeze(dim)).abs() / temperature
            return (near.softmax(dim + 1) * x.unsqueeze(dim)).sum(dim + 1), indices
        if call.name == "topk":
            sign, edge = 1 if call.argument(3, "largest", True) else -1, values.detach().narrow(dim, -1, 1)
            run.choices[indices] = (sign * (x - edge) / temperature).sigmoid(), dim
            return values, indices
        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        weights = (-(x - x.detach().gather(dim, indices.view(shape))).abs() / temperature).softmax(dim)
        if call.name.endswith(("max", "min")):
            weights = ((x if call.name.endswith("max") else -x) / temperature).softmax(dim)
        run.choices[indices] = weights, dim
        return indices if values is None else ((weights.detach() * x).sum(dim).view(values.shape), indices)

    @staticmethod
    def _lookup(call: Call, run: Rewiring) -> Tensor | None:
        """A one-hot code, or a row of a table, by an index that is a choice or a rounded number."""
        name = call.name
        index = call.args[{"one_hot": 0, "embedding": 0, "getitem": 1}.get(name, 2)]
        if not isinstance(index, Tensor):
            return None
        exact = call.mapped(lambda each: each.detach().long() if each is index else each).run()
        table = call.args[1] if name == "embedding" else call.input
        dim: Any = {"one_hot": -1, "scatter": call.args[min(1, len(call.args) - 1)]}.get(name)
        if index in run.choices:
            weights, axis = run.choices[index]
        else:
            levels = torch.arange(len(table) if dim is None else exact.shape[dim], device=index.device)
            weights, axis = (-((index[..., None] - levels) ** 2) / 2).softmax(-1), -1
        if name == "scatter":
            if index not in run.choices:
                weights = weights.squeeze(dim % index.ndim).movedim(-1, dim)
            source = call.argument(3, "src", call.kwargs.get("value"))
            gain = source.detach().mean() if isinstance(source, Tensor) else source
            return exact + (gain - table.detach()) * weights.reshape(exact.shape)
        weights = weights.movedim(axis, -1)
        if name == "one_hot":
            return weights.reshape(exact.shape)
        return (weights.reshape(-1, len(table)) @ table.flatten(1) if table.ndim > 1 else weights @ table).view(
            exact.shape
        )
