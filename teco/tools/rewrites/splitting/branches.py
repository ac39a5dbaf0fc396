"""Brings loops out from under the `if` that ends a kernel, since a stage can only end in the kernel's own body."""

import ast

from teco.tools.knobs.syntax import find_all
from teco.tools.rewrites.draft import RewriteDraft, require


def lift_loops(draft: RewriteDraft, kernel: ast.FunctionDef) -> ast.FunctionDef:
    """The arm without loops returns early, and the other follows it. It returns the edited kernel."""
    while branch := _last_branch(kernel):
        editor, arms = draft.editor, [branch.body, branch.orelse]
        has_loops = [any(find_all(each, ast.For) for each in arm) for arm in arms]
        require(not all(has_loops) and all(editor.owns_its_lines(arm[0]) for arm in arms if arm))
        indent, deeper = editor.indent(branch), editor.indent(branch.body[0])
        require(not branch.orelse or editor.indent(branch.orelse[0]) == deeper)  # or it is an `elif`
        texts = [_lines_of(draft, arm) for arm in arms]
        test = ast.unparse(ast.UnaryOp(ast.Not(), branch.test)) if has_loops[0] else ast.unparse(branch.test)
        looping, other = texts if has_loops[0] else texts[::-1]
        lifted = [indent + line.removeprefix(deeper) if line.startswith(deeper) else line for line in looping]
        editor.remove_lines(branch)
        editor.insert_above(branch.lineno, "\n".join([f"{indent}if {test}:", *other, f"{deeper}return", *lifted, ""]))
        kernel = draft.apply_edits(kernel)
    return kernel


def _lines_of(draft: RewriteDraft, arm: list[ast.stmt]) -> list[str]:
    """With its comments."""
    if not arm:
        return []
    first = arm[0].lineno - len(draft.comments_above(arm[0].lineno))
    return draft.module.source.replace("\r\n", "\n").split("\n")[first - 1 : arm[-1].end_lineno]


def _last_branch(kernel: ast.FunctionDef) -> ast.If | None:
    """If it has a loop."""
    last = [each for each in kernel.body if not isinstance(each, ast.Return)][-1:]
    return next((each for each in last if isinstance(each, ast.If) and find_all(each, ast.For)), None)
