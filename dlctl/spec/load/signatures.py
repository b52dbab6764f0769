"""This module checks a factory's arguments against its signature, without running any code."""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Container, Iterable
from inspect import Parameter
from pathlib import Path

from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.spec.run.factory import Factory, Function

_NUMBERS = ("int", "float", "int | None", "float | None", "Optional[int]", "Optional[float]")


def supplied_by_dlctl(key: KeyPath) -> tuple[int, tuple[str, ...]]:
    """Return how many positional arguments dlctl gives a factory, and the keywords it offers."""
    if key == ("scheduler",):
        return 1, ("total_steps", "num_training_steps")
    if key in (("data", "train"), ("data", "eval")):
        return 0, ("rank", "world_size")
    return int(key == ("optimizer",)), ()


def check_signature(
    signature: inspect.Signature,
    factory: Factory,
    key: KeyPath,
    leading: int,
    offered: Iterable[str],
) -> None:
    """Raise a SettingError if the factory's `args` name an unknown argument, or lack one."""
    parameters = signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in factory.args:
        if name not in parameters and not takes_any:
            known = list(parameters)[leading:]
            hint = did_you_mean(name, known) or f"it takes {', '.join(known) or 'no arguments'}"
            raise SettingError((*key, "args", name), f"{factory.factory} takes no {name}", hint)
    arguments = {name: None for name in offered if name in parameters} | factory.args
    try:
        signature.bind(*[None] * leading, **arguments)
    except TypeError as error:
        hint = f"give it as {{factory: {factory.factory}, args: {{...}}}}"
        raise SettingError(key, f"cannot call {factory.factory}: {error}", hint) from None


def check_in_source(key: KeyPath, factory: Factory, project: Path) -> bool:
    """Check a factory by its file's text. Returns False if only importing it would tell."""
    tree = _parsed(project / factory.source) if factory.is_file else None
    definition = _sole_definition(tree.body, factory.attribute) if tree else None
    if tree is None or definition is None:
        return False
    is_class = isinstance(definition, ast.ClassDef)
    if isinstance(factory, Function) and factory.bare and not is_class:
        return True  # it is used as it is, and not called with `args`
    if isinstance(definition, ast.ClassDef):
        definition = _initializer(definition)
    if not isinstance(definition, ast.FunctionDef):
        return False
    signature = inspect.Signature(_parameters(definition.args)[is_class:])
    check_signature(signature, factory, key, *supplied_by_dlctl(key))
    # The factory may accept a word such as "auto" for a number, if its file has that string.
    words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    check_numbers(signature, factory, key, words)
    return True


def check_numbers(
    signature: inspect.Signature, factory: Factory, key: KeyPath, known: Container[object] = ()
) -> None:
    """Raise a SettingError for a word that is not `known`, where a number is declared."""
    for name, value in factory.args.items():
        declared = signature.parameters[name].annotation if name in signature.parameters else None
        declared = declared.__name__ if declared in (int, float) else declared
        is_word = isinstance(value, str) and not any(map(str.isdigit, value))
        if declared in _NUMBERS and is_word and value not in known:
            problem = f"{factory.factory} takes a number, and not {value!r}"
            hint = f"give a number, as {name} is declared as {declared}"
            raise SettingError((*key, "args", name), problem, hint)


def _initializer(node: ast.ClassDef) -> ast.FunctionDef | ast.ClassDef | None:
    """Return the `__init__` that decides a class's arguments, if the file shows it."""
    if node.keywords:  # a metaclass
        return None
    defines_init = any(_may_bind(each, "__init__") for each in ast.walk(node))
    if not defines_init and {ast.unparse(base) for base in node.bases} <= {"dlctl.Hook"}:
        return _sole_definition(ast.parse("def __init__(self): ...").body, "__init__")
    return _sole_definition(node.body, "__init__")


def _parsed(path: Path) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError):
        return None


def _sole_definition(body: list[ast.stmt], name: str) -> ast.FunctionDef | ast.ClassDef | None:
    """Return the undecorated function or class of this name, if nothing else may bind the name."""
    bindings = [node for each in body for node in ast.walk(each) if _may_bind(node, name)]
    if len(bindings) != 1 or bindings[0] not in body:
        return None
    [node] = bindings
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
        return None if node.decorator_list else node
    return None


def _may_bind(node: ast.AST, name: str) -> bool:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name == name or (name == "__init__" and node.name == "__new__")
        case ast.alias():
            return (node.asname or node.name) in (name, "*")
        case ast.Name():
            return node.id == "globals" or (node.id == name and isinstance(node.ctx, ast.Store))
    return False


def _parameters(arguments: ast.arguments) -> list[Parameter]:
    def parameter(node: ast.arg, kind: inspect._ParameterKind, has_default: bool) -> Parameter:
        annotation = ast.unparse(node.annotation) if node.annotation else Parameter.empty
        default = None if has_default else Parameter.empty
        return Parameter(node.arg, kind, default=default, annotation=annotation)

    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    found = []
    for place, node in enumerate(positional):
        by_name = place >= len(arguments.posonlyargs)
        kind = Parameter.POSITIONAL_OR_KEYWORD if by_name else Parameter.POSITIONAL_ONLY
        found.append(parameter(node, kind, place >= required))
    if arguments.vararg:
        found.append(parameter(arguments.vararg, Parameter.VAR_POSITIONAL, False))
    for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(parameter(node, Parameter.KEYWORD_ONLY, default is not None))
    if arguments.kwarg:
        found.append(parameter(arguments.kwarg, Parameter.VAR_KEYWORD, False))
    return found
