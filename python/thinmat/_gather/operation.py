"""The one PyTorch operation behind every product: it checks, then runs a kernel or the dense product."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from thinmat import _native
from thinmat._activations import activation_code
from thinmat._gather.dense import dense_product
from thinmat._runtime import (
    DTYPE_CODES,
    FLOAT_DTYPES,
    View,
    aligned,
    check_float_tensor,
    context_of,
    is_plain_call,
    library,
    note_kernel,
    run,
)

INDEX_CODES = {torch.int32: 5, torch.int64: 6}  # of thin_dtype

# With more tokens the weights' bytes no longer set the time, and the masks' union is nearly everything.
MOST_THRESHOLD_TOKENS = 16
MOST_GATHER_TOKENS = 64

# What each product calls the tensors that follow x, with None for those it lacks. Capitals must be given.
_SELECTION = "IDX", "count"
_MLP_WEIGHTS, _MLP_BIASES = ("gate", "UP", "DOWN_T"), ("gate_bias", "up_bias", "down_bias")
_NAMES: dict[str, tuple[str | None, ...]] = {
    "gather_gemv": (None, "WEIGHT", None, *_SELECTION, None, "bias", None),
    "gather_transposed_gemv": (None, None, "WEIGHT", *_SELECTION, None, None, "bias"),
    "gather_mlp": (*_MLP_WEIGHTS, *_SELECTION, *_MLP_BIASES),
    "threshold_linear": (None, None, "WEIGHT", None, None, None, None, "bias"),
    "threshold_mlp": (*_MLP_WEIGHTS, None, None, *_MLP_BIASES),
}
_GATE, _UP, _DOWN, _IDX, _COUNT = range(5)


def product(name: str, x: Tensor, *arguments: Any) -> Tensor:
    """Takes the tensors that _NAMES lists, then the threshold, the activation and the kernel."""
    plain = is_plain_call(x, *arguments[:-3])
    if not plain or x is None:
        _check_classes(name, x, arguments)
    operation = _compute if plain else torch.ops.thinmat.gather.default
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and x.dtype in FLOAT_DTYPES:
        _check_classes(name, x, arguments)
        dtype = arguments[
            _UP if name == "gather_gemv" else _DOWN
        ].dtype  # casting weights would read them all
        with torch.autocast(device_type, enabled=False):
            y = product(name, x.to(dtype), *arguments)
        return y.to(torch.get_autocast_dtype(device_type))
    y = operation(name, x, *arguments)
    return y


def _check_classes(name: str, x: Tensor, arguments: tuple[Any, ...]) -> None:
    check_float_tensor(x, "x")
    for label, tensor in zip(_NAMES[name], arguments, strict=False):
        if label and not isinstance(tensor, Tensor) and (tensor is not None or label.isupper()):
            raise TypeError(f"{label.lower()} is a {type(tensor).__name__}; expected a tensor")


def _check_types(name: str, x: Tensor, arguments: tuple[Any, ...]) -> None:
    _check_classes(name, x, arguments)
    for place, (label, tensor) in enumerate(zip(_NAMES[name], arguments, strict=False)):
        if label is None or tensor is None:
            continue
        if place in (_IDX, _COUNT):
            if tensor.dtype not in INDEX_CODES:
                raise TypeError(f"{label.lower()} is {tensor.dtype}; expected int32 or int64")
        elif tensor.dtype != x.dtype:
            raise TypeError(f"x is {x.dtype}, and {label.lower()} is {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device}, and {label.lower()} is on {tensor.device}")


def _output_columns(name: str, x: Tensor, arguments: tuple[Any, ...]) -> Any:
    """The library checks the shapes. Until then a tensor of the wrong rank gives zero."""
    if not x.dim():
        raise ValueError("x is []; expected at least one dimension")
    if name == "gather_gemv":
        return arguments[_IDX].numel()
    if arguments[_UP] is not None:
        return x.shape[-1]
    shape = arguments[_DOWN].shape
    return shape[name != "threshold_linear"] if len(shape) == 2 else 0


def _allocate(name: str, x: Tensor, *arguments: Any) -> Tensor:
    _check_types(name, x, arguments)
    return x.new_empty(*x.shape[:-1], _output_columns(name, x, arguments))


def _views(x: Tensor, tensors: tuple[Tensor | None, ...]) -> list[View | None]:
    """Raises KeyError for a wrong type or device."""
    device, floats = x.device, {x.dtype: DTYPE_CODES[x.dtype]}
    views: list[View | None] = [None] * len(tensors)
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            if tensor.device != device:
                raise KeyError(device)
            code = (INDEX_CODES if _IDX <= place <= _COUNT else floats)[tensor.dtype]
            views[place] = tensor.data_ptr(), code, tensor.shape, tensor.stride()
    return views


def _prefers_dense(name: str, tokens: int, weight: Tensor) -> bool:
    if name == "threshold_linear" and weight.dim() == 2 and weight.stride(0) != 1 and min(weight.shape) > 1:
        warnings.warn(
            "threshold_linear cannot skip the columns of a row-major weight, so it runs densely; "
            "store the weight as weight.t().contiguous().t()",
            stacklevel=6,
        )
        return True
    most = MOST_THRESHOLD_TOKENS if name[0] == "t" else MOST_GATHER_TOKENS
    return tokens > most and weight.numel() > 0


def _compute(name: str, x: Tensor, *arguments: Any) -> Tensor:
    try:
        return _run(name, x, *arguments)
    except (KeyError, AttributeError, ValueError) as error:
        failure = error
    _check_types(name, x, arguments)  # which has the better words, and is too slow for calls that succeed
    given = (x, *arguments)
    usable = [aligned(each) if isinstance(each, Tensor) else each for each in given]
    if all(map(operator.is_, usable, given)):
        raise failure
    return _run(name, *usable)


def _run(name: str, x: Tensor, *arguments: Any) -> Tensor:
    tensors, (threshold, activation, kernel) = arguments[:-3], arguments[-3:]
    views, columns = _views(x, tensors), _output_columns(name, x, arguments)
    if (count := tensors[_COUNT]) is not None and not count.dim():
        views[_COUNT] = count.data_ptr(), INDEX_CODES[count.dtype], (1,), (1,)
    shape, code = x.shape, DTYPE_CODES[x.dtype]
    leading, inputs = shape[:-1], shape[-1]
    tokens = leading.numel()
    weight = tensors[_UP if name == "gather_gemv" else _DOWN]
    dense = kernel is None and weight is not None and _prefers_dense(name, tokens, weight)
    function, rest = getattr(_native, name), (*views, threshold, activation_code(activation))
    if dense:  # a call with no tokens makes the library check everything else
        empty = (0, code, (0, inputs), (inputs, 1)), (0, code, (0, columns), (columns, 1))
        function(context_of(x.device), 0, None, 0, 0, *empty, *rest)
        note_kernel("dense")
        return dense_product(name, x, *arguments[:-1]).contiguous()
    if not x.is_contiguous() or x.data_ptr() % 16:  # far cheaper than the kernel that takes any strides
        x = x.clone(memory_format=torch.contiguous_format)
    y = x.new_empty(*leading, columns)
    x_view = x.data_ptr(), code, (tokens, inputs), (inputs, 1)
    run(
        function,
        x.device,
        x_view,
        (y.data_ptr(), code, (tokens, columns), (columns, 1)),
        *rest,
        kernel=kernel,
    )
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.product, *tensors, ctx.threshold, ctx.activation, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates the dense form. A mask counts as a constant."""
    tensors = dict(enumerate(ctx.saved_tensors))
    wanted = {place: tensor for place, tensor in tensors.items() if ctx.needs_input_grad[1 + place]}

    def forward(given: dict[int, Tensor]) -> Tensor:
        operands: list[Any] = [*(tensors | given).values(), ctx.threshold, ctx.activation]
        return dense_product(ctx.product, *operands)

    note_kernel("dense")
    with torch.autocast(grad.device.type, enabled=False):
        (grads,) = torch.func.vjp(forward, wanted)[1](grad)
    return None, *(grads.get(place) for place in tensors), None, None, None


library.define(
    "gather(str name, Tensor x, Tensor? gate, Tensor? up, Tensor? down, Tensor? idx, Tensor? count,"
    " Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, float threshold, str? activation, str? kernel)"
    " -> Tensor"
)
library.impl("gather", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("thinmat::gather", _allocate, lib=library)
torch.library.register_autograd("thinmat::gather", _backward, setup_context=_remember, lib=library)
