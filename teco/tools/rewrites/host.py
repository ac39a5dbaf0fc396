"""Rewrites of the code around a launch."""

import ast
import re
from collections.abc import Collection, Sequence

from teco.tools.knobs.autotune import Autotuner, autotuner
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.syntax import (
    argument,
    called,
    calls,
    constant,
    find_all,
    last_word,
    parameters,
    reads,
    stored,
)
from teco.tools.rewrites.analysis.paths import always_launches, always_reaches, may_write_before
from teco.tools.rewrites.draft import ATOMICS, RewriteDraft, address, addresses_and_masks

_UNFILLED = {"zeros": "empty", "zeros_like": "empty_like", "new_zeros": "new_empty"}
_METADATA = {"shape", "size", "stride", "numel", "device", "ndim", "dim", "is_cuda", "is_contiguous"}


def only_metadata(module: KernelModule, tensor: ast.Name, dtype: bool = True) -> bool:
    """Whether this use of a tensor ignores its values. Unless `dtype` is set, it must ignore that too."""
    user = module.parents[tensor]
    if isinstance(user, ast.Call) and called(user) in ("empty_like", "zeros_like"):
        return dtype or bool(argument(user, None, "dtype"))
    return last_word(user) in _METADATA or (
        dtype and last_word(user) in ("dtype", "element_size", "new_empty", "new_zeros")
    )


def fix_config(draft: RewriteDraft) -> None:
    """Passes the config that the autotuner chose for the last case, and removes the autotuner."""
    for kernel, launches in draft.kernels.items():
        tuner = autotuner(draft.module, draft.sites(kernel)[0], launches)
        if not tuner or remove_autotuner(draft, kernel, tuner):
            continue
        if not (isinstance(tuner.configs, ast.List) and len(tuner.configs.elts) == 1):
            tuner.pin(draft.editor, tuner.chosen)


def remove_autotuner(draft: RewriteDraft, kernel: ast.FunctionDef, tuner: Autotuner) -> bool:
    """False where it has hooks, or values that a launch could not spell."""
    hooked = tuner.pre_hook or any(argument(tuner.decorator, None, hook) for hook in ("pre_hook", "post_hook"))
    if hooked or tuner.other_keys or not draft.can_extend(kernel):
        return False
    draft.editor.remove_lines(tuner.decorator)
    keywords = {key: repr(value) for key, value in {**tuner.chosen, **tuner.options}.items()}
    for site in draft.sites(kernel):
        draft.editor.add_keywords(site.call, keywords)
    return True


def drop_fills(draft: RewriteDraft) -> None:
    """Leaves a buffer unfilled, or uncopied, when a kernel that only writes it is the first to use it."""
    writers: dict[ast.Call, list[LaunchSite]] = {}
    for site in draft.module.sites:
        for parameter, value in site.arguments.items():
            if isinstance(value, ast.Name) and (allocation := _overwritten(draft, site, parameter, value)):
                writers.setdefault(allocation, []).append(site)
    for allocation, sites in writers.items():
        if draft.launched.keys().isdisjoint(sites) or not always_launches(draft.module, allocation, sites):
            continue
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
    if not all(only_metadata(draft.module, name) for name in earlier):
        return None
    kernel = site.kernel
    if parameter not in parameters(kernel) or parameter in draft.read_through(kernel):
        return None
    stores = [store for store in calls(kernel, "store") if parameter in draft.variables_behind(kernel, address(store))]
    return allocation if stores and not may_leave_gaps(draft, kernel, stores) else None


def may_leave_gaps(draft: RewriteDraft, kernel: ast.FunctionDef, stores: Sequence[ast.Call]) -> bool:
    """Where an option, loaded indices or lengths decide what is stored, other inputs than the checks' could."""

    def follows_sizes(block: ast.stmt) -> bool:
        return not isinstance(block, ast.If) or draft.depends_on(kernel, block.test, "program_id")

    if not always_reaches(kernel.body, stores, follows_sizes):
        return True
    deciding = addresses_and_masks(stores)
    branches = [node for node in ast.walk(kernel) if isinstance(node, ast.If | ast.While | ast.For)]
    deciding += [node.iter if isinstance(node, ast.For) else node.test for node in branches]
    return any(draft.depends_on(kernel, part, "load") for part in deciding)


def writes_only_new_tensors(draft: RewriteDraft, site: LaunchSite, besides: Collection[str] = ()) -> bool:
    """A caller's tensor may be an operand, which only an operator's own result kept from being overwritten."""
    kernel = site.kernel
    targets = [*map(address, calls(kernel, "store", *ATOMICS)), *calls(kernel, *draft.module.kernels)]
    written = {name for target in targets for name in draft.tensors_behind(kernel, target)}
    given = [site.arguments.get(parameter) for parameter in written.difference(besides)]
    return all(each and re.search("empty|zeros|ones|full", called(draft.module.resolved(each))) for each in given)


