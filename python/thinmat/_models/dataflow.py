"""Tracing x through the source of a `forward`, to find the packed layers that can be one product.

A run of the model would show one path, and the source shows all. A fused product reads x earlier than its
later layers would have, so a group of layers ends at the first thing that might write to x: any statement but
an assignment to plain names, and any call but a known method, or a child that is given only the group's own
results.
"""

import ast
import functools
import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._nn.sparse import SparseLinear
from thinmat._nn.sparse_inputs import SparseInputLinear
from thinmat._ops.activations import ACTIVATIONS
from thinmat._ops.fused import MAX_PARTS, can_fuse

# Methods of a tensor that write to nothing.
_READERS = {"view", "reshape", "unflatten", "flatten", "transpose", "permute", "squeeze", "unsqueeze"}
_READERS |= {"contiguous", "clone", "to", "float", "type_as", "size", "split", "chunk"}
_FUNCTIONS = F.relu, torch.relu, F.gelu, F.silu
# Other classes may keep state, or depend on more than a trial shows.
_ACTIVATION_MODULES = "torch.nn.modules.activation", "transformers.activations"
_INERT = ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred, ast.UnaryOp, ast.Constant


class Fusion(NamedTuple):
    layers: tuple[str, ...]  # the names of children; the gate comes first
    x: str
    statement: ast.stmt  # the product can be made just before it
    calls: tuple[ast.expr, ...]  # of the layers
    others: tuple[str, ...]  # children that run between those calls
    activation: str | None = None  # only if it is gated
    activator: str | None = None  # the attribute that holds the activation, if one does
    gating: tuple[ast.expr, ...] = ()  # the call of the activation, and the multiplication
    prunes: bool = False  # its one layer prunes a gated input, and applies the gate on the way


@dataclass(eq=False)
class _Group:
    """Calls of layers on one x, between which nothing can write to it."""

    x: str
    layers: list["_Value"] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Value:
    node: ast.expr
    group: _Group | None = None  # if the value is made of that group's results, and so cannot be its x
    layer: str = ""  # whose result it is
    opens: ast.stmt | None = None  # a layer's statement, if nothing of weight comes before it there
    others: int = 0  # how many of the group's had run before the layer
    activation: str | None = None
    operand: "_Value | None" = None  # of the activation
    uses: int = 0


def activation_of(function: Any, **keywords: Any) -> str | None:
    """The activation of a kernel that it computes, by a trial."""
    if type(function).__module__ in _ACTIVATION_MODULES and vars(function):
        if any(True for _ in (*function.parameters(), *function.buffers(), *function.children())):
            return None
        function = functools.partial(type(function).forward, function)
    elif not any(function is each for each in _FUNCTIONS):
        return None
    sizes = torch.logspace(-3, 5, 64, dtype=torch.float64, device="cpu")  # far enough to meet any clipping
    x = torch.cat([-sizes, sizes]).view(2, 4, 16)
    try:
        with torch.random.fork_rng([]):
            y = function(x.clone(), **keywords)
        for name, known in ACTIVATIONS.items():
            if name and y.shape == x.shape and y.allclose(known(x), 1e-8, 1e-8):
                return name
    except Exception:  # it is the model's own code, and it wanted something else than an activation does
        return None
    return None


