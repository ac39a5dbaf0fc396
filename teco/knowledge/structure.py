"""What a kernel's code does: its loops, reductions, carried state and indirection. The code is parsed, never run."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from teco.records.profile import CaseProfile
from teco.source.parsing import parse

# The traits by which examples are matched, in the words that an example's page uses.
TRAITS = {
    "loop_reduction": "a loop that reduces into an accumulator",
    "online_softmax": "a running maximum with rescaling",
    "carried_state": "a loop that carries a state into its stores",
    "independent_trips": "a loop whose trips are independent",
    "repeated_passes": "several loops over the same input",
    "masked_trips": "a loop that runs on where a mask hides its work",
    "idle_programs": "programs that run on past the end of their sequence",
    "long_loop": "a long loop",
    "no_loop": "no loop",
    "row_reduction": "a reduction within a block",
    "block_scan": "a scan within a block",
    "one_row": "one-dimensional blocks",
    "dot": "tl.dot",
    "multiply_sum": "a matrix product written as multiply and sum",
    "gather": "addresses that are loaded from memory",
    "atomics": "atomics",
    "torch_copies": "torch's fills or copies beside the kernel",
    "torch_arithmetic": "torch's arithmetic beside the kernel",
    "multi_launch": "several kernels",
    "host_loop": "one kernel launched many times",
}

_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "xor_sum"}
_SCANS = {"cumsum", "cumprod", "associative_scan"}
_BLOCK_POINTERS = {"make_block_ptr", "make_tensor_descriptor"}
_WRITES = {"store", "atomic_add"}
_COPY = re.compile(r"zero|fill|full|ones|rand|clone|copy|contiguous|cat|pad")
_MANY_TRIPS = 16
_MINOR_SHARE = 0.1  # of a call's bytes: a kernel that moves less says little about the call

Flow = Mapping[str, set[str]]  # by variable, the variables and functions that its values are computed from


def structure_of(source: str, profiles: Sequence[CaseProfile]) -> tuple[str, ...]:
    """The TRAITS of the kernels that do most of the work, and of the call around them."""
    kernels = launched_kernels(parse(source), set(_main_kernels(profiles)))
    found = {name for kernel in kernels for name in (*kernel_features(kernel), *_loop_traits(kernel))}
    launches = [Counter(launch.kernel.function for launch in profile.launches) for profile in profiles]
    trips = [phase.trips for profile in profiles for launch in profile.launches for phase in launch.work.phases]
    copies = [bool(_COPY.search(operator.name)) for profile in profiles for operator in profile.torch_ops]
    derived = {
        "long_loop": max(trips, default=0) >= _MANY_TRIPS,
        "no_loop": kernels and "loop" not in found,
        "row_reduction": found & {"reduction", "softmax"},
        "one_row": kernels and "tiled" not in found,
        "torch_copies": any(copies),
        "torch_arithmetic": not all(copies),
        "block_scan": "scan" in found,
        "multi_launch": any(len(counts) > 1 for counts in launches),
        "host_loop": any(count > 2 for counts in launches for count in counts.values()),
    }
    return tuple(name for name in TRAITS if name in found or derived.get(name))


def launched_kernels(tree: ast.Module, launched: set[str]) -> list[ast.FunctionDef]:
    """The Triton functions that were launched, and those that they call. All of them if none is known."""
    jitted = {
        node.name: node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and "jit" in map(_last_name, node.decorator_list)
    }
    names = sorted(launched & jitted.keys()) or list(jitted)
    for name in names:  # the list grows as called functions are found
        names += sorted(_names(jitted[name]) & jitted.keys() - set(names))
    return [jitted[name] for name in names]


def kernel_features(kernel: ast.FunctionDef) -> Iterator[str]:
    nodes = [node for statement in kernel.body for node in ast.walk(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    # Python's own min and max take scalars, and reduce nothing.
    called = {_last_name(call) for call in calls if isinstance(call.func, ast.Attribute)}
    names = {name.casefold() for name in map(_last_name, nodes)}
    values = dict(_assignments(kernel))
    dots = _calls(kernel, {"dot", "dot_scaled"})
    operands = [values.get(_last_name(each), each) for dot in dots for each in dot.args[:2]]
    sums = [values.get(_last_name(call.args[0]), call.args[0]) for call in _calls(kernel, {"sum"}) if call.args]
    addresses = [call.args[0] for call in _calls(kernel, {"load", *_WRITES}) if call.args]
    features = {
        "dot": dots,
        "chained_dots": len(dots) > 1 and {"q", "k"} <= {part for name in names for part in name.split("_")},
        "upcast_dot": any(_is_upcast_load(operand) for operand in operands),
        "multiply_sum": any(
            isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mult) and _broadcasts(each) for each in sums
        ),
        "softmax": "softmax" in called
        or (called & {"exp", "exp2"} and called & {"max", "maximum"} and "sum" in called),
        "norm": called & {"sqrt", "rsqrt"} and "sum" in called,
        "reduction": called & _REDUCTIONS,
        "scan": called & _SCANS,
        "sort": called & {"sort", "topk"},
        "dropout": "rand" in called,
        "transpose": called & {"trans", "permute"},
        "atomics": any(name.startswith("atomic_") for name in called),
        "loop": _loops(kernel),
        "masked": any(word.arg in ("mask", "boundary_check") for call in calls for word in call.keywords),
        "block_pointers": called & _BLOCK_POINTERS,
        "tiled": _broadcasts(kernel) or called & _BLOCK_POINTERS,
        "autotuned": "autotune" in map(_last_name, kernel.decorator_list),
        "causal": any("causal" in name for name in names),
        "gather": "load" in _sources(_flow(kernel), addresses),
    }
    return (name for name, present in features.items() if present)


def _main_kernels(profiles: Sequence[CaseProfile]) -> Iterator[str]:
    for profile in profiles:
        moved: dict[str, float] = defaultdict(float)
        for launch in profile.launches:
            moved[launch.kernel.function] += launch.work.bytes_moved
        yield from (name for name, size in moved.items() if size >= _MINOR_SHARE * sum(moved.values()))


def _loop_traits(kernel: ast.FunctionDef) -> Iterator[str]:
    flow, loops = _flow(kernel), _loops(kernel)
    inner = {id(each) for loop in loops for each in _loops(loop) if each is not loop}
    parameters = {each.arg for each in kernel.args.args if not each.annotation}
    inputs = [_inputs(loop, kernel) & parameters for loop in loops if id(loop) not in inner]
    if any(count > 1 for count in Counter(name for names in inputs for name in names).values()):
        yield "repeated_passes"
    if loops and not any(isinstance(node, ast.Return) for node in ast.walk(kernel)) and _is_ragged(kernel, flow):
        yield "idle_programs"
    for loop in loops:
        own = _flow(loop)
        state = {name for name in _carried(loop) if "load" in _sources(own, [ast.Name(name)])}
        writes = [call for call in _calls(loop, _WRITES) if call.args[1:]]
        if state:
            # A store under a condition ends a tile of a persistent kernel, and not a step of a scan.
            seldom = [call for node in loop.body if isinstance(node, ast.If) for call in _calls(node, _WRITES)]
            stored = _sources(own, [call.args[1] for call in writes if call not in seldom])
            yield "carried_state" if state & stored else "loop_reduction"
        elif any(_names(call.args[1]) for call in writes) and len(inputs) == 1 and id(loop) not in inner:
            yield "independent_trips"
        if state and _calls(loop, {"exp", "exp2"}) and _calls(loop, {"max", "maximum"}):
            yield "online_softmax"
        if isinstance(loop, ast.For) and _masks_whole_trips(loop, flow):
            yield "masked_trips"


def _carried(loop: ast.For | ast.While) -> set[str]:
    """The variables that a trip reads before it assigns them."""
    assigned: set[str] = set()
    read_first: set[str] = set()
    for name, value in _assignments(loop):
        read_first |= _names(value) - assigned
        assigned.add(name)
    return read_first & assigned


def _masks_whole_trips(loop: ast.For, flow: Flow) -> bool:
    """Whether the counter is compared with a position or a length that the loop's bounds ignore."""
    bounds, counter = _sources(flow, [loop.iter]), _last_name(loop.target)
    for pair in filter(None, map(_compared, ast.walk(loop))):
        sides = [_sources(flow, [side], stop_at=counter) for side in pair]
        for own, other in (sides, sides[::-1]):
            if counter in own and "load" not in own and counter not in other and other & {"program_id", "load"}:
                return not bounds & {"program_id", "load"}
    return False


