"""A function's annotations as a `torch.library` schema, which knows only flat arguments.

A NamedTuple is spread into its fields. A value that is a number or a tensor takes two arguments.
"""

import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
}
_NUMBER_OR_TENSOR: dict[Any, type] = {float | Tensor: float, int | Tensor: int}


class Argument(NamedTuple):
    name: str
    type: Any
    fields: tuple["Argument", ...]  # of a NamedTuple
    number: type | None  # int or float, for a value that may also be a tensor


def arguments_of(annotated: Any, prefix: str = "") -> tuple[Argument, ...]:
    found = []
    for name, kind in annotated.__annotations__.items():
        if name != "return":
            fields = arguments_of(kind, f"{prefix}{name}_") if hasattr(kind, "_fields") else ()
            found.append(Argument(prefix + name, kind, fields, _NUMBER_OR_TENSOR.get(kind)))
    return tuple(found)


def _declare(arguments: tuple[Argument, ...], mutates: Collection[str]) -> Iterator[str]:
    for name, kind, fields, number in arguments:
        if fields:
            yield from _declare(fields, mutates)
        elif number:
            yield from (f"Tensor? {name}_each", f"{_TYPES[number]} {name}")
        else:
            tensor = f"Tensor({name}!)" if name in mutates else "Tensor"
            yield f"{_TYPES[kind].replace('Tensor', tensor)} {name}"


def text(
    function: Callable[..., Any], arguments: tuple[Argument, ...], mutates: Collection[str]
) -> str:
    """With `str backend` last. `mutates` names a NamedTuple's field as "argument_field"."""
    inputs = ", ".join([*_declare(arguments, mutates), "str backend"])
    result = function.__annotations__["return"]
    outputs = _TYPES.get(result) or f"({', '.join(_TYPES[x] for x in typing.get_args(result))})"
    return f"{function.__name__}({inputs}) -> {outputs}"


def flatten(arguments: tuple[Argument, ...], values: tuple[Any, ...]) -> list[Any]:
    flat: list[Any] = []
    for argument, value in zip(arguments, values, strict=True):
        if argument.fields:
            flat += flatten(argument.fields, value)
        elif argument.number is None:
            flat.append(value)
        else:
            flat += [value, 0] if isinstance(value, Tensor) else [None, value]
    return flat


def unflatten(arguments: tuple[Argument, ...], flat: Iterator[Any]) -> list[Any]:
    values = []
    for argument in arguments:
        if argument.fields:
            values.append(argument.type(*unflatten(argument.fields, flat)))
        elif argument.number is None:
            values.append(next(flat))
        else:
            tensor = next(flat)
            number = next(flat)
            values.append(number if tensor is None else tensor)
    return values