def fusions_in(module: nn.Module, function: ast.FunctionDef, scope: Mapping[str, Any]) -> tuple[Fusion, ...]:
    """`function` is the source of the module's `forward`, and `scope` has its globals."""
    nodes = list(ast.walk(function))
    parameters = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    stored = {each.id for each in nodes if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
    if parameters[:1] != ["self"] or "self" in stored or any(map(_is_opaque, nodes[1:])):
        return ()
    local = stored | {each.arg for each in nodes if isinstance(each, ast.arg)}
    loads = Counter(
        each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
    )
    loads.update(getattr(each.target, "id", "") for each in nodes if isinstance(each, ast.AugAssign))
    found, blocks = [], [function.body]
    for block in blocks:
        trace = _Trace(module, scope, local, loads)
        for statement in block:
            trace.follow(statement)
            if isinstance(statement, ast.If | ast.For | ast.With):
                blocks += [statement.body, getattr(statement, "orelse", [])]
        found += trace.fusions()
    return (*found, *filter(None, (_pruning(module, each, function) for each in nodes)))


def _pruning(module: nn.Module, call: ast.AST, function: ast.stmt) -> Fusion | None:
    """Of `self.down(self.act(self.gate(...)) * self.up(...))`, where no other code sees what is gated."""
    match call:
        case ast.Call(down, [ast.BinOp(ast.Call(act, [ast.Call(gate)], []), ast.Mult(), ast.Call(up))], []):
            names = [_attribute_of_self(each) or "" for each in (down, act, gate, up)]
            layer, activator, *sources = (module._modules.get(each, vars(module).get(each)) for each in names)
            is_fit = type(layer) is SparseInputLinear and all(isinstance(each, nn.Linear) for each in sources)
            if is_fit and (activation := activation_of(activator)):
                return Fusion((names[0],), "", function, (call,), (), activation, names[1], prunes=True)
    return None


def _is_opaque(node: ast.AST) -> bool:
    """Whether it lets other code at the function's variables, or would tell a subclass from its class."""
    match node:
        case ast.Call(ast.Name("super"), [ast.Call() | ast.Attribute(_, "__class__"), _]):
            return True
        case ast.Name("locals" | "vars" | "eval" | "exec"):
            return True
    return isinstance(node, ast.Lambda | ast.FunctionDef | ast.Nonlocal | ast.Global)


def _attribute_of_self(node: ast.expr) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


class _Trace:
    """Of one block of statements, in the order in which Python evaluates them."""

    def __init__(
        self, module: nn.Module, scope: Mapping[str, Any], local: set[str], loads: Counter[str]
    ) -> None:
        self.module, self.scope, self.local = module, scope, local
        self.unseen = loads.copy()  # how often each name is read, other than where its value is known
        self.names: dict[str, _Value] = {}
        self.escaped: list[tuple[str, _Value]] = []  # values that other code can reach by that name
        self.groups: list[_Group] = []
        self.open: _Group | None = None
        self.products: list[tuple[ast.expr, _Value, _Value]] = []

    def follow(self, statement: ast.stmt) -> None:
        self.statement, self.is_fresh = statement, True
        match statement:
            case ast.Assign([ast.Name() as target], value) | ast.AnnAssign(
                ast.Name() as target, _, value
            ) if value:
                self._bind([target], [value])
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values) and all(
                isinstance(each, ast.Name) for each in targets
            ):
                self._bind(targets, values)
            case ast.Return(value) | ast.Assign(_, value) if value:
                self._use(value)
                self._lose_track()
            case _:
                self._lose_track()

    def _bind(self, targets: list[Any], nodes: list[ast.expr]) -> None:
        for target, value in zip(targets, [*map(self._evaluate, nodes)], strict=True):
            self.names[target.id] = value
            if self.open and self.open.x == target.id:
                self.open = None

    def _close(self) -> None:
        self.open, self.is_fresh = None, False

    def _lose_track(self) -> None:
        self._close()
        self.escaped += self.names.items()
        self.names.clear()

    def _use(self, node: ast.expr) -> _Value:
        value = self._evaluate(node)
        value.uses += 1
        return value

    def _evaluate(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(name) if name in self.names:
                self.unseen[name] -= 1
                return self.names[name]
            case ast.Name():
                pass
            case ast.BinOp(_, operator):
                left, right = self._use(node.left), self._use(node.right)
                if isinstance(operator, ast.Mult):
                    self.products.append((node, left, right))
                return _Value(node, left.group or right.group)
            case ast.Call():
                return self._call(node)
            case _ if isinstance(node, _INERT):
                for part in ast.iter_child_nodes(node):
                    if isinstance(part, ast.expr):
                        self._use(part)
            case _:  # its parts may not run, or may run later
                self._lose_track()
        return _Value(node)

    def _call(self, node: ast.Call) -> _Value:
        callee, name = node.func, _attribute_of_self(node.func)
        owner = self._use(callee.value if isinstance(callee, ast.Attribute) else callee)
        given = [self._use(each) for each in (*node.args, *(each.value for each in node.keywords))]
        child = self.module._modules.get(name or "")
        match node.args, node.keywords:
            case [ast.Name(x)], [] if type(child) is SparseLinear and vars(child) and x in self.local:
                return self._layer(_Value(node, layer=name or ""), x)
        match callee:
            case ast.Attribute(of, method) if method in _READERS and self.open:
                if owner.group is self.open or getattr(of, "id", None) == self.open.x:
                    return _Value(node, owner.group)
        result = _Value(node, self.open)
        if len(node.args) == 1 and given[0].layer:
            result.activation, result.operand = self._activation(node), given[0]
        is_confined = bool(given) and all(each.group is self.open for each in given)
        if not self.open or not is_confined or not (child is not None or result.activation):
            self._close()
            result.group = None
        elif name:
            self.open.others.append(name)
        self.is_fresh = False
        return result

    def _layer(self, value: _Value, x: str) -> _Value:
        if not self.open or self.open.x != x:
            self.groups.append(_Group(x))
        self.open = value.group = self.groups[-1]
        self.open.layers.append(value)
        value.opens, value.others = self.statement if self.is_fresh else None, len(self.open.others)
        self.is_fresh = False
        return value

    def _global(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name not in self.local:
                return self.scope.get(name)
            case ast.Attribute(owner, name) if inspect.ismodule(package := self._global(owner)):
                return getattr(package, name, None)
        return None

    def _activation(self, call: ast.Call) -> str | None:
        keywords = {each.arg or "": getattr(each.value, "value", None) for each in call.keywords}
        if not all(isinstance(each.value, ast.Constant) for each in call.keywords):
            return None
        if name := _attribute_of_self(call.func):
            return activation_of(self.module._modules.get(name, vars(self.module).get(name)), **keywords)
        return activation_of(self._global(call.func), **keywords)

    def fusions(self) -> list[Fusion]:
        self._lose_track()
        for name, value in self.escaped:
            value.uses += self.unseen[name]
        found = [each for product in self.products if (each := self._gated(*product))]
        taken = {call for each in found for call in each.calls}
        for group in self.groups:
            rest = group.layers
            while rest:
                runs = (rest[:count] for count in range(MAX_PARTS, 1, -1) if count <= len(rest))
                free = (run for run in runs if not any(each.node in taken for each in run))
                joined = next(filter(None, (self._fusion(run, is_gated=False) for run in free)), None)
                found += [joined] if joined else []
                rest = rest[len(joined.layers) if joined else 1 :]
        return found

    def _gated(self, node: ast.expr, left: _Value, right: _Value) -> Fusion | None:
        opened, up = (left, right) if left.activation else (right, left)
        gate = opened.operand
        if not (opened.activation and gate and up.layer and gate.group and gate.group is up.group):
            return None
        if any(each.uses != 1 for each in (gate, opened, up)):
            return None
        fusion, call = self._fusion([gate, up], is_gated=True), opened.node
        assert isinstance(call, ast.Call)
        activator = _attribute_of_self(call.func)
        return fusion and fusion._replace(
            activation=opened.activation, activator=activator, gating=(call, node)
        )

    def _fusion(self, values: list[_Value], is_gated: bool) -> Fusion | None:
        group, names = values[0].group, tuple(each.layer for each in values)
        assert group
        places = sorted(map(group.layers.index, values))
        first, last = group.layers[places[0]], group.layers[places[-1]]
        if not first.opens or places[-1] - places[0] >= len(places):
            return None
        layers: list[Any] = [self.module._modules[name] for name in names]
        if any(each.activation or each.outer_dtype or not each._fields() for each in layers):
            return None
        if not can_fuse([each.weight._descriptor for each in layers], is_gated):
            return None
        others = tuple(group.others[first.others : last.others])
        return Fusion(names, group.x, first.opens, tuple(each.node for each in values), others)
