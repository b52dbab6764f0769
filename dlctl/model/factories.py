"""This module imports and calls the user's code that a run file names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.protocol.paths import data_folder
from dlctl.spec.load.signatures import check_signature
from dlctl.spec.run.factory import Factory, Function


def enter_project(project: Path) -> None:
    """Set the working directory, `sys.path` and DLCTL_DATA_DIR that the user's code expects."""
    os.chdir(project)
    sys.path.insert(0, os.getcwd())
    data_folder().mkdir(parents=True, exist_ok=True)
    os.environ["DLCTL_DATA_DIR"] = str(data_folder())


def resolve(factory: Factory, key: KeyPath) -> Callable[..., Any]:
    """Import the function or class that a factory names. Errors name the setting `key`."""
    found: Any = (
        _import_file(factory.source) if factory.is_file else importlib.import_module(factory.source)
    )
    for name in factory.attribute.split("."):
        if not hasattr(found, name):
            hint = did_you_mean(name, [known for known in dir(found) if not known.startswith("_")])
            raise SettingError(key, f"{factory.source} has no {factory.attribute}", hint)
        found = getattr(found, name)
    if not callable(found):
        problem = f"{factory.factory} is a {type(found).__name__}, not a function or class"
        raise SettingError(key, problem, "name a function that returns it")
    return found


def build(factory: Factory, key: KeyPath, *leading: Any, **offered: Any) -> Any:
    """Call a factory with `leading`, its `args`, and those of `offered` that it has names for."""
    function = resolve(factory, key)
    names = parameter_names(function)
    arguments = {name: value for name, value in offered.items() if name in names} | factory.args
    check_arguments(function, factory, key, len(leading), offered)
    return function(*leading, **arguments)


def build_function(function: Function, key: KeyPath) -> Callable[..., Any]:
    """Return a bare function as it is, or else what its class or factory returns."""
    found = resolve(function, key)
    made = found if function.bare and not inspect.isclass(found) else build(function, key)
    if not callable(made):
        raise SettingError(
            key,
            f"{function.factory} returned a {type(made).__name__}, not a function",
            f"to use it as it is, write just {function.factory}",
        )
    return made


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of a function's parameters, or none if it has no signature."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def check_arguments(
    function: Callable[..., Any],
    factory: Factory,
    key: KeyPath,
    leading: int,
    offered: Iterable[str],
) -> None:
    """Raise a SettingError if the function cannot be called with the factory's `args`."""
    try:
        # A decorator may supply arguments, so the wrapped function's signature could mislead.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    check_signature(signature, factory, key, leading, offered)


def _import_file(source: str) -> ModuleType:
    """Import a file, if possible under its usual name, so that user code gets the same module."""
    path = Path(source).resolve()
    parts = Path(os.path.normpath(source)).with_suffix("").parts
    if all(part.isidentifier() for part in parts) and _is_project_module(parts[0]):
        module = importlib.import_module(".".join(parts))
        if Path(module.__file__ or "").resolve() == path:
            return module
    name = f"_project_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _is_project_module(name: str) -> bool:
    """Return whether this name imports from the project. A library may own `code` or `datasets`."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    return any(place and Path(place).parent == Path.cwd() for place in places)
