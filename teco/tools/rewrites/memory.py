"""Rewrites that stop a kernel from waiting on memory."""

import ast

from teco.tools.knobs.module import decorator
from teco.tools.knobs.syntax import argument, called, calls, constant, find_all
from teco.tools.rewrites.analysis.accesses import shared_tensors
from teco.tools.rewrites.draft import ATOMICS, RewriteDraft

_STAGES = "3"


def pipeline_loops(draft: RewriteDraft) -> None:
    """Asks for the next trips' loads early, which Triton does unasked only for the operands of a dot."""
    for kernel in draft.kernels:
        if calls(kernel, "dot", *ATOMICS, *draft.module.kernels) or not draft.can_extend(kernel, "num_stages"):
            continue
        early = [loop for loop in find_all(kernel, ast.For) if _may_load_early(draft, kernel, loop)]
        loops = [loop.iter for loop in early if isinstance(loop.iter, ast.Call)]
        sites = draft.sites(kernel)
        if not loops or not all(item.arg for site in sites for item in site.call.keywords):
            continue
        for steps in loops:
            draft.editor.replace(steps.func, "tl.range")
            draft.editor.add_keywords(steps, {"num_stages": "num_stages"})
        draft.add_parameters(kernel, ["num_stages: tl.constexpr"])
        for site in sites:
            given = site.arguments.get("num_stages")
            if given and constant(draft.module.resolved(given)) == 1:  # which would turn it off
                draft.editor.replace(given, _STAGES)
            elif not given and not decorator(kernel, "autotune"):
                draft.editor.add_keywords(site.call, {"num_stages": _STAGES})


def _may_load_early(draft: RewriteDraft, kernel: ast.FunctionDef, loop: ast.For) -> bool:
    """An innermost loop that loads, and stores to none of the tensors that it loads."""
    plain = isinstance(loop.iter, ast.Call) and called(loop.iter) == "range" and not loop.iter.keywords
    innermost = sum(isinstance(node, ast.For | ast.While) for node in ast.walk(loop)) == 1
    loads, stores = calls(loop, "load"), calls(loop, "store")
    rereads = any(store in stores and other in loads for store, other in shared_tensors(draft, kernel))
    return plain and innermost and bool(loads) and not rereads


def relax_atomics(draft: RewriteDraft) -> None:
    """Drops the fences around atomics that only accumulate. One whose result is read may be a lock."""
    for kernel in draft.kernels:
        atomics = calls(kernel, *ATOMICS)
        unread = all(isinstance(draft.module.parents[call], ast.Expr) for call in atomics)
        polls = any(argument(load, None, "volatile") for load in calls(kernel, "load"))  # so one may be a signal
        orders = calls(kernel, "atomic_cas", "atomic_xchg", "debug_barrier", *draft.module.kernels)
        if unread and not polls and not orders:
            for call in atomics:
                if not argument(call, 3, "sem"):
                    draft.editor.add_keywords(call, {"sem": '"relaxed"'})
