"""Compiles a bounds check away for the sizes at which it can never be false.

`offsets < n` becomes `(offsets < n) | WHOLE_BLOCK`, and a heuristic sets the flag at each launch. Other
sizes keep the check, so the result needs no narrower domain and its block sizes can still be tuned.
"""

import ast
from collections import Counter
from dataclasses import dataclass

from teco.records.profile import Launch
from teco.tools.knobs.autotune import autotuner
from teco.tools.knobs.module import KernelModule, LaunchSite, constexprs, decorator, heuristics
from teco.tools.knobs.syntax import called, constant, division, find_all, last_word, mentioned
from teco.tools.rewrites.draft import RewriteDraft, program_axis

# A sum of products: {("BLOCK", "pid"): 1, ("n",): -1} is BLOCK * pid - n.
Polynomial = dict[tuple[str, ...], int]
_MAX_TERMS = 16


@dataclass(frozen=True)
class _Flag:
    length: str
    block: str
    tiled: bool  # the blocks tile the length; otherwise there is just one

    @property
    def name(self) -> str:
        return f"{self.length.upper()}_{'DIVIDES_BY' if self.tiled else 'FILLS'}_{self.block.upper()}"

    @property
    def rule(self) -> str:
        length, block = f'args["{self.length}"]', f'args["{self.block}"]'
        return f"{length} % {block} == 0" if self.tiled else f"{length} >= {block}"

    def holds(self, launch: Launch) -> bool:
        length, block = launch.non_pointers.get(self.length), launch.non_pointers.get(self.block)
        if type(length) is not int or type(block) is not int or block < 1:
            return False
        return length % block == 0 if self.tiled else length >= block


def elide_masks(draft: RewriteDraft) -> None:
    for kernel, launches in draft.kernels.items():
        checks = {
            node: flag
            for node in find_all(kernel, ast.Compare)
            if (flag := _Prover(draft, kernel).flag(node)) and (not launches or any(map(flag.holds, launches)))
        }
        flags = list(dict.fromkeys(checks.values()))
        jit = decorator(kernel, "jit")
        if not (flags and jit and draft.can_extend(kernel, *(flag.name for flag in flags))):
            continue
        for check, flag in checks.items():
            draft.editor.replace(check, f"({draft.editor.text(check)}) | {flag.name}")
        draft.add_parameters(kernel, [f"{flag.name}: tl.constexpr" for flag in flags])
        # Innermost, so that it sees what the other decorators set.
        rules = [f'@triton.heuristics({{"{flag.name}": lambda args: {flag.rule}}})' for flag in flags]
        draft.editor.insert_above(jit.lineno, "".join(f"{draft.editor.indent(jit)}{rule}\n" for rule in rules))


