"""Rewrites api.md, beside this file, from the docstrings of the public names: `python docs/reference.py`."""

import inspect
import pkgutil
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import Docstring, DocstringStyle, parse

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

This page lists the public names, with their arguments. In a command, an argument of a class is a flag in that
class's group: `ImageFolder(size=32)` is `--data.size 32`. A name that starts with a dot is an attribute or a method.
`help(name)` in Python also gives the types.

The page is made from the docstrings, by `python docs/reference.py`."""

# Each module, and what it offers beyond its `__all__`.
MODULES = {
    "neurobust": "",
    "neurobust.evaluation": "",
    "neurobust.report": "",
    "neurobust.attacks": "adversary.Adversary losses.margin losses.untargeted",
    "neurobust.threats": "",
    "neurobust.stock": "",
    "neurobust.data": "augmentation.Augmentation",
    "neurobust.callbacks": "",
    "neurobust.networks": "CNN FCnet ResNet",
    "neurobust.storage": "",
    "neurobust.notices": "quiet_lightning",
    "opl": "dynamics.trace pictures.save fast.memory.release",
    "pcdefense": "",
}
# The methods and properties that a user calls or overrides.
MEMBERS = {
    "Report": "clean_accuracy robust_accuracy findings warnings notes per_image gradient_agreement target_success "
    "median_least_change accuracy_by_budget corruptions save load",
    "Comparison": "conclusion find save",
    "Method": "score default_precision training_flops provenance weights_in_use start_from import_weights config_for",
    "Attack": "perturb",
    "Target": "logits gradient",
    "Threat": "project steepest",
    "Norm": "size project steepest sample",
    "ImageData": "match_classes match_model pool",
    "AKOrN": "from_reference",
    "PCnetPurifier": "purify",
    "Study": "run",
}
_NOT_BUILT_BY_USERS = ("Report", "StudyReport", "Target", "Threat")
_INTERNAL = ("per_image", "aimed_at")


def public_names() -> Iterator[tuple[str, str, Any]]:
    """Each object once, with the first module that offers it and its name there."""
    seen = []
    for module, further in MODULES.items():
        offered = [name for name in getattr(pkgutil.resolve_name(module), "__all__", ()) if name not in _INTERNAL]
        # Functions and base classes come first, so that the others can refer to their arguments.
        objects = {name: pkgutil.resolve_name(f"{module}.{name}") for name in offered}
        for name in [*sorted(offered, key=lambda name: len(_ours(objects[name]))), *further.split()]:
            if (found := pkgutil.resolve_name(f"{module}.{name}")) not in seen:
                seen.append(found)
                yield module, name, found


def _ours(found: Any) -> list[type]:
    """A class and its bases, without those of other libraries."""
    return [base for base in getattr(found, "__mro__", ()) if base.__module__.partition(".")[0] in MODULES]


def _parameters(found: Any) -> list[inspect.Parameter]:
    """Without those of other libraries' constructors, which change with their versions."""
    if isinstance(found, type) and not any("__init__" in vars(base) for base in _ours(found)):
        return []
    return [each for name, each in inspect.signature(found).parameters.items() if name != "self"]


def _signature(name: str, found: Any) -> str:
    """Without types, and with `...` for a default that is long or is made anew for each object."""
    bare = [
        each.replace(annotation=each.empty, default=... if len(repr(each.default)) > 40 else each.default)
        for each in _parameters(found)
    ]
    return f"`{name}{inspect.Signature(bare)}`".replace("Ellipsis", "...").replace("<factory>", "...")


def _docstring(found: Any) -> Docstring:
    return parse(inspect.cleandoc(found.__doc__ or ""), DocstringStyle.GOOGLE)


def _section(found: Any, kind: str) -> dict[str, str]:
    """The descriptions under `Args`, of the kind `param`, or under `Attributes`, of the kind `attribute`."""
    items = (each for each in _docstring(found).params if each.args[0] == kind)
    return {each.arg_name: " ".join((each.description or "").split()) for each in items}


def _arguments(title: str, found: Any, homes: dict[tuple[str, str], str]) -> Iterator[str]:
    """An argument is described once. `homes` holds the entry that did so, and later entries link to it."""
    described = ChainMap(*(_section(each, "param") for each in _ours(found) or [found]))
    elsewhere = defaultdict(list)
    for name in (each.name for each in _parameters(found) if each.name in described):
        if (home := homes.setdefault((name, described[name]), title)) == title:
            yield f"- `{name}`: {described[name]}"
        else:
            elsewhere[home].append(f"`{name}`")
    for home, names in elsewhere.items():
        yield f"- {', '.join(names)}: As in [{home}](#{home.lower()})."


def _members(title: str, found: Any) -> Iterator[str]:
    for name in MEMBERS.get(title, "").split():
        value = getattr(found, name)
        shown = _signature(f".{name}", value) if callable(value) else f"`.{name}`"
        yield f"- {shown}: {_docstring(value).short_description}"
    for name, description in _section(found, "attribute").items():
        yield f"- `.{name}`: {description}"


def _entry(module: str, name: str, found: Any, homes: dict[tuple[str, str], str]) -> list[str | None]:
    doc, title = _docstring(found), name.rpartition(".")[2]
    built = _parameters(found) and title not in _NOT_BUILT_BY_USERS
    return [
        f"### {title}",
        _signature(f"{module}.{name}", found) if built else f"`{module}.{name}`",
        doc.short_description,
        doc.long_description,
        "\n".join([*_arguments(title, found, homes), *_members(title, found)]),
    ]


def page() -> str:
    parts, modules, homes = [], [], {}
    for module, name, found in public_names():
        if module not in modules:
            modules.append(module)
            parts.append(f"## {module}")
        parts += filter(None, _entry(module, name, found, homes))
    contents = ", ".join(f"[{module}](#{module.replace('.', '')})" for module in modules)
    return "\n\n".join([OPENING, contents, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
