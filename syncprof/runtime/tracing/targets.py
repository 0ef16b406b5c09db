"""Finds the code behind whatever a user decorates."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from os.path import abspath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from syncprof.errors import SyncprofError
from syncprof.model.ownership import RUNTIME, USER, owner_of

# Flags of a code object. Importing inspect for them would be slow.
CO_OPTIMIZED = 0x1  # it is a function
CO_VARIADIC = 0x4 | 0x8  # it takes *args, **kwargs
CO_RESUMABLE = 0x20 | 0x80 | 0x200  # a generator, a coroutine or an async generator

# Where decorators, descriptors and Ray keep what they wrap.
_WRAPPED = (
    "__wrapped__",
    "_torchdynamo_orig_callable",
    "_orig_mod",
    "_function",
    "__ray_actor_class__",
)


def absolute(file: str) -> str:
    """Make a file's name absolute.

    Python makes the names of modules' files absolute, so only generated code depends on
    the current folder.
    """
    try:
        return file if file.startswith("<") else abspath(file)
    except FileNotFoundError:  # the current folder is gone
        return file


@functools.lru_cache(4096)
def owner_of_file(file: str) -> int:
    # torch may be a source checkout, outside site-packages.
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if isinstance(torch_file, str) and file.startswith(
        os.path.dirname(torch_file) + os.sep
    ):
        return RUNTIME
    return owner_of(absolute(file))


def is_users_file(file: str) -> bool:
    return owner_of_file(file) == USER


def _is_module(target: object) -> bool:
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(target, getattr(nn, "Module", ()))


def _members(owner: type) -> Iterator[object]:
    for member in vars(owner).values():
        if callable(member) or isinstance(
            member, classmethod | property | functools.cached_property
        ):
            if not isinstance(member, type):
                yield member


def _wrapped_by(target: object) -> list[object]:
    if isinstance(target, MethodType | staticmethod | classmethod):
        return [target.__func__]
    if isinstance(target, property):
        return [part for part in (target.fget, target.fset, target.fdel) if part]
    if isinstance(
        target, functools.partial | functools.partialmethod | functools.cached_property
    ):
        return [target.func]
    attributes = getattr(target, "__dict__", {})
    for name in _WRAPPED:
        if attributes.get(name) is not None:
            return [attributes[name]]
    return []


def hidden_by(function: FunctionType) -> list[FunctionType]:
    """Return what a decorator without functools.wraps holds in its closure."""
    if (
        "<locals>" not in function.__qualname__
        or not function.__code__.co_flags & CO_VARIADIC
    ):
        return []
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # not bound yet
            continue
    return [value for value in cells if isinstance(value, FunctionType)]


def _is_users(function: FunctionType) -> bool:
    return is_users_file(function.__code__.co_filename)


def _find_in_all(targets: Iterable[object], seen: set[int]) -> list[FunctionType]:
    return [function for target in targets for function in _find(target, seen)]


def _find_in_model(model: Any, seen: set[int]) -> list[FunctionType]:
    found = []
    for owner in dict.fromkeys(type(module) for module in model.modules()):
        found += _find_in_class(owner, seen, was_named=False)
    return found or _find(getattr(type(model), "forward", None), set())


def _find_in_module(module: ModuleType, seen: set[int]) -> list[FunctionType]:
    own = [
        value
        for value in vars(module).values()
        if getattr(value, "__module__", None) == module.__name__
    ]
    return _find_in_all(filter(callable, own), seen)


def _find_in_function(function: FunctionType, seen: set[int]) -> list[FunctionType]:
    hidden = list(filter(_is_users, _find_in_all(hidden_by(function), seen)))
    if _is_users(function) or not hidden:
        return [*hidden, function]
    return hidden


def _is_written_by_hand(function: FunctionType) -> bool:
    """Tell a user's method from a generated one.

    Without a file, a method was typed at a prompt, unless it is a special one, as
    dataclasses makes.
    """
    code = function.__code__
    return not code.co_filename.startswith("<") or not code.co_name.startswith("__")


def _find_in_class(
    owner: type, seen: set[int], *, was_named: bool
) -> list[FunctionType]:
    """Find its methods, with those that it inherits from the user's own classes."""
    found = []
    for base in owner.__mro__:
        is_asked_for = was_named and base is owner
        for function in _find_in_all(_members(base), seen):
            if _is_users(function) or (is_asked_for and _is_written_by_hand(function)):
                found.append(function)
    return found


def _find(target: object, seen: set[int]) -> list[FunctionType]:
    if id(target) in seen:
        return []
    seen.add(id(target))
    if _is_module(target):
        return _find_in_model(target, seen)
    if isinstance(target, type):
        return _find_in_class(target, seen, was_named=True)
    if isinstance(target, ModuleType):
        return _find_in_module(target, seen)
    wrapped = _find_in_all(_wrapped_by(target), seen)
    if wrapped:
        return wrapped
    if isinstance(target, FunctionType):
        return _find_in_function(target, seen)
    call = vars(type(target)).get("__call__")
    return _find(call, seen) if isinstance(call, FunctionType) else []


def functions_of(target: object) -> list[FunctionType]:
    holds_code = (
        callable(target) or isinstance(target, ModuleType) or _wrapped_by(target)
    )
    if not holds_code:
        raise SyncprofError(
            f"syncprof takes a function, class or module, not {type(target).__name__}; options go by keyword"
        )
    return _find(target, set())


def nested_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))
