"""Moves elementwise torch operators into the kernel that reads their result, or that writes their operand."""

import ast
import contextlib
from dataclasses import dataclass, field

from teco.source.parsing import parse
from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import (
    argument,
    called,
    calls,
    find_all,
    last_word,
    names,
    parameters,
    reads,
    stored,
)
from teco.tools.rewrites.analysis.paths import may_write_before
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, address, number, require
from teco.tools.rewrites.host import only_metadata, writes_only_new_tensors

_FUNCTIONS = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid")},
    **{name: f"tl.{name}({{}})" for name in ("sin", "cos")},
    "relu": "tl.maximum({}, 0.0, propagate_nan=tl.PropagateNan.ALL)",
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_FLOATS = ("float16", "bfloat16", "float32")


@dataclass
class _Chain:
    """Elementwise operators on one tensor, as Triton code with `{}` for a float32 element."""

    code: str = "{}"
    scalars: list[str] = field(default_factory=list)  # the host's variables that it needs
    dtype: str = ""  # what the last operator casts to, as the host spells it

    @property
    def bare(self) -> str:
        """As an argument, which needs no brackets of its own."""
        return self.code[1:-1] if self.code.startswith("(") else self.code


def fuse_operators(draft: RewriteDraft) -> None:
    for site, launches in draft.launched.items():
        kernel, scalars = site.kernel, []
        if len(draft.sites(kernel)) > 1 or not draft.can_extend(kernel) or not site.spelt_out:
            continue
        for parameter, value in site.arguments.items():
            floats = all(launch.pointers.get(parameter) in _FLOATS for launch in launches)
            if floats and parameter in draft.pointers(kernel) and isinstance(value, ast.Name):
                with contextlib.suppress(DeclinedError):
                    accesses = _accesses(draft, kernel, parameter)
                    fuse = _fuse_into_loads if called(accesses[0]) == "load" else _fuse_into_stores
                    scalars += fuse(draft, site, parameter, value, accesses)
        if new := [name for name in dict.fromkeys(scalars) if name not in parameters(kernel)]:
            draft.add_parameters(kernel, new)
            draft.editor.add_keywords(site.call, {name: name for name in new})


def _accesses(draft: RewriteDraft, kernel: ast.FunctionDef, parameter: str) -> list[ast.Call]:
    """All loads or all stores, each through this pointer alone and with a mask rather than a block pointer."""
    every = calls(kernel, "load", "store", *ATOMICS, "make_block_ptr", "make_tensor_descriptor", *draft.module.kernels)
    behind = {
        call: draft.variables_behind(kernel, address(call) if called(call) in ("load", "store") else call)
        for call in every
    }
    own = [call for call in every if parameter in behind[call]]
    require({called(call) for call in own} in ({"load"}, {"store"}))
    floats = {name for launch in draft.kernels[kernel] for name, dtype in launch.pointers.items() if "int" not in dtype}
    require(all(behind[call] & floats <= {parameter} for call in own))
    return own


def _fuse_into_loads(
    draft: RewriteDraft, site: LaunchSite, parameter: str, buffer: ast.Name, loads: list[ast.Call]
) -> list[str]:
    module, editor = draft.module, draft.editor
    made = module.definition(buffer)
    if not isinstance(made, ast.expr):
        raise DeclinedError
    source, chain = _chain(draft, site, made)
    require(source is not made and chain.dtype in ("", "torch.float32"))
    require(writes_only_new_tensors(draft, site) and not may_write_before(module, made, site))
    later = [name for name in reads(site.host) if name.lineno > (made.end_lineno or 0) and name is not buffer]
    # Whatever else used the result would now see the operand, and the operand must not change before the launch.
    users = [name for name in later if name.id in (buffer.id, *names(source))]
    require(all(only_metadata(module, name, dtype=not chain.dtype) for name in users))
    require(not chain.dtype or not _dtype_is_read(draft, site.kernel, parameter))
    _require_unchanged(site, chain.scalars, made.lineno)
    text = draft.operand(source)
    # Like the operator's result, a clone has no gaps.
    editor.replace(
        made, text if called(source) == "contiguous" else f"{text} if {text}.is_contiguous() else {text}.clone()"
    )
    # Only a dot needs the result rounded, as torch did.
    rounding = f".to({parameter}.dtype.element_ty)" if calls(site.kernel, "dot") and not chain.dtype else ""
    for load in loads:
        value = chain.code.replace("{}", f"{editor.text(load)}.to(tl.float32)") + rounding
        mask, other = argument(load, 1, "mask"), argument(load, 2, "other")
        if mask and chain.code != "{}":
            value = f"tl.where({editor.text(mask)}, {value}, {editor.text(other) if other else 0.0})"
        editor.replace(load, value)
    return chain.scalars


