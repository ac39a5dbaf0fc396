"""Brings loops out from under the `if` that ends a kernel, so that a split finds them in the kernel's own body."""

import ast
import itertools
import re
from typing import TypeGuard

from teco.tools.knobs.syntax import find_all, names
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


def compile_one_arm(draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
    """Puts what follows a compile-time `return` under an `else`. Or Triton compiles it too, for any dtype."""
    while True:
        kernel = draft.apply_edits(kernel)
        early = [each for each in kernel.body[:-1] if returns_early(each) and is_static(kernel, each.test)]
        if not (early := [each for each in early if "STAGE" not in names(each.test) and not each.orelse]):
            return
        editor, branch = draft.editor, early[-1]
        indent, step, leaving = editor.indent(branch), draft.indent_step(branch), branch.body[-1]
        require(editor.owns_its_lines(leaving))
        first, last = (branch.end_lineno or 0) + 1, kernel.end_lineno or 0
        rest = [step * bool(line.strip()) + line for line in editor.lines[first - 1 : last]]
        if branch.body[1:]:
            rest.insert(0, f"{indent}else:")
        else:
            editor.replace(branch.test, _opposite(kernel, branch.test))
        editor.remove_lines(ast.Pass(lineno=leaving.lineno, end_lineno=last))
        editor.insert_above(last + 1, "".join(f"{line}\n" for line in rest))


def returns_early(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return)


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
