"""A node's configs in the terms that the store keeps: the numbers that were launched, and their traits."""

from collections.abc import Sequence

from teco.hardware.gpus import find_gpu, installed_gpu
from teco.orchestration.measuring.measurement import profiles_of
from teco.records.profile import CaseProfile
from teco.records.run.journal import Leader
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import Config
from teco.tools.knobs import Knobs, find_knobs
from teco.tools.tuner.space import ConfigSpace

Traits = tuple[tuple[float, ...], ...]  # ConfigTraits by case


def launched_config(state: RunState, leader: Leader, case: int) -> Config:
    """With the numbers that the tuner left as they were written."""
    profiles = profiles_of(state, leader.source)
    return _knobs(state, leader.source, profiles).seen_in([profiles[case]]) | leader.config


def config_traits(state: RunState, node: Node) -> list[Traits]:
    """Of its code as it was written, and then of each trial."""
    source, started = node.written and node.written.source, state.started
    if not (source and node.trials):
        return [()] * (1 + len(node.trials))
    profiles = profiles_of(state, source)
    gpu = installed_gpu(started.card) if started.card else find_gpu(started.gpu)
    space = ConfigSpace(_knobs(state, source, profiles), profiles, gpu, None)
    rows = [space.row(trial.config) for trial in node.trials]
    return list(zip(*(space.traits(rows, case) for case in range(len(profiles))), strict=True))


def _knobs(state: RunState, source: str, profiles: Sequence[CaseProfile]) -> Knobs:
    workload = state.started.workload
    return find_knobs(source, profiles, workload.target.name, workload.edit)
