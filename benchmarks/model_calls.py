"""How many model calls each of some finished runs took to reach its speedup.

    uv run python -m benchmarks.model_calls JOURNAL...

It counts the calls that had been answered when the search first stood within 5% of its best, with the strategies that
had been written by then taken as tuned.
"""

import argparse
from pathlib import Path

from teco.records.run.journal import Written, read_journal
from teco.records.run.model_calls import Exchange
from teco.records.run.state import RunState

_NEAR = 0.95


def calls_to_reach(journal: Path) -> str:
    events = read_journal(journal)
    state = RunState(events)
    if not state.finished:
        return "unfinished"
    best, written, calls = state.score(state.nodes.values()), [], 0
    asked = [event for event in events if isinstance(event, Exchange) and event.label not in ("preflight", "reflect")]
    for event in events:
        calls += event in asked
        if isinstance(event, Written):
            written.append(state.nodes[event.node])
            # A built-in strategy of the first round needs no call, though it may end after some.
            if state.score(written) >= _NEAR * best:
                calls *= any(node.proposed.origin == "model" or node.iteration > 1 for node in written)
                break
    result = state.finished.result
    return f"{result.speedup:.2f}x {result.timing} after {calls} of {len(asked)} calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journals", type=Path, nargs="+")
    for journal in parser.parse_args().journals:
        print(f"{journal}: {calls_to_reach(journal)}")


if __name__ == "__main__":
    main()
