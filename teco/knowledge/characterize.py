"""Describes a kernel from its code, its trace and its diagnosis. The code is parsed, never run."""

import ast
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from teco.knowledge.names import normal_tag
from teco.knowledge.schema import KernelCharacteristics, Weights
from teco.knowledge.structure import kernel_features, launched_kernels, structure_of
from teco.knowledge.vocabulary import OPERATION_WORDS, USE_WORDS
from teco.records.profile import CaseProfile, Finding, Launch
from teco.records.workload import SPEC_NAMES, Workload
from teco.source.parsing import parse

_TAG_WEIGHT = 0.15  # a smaller share of a vector does not become a tag
_FEW_PROGRAMS, _MANY_PROGRAMS = 100, 100_000  # about one for each SM, and a thousand
_MEMORY_BOUND, _COMPUTE_BOUND = 10, 300  # flops a byte: below and above the ridge of every listed GPU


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
    kernels = launched_kernels(parse(workload.source), {launch.kernel.function for launch in launches})
    code = {feature for kernel in kernels for feature in kernel_features(kernel)}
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
        *_uses(workload, kernels),
        *["backward"] * (workload.mode == "forward_backward"),
    }
    vectors = operation, _normalised(bottleneck), access, _normalised(dtypes)
    return KernelCharacteristics(*vectors, tuple(sorted(tags)), structure_of(workload.source, profiles))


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


def _uses(workload: Workload, kernels: Sequence[ast.FunctionDef]) -> list[str]:
    """What people would call it, by the names of its file, functions and parameters."""
    parameters = [parameter.arg for kernel in kernels for parameter in kernel.args.args]
    names = [PurePath(workload.file).stem, workload.target.name, *(kernel.name for kernel in kernels), *parameters]
    return [use for use, words in USE_WORDS.items() if any(words.search(_snake_case(name)) for name in names)]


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
