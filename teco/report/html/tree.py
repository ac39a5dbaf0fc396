"""The strategy tree as rows, each parent before its children."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from teco.records.run.state import Node, RunState
from teco.report.summary import diff

Standing = Literal["emitted", "faster", "no gain", "failed", "unchecked", "not written", "not tuned"]


@dataclass(frozen=True)
class TreeRow:
    node: Node
    depth: int
    standing: Standing
    diff: str | None  # against what it started from; None if there is no code


def branches(state: RunState) -> Iterator[TreeRow]:
    children: dict[str | None, list[Node]] = {}
    for node in state.nodes.values():
        children.setdefault(node.step.parent, []).append(node)
    pending = [(node, 0) for node in reversed(children.get(None, []))]
    while pending:
        node, depth = pending.pop()
        before = _source(state.nodes[node.step.parent]) if node.step.parent else state.started.workload.source
        after = _source(node)
        yield TreeRow(node, depth, _standing(state, node), None if after is None else diff(before or "", after))
        pending += [(child, depth + 1) for child in reversed(children.get(node.id, []))]


def _source(node: Node) -> str | None:
    """At its best configuration, even if the final checks then rejected that."""
    if node.tuned and node.tuned.leaders:
        return node.tuned.leaders[0].source
    return node.written.source if node.written else None


def _standing(state: RunState, node: Node) -> Standing:
    if state.finished and any(chosen.node == node.id for chosen in state.finished.chosen):
        return "emitted"
    if node.leaders:
        return "faster" if state.won(node) else "no gain"
    if node.fault:
        return "unchecked" if node.fault.kind == "unsupported" else "failed"
    if node.written is None or node.written.source is None:
        return "not written"
    return "not tuned" if node.status == "tuning" else "no gain" if node.passed else "unchecked"
