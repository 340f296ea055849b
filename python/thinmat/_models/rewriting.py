"""A copy of a `forward` that tries each fused product first, and otherwise does what it always did.

    q = self.q(x).view(shape)             fused = self._thinmat_joined(("q", "k"), (), x)
    k = self.k(x).view(shape)             q = (fused.pop(0) if fused else self.q(x)).view(shape)
                                          k = (fused.pop(0) if fused else self.k(x)).view(shape)

    y = self.act(self.g(x)) * self.u(x)   fused = self._thinmat_gated(("g", "u"), ("act",), x, "silu", "act")
                                          y = fused[0] if fused else self.act(self.g(x)) * self.u(x)

    self.d(self.act(self.g(x)) * self.u(x))   self._thinmat_pruned("d", "silu", "act", self.g(x), self.u(x))

The results are local variables, so no other call, caller or thread can come by them.
"""

import ast
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from thinmat._models.dataflow import Fusion


def _place(node: ast.AST) -> tuple[object, ...]:
    """It tells a node in another parse of the same text."""
    return type(node), *(getattr(node, each, None) for each in node._attributes)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes_in(each)


def _compiled(tree: ast.Module, like: types.CodeType) -> types.CodeType | None:
    """With its whole file, so that it keeps its closure, its class's private names and its future imports."""
    whole = compile(tree, like.co_filename, "exec", dont_inherit=True)
    place = like.co_name, like.co_firstlineno
    return next((each for each in _codes_in(whole) if (each.co_name, each.co_firstlineno) == place), None)


@functools.cache
def source_of(code: types.CodeType, filename: str) -> tuple[str, ast.FunctionDef] | None:
    """Its file's text, and its definition. None if there is no source, or it is not what runs."""
    text = "".join(linecache.getlines(filename))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if _compiled(tree := ast.parse(text), code) != code:
                return None
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.FunctionDef)
            and (node.decorator_list[0].lineno if node.decorator_list else node.lineno) == code.co_firstlineno
        ):
            return text, node
    return None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, fusions: Sequence[Fusion]) -> None:
        self.before: dict[object, list[str]] = {}  # the products to try ahead of a statement
        # For each expression that changes: its product's variable, and what it becomes.
        self.instead: dict[object, tuple[str, str]] = {}
        self.pruning = {_place(each.calls[0]): each for each in fusions if each.prunes}
        for number, each in enumerate(each for each in fusions if not each.prunes):
            name, arguments = f"_thinmat_{number}", f"{each.layers}, {each.others}, {each.x}"
            if each.activation:
                call = f"_thinmat_gated({arguments}, {each.activation!r}, {each.activator!r})"
                self.instead |= {_place(node): (name, "None") for node in (*each.calls, each.gating[0])}
                self.instead[_place(each.gating[1])] = name, f"{name}[0]"
            else:
                call = f"_thinmat_joined({arguments})"
                self.instead |= {_place(node): (name, f"{name}.pop(0)") for node in each.calls}
            self.before.setdefault(_place(each.statement), []).append(f"{name} = self.{call}")

    def visit(self, node: Any) -> Any:
        place, node = _place(node), self.generic_visit(node)
        if fusion := self.pruning.get(place):
            call = _parsed(
                f"self._thinmat_pruned{(*fusion.layers, fusion.activation, fusion.activator)}", node
            ).value
            call.args += [node.args[0].left.args[0], node.args[0].right]
            return call
        if place in self.instead:
            test, result = (_parsed(each, node).value for each in self.instead[place])
            return ast.copy_location(ast.IfExp(test, result, node), node)
        if place in self.before:
            return [*(_parsed(each, node) for each in self.before[place]), node]
        return node


def _parsed(text: str, at: ast.AST) -> Any:
    """Tracebacks will show the line of `at`."""
    statement = ast.parse(text).body[0]
    for each in ast.walk(statement):
        ast.copy_location(each, at)
    return statement


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def rewritten(function: Any, fusions: Sequence[Fusion]) -> Any:
    """Its decorators are copied too. None if one holds the function in an unusual way."""
    if not inspect.isfunction(function):
        return None
    code, cells = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        holders = [_holds(each, inner) for each in cells or ()]
        if not any(holders) or not (new := rewritten(inner, fusions)):
            return None
        cells = tuple(
            types.CellType(new) if holds else old for holds, old in zip(holders, cells or (), strict=True)
        )
    else:
        source = source_of(code, code.co_filename)
        assert source
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            changed = _compiled(_Rewriter(fusions).visit(ast.parse(source[0])), code)
        assert changed
        code = changed
    copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)  # a decorator may read its signature or its attributes
    return copy
