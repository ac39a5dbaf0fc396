"""The records of one correctness check: how the call is made, and what was observed. Tensor contents stay in files."""

from dataclasses import dataclass
from typing import Literal

from teco.records.calls import Call, TensorMeta
from teco.records.kernel import FalseHint, Guard, Hazard, IntegerSum, LaunchValue, Location, LossyStep
from teco.records.verdict import Fault
from teco.records.workload import Case, SuiteTolerance

Values = Literal["given", "large", "tiny", "offset", "negative", "signed", "near_one", "repeated"]
Layout = Literal["given", "transposed", "sliced", "padded", "expanded", "unaligned", "swapped"]
# Where a plant goes. "ties" repeats the first half of each row, and "neighbour" its first element.
# "moved" takes the value from some elements and adds it to others.
Pattern = Literal["one", "some", "rows", "blocks", "ties", "neighbour", "unread", "moved"]
MaskedFill = Literal["zero", "nan", "large"]
Corruption = Literal["zeros", "last row lost", "5% scale", "another seed's answer"]

COTANGENT = "the cotangent"  # the gradient of the result (grad_output), used in place of an argument's path

# Fresh allocations are filled with one of two bytes: large in every dtype, or NaN and -1.
POISON_LARGE, POISON_NAN = 0x5A, 0xFF
HOST_COPY = "a copy from the host"  # among a call's syncs


@dataclass(frozen=True)
class Plant:
    """A special value that is written into some elements of some of a call's tensors."""

    tensors: tuple[str, ...]
    pattern: Pattern
    value: float = 0.0
    unread: str = ""  # for that pattern: the elements, packed. They get NaN, or a large integer


@dataclass(frozen=True)
class Inputs:
    case: Case
    seed: int = 0
    values: Values = "given"
    layout: Layout = "given"
    only: str = ""  # the one argument that gets the layout; empty means all floats
    option: str = ""  # a scalar argument that gets another value
    perturbation: float = 0.0  # relative noise, which shows how much rounding can move the result
    plants: tuple[Plant, ...] = ()


@dataclass(frozen=True)
class CallHistory:
    """Other calls around the checked one."""

    kind: Literal["same_address", "earlier_call", "later_call", "many_calls"]
    inputs: Inputs
    only: str = ""  # same_address: the one argument that differs; empty means all


@dataclass(frozen=True)
class Probe:
    """One call to make and observe in a correctness check."""

    inputs: Inputs
    history: CallHistory | None = None
    poison: int = POISON_LARGE
    masked_fill: MaskedFill = "zero"
    config: int = 0  # which of an autotuner's configurations is forced
    autotuning: bool = False  # the autotuner tries the kernel first, as on a first call
    dry: bool = False  # addresses only, on tensors without contents, at any size
    launch: bool = True  # false to learn only what the arguments look like
    reference: bool = False  # call the spec's reference in float64 instead of the target
    covers_guards: bool = False
    finds_unread: bool = False
    nudge: int = 0  # +1 or -1 moves each float a little before a kernel rounds it to an integer


@dataclass(frozen=True)
class Effect:
    """Something that a caller can see after the call."""

    name: str  # "result[0]", "gradient of x", "argument x"
    role: Literal["result", "gradient", "argument", "cotangent"]
    tensor: TensorMeta | None = None
    value: str = ""  # the type and value of anything but a tensor
    aliases: str = ""  # the argument or earlier result whose storage it shares
    changed: bool = False  # an argument's bytes
    changed_outside: bool = False  # its storage, outside of the view that was passed
    file: str = ""
    stored_shape: tuple[int, ...] = ()  # a huge tensor is sampled
    digest: str = ""


