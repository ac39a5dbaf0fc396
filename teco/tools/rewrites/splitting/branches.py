"""Brings loops out from under the `if` that ends a kernel, since a stage can only end in the kernel's own body."""

import ast
import itertools
import re

from teco.tools.knobs.syntax import find_all
from teco.tools.rewrites.analysis.paths import is_static
from teco.tools.rewrites.draft import RewriteDraft, bracketed, negated, require


def lift_loops(draft: RewriteDraft, kernel: ast.FunctionDef) -> ast.FunctionDef:
    """The arm without loops returns early, and the other follows it. It returns the edited kernel."""
    while branch := _last_branch(kernel):
        editor, arms = draft.editor, [branch.body, branch.orelse]
        has_loops = [any(find_all(each, ast.For) for each in arm) for arm in arms]
        require(not all(has_loops) and all(editor.owns_its_lines(arm[0]) for arm in arms if arm))
        indent, deeper = editor.indent(branch), editor.indent(branch.body[0])
        require(not branch.orelse or editor.indent(branch.orelse[0]) == deeper)  # or it is an `elif`
        texts = [_lines_of(draft, arm) for arm in arms]
        test = _opposite(kernel, branch.test) if has_loops[0] else ast.unparse(branch.test)
        looping, other = texts if has_loops[0] else texts[::-1]
        other += [f"{deeper}return"] * (not any(isinstance(each, ast.Return) for each in arms[has_loops[0]]))
        lifted = [indent + line.removeprefix(deeper) if line.startswith(deeper) else line for line in looping]
        last = (branch.end_lineno or 0) + len(_comments_below(draft, (branch.orelse or branch.body)[-1]))
        editor.remove_lines(ast.Pass(lineno=branch.lineno, end_lineno=last))
        editor.insert_above(branch.lineno, "\n".join([f"{indent}if {test}:", *other, *lifted, ""]))
        kernel = draft.apply_edits(kernel)
    return kernel


def _opposite(kernel: ast.FunctionDef, test: ast.expr) -> str:
    match opposite := negated(test):
        case ast.UnaryOp(ast.Not(), inner) if inner is test:
            text = bracketed(test, ast.unparse(test))
            # At run time `not` takes only truth values, and `if` takes integers too.
            return f"not {text}" if is_static(kernel, test) or isinstance(test, ast.Compare) else f"{text} == 0"
    return ast.unparse(opposite)


def _lines_of(draft: RewriteDraft, arm: list[ast.stmt]) -> list[str]:
    """With its comments, also the one on the `if` or the `else`."""
    if not arm:
        return []
    lines, first = draft.editor.lines, arm[0].lineno - 1
    while lines[first - 1].strip()[:1] in ("", "#"):
        first -= 1
    on_header = [draft.editor.indent(arm[0]) + each for each in re.findall(r":\s*(#.*)", lines[first - 1])]
    return [*on_header, *lines[first : arm[-1].end_lineno], *_comments_below(draft, arm[-1])]


def _comments_below(draft: RewriteDraft, statement: ast.stmt) -> list[str]:
    start = draft.editor.indent(statement) + "#"
    return [*itertools.takewhile(lambda line: line.startswith(start), draft.editor.lines[statement.end_lineno :])]


def _last_branch(kernel: ast.FunctionDef) -> ast.If | None:
    """If it has a loop."""
    last = [each for each in kernel.body if not isinstance(each, ast.Return)][-1:]
    return next((each for each in last if isinstance(each, ast.If) and find_all(each, ast.For)), None)
