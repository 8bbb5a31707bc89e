"""Requests built from an SDK's parameter types, so that every field and every member of a union is in some sample."""

from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

WORD = "word"
_SCALARS = {str: [WORD], int: [1], float: [0.5], bool: [False, True], NoneType: [None], object: [{}]}


@cache
def samples(kind):
    """Values of the type. The first is the least, and each other one differs from it in one place."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return samples(arguments[0])
    if origin is Literal:
        return list(arguments)
    if origin in (Union, UnionType):
        return [sample for member in arguments for sample in samples(member)]
    if is_typeddict(kind):
        return _objects(get_type_hints(kind, include_extras=True))
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return [{WORD: sample} for sample in samples(arguments[1])]
    if origin is not None and (origin in (list, Iterable) or "Sequence" in origin.__name__):
        return [[sample] for sample in samples(arguments[0])]
    return _SCALARS.get(kind, [])  # the rest are files and reply objects, which an SDK turns into one of the above


def _objects(fields):
    required = {name: kind for name, kind in fields.items() if get_origin(kind) is Required}
    least = {name: samples(kind)[0] for name, kind in required.items()}
    changed = (least | {name: sample} for name, kind in fields.items() for sample in samples(kind))
    return [least, *(sample for sample in changed if sample != least)]
