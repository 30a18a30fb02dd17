"""Reads what `torch.save` wrote before it used zip files. torch's safe loader refuses those, and many published
robust models are that old.

Such a file is three pickles of header, one of the object, one of its storages' keys, and then each storage's bytes.
"""

import copy
import pickle
import struct
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_KINDS = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16}
_KINDS |= {"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8}
_TYPES = {f"{name}Storage": dtype for name, dtype in (_KINDS | {"Bool": torch.bool}).items()}


class _Unpickler(pickle.Unpickler):
    """Calls nothing that a file names. A tensor stays a description until `copy.deepcopy` builds it."""

    def __init__(self, file: BinaryIO, types: dict[str, torch.dtype], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._types = types

        class Described:
            def __init__(self, key: str, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> None:
                self.key, self.layout = key, (size, stride, offset)

            def __deepcopy__(self, _: Any) -> Tensor:
                return storages[self.key].as_strided(*self.layout)  # which checks the bounds

        self._builders = {"_rebuild_tensor": Described, "_rebuild_tensor_v2": Described}
        self._builders |= {"_rebuild_parameter": lambda tensor, *_: tensor}  # type: ignore[dict-item]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _TYPES:
            return name
        if module == "torch._utils" and name in self._builders:
            return self._builders[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")

    def persistent_load(self, description: Any) -> str:
        _, kind, key, _, _, view = description
        if view is not None:
            raise pickle.UnpicklingError("it holds a view of a storage")
        self._types[key] = _TYPES[kind]
        return key


def load(path: Path) -> Any:
    """Plain data and tensors, on the CPU."""
    types, storages = dict[str, torch.dtype](), dict[str, Tensor]()
    with path.open("rb") as file:
        if _Unpickler(file, types, storages).load() != _MAGIC:
            raise pickle.UnpicklingError("it does not start like a PyTorch file")
        _, _, saved, keys = (_Unpickler(file, types, storages).load() for _ in range(4))
        for key in keys:
            size = struct.unpack("<Q", file.read(8))[0] * types[key].itemsize
            if size > path.stat().st_size - file.tell():
                raise EOFError(f"{path} is truncated")
            raw = torch.empty(size, dtype=torch.uint8, device="cpu")
            file.readinto(raw.numpy().data)
            storages[key] = raw.view(types[key]) if size else raw.to(types[key])
    return copy.deepcopy(saved)
