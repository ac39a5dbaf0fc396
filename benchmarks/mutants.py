"""Mutates the examples mechanically, and counts how many mutants the checks catch."""

import argparse
import ast
import copy
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from teco.commands.check_and_profile import verdict_on
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import JobLimits, WorkerPool

EXAMPLES = Path(__file__).parent.parent / "examples"
# Survivors that do not change behaviour, each with its model-written reason. Any other survivor is a miss.
EQUIVALENT = Path(__file__).with_name("equivalent_mutants.json")

OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.BitAnd: ast.BitOr,
    ast.Lt: ast.LtE, ast.LtE: ast.Lt,
}  # fmt: skip
FUNCTIONS = {"max": "min", "maximum": "minimum", "sum": "max", "exp": "exp2", "rsqrt": "sqrt"}
SPEC = {"inputs", "reference"}


def replacements(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The kind of each mutation of this node, and what takes its place."""
    changed = copy.deepcopy(node)
    match changed:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in OPERATORS:
            changed.op = OPERATORS[type(op)]()
            yield "operator", changed
        case ast.Compare(ops=[op]) if type(op) in OPERATORS:
            changed.ops = [OPERATORS[type(op)]()]
            yield "mask", changed
        case ast.UnaryOp(op=ast.USub()):
            yield "operator", changed.operand
        case ast.Attribute(attr=name) if name in FUNCTIONS:
            changed.attr = FUNCTIONS[name]
            yield "operator", changed
        case ast.Constant(value=int() | float() as value):
            yield "constant", ast.Constant(value + 1 if value < 1 else value - 1)
        case ast.Name(id=name) if "row_stride" in name or "col_stride" in name:
            yield "index", ast.Name(name.replace("row", "col") if "row" in name else name.replace("col", "row"))
        case ast.Subscript(slice=ast.Tuple(elts=[first, second])):
            changed.slice = ast.Tuple([second, first])
            yield "index", changed
        case ast.Call(func=ast.Attribute(attr="load" | "store")):
            shifted = copy.deepcopy(changed)
            shifted.args[0] = ast.BinOp(shifted.args[0], ast.Add(), ast.Constant(1))
            yield "index", shifted
            if changed.keywords:
                yield "mask", ast.Call(changed.func, changed.args, [])
            if len(changed.keywords) > 1:
                yield "mask", ast.Call(changed.func, changed.args, changed.keywords[:1])


def mutants(source: str) -> Iterator[tuple[str, str, str]]:
    """The kind, a description, and the mutated file."""
    lines = source.split("\n")
    starts = [sum(len(line) + 1 for line in lines[:number]) for number in range(len(lines))]
    definitions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in (node for each in definitions if each.name not in SPEC for node in ast.walk(each)):
        for kind, new in replacements(node):
            start, end = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset
            text = ast.unparse(new) if isinstance(new, ast.stmt) else f"({ast.unparse(new)})"
            description = f"{node.lineno}:{node.col_offset} {ast.unparse(node)} => {ast.unparse(new)}"
            yield kind, description, source[:start] + text + source[end:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    with_kernels = sorted(path.stem for path in EXAMPLES.glob("*.py") if "@triton.jit" in path.read_text())
    parser.add_argument("examples", nargs="*", default=with_kernels)
    equivalent = json.loads(EQUIVALENT.read_text())
    counts: Counter[str] = Counter()
    with WorkerPool(limits=JobLimits(item_seconds=30)) as pool:
        for name in parser.parse_args().examples:
            with open_evaluator(EvaluatorSetup(EXAMPLES / f"{name}.py"), pool=pool) as evaluator:
                for kind, description, source in mutants(evaluator.workload.source):
                    verdict = evaluator.verify(source, "quick")
                    verdict = verdict if verdict.status == "fail" else verdict_on(evaluator, source)
                    if verdict.status != "fail":
                        outcome = "equivalent" if description in equivalent.get(name, {}) else "missed"
                    else:
                        outcome = "not compiled" if verdict.faults[0].kind == "compile_error" else "caught"
                    counts[outcome] += 1
                    print(
                        f"{outcome}\t{name}\t{kind}\t{description}\t{verdict.faults[0].kind if verdict.faults else ''}",
                        flush=True,
                    )
    print(dict(counts))
    print(f"caught: {counts['caught'] / (counts['caught'] + counts['missed']):.1%}")


if __name__ == "__main__":
    main()
