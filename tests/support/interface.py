"""Describes the installed ktiree's public interface. Run it on a release to write `released_interface.json`."""

import importlib
import inspect
import json
import typing

import typer

import ktiree
from ktiree.cli.main import app

MODULES = ["ktiree", "ktiree.ops"]
MODULES += [f"ktiree.integrations.{name}" for name in ("distributed", "kt_kernel", "torch", "transformers")]
MADE_BY_KTIREE = {"Model", "Sequence", "Weight"}  # Their constructors are not for users.
SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__exit__"}


def describe():
    """By name: a function's parameters, each as its name and "kind" or "kind=default", or else None."""
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    objects = {name: _imported(name) for name in names}
    objects["Sequence"] = typing.get_type_hints(ktiree.KVCache.sequence)["return"]
    found = {}
    for name, value in objects.items():
        found[name] = _parameters(value)
        for member in _members(value):
            found[f"{name}.{member}"] = _parameters(getattr(value, member))
    (settings,) = typing.get_args(ktiree.Model.generate.__annotations__["settings"])
    found |= {f"the setting {name}": None for name in settings.__annotations__}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"ktiree {name}"] = {
            flag: ("KEYWORD_ONLY" if flag.startswith("-") else "POSITIONAL_ONLY")
            + ("" if parameter.required else f"={parameter.default!r}")
            for parameter in command.params
            for flag in parameter.opts
        }
    return found


def _imported(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _members(value):
    if not inspect.isclass(value):
        return []
    own = {name for base in value.__mro__ if base.__module__.startswith("ktiree") for name in vars(base)}
    special = SPECIAL_METHODS - ({"__init__"} if value.__name__ in MADE_BY_KTIREE else set())
    return sorted(name for name in own if name in special or not name.startswith("_"))


def _parameters(value):
    if not inspect.isroutine(value):
        return None
    return {
        name: each.kind.name + ("" if each.default is each.empty else f"={each.default!r}")
        for name, each in inspect.signature(value).parameters.items()
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items()) + "\n}")
