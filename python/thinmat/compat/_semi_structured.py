"""The sparse matrices that torchao and PyTorch hand out, and the products that they take part in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend.private import tree_map_only
from thinmat._backend.runtime import DTYPE_CODES, note_kernel
from thinmat._nn.training import common_dtype
from thinmat._ops.linear import linear, linear_of_fields
from thinmat._ops.transposable import Operand, product
from thinmat._weights.formats import EIGHT_BIT, Descriptor
from thinmat._weights.packed import PackedWeight, maybe_parameter, pack, picklable, restore_weight


class SparseSemiStructuredTensor(PackedWeight):
    """A packed weight that also takes `S @ B`, `A @ S.t()`, `addmm`, `values` and `to_dense`."""

    def to_dense(self) -> Tensor:  # type: ignore[override]
        """In the type that it was made from."""
        weight = self.unpack()  # 16 bits hold every 8-bit value exactly
        return weight.to(self.value_dtype)

    def values(self) -> Tensor:
        """The kept values, [rows, columns / 2], in order."""
        return self.stored()["values"]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore_semi_structured, (picklable(self.stored()), isinstance(self, torch.nn.Parameter))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], descriptor: Descriptor, size: object, stride: object
    ) -> PackedWeight:
        return SparseSemiStructuredTensor(inner["_data"], descriptor)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **(kwargs or {}))
        return PackedWeight.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return tree_map_only(
            PackedWeight, as_semi_structured, super().__torch_dispatch__(func, types, args, kwargs)
        )


def to_sparse_semi_structured(original_tensor: Tensor, alg_id: int = 0) -> SparseSemiStructuredTensor:
    """Packs a weight that is already 2:4. Any other raises ValueError, naming the first bad group."""
    is_8_bit = getattr(original_tensor, "dtype", None) in EIGHT_BIT
    return as_semi_structured(pack(original_tensor, scale=torch.ones(()) if is_8_bit else None))


def as_semi_structured(weight: Tensor) -> SparseSemiStructuredTensor:
    """For a weight that nothing else refers to, since it changes the class in place."""
    weight.__class__ = SparseSemiStructuredTensor
    return weight  # type: ignore[return-value]


def restore_semi_structured(stored: Mapping[str, Tensor], is_parameter: bool) -> Tensor:
    """Users' pickles name this function, so its arguments can never change."""
    return maybe_parameter(as_semi_structured(restore_weight(stored, False)), is_parameter)


class _Factor:
    """A sparse matrix that is no tensor, and exists to be multiplied."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def t(self) -> Any:
        raise NotImplementedError

    @property
    def T(self) -> Any:
        return self.t()

    def __matmul__(self, other: Tensor) -> Tensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return _matmul(other, self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in _FUNCTIONS:
            raise NotImplementedError(
                f"a 2:4 matrix does not support {func.__name__}; call .to_dense() first"
            )
        return _FUNCTIONS[func](*args, **(kwargs or {}))


class _Transpose(_Factor):
    """Of a SparseSemiStructuredTensor."""

    def __init__(self, weight: SparseSemiStructuredTensor) -> None:
        self.weight = weight
        self.shape, self.dtype, self.device = weight.shape[::-1], weight.dtype, weight.device

    def t(self) -> SparseSemiStructuredTensor:
        return self.weight

    def to_dense(self) -> Tensor:
        return self.weight.to_dense().t()


class Sparsified(_Factor):
    """What `semi_structured_sparsify` returns. It is 2:4 both ways, so it suits any product."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand
        self.shape, self.dtype, self.device = (
            operand.source.shape,
            operand.descriptor.dtype,
            operand.data.device,
        )

    def t(self) -> "Sparsified":
        return Sparsified(self.operand.turned())

    def to_dense(self) -> Tensor:
        dense: Tensor = _Unpack.apply(self.operand.source, self.operand.data, self.operand.descriptor)
        return dense


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, data: Tensor, descriptor: Descriptor) -> Tensor:
        dense: Tensor = torch.ops.thinmat.unpack(data, [*descriptor])
        return dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def _is_sparse(matrix: object) -> bool:
    return isinstance(matrix, _Factor | SparseSemiStructuredTensor)


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.to(dtype)


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if _is_sparse(input) == _is_sparse(weight):
        raise NotImplementedError("exactly one side of a product must be 2:4; call .to_dense() on the other")
    sparse = input if _is_sparse(input) else weight
    if isinstance(sparse, _Transpose):
        raise NotImplementedError(
            "this product needs the transpose of the weight, which is not 2:4; "
            "use S @ B or A @ S.t(), or call .to_dense()"
        )
    if isinstance(sparse, PackedWeight) and sparse.value_dtype in EIGHT_BIT:
        return _linear_of_8_bits(input, weight, bias)
    if isinstance(sparse, Sparsified):
        operand = sparse.operand
    elif sparse is weight and not (torch.is_grad_enabled() and weight.requires_grad):
        return linear(input, weight, bias)
    else:
        operand = Operand(sparse, sparse._data, None, sparse._descriptor)
    dtype = operand.descriptor.dtype
    if sparse is weight:
        result_dtype = common_dtype(input, operand.source, bias)
        return product(input.to(dtype), operand, _cast(bias, dtype)).to(result_dtype)
    result_dtype = common_dtype(operand.source, weight, bias)
    return _sparse_activation_product(operand, weight.to(dtype), _cast(bias, dtype)).to(result_dtype)


def _linear_of_8_bits(input: Any, weight: Any, bias: Tensor | None) -> Tensor:
    if _is_sparse(input):
        y = _linear_of_8_bits(weight, input, None).mT.contiguous()
        return y if bias is None else y + bias
    if not input.is_floating_point():  # no kernel gives int32, and fp64 holds every such sum
        note_kernel("dense")
        return F.linear(input.double(), weight.unpack().double(), _cast(bias, torch.float64)).int()
    x = input.to(weight.dtype) if input.dtype in EIGHT_BIT else input
    # The same bytes serve any x.
    descriptor = weight._descriptor._replace(dtype_code=DTYPE_CODES.get(x.dtype, 0))
    return linear_of_fields(
        x, weight._data, descriptor if descriptor.dtype_code else weight._descriptor, bias, None
    )


def _transpose(matrix: Any) -> Any:
    return _Transpose(matrix) if isinstance(matrix, SparseSemiStructuredTensor) else matrix.t()


def _matmul(input: Any, other: Any) -> Tensor:
    if _is_sparse(other):
        return _linear(input, _transpose(other))
    return _linear(other, input) if other.dim() == 1 else _linear(other.mT, input).mT.contiguous()


def _addmm(input: Tensor, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_sparse(mat2) and input.shape == mat2.shape[1:] and beta == alpha == 1:
        return _linear(mat1, _transpose(mat2), input)
    result = _matmul(mat1, mat2)
    return result * alpha if beta == 0 else torch.add(beta * input.expand_as(result), result, alpha=alpha)


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    F.linear: _linear,
    torch.t: _transpose,
    Tensor.t: _transpose,
    Tensor.T.__get__: _transpose,  # type: ignore[attr-defined]
    torch.mm: _matmul,
    Tensor.mm: _matmul,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
}


def _sparse_activation_product(x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Kernels take the sparse side as their weight, so they give the transpose of the result."""
    y = product(weight, x).t().contiguous()
    return y if bias is None else y + bias