class _Prover:
    """Proves that a comparison in a kernel is always true when the block size divides the length."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
        self.draft, self.kernel = draft, kernel
        self.algebra = _Algebra(draft.module)

    def flag(self, check: ast.Compare) -> _Flag | None:
        """For `start + arange(0, BLOCK) < length`, when `start` never passes the last whole block."""
        if len(check.ops) != 1 or not isinstance(check.ops[0], ast.Lt):
            return None
        terms = self.algebra.of(ast.BinOp(check.left, ast.Sub(), check.comparators[0]))
        lanes = [term for term in terms if len(term) == 1 and term[0].startswith("arange ")]
        lengths = [term for term, factor in terms.items() if len(term) == 1 and factor == -1]
        if len(lanes) != 1 or len(lengths) != 1 or terms[lanes[0]] != 1:
            return None
        block, length = lanes[0][0].removeprefix("arange "), lengths[0][0]
        sites = self.draft.sites(self.kernel)
        if block not in constexprs(self.kernel) or not all({block, length} <= self._passed(site) for site in sites):
            return None
        start = {term: factor for term, factor in terms.items() if term not in lanes + lengths}
        if not start:
            return _Flag(length, block, tiled=False)
        for atom, node in list(self.algebra.atoms.items()):
            scaled = start == {tuple(sorted((atom, block))): 1}
            if isinstance(node, ast.For):
                proven = (scaled or start == _alone(atom)) and self._loop_tiles(node, length, block, scaled)
            elif (axis := program_axis(node)) is not None:
                proven = scaled and all(self._grid_tiles(site, axis, length, block) for site in sites)
            else:
                continue
            if proven:
                return _Flag(length, block, tiled=True)
        return None

    def _passed(self, site: LaunchSite) -> set[str]:
        """A heuristic does not see defaults."""
        tuner = autotuner(self.draft.module, site, self.draft.kernels.get(site.kernel, ()))
        return {*site.arguments, *heuristics(self.kernel), *(tuner.keys if tuner else ())}

    def _loop_tiles(self, loop: ast.For, length: str, block: str, counts_blocks: bool) -> bool:
        if not isinstance(loop.iter, ast.Call) or "range" not in called(loop.iter):
            return False
        bounds = loop.iter.args
        if len(bounds) > 1 and constant(bounds[0]) != 0:
            return False
        whole, size = _alone(length), _alone(block)
        if counts_blocks:
            return len(bounds) < 3 and self.algebra.counts_blocks(bounds[-1], whole, [size])
        return list(map(self.algebra.of, bounds[1:])) == [whole, size]

    def _grid_tiles(self, site: LaunchSite, axis: int, length: str, block: str) -> bool:
        grid = self.draft.module.resolved(site.grid)
        if isinstance(grid, ast.Name):
            helpers = [node for node in find_all(site.host, ast.FunctionDef) if node.name == grid.id]
            if len(helpers) == 1 and isinstance(last := helpers[0].body[-1], ast.Return) and last.value:
                grid = last.value
        grid = grid.body if isinstance(grid, ast.Lambda) else grid
        if not isinstance(grid, ast.Tuple | ast.List) or axis >= len(grid.elts) or length not in site.arguments:
            return False
        sizes = [_alone(f"[{block}]")] + ([self.algebra.of(site.arguments[block])] if block in site.arguments else [])
        return self.algebra.counts_blocks(grid.elts[axis], self.algebra.of(site.arguments[length]), sizes)


class _Algebra:
    """Expands integer expressions through the variables that they use."""

    def __init__(self, module: KernelModule) -> None:
        self.module = module
        self.atoms: dict[str, ast.AST] = {}
        self._expanded: dict[ast.expr, Polynomial] = {}

    def counts_blocks(self, count: ast.expr, length: Polynomial, sizes: list[Polynomial]) -> bool:
        """Whether `count` is `length / size` whenever that is a whole number."""
        parts = division(self.module.resolved(count))
        if not parts or self.of(parts[1]) not in sizes:
            return False
        rounded_up = _sum(length, self.of(parts[1]), {(): -1})
        floors = isinstance(self.module.resolved(count), ast.BinOp)
        return self.of(parts[0]) == length or (floors and self.of(parts[0]) == rounded_up)

    def of(self, node: ast.expr) -> Polynomial:
        if node not in self._expanded:
            self._expanded[node] = self._expand(node)
        return self._expanded[node]

    def _expand(self, node: ast.expr) -> Polynomial:
        match node:
            case ast.Constant(value=int(number)):
                return _sum({(): number})
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
                sign = 1 if isinstance(op, ast.Add) else -1
                return _sum(self.of(left), {term: sign * factor for term, factor in self.of(right).items()})
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                a, b = self.of(left), self.of(right)
                if len(a) * len(b) <= _MAX_TERMS:
                    return _sum(*({tuple(sorted(x + y)): a[x] * b[y]} for x in a for y in b))
            case ast.Subscript(value=inner, slice=ast.Tuple(elts=parts)) if any(
                isinstance(part, ast.Slice) for part in parts
            ):
                return self.of(inner)
            case ast.Subscript() if mentioned(node):
                return _alone(f"[{mentioned(node)}]")
            case ast.Call(func=ast.Attribute(value=inner, attr="to"), args=[dtype]) if last_word(dtype) == "int64":
                return self.of(inner)
            case ast.Call(args=[low, size]) if called(node) == "arange" and constant(low) == 0:
                return _alone(f"arange {last_word(self.module.resolved(size))}")
            case ast.Name():
                return self._variable(node)
        return self._atom(ast.unparse(node), node)

    def _variable(self, name: ast.Name) -> Polynomial:
        definition = self.module.definition(name)
        if isinstance(definition, ast.FunctionDef):
            return self._atom(name.id, name)
        if isinstance(definition, ast.For):
            return self._atom(f"{name.id} of line {definition.lineno}", definition)
        # In a kernel, a name that is set on several paths has no one value. A host's sizes are unpacked once.
        in_kernel = self.module.scope(name) in self.module.kernels.values()
        if definition is None:
            return self._atom(f"{name.id} at {name.lineno}:{name.col_offset}" if in_kernel else name.id, name)
        return self.of(definition)

    def _atom(self, text: str, node: ast.AST) -> Polynomial:
        self.atoms[text] = node
        return _alone(text)


def _alone(atom: str) -> Polynomial:
    return {(atom,): 1}


def _sum(*polynomials: Polynomial) -> Polynomial:
    total: Counter[tuple[str, ...]] = Counter()
    for polynomial in polynomials:
        total.update(polynomial)
    return {term: factor for term, factor in total.items() if factor}
