"""This module decides whether a factory failed because of an argument or of this machine."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from dlctl.errors import DlctlError, KeyPath, SettingError
from dlctl.memory.trace.user_errors import USER_FAILURES, describe_error
from dlctl.spec.run.factory import Factory

# Errors and values like these may concern something that only the hosts have.
_ABOUT_THE_MACHINE = re.compile(
    r"cuda|gpu|device|install|availab|not found|not exist|no such|version|environ|memory", re.I
)
_LIKE_A_PATH = re.compile(r"[/\\~$]|\.[a-z]", re.I)
_PLAIN_NUMBERS = (1, 16)


def try_factory(key: KeyPath, factory: Factory, call: Callable[[Factory], object]) -> None:
    """Call the factory, and raise a SettingError if one of its arguments is shown to be wrong.

    An argument is wrong if the error mentions it, and the call works once the argument is left out
    or replaced by a plain number. Any other failure is ignored, as it may not happen on the hosts.
    """
    error = _failure_of(call, factory)
    if error is None or _may_depend_on_machine(error):
        return
    for name, value in factory.args.items():
        if not _mentions(error, name, value) or _LIKE_A_PATH.search(_as_text(value)):
            continue
        for args in _alternatives(factory.args, name):
            if _failure_of(call, factory.model_copy(update={"args": args})) is None:
                hint = "give a number" if name in args else "give another value, or leave it out"
                problem = f"{factory.factory} does not accept {value!r}"
                raise SettingError((*key, "args", name), problem, _describe(error), hint)
    _raise_if_unknown_keyword(key, factory, error)
    # Several arguments may be strings in place of numbers, so leaving out one is not enough.
    words = [name for name, value in factory.args.items() if isinstance(value, str)]
    if isinstance(error, TypeError) and words[1:]:
        fewer = next(_alternatives(factory.args, words[-1]))
        try_factory(key, factory.model_copy(update={"args": fewer}), call)


def _raise_if_unknown_keyword(key: KeyPath, factory: Factory, error: BaseException) -> None:
    """Raise if the factory passed its `**kwargs` on to a function that refused one by name."""
    unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    if isinstance(error, TypeError) and unknown and unknown[1] in factory.args:
        problem = f"{factory.factory} takes no {unknown[1]}"
        raise SettingError((*key, "args", unknown[1]), problem, _describe(error))


def _failure_of(call: Callable[[Factory], object], factory: Factory) -> BaseException | None:
    try:
        call(factory)
    except USER_FAILURES as error:
        return error
    return None


def _may_depend_on_machine(error: BaseException) -> bool:
    kinds = (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError)
    if not isinstance(error, kinds) or isinstance(error, DlctlError):
        return True
    if isinstance(error.__cause__ or error.__context__, OSError | ImportError):
        return True
    if traceback.extract_tb(error.__traceback__)[-1].filename in ("<frozen os>", os.__file__):
        return True  # an environment variable is not set here
    # For a wrong type, torch lists the function's signatures, and those mention devices.
    return not isinstance(error, TypeError) and bool(_ABOUT_THE_MACHINE.search(str(error)))


def _mentions(error: BaseException, name: str, value: Any) -> bool:
    if "'NoneType' object" in str(error):  # None often replaces a failed import
        return value is None
    items = value if isinstance(value, list) else []
    words = [re.escape(str(each)) for each in (name, value, *items)]
    if isinstance(error, TypeError):
        kinds = (type(each).__name__ for each in (value, *items))
        words += ["str(ing)?" if kind == "str" else kind for kind in kinds]
        if isinstance(value, str):  # Python and torch do not always name the type
            words += ["sequence", "invalid combination of arguments"]
    return bool(re.search(rf"(?<!\w)({'|'.join(words)})(?!\w)", str(error), re.I))


def _alternatives(args: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    yield {other: value for other, value in args.items() if other != name}
    yield from (args | {name: number} for number in _PLAIN_NUMBERS)


def _as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | list | dict) else ""


def _describe(error: BaseException) -> str:
    return describe_error(error, "it")
