"""Lets a kernel read a tensor through its strides, where the host made a contiguous copy for it.

The host keeps an unfilled tensor in the copy's place, so its sizes and strides stay, and the kernel may write it. The
kernel's offsets into that tensor are turned into offsets into the original.
"""

import ast
import contextlib
from dataclasses import dataclass, replace

from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import (
    calls,
    constant,
    divisions,
    find_all,
    last_word,
    names,
    reads,
    stored,
)
from teco.tools.rewrites.analysis.paths import always_launches, may_write_before
from teco.tools.rewrites.analysis.pointers import PointerUses, pointer_uses
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, addresses_and_masks, require
from teco.tools.rewrites.host import (
    loads_by_all_strides,
    makes_contiguous_copy,
    may_leave_gaps,
    only_metadata,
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
    """Turns an offset into a contiguous copy into one into the tensor itself. Tuples need Triton 3.3."""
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
    call: ast.Call
    statement: ast.stmt  # that makes it, with any `if not x.is_contiguous():` around it
    uses: PointerUses
    conditions: tuple[str, ...] = ()  # in the host's words: where one fails, the copy is still made

    def variable(self, suffix: str) -> str:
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
        draft.editor.insert_above_comments(line, _HELPERS.replace("    ", draft.indent_step(first.body[0])))


def _copy(draft: RewriteDraft, site: LaunchSite, parameter: str) -> _Copy:
    module, kernel = draft.module, site.kernel
    call, statement, links = _origin(draft, site.arguments[parameter])
    copy = _Copy(parameter, call, statement, uses := pointer_uses(module, kernel, parameter))
    require(uses.loads and draft.sites(kernel) == [site] and not site.compiled_launch and kernel in module.tree.body)
    added = list(map(copy.variable, ("copy", "source", "layout", "offset")))
    require(draft.can_extend(kernel, *added) and {*names(site.host), *stored(site.host)}.isdisjoint(added))
    require(draft.editor.owns_its_lines(statement) and not _is_in_loop(draft, site.call))
    require(not may_write_before(module, call, site))
    # Nothing else may need the copy's values before the kernel has written them.
    last = (site.call.end_lineno or 0) if uses.stores else len(module.source)
    later = [name for name in reads(site.host) if (statement.end_lineno or 0) < name.lineno <= last]
    users = [name for name in later if name.id in {link.id for link in links} and name not in links]
    require(all(only_metadata(module, name) for name in users))
    if not uses.stores:
        require(not loads_by_all_strides(draft, site, parameter))  # there, dropping the copy is enough
        return copy
    # A load must not be meant to see a store.
    first = min(uses.stores, key=lambda store: store.lineno)
    require(all(load.lineno < first.lineno or load in ast.walk(first) for load in uses.loads))
    require(not any(_is_in_loop(draft, store) for store in uses.stores))
    require(always_launches(module, statement, [site]) and not may_leave_gaps(draft, kernel, uses.stores))
    return replace(copy, conditions=_without_remainders(draft, site, copy))


def _origin(draft: RewriteDraft, node: ast.expr) -> tuple[ast.Call, ast.stmt, list[ast.Name]]:
    """The copy behind an argument, its statement, and the variables on the way. Another shape moves no element."""
    module, links = draft.module, list[ast.Name]()
    while True:
        match node:
            case ast.Call() if makes_contiguous_copy(draft, node):
                statement = module.statement(node)
                require(not isinstance(statement, ast.Assign) or len(statement.targets) == 1)
                return node, statement, links
            case ast.Call(ast.Attribute(inner, "view" | "reshape" | "flatten"), sizes, []):
                require(not any("torch" in names(size) or last_word(size).endswith("dtype") for size in sizes))
                node = inner
            case ast.Name() if isinstance(value := module.definition(node), ast.expr):
                links.append(node)
                node = value
            case ast.Name():
                return *_conditional_copy(draft, node), [*links, node]
            case _:
                raise DeclinedError


def _conditional_copy(draft: RewriteDraft, variable: ast.Name) -> tuple[ast.Call, ast.stmt]:
    """The call and the `if` of `if not x.is_contiguous(): x = x.contiguous()`, which must be the last to set it."""
    module, name = draft.module, variable.id
    blocks = (block for block in module.earlier(module.statement(variable)) if isinstance(block, list))
    setter = next((each for block in blocks for each in reversed(block) if name in stored(each)), None)
    if not setter or ast.unparse(setter) != f"if not {name}.is_contiguous():\n    {name} = {name}.contiguous()":
        raise DeclinedError
    require(makes_contiguous_copy(draft, call := calls(setter, "contiguous")[0]))
    return call, setter


def _is_in_loop(draft: RewriteDraft, node: ast.AST) -> bool:
    return any(isinstance(each, ast.For | ast.While) for each in draft.module.ancestors(node))


def _without_remainders(draft: RewriteDraft, site: LaunchSite, copy: _Copy) -> tuple[str, ...]:
    """A kernel that cuts a size into halves or groups leaves the remainder as the copy had it."""
    blocks = {node for call in calls(site.kernel, "arange") for node in ast.walk(call)}
    conditions = []
    for source in draft.module.sources_of(site.kernel, addresses_and_masks(copy.uses.stores)):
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
        source, layout, offset = map(copy.variable, ("source", "layout", "offset"))
        passed |= {source: source, layout: layout}
        _edit_host(draft, copy)
        draft.prepend(site.kernel, f"{offset} = tl.zeros((), tl.int64)")
        for load in copy.uses.loads:
            editor.change(address(load), f"{source} + strided({{}}, {layout})".format)
        for store in copy.uses.stores:
            editor.change(address(store), f"{copy.parameter} + {{}}".format)
        for name in copy.uses.mentions:
            editor.replace(name, offset)
        for name in copy.uses.dtype_reads:
            editor.replace(name, copy.parameter)
    draft.add_parameters(site.kernel, passed)
    editor.add_keywords(site.call, passed)


def _edit_host(draft: RewriteDraft, copy: _Copy) -> None:
    assert isinstance(copy.call.func, ast.Attribute)
    tensor = draft.editor.text(copy.call.func.value)
    if copy.conditions:
        tensor += f" if {' and '.join(copy.conditions)} else {draft.editor.text(copy.call)}"
    rest = f"{copy.variable('source')}, {copy.variable('layout')} = without_copy({tensor})"
    match draft.module.parents[copy.call]:
        case ast.Assign([ast.Name(name)]):
            draft.editor.replace(copy.statement, f"{name}, {rest}")
        case _:
            draft.insert_before(copy.statement, f"{copy.variable('copy')}, {rest}")
            draft.editor.replace(copy.call, copy.variable("copy"))
