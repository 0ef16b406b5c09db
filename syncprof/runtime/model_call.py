"""Describes a call of a model: whether it builds a graph, and the size of its input.

Only shapes are read, so nothing waits for the GPU and none of the program's code runs.
"""

from __future__ import annotations

import itertools
from collections import UserDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from syncprof.ipc import layout
from syncprof.runtime import torch_internals

# Of keyword arguments, these hold the input. A mask or a cache may come before them.
_INPUT_NAMES = "input_ids", "decoder_input_ids", "inputs_embeds", "pixel_values"
MAX_SEARCHED = 8  # values in each container
_MODULE_MASK = (1 << layout.LENGTH_SHIFT - layout.MODULE_SHIFT) - 1
MAX_LENGTH = (1 << layout.BATCH_SHIFT - layout.LENGTH_SHIFT) - 1
MAX_BATCH = (1 << layout.VALUE_BITS - layout.BATCH_SHIFT) - 1


class _Size(NamedTuple):
    batch: int = 0
    length: int = 0
    is_tokens: bool = False


def _members(value: Any) -> Iterator[Any]:
    """Yield the first values of a batch that is a dict, a list or a tuple."""
    if issubclass(type(value), UserDict):
        value = value.data
    if issubclass(type(value), dict):
        yield from filter(_is_tensor, (dict.get(value, name) for name in _INPUT_NAMES))
        yield from itertools.islice(dict.values(value), MAX_SEARCHED)
    elif type(value) in (list, tuple):
        yield from value[:MAX_SEARCHED]


def _is_tensor(value: Any) -> bool:
    """A subclass may run code of its own to give its shape."""
    return type(value) is torch_internals.torch().Tensor


def _first_tensor(arguments: Any, keywords: Any) -> Any:
    for value in itertools.chain(_members(arguments), _members(keywords)):
        if _is_tensor(value):
            return value
        member = next(filter(_is_tensor, _members(value)), None)
        if member is not None:
            return member
    return None


def _size_of(tensor: Any) -> _Size:
    torch = torch_internals.torch()
    # torch.jit.trace and torch function modes would see us read the shape.
    if tensor is None or torch._C._get_tracing_state():
        return _Size()
    with torch._C.DisableTorchFunction():
        if tensor.is_nested:
            return _Size()
        shape = tensor.shape
        holds_ids = tensor.dtype in (torch.int64, torch.int32)
    if len(shape) == 2 and holds_ids:
        return _Size(shape[0], shape[1], is_tokens=True)
    if len(shape) == 3:
        return _Size(shape[0], shape[1])
    if len(shape) > 1 or (shape and holds_ids):
        return _Size(shape[0])
    return _Size(batch=1)


def describe_call(variables: dict[str, Any]) -> int:
    """Return the value of the FORWARD mark, from the variables of Module._call_impl."""
    module = variables["self"]
    size = _size_of(_first_tensor(variables.get("args"), variables.get("kwargs")))
    value = 1
    if not torch_internals.torch().is_grad_enabled():
        value |= layout.WITHOUT_GRADIENTS
    if not getattr(module, "training", True):
        value |= layout.IN_EVAL_MODE
    if size.is_tokens:
        value |= layout.OF_TOKENS
    # The lowest bits of an address are always zero.
    value |= (id(module) >> 4 & _MODULE_MASK) << layout.MODULE_SHIFT
    value |= min(size.length, MAX_LENGTH) << layout.LENGTH_SHIFT
    value |= min(size.batch, MAX_BATCH) << layout.BATCH_SHIFT
    return value
