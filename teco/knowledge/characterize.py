"""Describes a kernel from its code, its trace and its diagnosis. The code is parsed, never run."""

import ast
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from teco.knowledge.names import normal_tag
from teco.knowledge.schema import KernelCharacteristics, Weights
from teco.knowledge.vocabulary import OPERATION_WORDS
from teco.records.profile import CaseProfile, Finding, Launch
from teco.records.workload import SPEC_NAMES, Workload
from teco.source.parsing import parse

_TAG_WEIGHT = 0.15  # a smaller share of a vector does not become a tag
_FEW_PROGRAMS, _MANY_PROGRAMS = 100, 100_000  # about one for each SM, and a thousand
_MEMORY_BOUND, _COMPUTE_BOUND = 10, 300  # flops a byte: below and above the ridge of every listed GPU
_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "xor_sum"}
_SCANS = {"cumsum", "cumprod", "associative_scan"}


def fingerprint(workload: Workload) -> str:
    """Equal for the same code and target, whatever the comments, docstrings, layout, path or timed cases."""
    tree = parse(workload.source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    code = [each for each in tree.body if _defined(each) not in SPEC_NAMES]
    used = {node.id for each in code for node in ast.walk(each) if isinstance(node, ast.Name)}
    spec_only = SPEC_NAMES - used - {workload.target.name}
    tree.body = [each for each in tree.body if _defined(each) not in spec_only]
    return hashlib.sha256(f"{workload.target.name} {_canonical(tree)}".encode()).hexdigest()[:20]


def characterize(
    workload: Workload, profiles: Sequence[CaseProfile], findings: Sequence[Finding]
) -> KernelCharacteristics:
    launches = [launch for profile in profiles for launch in profile.launches]
    kernels = _kernels(parse(workload.source), {launch.kernel.function for launch in launches})
    code = {feature for kernel in kernels for feature in _kernel_features(kernel)}
    tensors = [tensor for timed in workload.cases for tensor in timed.call.tensors().values()]
    dtypes: Counter[str] = Counter()
    for tensor in tensors:
        dtypes[tensor.dtype] += max(tensor.numel, 1)
    bottleneck = dict.fromkeys(_roofline_side(profiles), 0.5)
    for finding in findings:
        name = normal_tag(finding.name)
        bottleneck[name] = max(bottleneck.get(name, 0.1), finding.severity)

    operation = _normalised(_operations(workload, kernels, code))
    access = _normalised(_accesses(code, strided=not all(tensor.contiguous for tensor in tensors)))
    tags = {
        *(name for shares in (operation, _normalised(dtypes)) for name in shares if shares[name] >= _TAG_WEIGHT),
        *access,
        *bottleneck,
        *code & {"dot", "upcast_dot", "multiply_sum", "loop", "masked", "block_pointers", "autotuned", "causal"},
        *_trace_tags(profiles, launches),
        *["backward"] * (workload.mode == "forward_backward"),
    }
    return KernelCharacteristics(operation, _normalised(bottleneck), access, _normalised(dtypes), tuple(sorted(tags)))


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _defined(statement: ast.stmt) -> str:
    match statement:
        case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _canonical(tree: ast.AST) -> str:
    """Like ast.dump, but without empty fields, which differ between versions of Python."""
    parts = []
    for node in ast.walk(tree):
        parts.append(type(node).__name__)
        for name, value in sorted(ast.iter_fields(node)):
            if isinstance(value, list):
                parts += [f"{name}:{[each if isinstance(each, str) else each is None for each in value]}"] * bool(value)
            elif value is not None:
                parts.append(name if isinstance(value, ast.AST) else f"{name}={value!a}")
    return " ".join(parts)


def _last_name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _kernels(tree: ast.Module, launched: set[str]) -> list[ast.FunctionDef]:
    """The Triton functions that were launched, and those that they call. All of them if none is known."""
    jitted = {
        node.name: node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and "jit" in map(_last_name, node.decorator_list)
    }
    names = sorted(launched & jitted.keys()) or list(jitted)
    for name in names:  # the list grows as called functions are found
        names += sorted({_last_name(node) for node in ast.walk(jitted[name])} & jitted.keys() - set(names))
    return [jitted[name] for name in names]


def _calls(node: ast.AST, names: set[str]) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call) and _last_name(each) in names]


