"""Count the files that ask which kind of task or encoder they have, and fail if there are too many.

Code should ask the object, so that a new task or kind of input is never silently treated as an old one.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import feduq
from feduq.encoders.registry import ENCODERS
from feduq.tasks.registry import TASKS

MOST_ON_TASK, MOST_ON_ENCODER = 10, 8

# Beside tasks/ stand the files that choose the task: from a table's target, from the labels, and from what is public.
TASK_HOMES = (
    "tasks/",
    "preprocessing/public_schema.py",
    "data/tables/table.py",
    "preprocessing/task_inference.py",
    "schema/schema_file.py",
)
ENCODER_HOMES = ("encoders/",)

_TASK_FLAGS = {"classes", "regression", "classification", "is_regression", "is_classification"}
_FIELDS_OF_ONE_TASK = {"probabilities", "sets", "mean", "lower", "upper"}


def asks_task(node: ast.AST) -> bool:
    """Whether this node tests the task's class, name or headline, its having classes, or its answers' fields."""
    if _tests_class(node, TASKS) or any(_name(own) in _TASK_FLAGS for own in _truths(node)):
        return True
    sides = _compared(node)
    names, values = {_name(own) for own in sides}, set(_constants(sides))
    return bool(
        values & {*TASKS, "classes", *(task.headline for task in TASKS.values())}
        or ("classes" in names and 0 in values)
        or (None in values and names & _FIELDS_OF_ONE_TASK and any(isinstance(_inner(s), ast.Attribute) for s in sides))
    )


def asks_encoder(node: ast.AST) -> bool:
    """Whether this node tests the encoder's class or its `kind`."""
    sides = _compared(node)
    # A column has a kind too, which may be "text".
    kinds = [ast.unparse(own) for own in sides if _name(own) == "kind"]
    named = set(_constants(sides)) & set(ENCODERS) - {"text"}
    return _tests_class(node, ENCODERS) or any(named or "encoder" in own for own in kinds)


def branching_files(root: Path, asks: Callable[[ast.AST], bool], homes: tuple[str, ...]) -> dict[str, list[int]]:
    """Return the lines that ask, for each file outside `homes` that has any."""
    found = {}
    for path in sorted(root.rglob("*.py")):
        name, nodes = path.relative_to(root).as_posix(), ast.walk(ast.parse(path.read_text()))
        lines = {getattr(node, "lineno", 0) for node in nodes if asks(node)}
        if lines and not name.startswith(homes):
            found[name] = sorted(lines)
    return found


def _truths(node: ast.AST) -> list[ast.expr]:
    """Return the expressions whose truth this node takes."""
    match node:
        case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test) | ast.Assert(test=test):
            return [test]
        case ast.UnaryOp(op=ast.Not(), operand=test) | ast.Call(func=ast.Name(id="bool"), args=[test]):
            return [test]
        case ast.BoolOp(values=tests) | ast.comprehension(ifs=tests):
            return tests
        case ast.Call(func=ast.Name(id="max"), args=tests) if 1 in _constants(tests):
            return tests
    return []


def _compared(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Compare(left=left, comparators=others):
            return [part for side in (left, *others) for part in getattr(side, "elts", [side])]
        case ast.Match(subject=subject):
            return [subject, *(own.value for own in ast.walk(node) if isinstance(own, ast.MatchValue))]
    return []


def _tests_class(node: ast.AST, registry: dict[str, Any]) -> bool:
    tested: list[ast.expr] = _compared(node)
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, kinds]) | ast.MatchClass(cls=kinds):
            tested = [own for own in ast.walk(kinds) if isinstance(own, ast.expr)]
    return bool({_name(own) for own in tested} & {own.__name__ for own in registry.values()})


def _inner(node: ast.expr) -> ast.expr:
    match node:
        case ast.NamedExpr(value=inner) | ast.Call(func=ast.Name(id="len"), args=[inner]):
            return _inner(inner)
    return node


def _name(node: ast.expr) -> Any:
    """Return the last name in `a.b.name`, `len(name)`, `a["name"]` or `a.get("name")`."""
    match _inner(node):
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=key)):
            return key
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=key), *_]):
            return key
    return None


def _constants(nodes: list[ast.expr]) -> Iterator[Any]:
    return (node.value for node in nodes if isinstance(node, ast.Constant))


def main() -> int:
    too_many = False
    for subject, asks, homes, most in (
        ("task", asks_task, TASK_HOMES, MOST_ON_TASK),
        ("encoder", asks_encoder, ENCODER_HOMES, MOST_ON_ENCODER),
    ):
        found = branching_files(Path(feduq.__file__).parent, asks, homes)
        print(f"{len(found)} files branch on the kind of {subject}, and {most} may:")
        for name, lines in found.items():
            print(f"  {name}: {', '.join(map(str, lines))}")
        too_many |= len(found) > most
    return int(too_many)


if __name__ == "__main__":
    sys.exit(main())