def _is_ragged(kernel: ast.FunctionDef, flow: Flow) -> bool:
    """Whether a block that the program's id selects is masked by a loaded length."""
    for left, right in filter(None, map(_compared, ast.walk(kernel))):
        own = _sources(flow, [left])
        if {"program_id", "arange"} <= own and "load" not in own and "load" in _sources(flow, [right]):
            return True
    return False


def _compared(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The sides of a comparison, or of a distance between rows and columns."""
    match node:
        case ast.Compare(left, _, [right]) | ast.BinOp(ast.Subscript() as left, ast.Sub(), ast.Subscript() as right):
            return left, right
    return None


def _inputs(loop: ast.AST, kernel: ast.FunctionDef) -> set[str]:
    """The names that its loads' addresses start from."""
    starts = {name: _start(value) for name, value in reversed([*_assignments(kernel)])}
    found = {_start(call.args[0]) for call in _calls(loop, {"load"}) if call.args}
    return {starts.get(name, name) for name in found}


def _start(address: ast.expr) -> str:
    while isinstance(address, ast.BinOp):
        address = address.left
    return _last_name(address)


def _assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """In the order of the source. `a += b` gives `a + b`."""
    statements = [node for node in ast.walk(scope) if isinstance(node, ast.Assign | ast.AugAssign)]
    for node in sorted(statements, key=lambda each: (each.lineno, each.col_offset)):
        if isinstance(node, ast.AugAssign):
            yield _last_name(node.target), ast.BinOp(node.target, node.op, node.value)
        else:
            targets = (each for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name))
            yield from ((target.id, node.value) for target in targets)


