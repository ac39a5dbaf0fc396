"""Merges a TritonBench file with a copy in which every function differs, and inspects the result."""

import ast
import builtins
import re

from teco.source.definitions import Definitions
from tests.dispatch.builders import emit_winner


def merged(path):
    source = re.split(r"#{50,}", path.read_text(encoding="utf-8"))[0]
    tree = ast.parse(source)
    last = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)][-1]
    name = last.name + ".apply" * isinstance(last, ast.ClassDef)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body.append(ast.Pass())
    return source, last.name, emit_winner(source, ast.unparse(tree), name=name)


def problems_in(path):
    source, root, module = merged(path)
    before, after = Definitions(source, "before"), Definitions(module, "after")

    def undefined(file):
        return {name for s in file.statements for name in s.uses} - file.names - set(dir(builtins))

    problems = [f"{name} is gone" for name in before.names - after.names]
    problems += [f"{name} is undefined" for name in undefined(after) - undefined(before)]
    bound = set()
    for statement in after.statements:
        bound |= statement.binds | {item.binds for item in statement.imports}
        problems += [f"{name} is used too early" for name in (statement.uses_on_import & after.names) - bound]
    # The variant must be a complete copy that leans on none of the functions that it changed.
    functions = {node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    entry = re.search(r"return (\w+)\S*  # 2\.00x", module)[1]
    problems += [f"the variant uses the original's {name}" for name in after.closure([entry]) & functions]
    if len(after.closure([entry]) - after.imported) != len(before.closure([root]) - before.imported):
        problems.append("the variant needs other names than the original")
    return problems
