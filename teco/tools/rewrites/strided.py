"""Lets a kernel read a tensor through its strides, where the host made a contiguous copy for it.

The host keeps an unfilled tensor in the copy's place, so its sizes and strides stay, and the kernel may write it. The
kernel's offsets into that tensor are turned into offsets into the original.
"""

import ast
import contextlib
from dataclasses import dataclass, replace

from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import (
    argument,
    calls,
    constant,
    divisions,
    find_all,
    is_variable,
    last_word,
    names,
    reads,
    stored,
)
from teco.tools.rewrites.analysis.pointers import PointerUses, pointer_uses
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, require
from teco.tools.rewrites.host import (
    contiguous_copy,
    loads_by_all_strides,
    only_metadata,
    stores_depend_on_data,
    writes_only_new_tensors,
)

_HELPERS = '''\
def without_copy(tensor):
    """Like `contiguous()`, but leaves a copy unfilled. Also gives the tensor to read, and its layout if it has one."""
    if tensor.is_contiguous() or tensor.numel() >= 2**31 or (tensor.requires_grad and torch.is_grad_enabled()):
        tensor = tensor.contiguous()
        return tensor, tensor, None
    return tensor.new_empty(tensor.shape), tensor, (tuple(tensor.shape), tensor.stride())


@triton.jit
def strided(offset, layout):
    """Turns an offset into a contiguous copy into one into the tensor itself."""
    if layout is not None:
        rest, offset = offset.to(tl.int32), tl.zeros_like(offset)
        for axis in tl.static_range(len(layout[0]) - 1, 0, -1):
            offset += (rest % layout[0][axis]).to(tl.int64) * layout[1][axis]
            rest //= layout[0][axis]
        offset += rest.to(tl.int64) * layout[1][0]
    return offset


'''


@dataclass(frozen=True)
class _Copy:
    parameter: str
    variable: str  # the host's
    call: ast.Call
    uses: PointerUses
    conditions: tuple[str, ...] = ()  # in the host's words: where one fails, the copy is still made

    def in_kernel(self, suffix: str) -> str:
        return f"{self.parameter.removesuffix('_ptr')}_{suffix}"


def read_through_strides(draft: RewriteDraft) -> None:
    module, edited = draft.module, []
    if "torch" not in module.global_names or {"strided", "without_copy"} & {*module.functions, *names(module.tree)}:
        return
    for site in draft.launched:
        copies = []
        for parameter in site.arguments:
            with contextlib.suppress(DeclinedError):
                copies.append(_copy(draft, site, parameter))
        # A caller's tensor may be the original, which only the copy kept from being overwritten.
        if copies and writes_only_new_tensors(draft, site, {copy.parameter for copy in copies}):
            _edit(draft, site, copies)
            edited.append(site.kernel)
    if edited:
        first = min(edited, key=lambda kernel: kernel.lineno)
        line = min(each.lineno for each in first.decorator_list)
        draft.insert_above_comments(line, _HELPERS)


def _copy(draft: RewriteDraft, site: LaunchSite, parameter: str) -> _Copy:
    module, kernel, buffer = draft.module, site.kernel, site.arguments[parameter]
    if not (isinstance(buffer, ast.Name) and (call := contiguous_copy(draft, buffer))):
        raise DeclinedError
    copy = _Copy(parameter, buffer.id, call, uses := pointer_uses(module, kernel, parameter))
    require(uses.loads and draft.sites(kernel) == [site] and not site.compiled_launch and kernel in module.tree.body)
    require(draft.can_extend(kernel, *map(copy.in_kernel, ("source", "layout", "offset"))))
    require({f"{buffer.id}_source", f"{buffer.id}_layout"}.isdisjoint([*names(site.host), *stored(site.host)]))
    statement = module.statement(call)
    require(
        isinstance(statement, ast.Assign) and [is_variable(each, buffer.id) for each in statement.targets] == [True]
    )
    require(_loops_around(draft, site.call) <= _loops_around(draft, call))
    # Nothing else may need the copy's values before the kernel has written them, or change the original before then.
    last = (site.call.end_lineno or 0) if uses.stores else len(module.source)
    later = [name for name in reads(site.host) if name.lineno > (call.end_lineno or 0) and name is not buffer]
    users = [name for name in later if name.id == buffer.id and name.lineno <= last]
    users += [name for name in later if name.id in names(call) and name.lineno < site.call.lineno]
    require(all(only_metadata(module, name) for name in users))
    if not uses.stores:
        require(not loads_by_all_strides(draft, site, parameter))  # there, dropping the copy is enough
        return copy
    # A load must not be meant to see a store.
    first = min(uses.stores, key=lambda store: store.lineno)
    require(all(load.lineno < first.lineno or load in ast.walk(first) for load in uses.loads))
    require(not any(_loops_around(draft, store) for store in uses.stores))
    require(not stores_depend_on_data(draft, kernel, uses.stores))
    return replace(copy, conditions=_without_remainders(draft, site, copy))


def _loops_around(draft: RewriteDraft, node: ast.AST) -> set[ast.AST]:
    return {each for each in draft.module.ancestors(node) if isinstance(each, ast.For | ast.While)}


def _without_remainders(draft: RewriteDraft, site: LaunchSite, copy: _Copy) -> tuple[str, ...]:
    """A kernel that cuts a size into halves or groups leaves the remainder as the copy had it."""
    places = [part for store in copy.uses.stores for part in (address(store), argument(store, 2, "mask")) if part]
    blocks = {node for call in calls(site.kernel, "arange") for node in ast.walk(call)}
    conditions = []
    for source in draft.module.sources_of(site.kernel, places):
        for size, divisor in divisions(source):
            given = site.arguments.get(last_word(size))
            if size not in blocks and given and constant(divisor) and not constant(given):
                since = [name for name in find_all(site.host, ast.Name) if name.lineno >= copy.call.lineno]
                require(names(given).isdisjoint(name.id for name in since if isinstance(name.ctx, ast.Store)))
                conditions.append(f"{draft.operand(given)} % {constant(divisor)} == 0")
    return tuple(dict.fromkeys(conditions))


def _edit(draft: RewriteDraft, site: LaunchSite, copies: list[_Copy]) -> None:
    editor, passed = draft.editor, dict[str, str]()
    for copy in copies:
        source, layout, offset = map(copy.in_kernel, ("source", "layout", "offset"))
        passed |= {source: f"{copy.variable}_source", layout: f"{copy.variable}_layout"}
        assert isinstance(copy.call.func, ast.Attribute)
        tensor = editor.text(copy.call.func.value)
        if copy.conditions:
            tensor += f" if {' and '.join(copy.conditions)} else {editor.text(copy.call)}"
        given = f"without_copy({tensor})"
        editor.replace(
            draft.module.statement(copy.call), f"{copy.variable}, {passed[source]}, {passed[layout]} = {given}"
        )
        draft.prepend(site.kernel, f"{offset} = tl.zeros((), tl.int64)")
        for load in copy.uses.loads:
            editor.change(address(load), f"{source} + strided({{}}, {layout})".format)
        for store in copy.uses.stores:
            editor.change(address(store), f"{copy.parameter} + {{}}".format)
        for name in copy.uses.mentions:
            editor.replace(name, offset)
    draft.add_parameters(site.kernel, passed)
    editor.add_keywords(site.call, passed)
