"""What may happen on the way from one statement to another."""

import ast
from collections.abc import Callable, Collection, Sequence

from teco.tools.knobs.module import KernelModule, LaunchSite, constexprs
from teco.tools.knobs.syntax import argument, called, calls, find_all, names, parameters, stored


def always_reaches(
    statements: Sequence[ast.stmt], goals: Collection[ast.AST], is_entered: Callable[[ast.stmt], bool] = lambda _: False
) -> bool:
    """Whether no path leaves the statements without passing a goal. `is_entered` vouches for a branch or a loop."""

    def reaches(block: Sequence[ast.stmt]) -> bool:
        return always_reaches(block, goals, is_entered)

    for statement in statements:
        holds_goal = any(node in goals for node in ast.walk(statement))
        match statement:
            case ast.If() | ast.For() | ast.While() if is_entered(statement):
                if reaches(statement.body) or reaches(statement.orelse):
                    return True
                continue
            case ast.If() if reaches(statement.body) and reaches(statement.orelse):
                return True
            case ast.With() | ast.Try() if reaches(statement.body):
                return True
            case ast.Expr() | ast.Assign() if holds_goal:
                return True
        if any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in ast.walk(statement)):
            return False
    return False


def always_launches(module: KernelModule, made: ast.AST, sites: Collection[LaunchSite]) -> bool:
    """Whether one of the launches follows the statement that makes a tensor, whatever the arguments are."""
    statement = module.statement(made)
    block = module.block(statement)
    return always_reaches(block[block.index(statement) :], [site.call for site in sites])


def may_write_before(module: KernelModule, made: ast.expr, site: LaunchSite) -> bool:
    """Whether the host may change some tensor between the two. Any tensor may be a view of the one that matters."""
    start = module.statement(made).end_lineno or 0
    for statement in (each for each in find_all(site.host, ast.stmt) if start < each.lineno < site.call.lineno):
        if isinstance(statement, ast.Expr | ast.AugAssign):
            return True
        if isinstance(statement, ast.Assign):
            if any(find_all(target, ast.Subscript) for target in statement.targets):
                return True
            for call in find_all(statement, ast.Call):
                is_launch = isinstance(call.func, ast.Subscript)
                if is_launch or called(call).endswith("_") or argument(call, None, "out"):
                    return True
    return False


def is_static(kernel: ast.FunctionDef, test: ast.expr) -> bool:
    """Whether the compiler settles the condition, and so sees just one arm."""
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot):
        return True
    is_known = names(test) & {*parameters(kernel), *stored(kernel)} <= set(constexprs(kernel))
    return is_known and not calls(test, "program_id", "num_programs")
