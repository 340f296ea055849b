"""The kinds of linear layer that models hold, and how to read one."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from thinmat._backend.private import own_parameter
from thinmat._nn.stacks import DenseStack, own_weight
from thinmat._weights.packed import PackedWeight

# A dense layer's class and its settings. It is a plain tuple, since users' pickles hold it.
Origin = tuple[type[nn.Module], dict[str, Any]]

# Calls that change no value, and those of which a linear layer may be made.
_HARMLESS = {
    "__get__",
    "size",
    "dim",
    "view",
    "reshape",
    "contiguous",
    "flatten",
    "unflatten",
    "t",
    "transpose",
}
_LINEAR = {"linear", "matmul", "__matmul__", "mm", "addmm", "add", "add_"}


def is_conv1d(kind: type) -> bool:
    return any(
        each.__name__ == "Conv1D" and each.__module__.startswith("transformers.") for each in kind.__mro__
    )


def is_transposed(module: nn.Module) -> bool:
    """Whether it stores its weight as [in, out], as transformers' Conv1D does."""
    return is_conv1d(type(module)) or vars(module).get("is_transposed") is True


def dense_weight_of(module: nn.Module) -> torch.Tensor | None:
    """The [out, in] weight of an nn.Linear or a Conv1D, or the [experts, out, in] one of a stack."""
    if not (isinstance(module, nn.Linear | DenseStack) or is_conv1d(type(module))):
        return None
    weight: Any = module.weight
    return weight.detach().mT if is_transposed(module) else weight  # type: ignore[no-any-return]


def is_linear(module: object) -> bool:
    """Dense or packed. A stack of experts is not."""
    return isinstance(module, nn.Module) and (
        isinstance(module, nn.Linear)
        or is_conv1d(type(module))
        or (isinstance(weight := own_parameter(module, "weight"), PackedWeight) and weight.dim() == 2)
    )


def stale_weight(module: nn.Module) -> str | None:
    """Why `module.weight` may not be the weight of its next call, if so."""
    if own_weight(module) is None:
        return "its weight is computed; first remove its parametrization or pruning mask"
    return None


def is_patched(module: nn.Module) -> bool:
    """Whether it was given a `forward` of its own, other than by accelerate, whose hook a swap keeps."""
    forward = vars(module).get("forward")
    if "_hf_hook" in vars(module) and hasattr(forward, "func"):
        forward = vars(module).get("_old_forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def origin_of(module: nn.Module | None) -> Origin:
    if module is None:
        return nn.Linear, {}
    if isinstance(origin := getattr(module, "origin", None), tuple):  # one of thinmat's layers
        return origin
    settings = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and key != "training" and key[0] != "_"
    }
    return type(module), settings


def dense_attributes(origin: Origin, shape: torch.Size) -> dict[str, Any]:
    """What that class's constructor would set, for an [out, in] weight. Each takes other arguments."""
    kind, settings = origin
    return settings | dict(
        zip(("nf", "nx") if is_conv1d(kind) else ("out_features", "in_features"), shape, strict=True)
    )


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name not in _HARMLESS and not (args and result is args[0] and name in ("to", "dropout")):
            self.calls[name] += 1
        return result


@contextlib.contextmanager
def calls_made() -> Iterator[Counter[str]]:
    """Counts by name the functions of PyTorch that are called, but for those that change no value."""
    with _Recorder() as recorder:  # type: ignore[no-untyped-call]
        yield recorder.calls


def computes_linear(module: nn.Module) -> bool:
    """Whether a subclass's `forward` is x W^T + b and nothing else. It is tried on a tiny copy."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return True
    state = [*module.parameters(), *module.buffers()]
    has_bias = getattr(module, "bias", None) is not None
    if len(inspect.signature(forward).parameters) != 2 or len(state) != 1 + has_bias:
        return False
    # Whole numbers, so that every sum is exact.
    numbers = torch.arange(39, dtype=torch.float32, device="cpu").square() % 11 - 5
    x, weight, bias = numbers[:24].view(2, 3, 4), numbers[24:36].view(3, 4), numbers[36:]
    probe = object.__new__(type(module))
    nn.Module.__init__(probe)
    vars(probe).update(dense_attributes(origin_of(module), weight.shape))
    vars(probe).update(
        weight=weight.t() if is_transposed(module) else weight, bias=bias if has_bias else None
    )
    for training in (False, True):
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), calls_made() as calls:
                y = forward(probe.train(training), x)
            if set(calls) - _LINEAR or not torch.equal(y, x @ weight.t() + bias * has_bias):
                return False
        except Exception:  # it is the model's own code, and it wanted something else than a linear layer does
            return False
    return True
