"""Brings the files of earlier releases to the present form."""

import re
from typing import Any

# Format 1 named a class by the module that defined it. Each pattern's group is the package that offers the class.
_PRIVATE = re.compile(
    r"(neurobust)\.(?:classifier|method)"
    r"|(neurobust\.attacks)\.(?!adversary)\w+"
    r"|(neurobust\.callbacks)\.(?:knn|robustness)"
    r"|(neurobust\.data)\.(?:module|own|published)"
    r"|(neurobust\.data\.augmentation)\.pipeline"
    r"|(opl)\.(?:akorn|callback|classifier|pretrain)"
    r"|(pcdefense)\.[\w.]+"
)


def with_public_names(settings: Any) -> Any:
    """A copy of plain settings in which each `class_path` of neurobust's, at any depth, is the public one."""
    match settings:
        case list():
            return [with_public_names(item) for item in settings]
        case dict():
            settings = {key: with_public_names(item) for key, item in settings.items()}
            module, _, name = str(settings.get("class_path")).rpartition(".")
            if found := _PRIVATE.fullmatch(module):
                settings["class_path"] = f"{found[found.lastindex or 0]}.{name}"
    return settings
