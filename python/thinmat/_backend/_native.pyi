"""The C module (python/native). runtime.run supplies an operation's context and kernel.

An operation returns the name of the kernel that ran. Packing into None only sizes the weight.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor, device

_Described: TypeAlias = tuple[
    Tensor | None, Sequence[int]
]  # a weight's or layout's bytes, and its descriptor
_Sized: TypeAlias = tuple[int, int, int, int, int]  # bytes, rows, columns, form, blocks
_Maybe: TypeAlias = Tensor | None
_Name: TypeAlias = str | None
_Triple: TypeAlias = tuple[int, int, int]
_Hook: TypeAlias = Callable[..., object]

class Context: ...

version: str

def connect(tensor: type, parameter: type, view: Callable[[Tensor, device, str], Tensor], /) -> None: ...
def are_plain(tensors: tuple[_Maybe, ...], is_grad_enabled: bool, /) -> bool: ...
def open_cpu(library: bytes, on: device, stream: _Hook, allocate: _Hook, release: _Hook, /) -> Context: ...
def open_cuda(index: int, on: device, stream: _Hook, allocate: _Hook, release: _Hook, /) -> Context: ...
def describe(c: Context, /) -> str: ...
def kernel_name(c: Context, index: int, /) -> tuple[str, str] | None: ...
def break_even(is_gpu: bool, dtype: int, block: int, /) -> tuple[float, float]: ...
def size_square(c: Context, k: _Name, side: int, dtype: int, /) -> tuple[int, int]: ...
def quantize(c: Context, k: _Name, matrix: Tensor, values: Tensor, scale: Tensor, /) -> str: ...
def pack(c: Context, k: _Name, to: _Described, weight: Tensor, /) -> str | _Sized: ...
def pack_quantized(
    c: Context, k: _Name, to: _Described, values: Tensor, scale: Tensor, /
) -> str | _Sized: ...
def unpack(c: Context, k: _Name, weight: _Described, dense: Tensor, /) -> str: ...
def import_stored(
    c: Context, k: _Name, to: _Described, values: Tensor, mask: Tensor, shape: Sequence[int], scale: _Maybe, /
) -> str | _Sized: ...
def linear(
    c: Context,
    k: _Name,
    x: Tensor,
    w: _Described,
    y: Tensor,
    bias: _Maybe,
    activation: int,
    x_scale: _Maybe,
    /,
) -> str: ...
def prune(
    c: Context,
    k: _Name,
    w: Tensor,
    to: Tensor,
    pattern: _Triple,
    share: float,
    norms: _Maybe,
    by_row: bool,
    /,
) -> str: ...
def sparsegpt_sweep(
    c: Context,
    k: _Name,
    w: Tensor,
    errors: Tensor,
    pattern: _Triple,
    share: float,
    scale: _Maybe,
    u: Tensor,
    dtype: int,
    /,
) -> str: ...
def prune_and_pack(
    c: Context, k: _Name, w: Tensor, dtype: int, to: _Described, t: _Described | None, /
) -> str: ...
def decay_pruned(
    c: Context, k: _Name, w: Tensor, dtype: int, strength: float, gradient: Tensor, /
) -> str: ...
def gather_mlp(
    c: Context, k: _Name, x: Tensor, y: Tensor, rest: tuple[_Maybe, ...], threshold: float, activation: int, /
) -> str: ...
def select_neurons(
    c: Context, k: _Name, scores: Tensor, idx: Tensor, count: Tensor, threshold: float | None, signed: bool, /
) -> str: ...
def build_layout(c: Context, k: _Name, to: _Described, mask: Tensor, /) -> str | int: ...
def block_matmul(
    c: Context, k: _Name, on: _Described, a: Tensor, b: Tensor, to: Tensor, form: _Triple, /
) -> str: ...
def block_softmax(
    c: Context,
    k: _Name,
    on: _Described,
    x: Tensor,
    y: Tensor,
    scale: float,
    /,
    *masks_and_causal: _Maybe | bool,
) -> str: ...
def block_softmax_backward(
    c: Context, k: _Name, on: _Described, y: Tensor, dy: Tensor, dx: Tensor, scale: float, /
) -> str: ...
def attention(
    c: Context, k: _Name, on: _Described, scale: float | None, diagonal: int | None, /, *tensors: _Maybe
) -> str: ...

# These take the same arguments as their twins.
export_stored = import_stored
attention_backward = attention
gather_gemv = gather_transposed_gemv = threshold_linear = threshold_mlp = gather_mlp
