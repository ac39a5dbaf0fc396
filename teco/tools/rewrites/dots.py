"""Rewrites of kernels that multiply matrices."""

import ast

from teco.records.profile import Launch
from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.syntax import assignments, called, calls, find_all, last_word, names, parameters, reads
from teco.tools.rewrites.draft import RewriteDraft, address, program_axis, program_ids

_GROUP = "GROUP_SIZE_M"
_GROUP_SIZE = "8"
_INDEX_TYPES = {"int32", "int64"}


def use_native_inputs(draft: RewriteDraft) -> None:
    """Drops the upcasts when both operands of a dot are 16-bit loads. Their products are exact either way."""
    for kernel, launches in draft.kernels.items():
        narrowed: dict[ast.expr, ast.Call] = {}  # operand -> its upcast
        for dot in calls(kernel, "dot"):
            operands = [_without_transpose(operand) for operand in dot.args[:2]]
            upcasts = [upcast for operand in operands if (upcast := _upcast_load(draft, kernel, operand))]
            if len(upcasts) == 2 and _both_are_halves(draft, kernel, upcasts, launches):
                narrowed |= zip(operands, upcasts, strict=True)
        for upcast in dict.fromkeys(narrowed.values()):
            assert isinstance(upcast.func, ast.Attribute)
            draft.editor.replace(upcast, draft.editor.text(upcast.func.value))
            for name in reads(kernel):
                if name not in narrowed and draft.module.definition(name) is upcast:
                    draft.editor.replace(name, f"{name.id}.to({ast.unparse(upcast.args[0])})")


def _without_transpose(operand: ast.expr) -> ast.expr:
    if isinstance(operand, ast.Call) and called(operand) == "trans" and len(operand.args) == 1:
        return operand.args[0]
    return operand.value if isinstance(operand, ast.Attribute) and operand.attr == "T" else operand


def _upcast_load(draft: RewriteDraft, kernel: ast.FunctionDef, operand: ast.expr) -> ast.Call | None:
    value: ast.AST | None = operand
    if isinstance(operand, ast.Name):
        # Each other reader gets its own upcast, so it must be clear what each of them reads.
        updated = any(last_word(node.target) == operand.id for node in find_all(kernel, ast.AugAssign))
        clear = all(draft.module.definition(name) for name in reads(kernel) if name.id == operand.id)
        value = draft.module.definition(operand) if clear and not updated else None
    match value:
        case ast.Call(func=ast.Attribute(value=inner, attr="to"), args=[ast.Attribute(attr="float32")]):
            return value if called(draft.module.resolved(inner)) == "load" else None
    return None


def _both_are_halves(
    draft: RewriteDraft, kernel: ast.FunctionDef, upcasts: list[ast.Call], launches: list[Launch]
) -> bool:
    loads = [draft.module.resolved(upcast.func.value) for upcast in upcasts if isinstance(upcast.func, ast.Attribute)]
    behind = {
        name for load in loads if isinstance(load, ast.Call) for name in draft.variables_behind(kernel, address(load))
    }
    dtypes = [
        {dtype for name, dtype in launch.pointers.items() if name in behind} - _INDEX_TYPES for launch in launches
    ]
    halves = any(found <= {"float16", "bfloat16"} for found in dtypes)
    return not launches or (halves and all(len(found) == 1 for found in dtypes))


def group_programs(draft: RewriteDraft) -> None:
    """Walks the tiles of a product in bands, so that programs running together share operands in L2."""
    for kernel in draft.kernels:
        ordered = calls(kernel, "swizzle2d") or any("group" in name.lower() for name in parameters(kernel))
        dots = [dot for dot in footprint(kernel, draft.module.kernels, {}).dots if dot.loops]
        if ordered or not dots or not draft.can_extend(kernel, _GROUP, "tile_0", "tile_1"):
            continue
        indices = _tile_indices(draft, kernel, {last_word(dots[0].m), last_word(dots[0].n)})
        if _regroup_two_axes(draft, kernel, indices) or _regroup_one_axis(draft, kernel, indices):
            draft.add_parameters(kernel, [f"{_GROUP}: tl.constexpr"])
            for site in draft.sites(kernel):
                draft.editor.add_keywords(site.call, {_GROUP: _GROUP_SIZE})


def _tile_indices(draft: RewriteDraft, kernel: ast.FunctionDef, sides: set[str]) -> list[ast.expr]:
    """Whatever is multiplied by a side of the result's tile."""
    products = [node for node in find_all(kernel, ast.BinOp) if isinstance(node.op, ast.Mult)]
    pairs = [pair for node in products for pair in ((node.left, node.right), (node.right, node.left))]
    return [draft.module.resolved(index) for index, side in pairs if last_word(side) in sides]


def _regroup_two_axes(draft: RewriteDraft, kernel: ast.FunctionDef, indices: list[ast.expr]) -> bool:
    if not {0, 1} <= set(map(program_axis, indices)):
        return False
    if any(calls(draft.module.kernels[called(call)], "program_id") for call in calls(kernel, *draft.module.kernels)):
        return False
    # Axis 0 is the one that the GPU counts through first.
    draft.prepend(
        kernel,
        "tile_1, tile_0 = tl.swizzle2d(",
        f"    tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), {_GROUP}",
        ")",
    )
    for axis in (0, 1):
        for call in program_ids(kernel, axis):
            draft.editor.replace(call, f"tile_{axis}")
    return True


def _regroup_one_axis(draft: RewriteDraft, kernel: ast.FunctionDef, indices: list[ast.expr]) -> bool:
    """After `row = pid // columns` and `column = pid % columns`."""
    found: dict[type, tuple[ast.stmt, str, str]] = {}
    for statement in kernel.body:
        for target, value in assignments(statement):
            if value not in indices or not isinstance(value, ast.BinOp):
                continue
            if program_axis(draft.module.resolved(value.left)) == 0:
                text = draft.editor.text(value.right)
                divisor = text if isinstance(value.right, ast.Name | ast.Call) else f"({text})"
                found[type(value.op)] = (statement, last_word(target), divisor)
    if not found.keys() >= {ast.FloorDiv, ast.Mod}:
        return False
    (first, row, columns), (second, column, same) = found[ast.FloorDiv], found[ast.Mod]
    start, end = sorted(map(kernel.body.index, (first, second)))
    if columns != same or any({row, column} & names(between) for between in kernel.body[start : end + 1]):
        return False
    arguments = f"{row}, {column}, tl.num_programs(0) // {columns}, {columns}, {_GROUP}"
    draft.editor.insert_after(kernel.body[end], f"{row}, {column} = tl.swizzle2d({arguments})")
    return True
