"""Builds the Brief: what a model is told about the GPU and the kernel before it plans or writes."""

from collections.abc import Sequence

from teco.agents.optimizer.strategist import Brief
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.timing.statistics import margin_for
from teco.hardware.gpus import Gpu
from teco.hardware.roofline import roofline, unmasked_share
from teco.records.profile import Finding
from teco.records.run.strategy import Advice
from teco.tools.docs.api import InstalledApi

_NOT_IN_EVERY_TRITON = ("tl.make_block_ptr", "tl.make_tensor_descriptor", "tl.gather", "tl.assume", "tl.dot_scaled")
_NOT_ON_THE_VIRTUAL_GPU = "Inline assembly, tl.dot_scaled and programs that wait for others cannot be checked here."


def brief_for(
    evaluator: Evaluator,
    findings: Sequence[Finding] = (),
    advice: Sequence[Advice] = (),
    *,
    allow_lower_precision: bool = False,
) -> Brief:
    gpu = evaluator.gpu
    unchecked = [_NOT_ON_THE_VIRTUAL_GPU] * (evaluator.timing == "estimated")
    return Brief(
        gpu=gpu.name,
        gpu_description=(
            f"sm_{gpu.capability[0]}{gpu.capability[1]}, {gpu.sm_count} SMs, {gpu.bandwidth_gbps:.0f} GB/s, "
            f"{gpu.tensor_tflops:.0f} 16-bit TFLOPS, {gpu.max_shared_per_block // 1024} KB shared per program, "
            f"{gpu.l2_bytes >> 20} MB of L2"
        ),
        triton_version=evaluator.environment.triton,
        workload=evaluator.workload,
        baseline=evaluator.baseline,
        findings=tuple(findings),
        advice=tuple(advice),
        allow_lower_precision=allow_lower_precision,
        roofline_shares=tuple(roofline(gpu, profile).share for profile in evaluator.baseline),
        unmasked_shares=tuple(unmasked_share(gpu, profile) for profile in evaluator.baseline),
        margin=margin_for(gpu, evaluator.timing),
        features=(_gpu_features(gpu), _triton_features(InstalledApi.read(evaluator.harness.pool)), *unchecked),
    )


def _gpu_features(gpu: Gpu) -> str:
    major = gpu.capability[0]
    inputs = "float16, bfloat16, TF32" + (", int8 and float8" if gpu.capability >= (8, 9) else " and int8")
    full_rate = " Their full rate needs tiles of 64 rows or more, and 4 or 8 warps." * (major in (9, 10))
    copies = "It has TMA, through tensor descriptors" if major >= 9 else "It has no TMA"
    return (
        f"Its tensor cores take {inputs}.{full_rate} {copies}. An SM has 65,536 registers, a thread at most 255, and "
        f"float64 runs at 1/{gpu.fp32_flops_per_clock // gpu.fp64_flops_per_clock} of float32's rate."
    )


def _triton_features(api: InstalledApi) -> str:
    absent = [name for name in _NOT_IN_EVERY_TRITON if api.missing(name)]
    present = [name for name in _NOT_IN_EVERY_TRITON if name not in absent]
    return f"This Triton has {', '.join(present) or 'no recent addition'}" + (
        f", and lacks {', '.join(absent)}." if absent else "."
    )
