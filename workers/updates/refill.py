"""Makes a part of a model equal to a newly built one, and can take that back.

Layers and formats need no code for this: whatever their constructors make of the weights is found in their attributes.
"""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


class Refill:
    def __init__(self, spare: Iterable[Tensor] = ()) -> None:
        """What is overwritten is kept in the `spare` tensors while they last, and then on the host."""
        self._spare = [_bytes(tensor) for tensor in spare if tensor.numel()]
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._rebound: list[tuple[object, str, object]] = []

    @property
    def in_place(self) -> bool:
        """False once a matrix is packed in another way, which a CUDA graph would not notice."""
        return not self._rebound

    def fill(self, old: Any, new: Any) -> None:
        if old is new:
            return
        if isinstance(new, Tensor):
            self._keep(old)
            old.copy_(new)
        elif _is_layer(new):
            self._fill_attributes(old, new)
        else:
            for pair in zip(_members(old), _members(new), strict=True):
                self.fill(*pair)

    def undo(self) -> None:
        for owner, name, value in reversed(self._rebound):
            setattr(owner, name, value)
        for tensor, kept in reversed(self._overwritten):
            tensor.copy_(kept)

    def _fill_attributes(self, old: Any, new: Any) -> None:
        for name, value in vars(new).items():
            if _fits(held := getattr(old, name), value):
                self.fill(held, value)
            else:
                self._rebound.append((old, name, held))
                setattr(old, name, value)

    def _keep(self, tensor: Tensor) -> None:
        rest = _bytes(tensor) if tensor.is_contiguous() else tensor
        while tensor.is_contiguous() and len(rest) and self._spare:
            room = self._spare.pop()
            count = min(len(room), len(rest))
            self._overwritten.append((rest[:count], room[:count].copy_(rest[:count])))
            self._spare += [room[count:]] if count < len(room) else []
            rest = rest[count:]
        if len(rest):
            self._overwritten.append((rest, rest.to("cpu", copy=True)))


def tensors_in(root: Any) -> list[Tensor]:
    """At any depth."""
    found, unseen = {}, [root]
    while unseen:
        if id(value := unseen.pop()) not in found:
            found[id(value)] = value
            unseen += vars(value).values() if _is_layer(value) else _members(value)
    return [value for value in found.values() if isinstance(value, Tensor)]


def _fits(old: Any, new: Any) -> bool:
    """Whether `old` can be made equal to `new` and stay where it is."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(new, Tensor):
        return (old.dtype, old.shape, old.stride()) == (new.dtype, new.shape, new.stride())
    if ours := _members(old):
        return len(ours) == len(theirs := _members(new)) and all(map(_fits, ours, theirs))
    return _is_layer(new) or old == new


def _is_layer(value: Any) -> bool:
    return type(value).__module__.startswith("samedraw.") and hasattr(value, "__dict__") and not is_dataclass(value)


def _members(value: Any) -> list[Any]:
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return list(value.items() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