def _fuse_into_stores(
    draft: RewriteDraft, site: LaunchSite, parameter: str, buffer: ast.Name, stores: list[ast.Call]
) -> list[str]:
    module, editor = draft.module, draft.editor
    allocation = module.definition(buffer)
    if not isinstance(allocation, ast.Call) or called(allocation) not in ("empty", "empty_like", "new_empty"):
        raise DeclinedError
    users = [name for name in reads(site.host) if name.id == buffer.id and name.lineno > allocation.lineno]
    users = [name for name in users if name is not buffer and module.definition(name) in (allocation, None)]
    readers = [name for name in users if not only_metadata(module, name, dtype=False)]
    require(len(readers) == 1 and readers[0].lineno > site.call.lineno and module.definition(readers[0]))
    statement = module.statement(readers[0])
    require(statement in module.block(module.statement(allocation)))
    result, chain = None, _Chain()
    for outer in (
        node for node in module.ancestors(readers[0]) if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp)
    ):
        with contextlib.suppress(DeclinedError):
            source, longer = _chain(draft, site, outer)
            result, chain = (outer, longer) if source is readers[0] else (result, chain)
    values = [value for store in stores if (value := argument(store, 1, "value"))]
    if not result or len(values) < len(stores):
        raise DeclinedError
    _require_unchanged(site, chain.scalars, site.call.lineno, statement.lineno)
    if chain.dtype:
        given = argument(allocation, None, "dtype")
        require(given and ast.unparse(given) == "torch.float32" and not _dtype_is_read(draft, site.kernel, parameter))
        _require_unchanged(site, sorted(names(parse(chain.dtype))), allocation.lineno, statement.lineno)
        editor.replace(given or allocation, chain.dtype)
    editor.replace(result, buffer.id)
    for value in values if chain.code != "{}" else ():
        editor.change(value, lambda text: chain.bare.replace("{}", f"tl.cast({text}, tl.float32)"))
    return chain.scalars


def _dtype_is_read(draft: RewriteDraft, kernel: ast.FunctionDef, parameter: str) -> bool:
    uses = [node.value for node in find_all(kernel, ast.Attribute) if node.attr in ("dtype", "type")]
    return any(parameter in draft.variables_behind(kernel, use) for use in uses)


def _require_unchanged(site: LaunchSite, variables: list[str], start: int, end: int = 0) -> None:
    """They hold the same on both lines. Without an end, that is the launch's."""
    between = [name for name in find_all(site.host, ast.Name) if start <= name.lineno < (end or site.call.lineno)]
    require(not any(isinstance(name.ctx, ast.Store) and name.id in variables for name in between))


def _chain(draft: RewriteDraft, site: LaunchSite, node: ast.expr, is_last: bool = True) -> tuple[ast.expr, _Chain]:
    """The tensor that the expression starts from, and what it does to it."""
    match node:
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            tensor, scalar = (right, left) if _is_scalar(draft, site, left) else (left, right)
            require(_is_scalar(draft, site, scalar))
            source, chain = _chain(draft, site, tensor, is_last=False)
            sides = [chain.code, draft.operand(scalar)][:: 1 if tensor is left else -1]
            return source, _Chain(
                f"({f' {_OPERATORS[type(op)]} '.join(sides)})", [*chain.scalars, *sorted(names(scalar))]
            )
        case ast.Call(func=ast.Attribute(value=owner, attr=word), args=given, keywords=[]):
            is_function = ast.unparse(owner) in ("torch", "F", "torch.nn.functional")
            if word in _FUNCTIONS and len(given) == is_function:
                source, chain = _chain(draft, site, given[0] if is_function else owner, is_last=False)
                return source, _Chain(_FUNCTIONS[word].replace("{}", chain.bare), chain.scalars)
            dtype = {"float": "torch.float32", "half": "torch.float16"}.get(word, "") if not given else ""
            if word == "to" and len(given) == 1 and last_word(given[0]) in ("dtype", *_FLOATS):
                dtype = ast.unparse(given[0])
            if dtype and is_last and not is_function:
                source, chain = _chain(draft, site, owner, is_last=False)
                return source, _Chain(chain.code, chain.scalars, dtype)
            require(word == "contiguous" and isinstance(owner, ast.Name))
            return node, _Chain()
    require(isinstance(node, ast.Name))
    return node, _Chain()


def _is_scalar(draft: RewriteDraft, site: LaunchSite, node: ast.expr) -> bool:
    """A literal, or a number that the kernel gets, or can be given, under the name that it has in the host."""
    if not isinstance(node, ast.Name) or not isinstance(site.host, ast.FunctionDef):
        return number(node) is not None and not calls(node, "float")
    if node.id in parameters(site.kernel):
        is_passed = last_word(site.arguments.get(node.id, site.call)) == node.id and node.id not in stored(site.kernel)
        return is_passed and node.id not in draft.pointers(site.kernel)
    declared = [item for item in site.host.args.args if item.annotation and last_word(item.annotation) == "float"]
    default = parameters(site.host).get(node.id)
    is_number = node.id in [item.arg for item in declared] or number(default) is not None
    return is_number and node.id not in stored(site.host) and draft.can_extend(site.kernel, node.id)
