"""Normalises tags, GPU names and Triton versions, and weighs evidence from another GPU or version."""

import functools
import re

from teco.hardware.gpus import GPUS, Gpu, find_gpu
from teco.records.errors import InputError
from teco.records.run.strategy import FAMILIES

# How much evidence from elsewhere counts. These are judgements, not fitted constants.
SAME_CAPABILITY = 0.5
OTHER_CAPABILITY = 0.2
OTHER_TRITON = 0.7


@functools.cache
def normal_tag(text: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", text.casefold()))


def known_family(family: str) -> str:
    name = normal_tag(family)
    return name if name in FAMILIES else "other"


@functools.cache
def normal_gpu(name: str) -> str:
    """The name in TECO's GPU table. An unlisted GPU keeps its own, in a form that suits a file name."""
    try:
        return find_gpu(name).name
    except InputError:
        words = re.findall(r"[a-z0-9]+", name.casefold())
        return "-".join(word for word in words if word not in ("nvidia", "geforce", "tesla"))[:80] or "gpu"


def gpu_name(gpu: Gpu | str) -> str:
    return normal_gpu(gpu if isinstance(gpu, str) else gpu.name)


@functools.cache
def release(triton_version: str) -> str:
    """The part of a version that decides what the compiler does: 3.6 of 3.6.0+git1a2b."""
    return ".".join(re.findall(r"[0-9]+", triton_version)[:2])


def gpu_trust(asked: str, evidence: str) -> float:
    if asked == evidence:
        return 1.0
    related = asked in GPUS and evidence in GPUS and GPUS[asked].capability == GPUS[evidence].capability
    return SAME_CAPABILITY if related else OTHER_CAPABILITY


def triton_trust(asked: str, evidence: str) -> float:
    return OTHER_TRITON if asked and evidence and release(asked) != release(evidence) else 1.0