def _kernel_features(kernel: ast.FunctionDef) -> Iterator[str]:
    nodes = [node for statement in kernel.body for node in ast.walk(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    # Python's own min and max take scalars, and reduce nothing.
    called = {_last_name(call) for call in calls if isinstance(call.func, ast.Attribute)}
    names = {name.casefold() for name in map(_last_name, nodes)}
    values = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    dots = _calls(kernel, {"dot", "dot_scaled"})
    operands = [values.get(_last_name(each), each) for dot in dots for each in dot.args[:2]]
    sums = [call.args[0] for call in _calls(kernel, {"sum"}) if call.args]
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
        "loop": any(isinstance(node, ast.For | ast.While) for node in nodes),
        "masked": any(word.arg in ("mask", "boundary_check") for call in calls for word in call.keywords),
        "block_pointers": called & {"make_block_ptr", "make_tensor_descriptor"},
        "tiled": _broadcasts(kernel) or called & {"make_block_ptr", "make_tensor_descriptor"},
        "autotuned": "autotune" in map(_last_name, kernel.decorator_list),
        "causal": any("causal" in name for name in names),
        "gather": _gathers(kernel, values),
    }
    return (name for name, present in features.items() if present)


def _is_upcast_load(node: ast.AST) -> bool:
    casts = [call for call in _calls(node, {"to"}) if call.args and _last_name(call.args[0]) == "float32"]
    return any(_calls(cast, {"load"}) for cast in casts)


def _broadcasts(node: ast.AST) -> bool:
    indices = [each.slice for each in ast.walk(node) if isinstance(each, ast.Subscript)]
    parts = [part for index in indices if isinstance(index, ast.Tuple) for part in index.elts]
    return any(isinstance(part, ast.Constant) and part.value is None for part in parts)


def _gathers(kernel: ast.FunctionDef, values: Mapping[str, ast.expr]) -> bool:
    """Whether some address depends on a loaded value."""
    sources = {name: {_last_name(node) for node in ast.walk(value)} for name, value in values.items()}
    loaded = {"load"}
    while more := {name for name, used in sources.items() if used & loaded} - loaded:
        loaded |= more
    addresses = [call.args[0] for call in _calls(kernel, {"load", "store", "atomic_add"}) if call.args]
    return any(_last_name(node) in loaded for address in addresses for node in ast.walk(address))


def _operations(workload: Workload, kernels: Sequence[ast.FunctionDef], code: set[str]) -> Mapping[str, float]:
    """What the code does, and what its author called it. A file's name is the weakest hint."""
    weights: dict[str, float] = {}
    if "chained_dots" in code:
        weights |= {"attention": 2.0, "matmul": 0.7}
    elif "dot" in code:
        weights["matmul"] = 2.0
    weights |= dict.fromkeys(code & {"softmax", "norm", "scan", "sort", "dropout"}, 1.5)
    if "reduction" in code:
        weights["reduction"] = 0.7 if weights else 2.0
    if not weights.keys() - {"dropout"}:
        weights["elementwise"] = 2.0
    own = [workload.target.name, *workload.target.aliases, *(kernel.name for kernel in kernels)]
    for kind, words in OPERATION_WORDS.items():
        if any(words.search(_snake_case(name)) for name in own):
            weights[kind] = weights.get(kind, 0.0) + 1.5
        elif words.search(_snake_case(PurePath(workload.file).stem)):
            weights[kind] = weights.get(kind, 0.0) + 1.0
    return weights


def _snake_case(name: str) -> str:
    return normal_tag(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name))


def _accesses(code: set[str], *, strided: bool) -> Mapping[str, float]:
    plain = "tiled" if "tiled" in code else "row_wise" if code & {"reduction", "scan"} else "contiguous"
    return dict.fromkeys([plain, *code & {"gather", "atomics"}, *["strided"] * strided], 1.0)


def _roofline_side(profiles: Sequence[CaseProfile]) -> list[str]:
    flops = sum(launch.work.flops for profile in profiles for launch in profile.launches)
    traffic = sum(profile.io_bytes for profile in profiles)
    if not traffic:
        return []
    return ["memory_bound"] * (flops < _MEMORY_BOUND * traffic) + ["compute_bound"] * (flops > _COMPUTE_BOUND * traffic)


def _trace_tags(profiles: Sequence[CaseProfile], launches: Sequence[Launch]) -> Iterator[str]:
    programs = [launch.grid[0] * launch.grid[1] * launch.grid[2] for launch in launches]
    tags = {
        "multi_launch": any(len(profile.launches) > 1 for profile in profiles),
        "torch_ops": any(profile.torch_ops for profile in profiles),
        "spills": any(launch.resources.spill_bytes for launch in launches),
        "autotuned": any(launch.autotuned for launch in launches),
        "few_programs": any(count < _FEW_PROGRAMS for count in programs),
        "many_programs": any(count > _MANY_PROGRAMS for count in programs),
    }
    return (name for name, present in tags.items() if present)


def _normalised(weights: Mapping[str, float]) -> Weights:
    total = sum(weights.values())
    return {name: round(weights[name] / total, 3) for name in sorted(weights)}
