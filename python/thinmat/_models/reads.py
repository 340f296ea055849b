"""Finding the layers whose weight another module reads itself, as in `self.proj.weight @ x`.

A packed weight would fail there, and a layer that is never called cannot prune or threshold anything. A verb
has no inputs to run the model on, so this reads the source of each `forward`, and of whatever that hands a
module to. An expression stands for all the objects that it may be.
"""

import ast
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from thinmat._nn.kinds import is_linear

# What a packed weight can tell about itself.
_FACTS = {"dtype", "device", "shape", "size", "dim", "ndim", "numel", "is_cuda", "is_meta", "requires_grad"}
_CONTAINERS = nn.ModuleList, nn.Sequential, list, tuple
_SIMPLE = ast.Attribute, ast.Compare, ast.Constant, ast.UnaryOp, ast.cmpop, ast.unaryop, ast.Load, ast.Name

Names = dict[str, list[Any]]


def read_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Each such layer, with the name of the class that reads it."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        # `swapping` turns off the fused paths of PyTorch's encoder, which are its only readers.
        forward: Any = getattr(type(module), "forward", None)  # the class of a ScriptModule has none
        if forward in (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward):
            continue
        if not is_linear(module) and _holds_linear(module):
            reader = _Reader()
            reader.follow(forward, [[module]], {})
            found |= dict.fromkeys(reader.read, type(module).__name__)
    return found


def _holds_linear(value: object) -> bool:
    return isinstance(value, nn.Module) and any(map(is_linear, value.modules()))


@functools.cache
def _parse(code: types.CodeType) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)), None)


def _with_items(value: Any) -> list[Any]:
    """A container stands for its items too, so loops and subscripts need no rules of their own."""
    if isinstance(value, nn.ModuleDict | dict):
        return [value, *value.values()]
    return [value, *value] if isinstance(value, _CONTAINERS) else [value]


def _attribute(owner: Any, name: str) -> list[Any]:
    if isinstance(owner, nn.Module) and name in owner._modules:
        return _with_items(owner._modules[name])
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, staticmethod):
        return [value.__func__]
    if inspect.isfunction(value) and name not in getattr(owner, "__dict__", ()):
        return [types.MethodType(value, owner)]
    return [] if value is None or isinstance(value, torch.Tensor) else _with_items(value)


def _truth(test: ast.expr, names: Names) -> bool | None:
    """Of a condition on a module's settings alone. None if it may go either way."""
    if isinstance(test, ast.BoolOp):
        parts, decisive = [_truth(each, names) for each in test.values], isinstance(test.op, ast.Or)
        return decisive if decisive in parts else None if None in parts else not decisive
    nodes = list(ast.walk(test))
    if len(names.get("self", ())) != 1 or not all(
        isinstance(each, _SIMPLE)
        and getattr(each, "id", "self") == "self"
        and getattr(each, "attr", "") not in ("training", "weight", *names["self."])
        for each in nodes
    ):
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "<condition>", "eval"), {"self": names["self"][0]}))
    except Exception:  # the model's own code, in a state in which it was never meant to run
        return None


