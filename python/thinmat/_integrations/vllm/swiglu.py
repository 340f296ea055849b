"""A pass for vLLM's compiler, which moves SiLU and the gate's product into the kernel's epilogue.

vLLM calls an activation in a module of its own. The graph shows what really follows a layer, in any model.
"""

import inspect
import sys
from typing import Any

import torch
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass

from thinmat._weights.formats import Descriptor

aten = torch.ops.aten

# silu(gate) * up, as PyTorch's releases break it down.
_SPELLINGS = ("mul(div(gate, add(exp(neg(gate)), 1)), up)", "mul(mul(gate, sigmoid(gate)), up)")
_STEPS = {
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.add.Tensor: "add",
    aten.exp.default: "exp",
    aten.neg.default: "neg",
    aten.sigmoid.default: "sigmoid",
}
_DEPTH = 5
_VIEWS = (aten.view.default, aten.reshape.default)


class SwigluPass(InductorPass):
    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            products: set[Node] = set()
            if _spell(node, products, _DEPTH) in _SPELLINGS and len(products) == 1:
                _fuse(node, *products)

    def uuid(self) -> Any:
        return self.hash_source(inspect.getsource(sys.modules[__name__]))


def _spell(node: Any, products: set[Node], depth: int) -> str:
    """The expression that gives `node`. It collects the products whose halves that reads."""
    if not isinstance(node, Node):
        return repr(node)
    if node.target is torch.ops.prims.convert_element_type.default and node.meta["val"].is_floating_point():
        return _spell(node.args[0], products, depth)
    if node.target is aten.slice.Tensor:
        return _half(node, products)
    if node.target not in _STEPS or node.kwargs or not depth:
        return "?"
    return f"{_STEPS[node.target]}({', '.join(_spell(each, products, depth - 1) for each in node.args)})"


def _half(node: Any, products: set[Node]) -> str:
    """Which of a product's two weights a slice is the result of."""
    if len(node.args) != 4 or not all(isinstance(each, int) for each in node.args[1:]):
        return "?"
    source, dim, start, end = node.args
    shape = source.meta["val"].shape
    while source.target in _VIEWS:
        source = source.args[0]
    if source.target is not torch.ops.thinmat.fused_linear.default or dim not in (-1, len(shape) - 1):
        return "?"
    fields, activation, is_gated = source.args[4:7]
    first = fields[: len(Descriptor._fields)]
    rows = Descriptor(*first).rows
    if [*fields] != [*first, *first] or activation or is_gated or shape[-1] != 2 * rows:
        return "?"
    products.add(source)
    return {(0, rows): "gate", (rows, 2 * rows): "up"}.get((start, min(end, 2 * rows)), "?")


def _fuse(result: Node, product: Any) -> None:
    """The compiler then removes the old product, which nothing reads."""
    wanted, joined = result.meta["val"], product.meta["val"]
    sizes = [each if isinstance(each, int) else -1 for each in wanted.shape]
    if sizes.count(-1) > 1 or wanted.dtype != joined.dtype:
        return
    with result.graph.inserting_before(result):
        gated = result.graph.call_function(product.target, (*product.args[:5], "silu", True, None))
        shaped = result.graph.call_function(aten.reshape.default, (gated, sizes))
    gated.meta = product.meta | {"val": joined.new_empty(*joined.shape[:-1], sizes[-1])}
    shaped.meta["val"] = wanted
    result.replace_all_uses_with(shaped)
