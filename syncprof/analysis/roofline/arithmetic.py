"""An operator's arithmetic and memory traffic, from its inputs' shapes, counted as torch.utils.flop_counter does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from typing import Any

Shape = tuple[int, ...]
_PRODUCTS = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::_scaled_mm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
    "aten::_addmm_activation": 1,
}
_ATTENTION = re.compile(
    r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?$"
)
_WRITES_ONLY = re.compile(r"aten::(fill|zero|normal|uniform|bernoulli|random)_$")
_REDUCES = re.compile(
    r"aten::(sum|mean|max|min|amax|amin|norm|linalg_vector_norm|any|all|argmax|var|std|nll_loss_forward)$"
)
_PICKS = re.compile(r"aten::(index_select|embedding|gather|index)$")
IMAGE_CHANNELS = 4  # a convolution over no more is taken for a first layer, whose input needs no gradient


def tensors(shapes: Any) -> list[Shape]:
    """An argument that is no tensor has no dimensions, and nor has a list of tensors here."""
    return [
        tuple(shape) if all(type(size) is int for size in shape) else ()
        for shape in shapes or ()
        if isinstance(shape, list | tuple)
    ]


def has_formula(name: str) -> bool:
    return (
        name in _PRODUCTS
        or name in ("aten::convolution", "aten::convolution_backward")
        or bool(_ATTENTION.match(name))
    )


def _convolution(
    image: Shape, weight: Shape, following: Sequence[Shape]
) -> tuple[int, int]:
    """Strides are not on record, so the output's shape is taken from the operator that uses it."""
    is_transposed = image[1] == weight[0] and image[1] % weight[1] != 0
    channels = weight[1] if is_transposed else weight[0]
    output = next(
        (
            s
            for s in following
            if len(s) == len(image) and s[:2] == (image[0], channels)
        ),
        (image[0], channels, *image[2:]),
    )
    return 2 * image[0] * prod(weight) * prod(
        (image if is_transposed else output)[2:]
    ), prod(image) + prod(weight) + prod(output)


def by_formula(
    name: str, shapes: list[Shape], following: Sequence[Shape]
) -> tuple[int, int]:
    """Operations, and elements read and written. `following` are the inputs of the next few operators."""
    try:
        if name in _PRODUCTS:
            left, right = shapes[_PRODUCTS[name] : _PRODUCTS[name] + 2]
            return 2 * prod(left) * right[-1], prod(left) + prod(right) + prod(
                left[:-1]
            ) * right[-1]
        if name == "aten::convolution":
            return _convolution(shapes[0], shapes[1], following)
        if name == "aten::convolution_backward":
            operations, elements = _convolution(shapes[1], shapes[2], shapes[:1])
            passes = 1 + (shapes[1][1] > IMAGE_CHANNELS)
            return passes * operations, passes * elements
        is_backward = name.endswith("backward")
        query, key, value = shapes[is_backward : is_backward + 3]
        scores = 2 * prod(query[:-1]) * key[-2]
        operations = scores * (
            3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
        )
        return operations, (1 + is_backward) * (
            2 * prod(query) + prod(key) + prod(value)
        )
    except (IndexError, ValueError, ZeroDivisionError):  # its shapes were not recorded
        return 0, 0


def elements_moved(name: str, shapes: list[Shape]) -> int:
    """For any other operator that launches work: it reads its inputs, and writes as much as the largest."""
    sizes = [prod(shape) for shape in shapes if shape]
    if not sizes:
        return 0
    if _PICKS.match(name):
        return (
            2
            * sizes[-1]
            * (shapes[0][-1] if name != "aten::gather" and shapes[0] else 1)
            if len(sizes) > 1
            else 0
        )
    if _WRITES_ONLY.match(name) or _REDUCES.match(name) or name == "aten::copy_":
        return sum(sizes)
    return sum(sizes) + max(sizes)
