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
MOST_THRESHOLD_TOKENS = 8
MOST_GATHER_TOKENS = 64
MOST_FP32_GPU_TOKENS = 24  # without tensor cores, the kernel reads the rows again for every eight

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

Tensors = tuple[Tensor | None, ...]


def product(
    name: str, x: Tensor, tensors: Tensors, threshold: float, activation: str | None, kernel: str | None
) -> Tensor:
    """Takes the tensors that _NAMES lists."""
    plain = is_plain_call(x, *tensors)
    if not plain or x is None:
        _check_classes(name, x, tensors)
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and x.dtype in FLOAT_DTYPES:
        _check_classes(name, x, tensors)
        dtype = _weight_of(name, tensors).dtype  # casting weights would read them all
        with torch.autocast(device_type, enabled=False):
            y = product(name, x.to(dtype), tensors, threshold, activation, kernel)
        return y.to(torch.get_autocast_dtype(device_type))
    if plain:
        return _compute(name, x, tensors, threshold, activation, kernel)
    traced: Tensor = torch.ops.thinmat.gather.default(name, x, *tensors, threshold, activation, kernel)
    return traced


def _weight_of(name: str, tensors: Tensors) -> Any:
    return tensors[_UP if name == "gather_gemv" else _DOWN]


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


def _output_columns(name: str, x_shape: torch.Size, arguments: tuple[Any, ...]) -> Any:
    """The library checks the shapes. Until then a tensor of the wrong rank gives zero."""
    if not x_shape:
        raise ValueError("x is []; expected at least one dimension")
    if name == "gather_gemv":
        return arguments[_IDX].numel()
    if arguments[_UP] is not None:
        return x_shape[-1]
    shape = arguments[_DOWN].shape
    return shape[name != "threshold_linear"] if len(shape) == 2 else 0


def _allocate(name: str, x: Tensor, *arguments: Any) -> Tensor:
    _check_types(name, x, arguments)
    return x.new_empty(*x.shape[:-1], _output_columns(name, x.shape, arguments))


def _prefers_dense(name: str, tokens: int, tensors: Tensors) -> bool:
    weight: Tensor = _weight_of(name, tensors)
    if name == "threshold_linear" and weight.dim() == 2 and weight.stride(0) != 1 and min(weight.shape) > 1:
        warnings.warn(
            "threshold_linear cannot skip the columns of a row-major weight, so it runs densely; "
            "store the weight as weight.t().contiguous().t()",
            stacklevel=6,
        )
        return True
    most = MOST_THRESHOLD_TOKENS if name[0] == "t" else MOST_GATHER_TOKENS
    if MOST_FP32_GPU_TOKENS < tokens <= most and weight.is_cuda and weight.dtype is torch.float32:
        return weight.numel() > 0
    return tokens > most and weight.numel() > 0


def _compute(
    name: str, x: Tensor, tensors: Tensors, threshold: float, activation: str | None, kernel: str | None
) -> Tensor:
    try:
        return _run(name, x, tensors, threshold, activation, kernel)
    except (KeyError, AttributeError, ValueError) as error:
        failure = error
    _check_types(name, x, tensors)  # which has the better words, and is too slow for calls that succeed
    usable = tuple(None if each is None else aligned(each) for each in tensors)
    if all(map(operator.is_, usable, tensors)):
        raise failure
    return _run(name, x, usable, threshold, activation, kernel)


def _run(
    name: str, x: Tensor, tensors: Tensors, threshold: float, activation: str | None, kernel: str | None
) -> Tensor:
    """With few neurons this function is most of a call's time. A wrong type or device raises KeyError."""
    device, dtype, shape = x.device, x.dtype, x.shape
    code = DTYPE_CODES[dtype]
    views: list[Any] = [None] * len(tensors)
    for place, tensor in enumerate(tensors):
        if tensor is None:
            continue
        own_code = code if place < _IDX or place > _COUNT else INDEX_CODES[tensor.dtype]
        if tensor.device != device or (own_code == code and tensor.dtype is not dtype):
            raise KeyError(place)
        if place == _COUNT and not tensor.dim():
            views[place] = tensor.data_ptr(), own_code, (1,), (1,)
        else:
            views[place] = tensor.data_ptr(), own_code, tensor.shape, tensor.stride()
    columns, function = _output_columns(name, shape, tensors), getattr(_native, name)
    inputs, tokens = shape[-1], shape[0] if len(shape) == 2 else shape[:-1].numel()
    views += threshold, activation_code(activation)
    if kernel is None and _prefers_dense(name, tokens, tensors):
        # A call with no tokens makes the library check everything else.
        empty = (0, code, (0, inputs), (inputs, 1)), (0, code, (0, columns), (columns, 1))
        function(context_of(device), 0, None, 0, 0, *empty, *views)
        note_kernel("dense")
        operands: list[Any] = [*tensors, threshold, activation]
        return dense_product(name, x, *operands).contiguous()
    if not x.is_contiguous() or x.data_ptr() % 16:  # far cheaper than the kernel that takes any strides
        x = x.clone(memory_format=torch.contiguous_format)
    y = torch.empty_like(x) if columns == inputs else x.new_empty(*shape[:-1], columns)
    x_view = x.data_ptr(), code, (tokens, inputs), (inputs, 1)
    y_view = y.data_ptr(), code, (tokens, columns), (columns, 1)
    run(function, device, x_view, y_view, *views, kernel=kernel)
    return y


def _dispatched(name: str, x: Tensor, *arguments: Any) -> Tensor:
    return _compute(name, x, arguments[:-3], *arguments[-3:])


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
library.impl("gather", _dispatched, "CompositeExplicitAutograd")
torch.library.register_fake("thinmat::gather", _allocate, lib=library)
torch.library.register_autograd("thinmat::gather", _backward, setup_context=_remember, lib=library)
