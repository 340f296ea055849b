"""The one PyTorch operation behind every product: it checks, then runs a kernel or the dense product."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.autocast import autocast_dtype, cast, without_autocast
from thinmat._backend.checks import check_float_tensor
from thinmat._backend.runtime import context_of, define_operation, is_plain_call, note_kernel, run
from thinmat._ops.activations import activation_code
from thinmat._ops.gather.dense import dense_product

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
    if not plain:
        _check_classes(name, x, tensors)
    if autocast := autocast_dtype(x):
        _check_classes(name, x, tensors)
        dtype = _weight_of(name, tensors).dtype  # casting weights would read them all
        if (dtype, autocast) == (torch.float16, torch.bfloat16):  # the kernels would have only fp16's range
            activation_code(activation)
            note_kernel("dense")
            operands: list[Any] = [*tensors, threshold, activation]
            return dense_product(name, cast(x, autocast), *operands)
        with without_autocast(x):
            return cast(product(name, cast(x, dtype), tensors, threshold, activation, kernel), autocast)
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


def _check(name: str, x: Tensor, arguments: tuple[Any, ...]) -> None:
    _check_classes(name, x, arguments)
    if not x.dim():
        raise ValueError("x is []; expected at least one dimension")
    for place, (label, tensor) in enumerate(zip(_NAMES[name], arguments, strict=False)):
        if label is None or tensor is None:
            continue
        if place in (_IDX, _COUNT):
            if tensor.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{label.lower()} is {tensor.dtype}; expected int32 or int64")
        elif tensor.dtype != x.dtype:
            raise TypeError(f"x is {x.dtype}, and {label.lower()} is {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device}, and {label.lower()} is on {tensor.device}")


def _output_columns(name: str, inputs: int, arguments: tuple[Any, ...]) -> Any:
    """The library checks the shapes. Until then a tensor of the wrong rank gives zero."""
    if name == "gather_gemv":
        return arguments[_IDX].numel()
    if arguments[_UP] is not None:
        return inputs
    shape = arguments[_DOWN].shape
    return shape[name != "threshold_linear"] if len(shape) == 2 else 0


def _allocate(name: str, x: Tensor, *arguments: Any) -> Tensor:
    _check(name, x, arguments)
    return x.new_empty(*x.shape[:-1], _output_columns(name, x.shape[-1], arguments))


def _prefers_dense(name: str, tokens: int, tensors: Tensors) -> bool:
    if tokens <= MOST_THRESHOLD_TOKENS and name != "threshold_linear":
        return False
    weight: Tensor = _weight_of(name, tensors)
    if name == "threshold_linear" and weight.dim() == 2 and weight.stride(0) != 1 and min(weight.shape) > 1:
        warnings.warn(
            "threshold_linear cannot skip the columns of a row-major weight, so it runs densely; "
            "store the weight as weight.t().contiguous().t()",
            stacklevel=5,
        )
        return True
    most = MOST_THRESHOLD_TOKENS if name.startswith("threshold") else MOST_GATHER_TOKENS
    if MOST_FP32_GPU_TOKENS < tokens <= most and weight.is_cuda and weight.dtype is torch.float32:
        return weight.numel() > 0
    return tokens > most and weight.numel() > 0


def _compute(
    name: str, x: Tensor, tensors: Tensors, threshold: float, activation: str | None, kernel: str | None
) -> Tensor:
    try:
        function, code = getattr(_native, name), activation_code(activation)
        *leading, inputs = x.shape
        columns = _output_columns(name, inputs, tensors)
        if kernel is None and _prefers_dense(name, math.prod(leading), tensors):
            # A call with no tokens makes the library check everything else.
            no_tokens = x.new_empty(0, inputs), x.new_empty(0, columns)
            function(context_of(x.device), None, *no_tokens, *tensors, threshold, code)
            note_kernel("dense")
            operands: list[Any] = [*tensors, threshold, activation]
            return dense_product(name, x, *operands).contiguous()
        if not x.is_contiguous() or x.data_ptr() % 16:  # far cheaper than the kernel that takes any strides
            x = x.clone(memory_format=torch.contiguous_format)
        y = torch.empty_like(x) if columns == inputs else x.new_empty(*leading, columns)
        run(function, x.device, x, y, *tensors, threshold, code, kernel=kernel)
        return y
    except (AttributeError, TypeError, ValueError) as error:
        failure = error
    _check(name, x, tensors)  # which has the better words, and is too slow for calls that succeed
    raise failure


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
    with without_autocast(grad):
        (grads,) = torch.func.vjp(forward, wanted)[1](grad)
    return None, *(grads.get(place) for place in tensors), None, None, None


define_operation(
    "gather(str name, Tensor x, Tensor? gate, Tensor? up, Tensor? down, Tensor? idx, Tensor? count,"
    " Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, float threshold, str? activation, str? kernel)"
    " -> Tensor",
    _dispatched,
    _allocate,
    _backward,
    _remember,
)
