"""Finds the guard's rules in its source, and takes one out of the running process. No file is changed.

A rule is a branch, a row of the progress table, or one condition of an `and` or `or`. The other ablations empty a list
of words, set a weight to 0, halve or double a named number, or count one kind of step as the next more hopeful one.
"""

import ast
import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from pkgutil import iter_modules
from types import CodeType, ModuleType
from unittest.mock import patch

from loopstop.guard.progress import table
from loopstop.guard.progress.assessments import StepKind

PACKAGES = ("loopstop.guard.progress", "loopstop.guard.signals")

Edits = Mapping[ast.AST, str]  # the source that replaces each node


@dataclass(frozen=True, eq=False)
class Ablation:
    name: str
    module: ModuleType
    tree: ast.Module
    edits: Edits
    is_rule: bool = False  # `watching` can tell on which runs it decides something


def ablations() -> list[Ablation]:
    found = []
    for package in map(import_module, PACKAGES):
        for name in sorted(each.name for each in iter_modules(package.__path__)):
            module = import_module(f"{package.__name__}.{name}")
            tree = ast.parse(inspect.getsource(module))
            for place, definition in _definitions(tree):
                for what, edits in _rules_in(definition):
                    found.append(Ablation(f"{name}.{place}: {what}", module, tree, edits, is_rule=True))
                if not isinstance(definition, ast.FunctionDef):
                    changes = _changes_to(definition.value, getattr(module, place))
                    found += [Ablation(f"{name}.{place}: {what}", module, tree, edits) for what, edits in changes]
            if module is table:
                found += [Ablation(f"kind: {what}", module, tree, edits) for what, edits in _merged_kinds(tree)]
    return found


@contextmanager
def applied(module: ModuleType, tree: ast.Module, edits: Edits) -> Iterator[None]:
    """Runs the edited functions and constants in place of the module's own."""
    with ExitStack() as stack:
        stack.callback(clear_caches)
        for place, definition in _definitions(tree):
            if edits.keys().isdisjoint(ast.walk(definition)):
                continue
            if isinstance(definition, ast.FunctionDef):
                code = compile(_edited(definition, edits), place, "exec")
                [*_, body] = (each for each in code.co_consts if isinstance(each, CodeType))
                function = _function_at(module, place)
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = body
            else:
                old, new = getattr(module, place), eval(_edited(definition.value, edits), vars(module))
                for user in _loaded_modules():
                    if vars(user).get(place) is old:
                        stack.enter_context(patch.object(user, place, new))
        clear_caches()
        yield


@contextmanager
def watching(rules: Iterable[Ablation], decisive: set[Ablation]) -> Iterator[None]:
    """Adds a rule to `decisive` whenever its branch is taken, or its condition alone settles an `and` or `or`."""
    by_node = {node: rule for rule in rules for node in rule.edits}
    nodes: list[ast.AST] = []

    def branch(number: int, value: object) -> object:
        if value:
            decisive.add(by_node[nodes[number]])
        return value

    def conditions(number: int, *operands: Callable[[], object]) -> object:
        node = nodes[number]
        settles = isinstance(node.op, ast.Or)
        for at, operand in enumerate(operands):
            if bool(value := operand()) is settles:
                with suppress(Exception):  # then the condition only keeps a later one from raising
                    if node.values[at] in by_node and all(bool(later()) is not settles for later in operands[at + 1 :]):
                        decisive.add(by_node[node.values[at]])
                break
        return value

    with ExitStack() as stack:
        for module, tree in {rule.module: rule.tree for rule in by_node.values()}.items():
            edits: dict[ast.AST, str] = {}
            operands = {each for node in ast.walk(tree) if isinstance(node, ast.BoolOp) for each in node.values}
            for node in reversed(list(ast.walk(tree))):  # inner ones first
                number = len(nodes)
                nodes.append(node)
                if isinstance(node, ast.BoolOp) and not by_node.keys().isdisjoint(node.values):
                    lazy = ", ".join(f"lambda: ({_edited(each, edits)})" for each in node.values)
                    edits[node] = f"_conditions({number}, {lazy})"
                if node in by_node and node not in operands:
                    edits[node] = f"_branch({number}, ({_edited(node, edits)}))"
            stack.enter_context(patch.dict(vars(module), _branch=branch, _conditions=conditions))
            stack.enter_context(applied(module, tree, edits))
        yield


def clear_caches() -> None:
    for module in _loaded_modules(PACKAGES):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def _loaded_modules(packages: tuple[str, ...] = ("loopstop.",)) -> list[ModuleType]:
    return [module for name, module in sys.modules.items() if name.startswith(packages)]


def _definitions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef | ast.Assign | ast.AnnAssign]]:
    """Each function, method and constant, with its name."""
    for node in tree.body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield name, node
            case ast.ClassDef(name=name, body=body):
                yield from ((f"{name}.{each.name}", each) for each in body if isinstance(each, ast.FunctionDef))


def _function_at(module: ModuleType, place: str) -> Callable:
    found = module
    for name in place.split("."):
        found = vars(found)[name]
    for wrapped in ("fget", "func", "__wrapped__"):  # a property, a cached property, and other decorators
        found = getattr(found, wrapped, found)
    return found


def _edited(node: ast.AST, edits: Edits) -> str:
    replacements = {
        id(each): ast.parse(f"({edits[each]})", mode="eval").body for each in ast.walk(node) if each in edits
    }
    return ast.unparse(copy.deepcopy(node, replacements))


def _rules_in(definition: ast.AST) -> Iterator[tuple[str, Edits]]:
    for node in ast.walk(definition):
        match node:
            case ast.If(test=test) | ast.IfExp(test=test) if not _assigns(test):
                yield f"without the branch `{ast.unparse(test)}`", {test: "False"}
            case ast.Tuple(elts=[kind, ast.Lambda(body=test)]):
                yield f"without the row `{ast.unparse(test)}` for {ast.unparse(kind)}", {test: "False"}
            case ast.BoolOp(op=op, values=values) if not _assigns(node):
                for value in values:
                    neutral = str(isinstance(op, ast.And))
                    yield f"without `{ast.unparse(value)}` in line {value.lineno}", {value: neutral}


def _assigns(node: ast.AST) -> bool:
    return any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))


def _changes_to(node: ast.expr, value: object) -> Iterator[tuple[str, Edits]]:
    """The ablations of one constant."""
    if type(value) in (int, float):
        yield "halved", {node: repr(type(value)(value / 2))}
        yield "doubled", {node: repr(value * 2)}
    elif isinstance(value, re.Pattern):
        yield "emptied", {node: f"re.compile({'(?!)' if isinstance(value.pattern, str) else b'(?!)'!r})"}
    elif isinstance(value, tuple | set) and value and all(isinstance(each, str | int) for each in value):
        yield "emptied", {node: f"{type(value).__name__}()"}
    elif isinstance(node, ast.Dict):
        for key, weight in zip(node.keys, node.values, strict=True):
            if isinstance(weight, ast.Constant) and isinstance(weight.value, float) and weight.value:
                yield f"0 for {ast.unparse(key)}", {weight: "0.0"}


def _merged_kinds(tree: ast.Module) -> Iterator[tuple[str, Edits]]:
    for hopeful, kind in pairwise(StepKind):
        uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == kind.name]
        keys = {key for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys}
        if edits := {node: f"StepKind.{hopeful.name}" for node in uses if node not in keys}:
            yield f"{kind.name} counts as {hopeful.name}", edits
