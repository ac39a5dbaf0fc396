"""Live progress: the strategy tree on a terminal, and plain lines anywhere else."""

import time

from rich.console import Console, Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from teco.records.run import journal
from teco.records.run.state import Node, RunState
from teco.records.text import one_line
from teco.report.live import LiveDisplay

_STYLES = {"writing": "cyan", "tuning": "cyan", "failed": "red", "pruned": "dim", "open": "green"}


class Progress(LiveDisplay):
    """The Observer that prints a run's progress to the terminal."""

    def __init__(self, console: Console, *, verbose: bool = False) -> None:
        self._verbose = verbose
        self._state: RunState | None = None
        self._status = ""
        super().__init__(console)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._state and self._state.nodes:
            self._console.print(strategy_tree(self._state))

    def status(self, text: str) -> None:
        if not self._is_live and text != self._status:
            self._line(text)
        self._status = text

    def agent_step(self, text: str) -> None:
        if self._verbose:
            self._line(f"  model: {text}")

    def event(self, event: journal.Event, state: RunState) -> None:
        self._state = state
        if self._verbose or not self._is_live:
            for line in _lines_for(event, state, verbose=self._verbose):
                self._line(line)

    def _line(self, text: str) -> None:
        self._console.print(f"[{time.monotonic() - self._began:4.0f} s] {one_line(text, 400)}", soft_wrap=True)

    def _render(self) -> RenderableType:
        self._spinner.update(text=Text(f"{one_line(self._status)} ({time.monotonic() - self._began:.0f} s)"))
        return Group(strategy_tree(self._state), self._spinner) if self._state else self._spinner


def strategy_tree(state: RunState) -> Tree:
    started = state.started
    root = Tree(Text(f"{started.workload.target.name} on {started.gpu}: {started.timing} speedup per case", "bold"))
    branches: dict[str | None, Tree] = {None: root}
    for node in state.nodes.values():
        label = Text.assemble(f"{_title(node)}  ", (_outcome(state, node), _STYLES[node.status]), overflow="ellipsis")
        if provenance := node.step.strategy.provenance:  # on its own line, where it cannot crowd out the result
            label.append(f"\nfrom {provenance}", "dim")
        branches[node.id] = branches[node.step.parent].add(label)
    return root


def _title(node: Node) -> str:
    strategy = node.step.strategy
    return f"{node.id} {one_line(strategy.name, 40)} ({strategy.origin.replace('_', '-')})"


def _outcome(state: RunState, node: Node) -> str:
    if node.status == "failed":
        return f"failed: {one_line(str(node.fault), 90)}" if node.fault else "nothing to check"
    if node.status == "writing":
        return "not written" if state.finished else "writing"
    if node.status == "tuning":
        return f"tuning, {len(node.trials)} tried"
    return _ratios(state.speedups([node])) + (", pruned" if node.pruned else "")


def _ratios(speedups: list[float | None]) -> str:
    return " ".join("-" if speedup is None else f"{speedup:.2f}x" for speedup in speedups)


def _lines_for(event: journal.Event, state: RunState, *, verbose: bool) -> list[str]:
    timing = state.started.timing
    match event:
        case journal.Started():
            details = [f"finding: {each.name}: {each.evidence}" for each in event.findings]
            details += [f"recalled for the model: {each.path}" for each in event.advice if event.settings.model]
            return [f"run {event.run_id}", *(details if verbose else [])]
        case journal.Advised() if verbose:
            return [f"kept by the model: {', '.join(each.path for each in event.advice) or 'nothing'}"]
        case journal.Planned() if verbose:
            return [
                f"{_title(state.nodes[step.id])}, from {step.parent or 'the original'}, "
                f"confidence {step.strategy.confidence:.2f}: {step.strategy.idea}"
                for step in event.steps
            ]
        case journal.PassedOver() if verbose:
            return [f"not tried: {event.strategy.name}, from {event.parent or 'the original'}: {event.reason}"]
        case journal.Tried() if verbose:
            config = ", ".join(f"{name}={value}" for name, value in event.config.items())
            return [f"{event.node} tries {config}: {_ratios(state.best_of([event.times]))} {timing}"]
        case journal.Tuned():
            node = state.nodes[event.node]
            return [f"{_title(node)}: {_outcome(state, node)} ({timing}, one for each case)"]
        case journal.Written() if not state.nodes[event.node].passed:
            return [f"{_title(state.nodes[event.node])}: {_outcome(state, state.nodes[event.node])}"]
        case journal.Rejected():
            return [f"{event.node} fails the full checks: {'; '.join(map(str, event.faults)) or event.problem}"]
    return []
