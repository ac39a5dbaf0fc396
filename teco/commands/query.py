"""`teco query --like FILE`: what the store knows about one kernel."""

from collections.abc import Callable, Sequence

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.retrieval.fit import KernelAsked
from teco.knowledge.retrieval.query import Answer
from teco.knowledge.store import KnowledgeStore
from teco.tools.diagnosis import diagnose


def query_like(
    store: KnowledgeStore,
    setup: EvaluatorSetup,
    tags: Sequence[str],
    triton: str | None,
    all_gpus: bool,
    limit: int,
    on_status: Callable[[str], None] = lambda text: None,
) -> Answer:
    """Times and diagnoses the kernel as a run does before it recalls, but without ncu."""
    with open_evaluator(setup, on_status) as evaluator:
        findings = diagnose(evaluator.gpu, evaluator.baseline)
        workload = evaluator.workload
        like = KernelAsked(characterize(workload, evaluator.baseline, findings), findings, fingerprint(workload))
        triton = triton or evaluator.environment.triton
        return store.query(evaluator.gpu, tags, triton_version=triton, all_gpus=all_gpus, limit=limit, like=like)
