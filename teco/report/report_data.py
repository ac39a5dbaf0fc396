"""The data behind one run's report: its journal, and what was looked up from it."""

from dataclasses import dataclass, field

from teco.hardware.gpus import Gpu
from teco.records.profile import Launch
from teco.records.run.model_calls import Usage
from teco.records.run.state import RunState


@dataclass(frozen=True)
class TitledText:
    title: str
    text: str


@dataclass(frozen=True)
class ModelCall:
    label: str
    usage: Usage
    prompt: tuple[TitledText, ...]  # by message
    reply: tuple[TitledText, ...]  # its prose, and each argument of its tool calls
    wrote: tuple[str, ...] = ()  # ids of nodes
    planned: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompiledKernel:
    owner: str | None  # a winning node's id; None for the original
    launch: Launch
    cases: tuple[int, ...]
    ir: dict[str, str]  # by stage; empty if it was not kept


@dataclass(frozen=True)
class EntryRun:
    target: str
    run_id: str


@dataclass(frozen=True)
class ReportData:
    """Everything that one run's report shows."""

    state: RunState
    gpu: Gpu | None = None  # None if its peak rates are unknown
    estimate_error: str | None = None
    calls: tuple[ModelCall, ...] = ()
    kernels: tuple[CompiledKernel, ...] = ()
    advice_outcomes: dict[str, str] = field(default_factory=dict)  # by path
    lessons: tuple[TitledText, ...] = ()  # that the run added or changed; without text where the store lacks them
    went_on: bool = False  # it was resumed after its last result, and did not finish again
    entry_runs: tuple[EntryRun, ...] = ()  # of the file's entry points that were optimised together, in order