class _Reader:
    def __init__(self) -> None:
        self.read: set[nn.Module] = set()
        self.results: dict[tuple[Any, ...], list[Any]] = {}

    def follow(self, function: Any, arguments: list[list[Any]], keywords: Names) -> list[Any]:
        """Visits a call of a function, and gives what that may return."""
        if isinstance(function, types.MethodType):
            function, arguments = function.__func__, [[function.__self__], *arguments]
        given = [each for values in (*arguments, *keywords.values()) for each in values]
        if not inspect.isfunction(function) or not any(map(_holds_linear, given)):
            return []
        if not inspect.isfunction(function := inspect.unwrap(function)):
            return []
        if function.__name__ == "forward" and arguments and any(map(is_linear, arguments[0])):
            return []  # a call of the layer
        if (key := (function, *(id(each) for each in given if isinstance(each, nn.Module)))) in self.results:
            return self.results[key]
        code, self.results[key] = function.__code__, []
        if (tree := _parse(code)) is None:
            self._guess(code, given)
            return []
        names = {name: [function.__globals__[name]] for name in code.co_names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                names[name] = [cell.cell_contents]
        names |= dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False)) | keywords
        names["self."] = [
            each.attr
            for each in ast.walk(tree)
            if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        ]  # settings that this very function changes
        self._visit_all(tree.body, names)
        self.results[key] = names.get("return", [])
        return self.results[key]

    def _guess(self, code: types.CodeType, given: list[Any]) -> None:
        """Code that was typed at a prompt has no source, but it still lists the names that it uses."""
        for module in (each for each in given if isinstance(each, nn.Module)):
            for name in code.co_names:
                for value in _attribute(module, name):
                    if "weight" in code.co_names and is_linear(value):
                        self.read.add(value)
                    self.follow(value, [], {})

    def _visit_all(self, nodes: Iterable[ast.AST | None], names: Names) -> list[Any]:
        found = {id(each): each for node in nodes if node for each in self._visit(node, names)}
        return list(found.values())

    def _visit(self, node: ast.AST, names: Names) -> list[Any]:
        match node:
            case ast.Name(name):
                return names.get(name, [])
            case ast.Attribute(
                ast.Attribute(_, "weight") | ast.Attribute(ast.Attribute(_, "weight"), "data"), fact
            ) if fact in _FACTS:
                return []
            case ast.Call(ast.Name("isinstance" | "hasattr")) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return []
            case ast.Attribute(owner, name):
                return self._get(self._visit(owner, names), name)
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                return self._get(self._visit(owner, names), name)
            case ast.Subscript(owner, ast.Constant(int(at))):
                values = self._visit(owner, names)
                is_stack = values and isinstance(values[0], nn.ModuleList | nn.Sequential)
                return _with_items(values[0][at]) if is_stack and at < len(values[0]) else values
            case ast.Subscript(owner, index):
                self._visit(index, names)
                return self._visit(owner, names)
            case ast.BinOp(left, _, right):
                self._visit_all([left, right], names)
                return []
            case ast.If(test, body, orelse):
                self._visit(test, names)
                truth = _truth(test, names)
                return self._visit_all(
                    [*body, *orelse] if truth is None else body if truth else orelse, names
                )
            case ast.Assign([target, *_], value) | ast.NamedExpr(target, value):
                return self._bind(target, value, names)
            case ast.AnnAssign(target, _, value) if value:
                return self._bind(target, value, names)
            case ast.Return(value) if value:
                return self._bind(ast.Name("return"), value, names)
            case ast.For(target, value, body):
                self._bind(target, value, names)
                return self._visit_all(body, names)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                for loop in loops:
                    self._bind(loop.target, loop.iter, names)
                return self._visit(item, names)
            case ast.Call():
                return self._call(node, names)
        return self._visit_all(ast.iter_child_nodes(node), names)

    def _get(self, owners: list[Any], name: str) -> list[Any]:
        if name in ("weight", "parameters"):
            self.read.update(filter(is_linear, owners))
        found = [each for owner in owners for each in _attribute(owner, name)]
        for each in (each for each in found if isinstance(each, property)):
            found = [*found, *self.follow(each.fget, [owners], {})]
        return found

    def _bind(self, target: ast.expr, value: ast.expr, names: Names) -> list[Any]:
        values = self._visit(value, names)
        if isinstance(target, ast.Attribute | ast.Subscript):
            self._visit(target, names)
        else:
            for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                names[name] = list({id(each): each for each in (*names.get(name, ()), *values)}.values())
        return values

    def _call(self, call: ast.Call, names: Names) -> list[Any]:
        arguments = [self._visit(each, names) for each in call.args]
        keywords = {each.arg or "": self._visit(each.value, names) for each in call.keywords}
        given = [each for values in (*arguments, *keywords.values()) for each in values]
        callees: list[Callable[..., Any]]
        match call.func:
            case ast.Name("getattr"):
                return [
                    each
                    for owner in arguments[0]
                    if isinstance(owner, nn.Module)
                    for each in owner.children()
                ]
            case ast.Name(name) if name not in names:  # enumerate, zip and the like
                return given
            case ast.Attribute(owner, "children" | "named_children" | "modules" | "named_modules"):
                owners = self._visit(owner, names)
                return [each for one in owners if isinstance(one, nn.Module) for each in one.modules()]
            case ast.Attribute(owner, "values" | "items"):
                return self._visit(owner, names)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                callees = [
                    types.MethodType(vars(kind)[name], each)
                    for each in names.get("self", ())
                    for kind in type(each).__mro__
                    if inspect.isfunction(vars(kind).get(name))
                ]
            case _:
                callees = self._visit(call.func, names)
        results = []
        for callee in filter(callable, callees):
            if inspect.isroutine(callee):
                results += self.follow(callee, arguments, keywords)
            elif not is_linear(callee) and any(map(_holds_linear, given)):  # else it reaches only its own
                for method in _attribute(callee, "forward" if isinstance(callee, nn.Module) else "__call__"):
                    results += self.follow(method, arguments, keywords)
        return results
