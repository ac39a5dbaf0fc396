"""Rewrites of the code around a launch."""

import ast

from teco.tools.knobs.autotune import autotuner
from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import argument, called, calls, last_word, parameters, reads
from teco.tools.rewrites.draft import RewriteDraft, address

_UNFILLED = {"zeros": "empty", "zeros_like": "empty_like", "new_zeros": "new_empty"}
_METADATA = {"shape", "size", "stride", "numel", "dtype", "device", "ndim", "dim", "is_cuda", "is_contiguous"}


def fix_config(draft: RewriteDraft) -> None:
    """Passes the config that the autotuner chose for the last case, and removes the autotuner."""
    for kernel, launches in draft.kernels.items():
        sites = draft.sites(kernel)
        if not (tuner := autotuner(draft.module, sites[0], launches)):
            continue
        hooked = tuner.pre_hook or any(argument(tuner.decorator, None, hook) for hook in ("pre_hook", "post_hook"))
        if not (hooked or tuner.other_keys) and draft.can_extend(kernel):
            draft.editor.remove_lines(tuner.decorator)
            for site in sites:
                keywords = {key: repr(value) for key, value in {**tuner.chosen, **tuner.options}.items()}
                draft.editor.add_keywords(site.call, keywords)
        elif not (isinstance(tuner.configs, ast.List) and len(tuner.configs.elts) == 1):
            tuner.pin(draft.editor, tuner.chosen)


def drop_fills(draft: RewriteDraft) -> None:
    """Leaves a buffer unfilled, or uncopied, when a kernel that only writes it is the first to use it."""
    allocations = [
        allocation
        for site in draft.launched
        for parameter, value in site.arguments.items()
        if isinstance(value, ast.Name) and (allocation := _overwritten(draft, site, parameter, value))
    ]
    for allocation in dict.fromkeys(allocations):
        assert isinstance(allocation.func, ast.Attribute)
        owner = draft.editor.text(allocation.func.value)
        if called(allocation) == "clone":
            draft.editor.replace(allocation, f"torch.empty_like({owner})")
        else:
            draft.editor.replace(allocation.func, f"{owner}.{_UNFILLED[called(allocation)]}")


def _overwritten(draft: RewriteDraft, site: LaunchSite, parameter: str, buffer: ast.Name) -> ast.Call | None:
    allocation = draft.module.definition(buffer)
    if not (isinstance(allocation, ast.Call) and isinstance(allocation.func, ast.Attribute)):
        return None
    copies = called(allocation) == "clone" and not allocation.args and not allocation.keywords
    if not copies and called(allocation) not in _UNFILLED:
        return None
    uses = [name for name in reads(site.host) if name.id == buffer.id and name is not buffer]
    earlier = [name for name in uses if allocation.lineno < name.lineno <= (site.call.end_lineno or 0)]
    if any(last_word(draft.module.parents[name]) not in _METADATA for name in earlier):
        return None
    kernel = site.kernel
    if parameter not in parameters(kernel) or parameter in draft.read_through(kernel):
        return None
    stores = [store for store in calls(kernel, "store") if parameter in draft.variables_behind(kernel, address(store))]
    # Where loaded indices or lengths decide what is stored, other inputs than the checks' could leave gaps.
    deciding = [part for store in stores for part in (address(store), argument(store, 2, "mask")) if part]
    branches = [node for node in ast.walk(kernel) if isinstance(node, ast.If | ast.While | ast.For)]
    deciding += [node.iter if isinstance(node, ast.For) else node.test for node in branches]
    return allocation if stores and not any(draft.depends_on(kernel, part, "load") for part in deciding) else None
