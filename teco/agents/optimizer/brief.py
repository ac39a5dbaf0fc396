"""Builds the Brief: what a model is told about the GPU and the kernel before it plans or writes."""

from collections.abc import Sequence

from teco.agents.optimizer.strategist import Brief
from teco.evaluation.evaluator import Evaluator
from teco.hardware.roofline import roofline
from teco.records.profile import Finding
from teco.records.run.strategy import Advice


def brief_for(
    evaluator: Evaluator,
    findings: Sequence[Finding] = (),
    advice: Sequence[Advice] = (),
    *,
    allow_lower_precision: bool = False,
) -> Brief:
    gpu = evaluator.gpu
    return Brief(
        gpu=gpu.name,
        gpu_description=(
            f"sm_{gpu.capability[0]}{gpu.capability[1]}, {gpu.sm_count} SMs, {gpu.bandwidth_gbps:.0f} GB/s, "
            f"{gpu.tensor_tflops:.0f} 16-bit TFLOPS, {gpu.max_shared_per_block // 1024} KB shared per program"
        ),
        triton_version=evaluator.environment.triton,
        workload=evaluator.workload,
        baseline=evaluator.baseline,
        findings=tuple(findings),
        advice=tuple(advice),
        allow_lower_precision=allow_lower_precision,
        roofline_shares=tuple(roofline(gpu, profile).share for profile in evaluator.baseline),
    )
