"""The workload: the function to optimise, and the calls to time and check it on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from teco.records.calls import Argument, Call

MAX_CASES = 64  # and as many checks
CONSTRUCTOR_ARGUMENTS = "constructor arguments"  # an attribute of a problem's module, which no path can name
Mode = Literal["forward", "forward_backward"]
WorkloadOrigin = Literal["spec", "own_calls", "tritonbench", "command"]
# An operator is called through `torch.ops`. Its body is called directly, though it is also registered.
TargetKind = Literal["function", "operator", "operator_body", "module"]
NEVER_WORDS = ("ties", "special")  # what a spec's `never` takes besides numbers. "special" is every planted value
SPEC_NAMES = frozenset(
    {"target", "cases", "inputs", "checks", "reference", "compare", "scratch", "edit", "tests", "mode", "weights"}
) | {"never", "serves"}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword"]
    default: str | None = None  # source text that evaluates in the kernel file's namespace


@dataclass(frozen=True)
class Target:
    """The function that callers use."""

    name: str  # in the kernel file: "softmax", or "LayerNorm.apply" for an autograd function with no alias
    parameters: tuple[Parameter, ...]  # of an autograd function: its forward's, without ctx
    aliases: tuple[str, ...] = ()  # other module-level names of the same object
    kind: TargetKind = "function"
    operator: str = ""  # "library::name", for an operator or its body. `name` is that of the function
    own_constructor: bool = False  # a candidate builds its own module, which is then given the original's state_dict

    @property
    def root(self) -> str:
        """The module-level name that the target is, or is an attribute of."""
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class Case:
    """One of the workload's own calls, perhaps resized."""

    label: str
    group: Literal["cases", "checks"]
    index: int
    sizes: dict[str, int] = field(default_factory=dict)  # the integers that may be changed to resize it
    changes: tuple[Argument, ...] = ()  # arguments that then get other metadata, which `inputs` cannot make
    added: bool = False  # made from the given case at `index`, to stand for a part of the spec's `serves`
    choices: dict[str, int] = field(default_factory=dict)  # keywords that take this item of their list in `serves`

    def added_sizes(self) -> dict[str, int]:
        """Keywords that an added case passes even if its given case leaves them to their defaults."""
        return {key: size for key, size in self.sizes.items() if self.added and key.isidentifier()}

    def keywords_source(self, spec: str = "") -> str:
        """An expression for its keywords, before any resizing. `spec` goes before the spec's names, as in "kernel."."""
        chosen = {key: f"{spec}serves[{key!r}][{index}]" for key, index in self.choices.items()}
        others = "".join(f", {key!r}: {value}" for key, value in (chosen | self.added_sizes()).items())
        given = f"{spec}{self.group}[{self.index}]"
        return f"{{**{given}{others}}}" if others else given

    def identity(self) -> tuple[object, ...]:
        """What tells its call from others. Journals hold hashes of it, so a new part is there only when it is set."""
        chosen = [sorted(self.choices.items())] if self.choices else []
        return (self.group, self.index, sorted(self.sizes.items()), *chosen, *self.changes)


@dataclass(frozen=True)
class TimedCase:
    case: Case
    call: Call
    weight: float = 1.0


@dataclass(frozen=True)
class GatheredDefinition:
    """A definition that the working copy took from another file."""

    name: str  # in the working copy
    module: str
    own_name: str
    file: str


@dataclass(frozen=True)
class Excluded:
    """A value that the spec says never occurs, so no check plants it."""

    name: str  # of a tensor argument, or of a size
    value: str  # the repr of a float, or one of NEVER_WORDS

    def __str__(self) -> str:
        value = "any special value" if self.value == "special" else self.value.removesuffix(".0")
        return f"{value} in {self.name}"


@dataclass(frozen=True)
class SuiteTolerance:
    """A benchmark suite's own rule for a correct result. It is reported, and decides nothing."""

    atol: float
    rtol: float
    matched_share: float = 1.0  # of the elements
    error_cap: float | None = None

    def __str__(self) -> str:
        share = f", for {self.matched_share:.4g} of the elements" * (self.matched_share < 1)
        return f"atol {self.atol:g}, rtol {self.rtol:g}{share}"


@dataclass(frozen=True)
class Problem:
    """The benchmark problem that a workload was made from."""

    suite: Literal["KernelBench", "SOL-ExecBench"]  # FlashInfer-Bench shares the latter's format
    name: str
    tolerance: SuiteTolerance


@dataclass(frozen=True)
class Workload:
    """A kernel file's source and target, with the cases to time and to check."""

    file: str
    source: str  # what the search edits: the file without the statements that run its tests, or a working copy
    target: Target
    origin: WorkloadOrigin
    cases: tuple[TimedCase, ...]
    checks: tuple[Case, ...] = ()
    mode: Mode = "forward"  # what is timed; gradients are checked wherever an input asks for them
    has_reference: bool = False
    has_compare: bool = False
    scratch: tuple[str, ...] = ()  # arguments whose contents after the call do not matter
    edit: tuple[str, ...] = ()  # the top-level names that a candidate may change; empty means all
    tests: str | None = None  # a command that must pass with the emitted module
    notes: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()  # every entry point that has a workload
    borrowed: tuple[GatheredDefinition, ...] = ()
    host: str | None = None  # the text that gets the dispatcher, where that is not `source`
    separate_spec: bool = False  # so that the file's own `cases` and `inputs`, if it has any, are something else
    guessed_sizes: bool = False  # the spec was recorded, so how a call is resized is a guess
    never: tuple[Excluded, ...] = ()
    patched: str | None = None  # the file's code with an earlier run's table or dispatcher, which `source` lacks
    not_covered: tuple[str, ...] = ()  # the cases that `serves` asked for and that cannot be timed, with why
    in_torch: bool = False  # the original launches no Triton
    problem: Problem | None = None

    @property
    def host_source(self) -> str:
        """The text that the dispatcher is inserted into. It has the file's line numbers."""
        return self.source if self.host is None else self.host

    def with_calls(self, calls: Sequence[Call]) -> "Workload":
        """With the cases that make these calls, or with all if none does."""
        by_call = {item.call: item for item in self.cases}
        return replace(self, cases=tuple(by_call[call] for call in calls if call in by_call) or self.cases)