def _flow(scope: ast.AST) -> Flow:
    flow: dict[str, set[str]] = defaultdict(set)
    for name, value in _assignments(scope):
        flow[name] |= _names(value)
    return flow


def _sources(flow: Flow, values: Iterable[ast.AST], stop_at: str = "") -> set[str]:
    found = {name for value in values for name in _names(value)}
    while more := {source for name in found - {stop_at} for source in flow.get(name, ())} - found:
        found |= more
    return found


def _loops(node: ast.AST) -> list[ast.For | ast.While]:
    return [each for each in ast.walk(node) if isinstance(each, ast.For | ast.While)]


def _names(node: ast.AST) -> set[str]:
    return set(map(_last_name, ast.walk(node))) - {""}


def _last_name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _calls(node: ast.AST, names: set[str]) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call) and _last_name(each) in names]


def _is_upcast_load(node: ast.AST) -> bool:
    casts = [call for call in _calls(node, {"to"}) if call.args and _last_name(call.args[0]) == "float32"]
    return any(_calls(cast, {"load"}) for cast in casts)


def _broadcasts(node: ast.AST) -> bool:
    indices = [each.slice for each in ast.walk(node) if isinstance(each, ast.Subscript)]
    parts = [part for index in indices if isinstance(index, ast.Tuple) for part in index.elts]
    return any(isinstance(part, ast.Constant) and part.value is None for part in parts)
