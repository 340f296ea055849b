"""How compiled code reaches a layer's packed bytes without going through its weight.

Before each call, torch.compile checks whatever the code read. PyTorch 2.11 passes over a whole model at once
if that is all modules, dicts and plain tensors, but one attribute of a tensor makes it visit every layer.
That takes up to a millisecond a token. So a layer also keeps its weight's fields in dicts. Any change to the
weight either renews or empties them, and the layer then reads the weight itself.
"""

from typing import Any

import torch

from thinmat._weights.packed import PackedWeight


class Shortcut(dict[str, Any]):
    """Tools such as torch.export replace a module's plain dicts with copies, which nothing would renew."""


def _renewing(method: str) -> Any:
    def change_and_renew(self: "WatchedParameters", *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(WatchedParameters, self), method)(*args, **kwargs)
        self.renew()
        return result

    return change_and_renew


class WatchedParameters(dict[str, Any]):
    """A module's `_parameters`, which libraries such as accelerate write to directly."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.shortcut = Shortcut()
        self.renew()

    def renew(self) -> None:
        weight = self.get("weight")
        lends = isinstance(weight, PackedWeight) and not torch.compiler.is_compiling()
        self.shortcut["weight"] = weight._fields() if lends else {}  # type: ignore[union-attr]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    __setitem__ = _renewing("__setitem__")
    __delitem__ = _renewing("__delitem__")
    __ior__ = _renewing("__ior__")
    clear = _renewing("clear")
    pop = _renewing("pop")
    popitem = _renewing("popitem")
    setdefault = _renewing("setdefault")
    update = _renewing("update")
