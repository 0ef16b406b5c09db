"""Finds the code behind whatever a user decorates."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from os.path import abspath
from types import CodeType, FunctionType, MethodType, ModuleType

from syncprof.errors import SyncprofError
from syncprof.model.ownership import RUNTIME, USER, owner_of

# Where decorators, descriptors and Ray keep what they wrap.
_WRAPPED = (
    "__wrapped__",
    "_torchdynamo_orig_callable",
    "_orig_mod",
    "_function",
    "__ray_actor_class__",
)


def absolute(file: str) -> str:
    """Python makes the names of modules' files absolute, so only generated code depends on the current folder."""
    try:
        return file if file.startswith("<") else abspath(file)
    except FileNotFoundError:  # the current folder is gone
        return file


@functools.lru_cache(4096)
def owner_of_file(file: str) -> int:
    # It may be a source checkout.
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
    return [attributes[name] for name in _WRAPPED if attributes.get(name) is not None][
        :1
    ]


def hidden_by(function: FunctionType) -> list[FunctionType]:
    """What a decorator without functools.wraps holds in its closure."""
    if "<locals>" not in function.__qualname__ or not function.__code__.co_flags & 0x0C:
        # *args, **kwargs.
        return []
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # not bound yet
            continue
    return [value for value in cells if isinstance(value, FunctionType)]


def _find(target: object, seen: set[int]) -> list[FunctionType]:
    if id(target) in seen:
        return []
    seen.add(id(target))
    if _is_module(target):
        classes = dict.fromkeys(type(module) for module in target.modules())  # type: ignore[attr-defined]
        found = [
            function
            for owner in classes
            for function in _find_in_class(owner, seen, False)
        ]
        return found or _find(getattr(type(target), "forward", None), set())
    if isinstance(target, type):
        return _find_in_class(target, seen, True)
    if isinstance(target, ModuleType):
        own = [
            v
            for v in vars(target).values()
            if getattr(v, "__module__", None) == target.__name__
        ]
        return [
            function
            for value in own
            if callable(value)
            for function in _find(value, seen)
        ]
    inner = [
        function for wrapped in _wrapped_by(target) for function in _find(wrapped, seen)
    ]
    if isinstance(target, FunctionType) and not inner:
        hidden = [
            function for value in hidden_by(target) for function in _find(value, seen)
        ]
        hidden = [
            function
            for function in hidden
            if is_users_file(function.__code__.co_filename)
        ]
        return (
            hidden + [target]
            if is_users_file(target.__code__.co_filename)
            else hidden or [target]
        )
    call = vars(type(target)).get("__call__")
    return inner or (_find(call, seen) if isinstance(call, FunctionType) else [])


def _find_in_class(owner: type, seen: set[int], was_named: bool) -> list[FunctionType]:
    """Its methods, with those that it inherits from the user's own classes."""
    found = []
    for base in owner.__mro__:
        for function in (
            function for member in _members(base) for function in _find(member, seen)
        ):
            file = function.__code__.co_filename
            if is_users_file(file) or (
                was_named and base is owner and not file.startswith("<")
            ):
                found.append(function)
            elif was_named and base is owner and function.__code__.co_name[:2] != "__":
                # Typed at a prompt, as opposed to made by dataclasses.
                found.append(function)
    return found


def functions_of(target: object) -> list[FunctionType]:
    if (
        not callable(target)
        and not isinstance(target, ModuleType)
        and not _wrapped_by(target)
    ):
        raise SyncprofError(
            f"syncprof takes a function, class or module, not {type(target).__name__}; options go by keyword"
        )
    return _find(target, set())


def nested_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))