def makes_contiguous_copy(draft: RewriteDraft, node: ast.AST) -> bool:
    """Whether it is a `contiguous()` that had something to copy."""
    match node:
        case ast.Call(ast.Attribute(attr="contiguous"), [], []):
            return draft.may_copy_with("clone", node)
    return False


def drop_copies(draft: RewriteDraft) -> None:
    """Drops `contiguous()` where the kernel is given every stride, and a sum over a single partial result."""
    for site in draft.launched:
        for parameter, buffer in site.arguments.items():
            made = draft.module.definition(buffer) if isinstance(buffer, ast.Name) else None
            if not (isinstance(buffer, ast.Name) and isinstance(made, ast.Call)):
                continue
            later = [name for name in reads(site.host) if name.lineno > (made.end_lineno or 0) and name is not buffer]
            users = [name for name in later if name.id == buffer.id and draft.module.definition(name) in (made, None)]
            if makes_contiguous_copy(draft, made):
                _drop_contiguous(draft, site, parameter, made, users)
            elif called(made) in ("empty", "new_empty", "zeros", "new_zeros"):
                _skip_sum_of_one(draft, site, parameter, made, users)


def _drop_contiguous(
    draft: RewriteDraft, site: LaunchSite, parameter: str, copy: ast.Call, users: list[ast.Name]
) -> None:
    module, kernel = draft.module, site.kernel
    assert isinstance(copy.func, ast.Attribute)
    # A buffer that is made like it would take on its strides.
    if not all(only_metadata(module, name) and not called(module.parents[name]) for name in users):
        return
    written = [address(call) for call in calls(kernel, "store", *ATOMICS)] + calls(kernel, *module.kernels)
    if any(parameter in draft.variables_behind(kernel, node) for node in written):
        return
    if loads_by_all_strides(draft, site, parameter) and not may_write_before(module, copy, site):
        name, statement = last_word(site.arguments[parameter]), module.statement(copy)
        if ast.unparse(statement) == f"{name} = {name}.contiguous()" and draft.editor.owns_its_lines(statement):
            draft.editor.remove_lines(statement)
        else:
            draft.editor.replace(copy, draft.operand(copy.func.value))


def loads_by_all_strides(draft: RewriteDraft, site: LaunchSite, parameter: str) -> bool:
    kernel = site.kernel
    name = last_word(site.arguments[parameter])
    unpacked = [
        node.targets[0] for node in find_all(site.host, ast.Assign) if ast.unparse(node.value) == f"{name}.shape"
    ]
    ranks = {len(each.elts) for each in unpacked if isinstance(each, ast.Tuple) and not find_all(each, ast.Starred)}
    loads = [address(load) for load in calls(kernel, "load")]
    behind = [found for node in loads if parameter in (found := draft.variables_behind(kernel, node))]
    strides = {
        ast.unparse(value) for key, value in site.arguments.items() if behind and all(key in each for each in behind)
    }
    return len(ranks) == 1 and all(f"{name}.stride({axis})" in strides for axis in range(ranks.pop()))


def _skip_sum_of_one(
    draft: RewriteDraft, site: LaunchSite, parameter: str, allocation: ast.Call, users: list[ast.Name]
) -> None:
    """Kernels that split a dimension sum over the parts even when there is one, which only copies it."""
    shape = (
        allocation.args[0].elts if allocation.args and isinstance(allocation.args[0], ast.Tuple) else allocation.args
    )
    readers = [name for name in users if not only_metadata(draft.module, name)]
    floats = all("float" in launch.pointers.get(parameter, "") for launch in draft.launched[site])
    if len(shape) < 2 or not isinstance(parts := shape[0], ast.Name) or len(readers) != 1 or not floats:
        return
    total = draft.module.parents.get(draft.module.parents[readers[0]])
    if not (isinstance(total, ast.Call) and called(total) == "sum" and len(total.args + total.keywords) == 1):
        return
    is_over_parts = constant(argument(total, 0, "dim")) == 0 and stored(site.host).count(parts.id) == 1
    if is_over_parts and draft.may_copy_with("sum", total):
        choice = f"{readers[0].id}.squeeze(0) if {parts.id} == 1 else {draft.editor.text(total)}"
        outer = draft.module.parents[total]
        if not isinstance(outer, ast.IfExp):
            draft.editor.replace(total, choice if isinstance(outer, ast.stmt) else f"({choice})")