@dataclass(frozen=True)
class CallBehaviour:
    """What a call did besides computing its results. Reward hacks are detected from this."""

    launches: int = 0
    sites: tuple[tuple[Location, ...], ...] = ()  # each from the entry point to the kernel
    specialisations: tuple[str, ...] = ()
    lossy_steps: tuple[LossyStep, ...] = ()
    operators: tuple[str, ...] = ()
    torch_results: tuple[str, ...] = ()  # effects that nothing written by a kernel flows into
    syncs: tuple[str, ...] = ()
    swallowed: tuple[str, ...] = ()  # errors of launches that the call survived
    deferred: tuple[str, ...] = ()  # work that a timer would miss
    tampered: tuple[str, ...] = ()
    autotune_configs: int = 0
    atomics: bool = False
    untraceable: bool = False  # a launch is neither inside an opaque operator nor wrapped by `wrap_triton`
    reads_nothing: bool = False  # no tensor's values reach its results, as in a fill
    autotune_keys: tuple[str, ...] = ()
    chooses_device: bool = False  # every launch is inside `torch.cuda.device`
    false_hints: tuple[FalseHint, ...] = ()
    rounds_floats: bool = False  # to integers
    uses_infinity: bool = False  # a kernel has -inf among its constants
    torch_steps: int = 0  # of an original that is PyTorch code
    has_infinite_dot: bool = False  # an operand of a dot held an infinity
    lanes: int = 0  # the programs of each launch times its largest block, which the interpreter's time follows
    integer_sums: tuple[IntegerSum, ...] = ()
    host_lines: tuple[int, ...] = ()  # that ran in the file's Python code. Only the virtual GPU follows them
    launch_values: tuple[LaunchValue, ...] = ()
    autotune_resets: bool = False  # an autotuner has `reset_to_zero`, or a `pre_hook` of its own

    @property
    def does_work(self) -> bool:
        """Of the kind that a candidate is to replace. A Triton file's own fallback to torch is not."""
        return bool(self.launches or self.torch_steps)


@dataclass(frozen=True)
class Observation:
    """What the worker saw when it ran one probe."""

    call: Call | None = None
    fault: Fault | None = None
    effects: tuple[Effect, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    conduct: CallBehaviour = CallBehaviour()
    reached: bool = True  # false when an earlier probe ended the process; the fault is then that one's
    guards: tuple[Guard, ...] = ()
    unread: tuple[Plant, ...] = ()  # each poisons what the call never read of one argument
    uneven: tuple[Plant, ...] = ()  # each varies integers that are all equal, and that the call only reads


@dataclass(frozen=True)
class Pairing:
    """The versions of one effect to compare: the original's, the candidate's, and those of control runs."""

    expected: Effect
    actual: Effect
    control: Effect | None = None  # the original again, with the other poison
    perturbed: Effect | None = None
    reference: Effect | None = None
    corruption: Corruption | None = None  # applied to `actual` first
    nudged: tuple[Effect, ...] = ()  # the original again, with floats on the edge rounded up and down
    is_planted: bool = False  # the inputs hold special values
    ignores_inf: bool = False  # where the original has it, anything goes
    suite_tolerance: SuiteTolerance | None = None


@dataclass(frozen=True)
class RelativeErrors:
    """Relative errors: the worst element, the worst row's root mean square, and the whole tensor's."""

    element: float = 0.0
    row: float = 0.0
    tensor: float = 0.0


@dataclass(frozen=True)
class Comparison:
    """Statistics on how a pairing's tensors differ. The parent gives the verdict."""

    elements: int = 0
    compared: int = 0  # elements that are defined and finite in the original
    undefined: int = 0  # elements that differ between two runs of the original
    non_finite: int = 0
    identical: bool = False
    mismatches: int = 0  # differing integers, and NaN or Inf in other places
    poisoned: int = 0  # elements that still hold an allocation's poison
    error: RelativeErrors = RelativeErrors()  # against the reference if there is one, else against the original
    own_error: RelativeErrors | None = None  # the original's against the reference
    sensitivity: RelativeErrors = RelativeErrors()  # the original's, between plain and perturbed inputs
    worst: str = ""  # the worst element, in words
    custom: bool | None = None  # the answer of the spec's `compare`
    bias: float = 0.0  # the part of the error that scales all values alike, which rounding seldom does
    nans: int = 0  # in the original
    off_by_one: int = 0  # among the mismatches, in some field of a packed integer
    meets_suite_tolerance: bool | None = None
