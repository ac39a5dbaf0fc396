"""Prints what a store recalls for each saved kernel. It uses only what every release of TECO has.

python ask.py STORE KERNEL.json...
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.store import KnowledgeStore
from teco.records import codec
from teco.records.profile import CaseProfile, Finding
from teco.records.workload import Workload


@dataclass(frozen=True)
class Diagnosed:
    """A kernel as a run knows it when it asks the store."""

    workload: Workload
    baseline: tuple[CaseProfile, ...]
    findings: tuple[Finding, ...]
    gpu: str
    triton_version: str


def main() -> None:
    store, recalled = KnowledgeStore(Path(sys.argv[1])), {}
    for path in map(Path, sys.argv[2:]):
        kernel = codec.loads(Diagnosed, path.read_bytes())
        traits = characterize(kernel.workload, kernel.baseline, kernel.findings)
        calls = [item.call for item in kernel.workload.cases]
        recall = store.recall(
            kernel.gpu, kernel.triton_version, traits, fingerprint(kernel.workload), calls, kernel.findings
        )
        recalled[path.stem] = [(each.path, each.family) for each in recall.advice]
    print(json.dumps(recalled))


if __name__ == "__main__":
    main()
