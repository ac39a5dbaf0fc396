"""Ideas for making a kernel faster, and experience that suggests them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from teco.records.text import one_line
from teco.records.timing import Timing

# A strategy's family is how runs are compared with each other, so the names are fixed.
FAMILIES = {
    "tile_sizes": "choose other block sizes",
    "warps_and_stages": "choose other warp counts and pipeline depths",
    "fixed_config": "replace run-time autotuning with one configuration",
    "split_reduction": "spread one long reduction or scan over several programs, then combine",
    "rows_per_program": "give each program several rows or tiles",
    "finer_grid": "move a serial loop or a large tile into more programs",
    "single_pass": "keep data on chip or use an online algorithm, so that it is read once",
    "fusion": "merge launches and torch operators into one kernel",
    "remove_host_work": "drop needless zero-fills, copies and casts around the launch",
    "native_dot_inputs": "feed dots their stored dtype instead of an upcast",
    "tensor_cores": "express multiply-and-sum as a dot",
    "mask_elision": "drop or peel masks where divisibility makes them idle",
    "coalescing": "make neighbouring threads touch neighbouring addresses, in wide accesses",
    "program_order": "reorder programs so that they share data in L2",
    "persistent": "launch about one program per SM and loop over tiles",
    "pipelining": "restructure a loop so that its loads overlap its arithmetic",
    "register_pressure": "shrink live values to stop spills and raise occupancy",
    "skip_work": "skip tiles that cannot affect the result, such as those above a causal diagonal",
    "cheaper_math": "hoist invariants, use exp2 and reciprocals, and avoid float64",
    "fewer_atomics": "reduce locally before touching memory atomically",
    "other": "anything else",
}
TUNING_FAMILIES = ("tile_sizes", "warps_and_stages")  # these change numbers, and no code

Config = dict[str, int]  # knob name -> value; a knob that is absent stays as the source has it


class ConfigTraits(NamedTuple):
    """What the tuner's prior expects of a config's main launch on one case. Stored as numbers in this order."""

    log_cycles: float  # of the whole call; the other logarithms are to base 2
    has_dots: float
    log_elements_per_thread: float
    log_resident_warps: float
    log_warps: float
    stages: float
    shared_share: float  # of the most that a program may have
    log_programs_per_sm: float
    log_trips: float


@dataclass(frozen=True)
class Provenance:
    """The run that first emitted a stored winner, and who wrote its code."""

    run_id: str = ""
    time: str = ""  # ISO 8601
    author: Literal["model", "built_in", "unknown"] = "unknown"  # `model` if one wrote any part
    model: str = ""  # its name, where the run knew it

    def __str__(self) -> str:
        model = f"the model {one_line(self.model, 40)}" if self.model else "a model"
        author = {"model": model, "built_in": "built-in strategies", "unknown": "an unknown author"}[self.author]
        time = one_line(self.time[:16].replace("T", " ")) + " UTC" * self.time.endswith("+00:00")
        return f"run {one_line(self.run_id, 80)} of {time}, by {author}"


@dataclass(frozen=True)
class Strategy:
    name: str
    family: str  # a key of FAMILIES
    idea: str
    confidence: float  # the proposer's belief, 0 to 1, that it beats what it starts from
    expects: tuple[int, ...] = ()  # indices of the cases that it should win; empty means all
    origin: Literal["model", "built_in", "store"] = "model"
    advice: tuple[str, ...] = ()  # paths of the recalled items that it drew on
    provenance: Provenance | None = None  # of one from the store

    @property
    def origin_in_words(self) -> str:
        return f"store: {self.provenance}" if self.provenance else self.origin.replace("_", "-")


@dataclass(frozen=True)
class Advice:
    """One recalled example, pattern or lesson, ready for a prompt."""

    path: str  # relative to the store
    text: str
    family: str | None = None
    diff: str = ""  # of a worked example that won


@dataclass(frozen=True)
class TrackRecord:
    """How a built-in strategy has fared on the stored kernels whose diagnosis called for it, or did not."""

    name: str
    diagnosed: bool
    wins: int
    tries: int  # different kernels
    timing: Timing

    def __str__(self) -> str:
        diagnosis = "called for it" if self.diagnosed else "did not call for it"
        return f"{self.name} gained on {self.wins} of {self.tries} kernels whose diagnosis {diagnosis} ({self.timing})"
