"""What a call launched, and how long it took."""

from dataclasses import dataclass, field

from teco.records.calls import Scalar
from teco.records.kernel import Location
from teco.records.timing import Duration
from teco.records.verdict import Fault
from teco.records.work import KernelWork, Resources, TorchOp


@dataclass(frozen=True)
class ChosenConfig:
    """The `triton.Config` that an autotuner launched with."""

    index: int  # in the autotuner's list
    kwargs: dict[str, Scalar]  # those that can be written as literals
    has_objects: bool = False  # it also has others, such as a dtype
    options: dict[str, int] = field(default_factory=dict)  # `num_ctas` and `maxnreg`, unless they are the defaults
    pre_hook: str | None = None  # the function's qualified name


@dataclass(frozen=True)
class Launch:
    """One kernel launch: its grid and arguments, and the compiled kernel's resources and work."""

    kernel: Location
    chain: tuple[Location, ...]  # the user's frames, from the entry point to the launch
    grid: tuple[int, int, int]
    constants: dict[str, Scalar]  # constexpr arguments
    scalars: dict[str, Scalar]  # run-time numbers
    pointers: dict[str, str]  # tensor arguments and their dtypes
    resources: Resources
    binary: str  # equal for equal machine code, wherever the source lines are
    work: KernelWork
    autotuned: bool = False
    cache: str = field(default="", compare=False)  # the folder of Triton's cache that holds its IR, on the worker
    config: ChosenConfig | None = None

    @property
    def non_pointers(self) -> dict[str, Scalar]:
        return self.scalars | self.constants

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.resources.num_warps, "num_stages": self.resources.num_stages}


@dataclass(frozen=True)
class StoredShare:
    """The bytes that a call stores in a tensor, over its size."""

    estimate: float
    most: float | None


@dataclass(frozen=True)
class CaseProfile:
    """The launches of one case, with either its time or its fault."""

    case: str
    time: Duration | None = None
    fault: Fault | None = None
    launches: tuple[Launch, ...] = ()
    torch_ops: tuple[TorchOp, ...] = ()
    io_bytes: int = 0  # the arguments that are read and the results that are written, once each
    stored_shares: dict[str, StoredShare] = field(default_factory=dict)  # by output, where that is known
    saved_bytes: int = 0  # the arguments that a timed backward pass may have to read again

    @property
    def torch_bytes(self) -> int:
        return sum(op.bytes_read + op.bytes_written for op in self.torch_ops)


@dataclass(frozen=True)
class Finding:
    """One reason why a kernel is slow."""

    name: str
    evidence: str
    families: tuple[str, ...] = ()  # the strategy families that address it
    severity: float = 0.0  # 0 to 1, for ranking
