"""A small workload, and an agent wired to a scripted server."""

import contextlib
from dataclasses import dataclass, field

from teco.agents.optimizer.agent import OptimizerAgent
from teco.agents.optimizer.strategist import Branch, Brief
from teco.llm.client import connect
from teco.llm.settings import ModelSettings
from teco.records.calls import Argument, Call, TensorMeta
from teco.records.profile import CaseProfile, Finding
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration
from teco.records.verdict import Fault, Verdict
from teco.records.workload import Case, Parameter, Target, TimedCase, Workload
from tests.scripted_server import ScriptedServer

KERNEL = '''\
"""Doubles a tensor."""

import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


def double(x):
    y = torch.zeros_like(x)  # the result
    double_kernel[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
    return y
'''
SPEC = """

target = double
cases = [dict(n=1024), dict(n=1_000_000)]


def inputs(n):
    return (torch.randn(n),)
"""
SOURCE = KERNEL + SPEC
FASTER = KERNEL.replace("zeros_like", "empty_like")
STRATEGY = Strategy("no_fill", "remove_host_work", "Drop the zero-fill.", 0.8)


def make_brief(ms=0.0123, file="double.py", **changes):
    cases = tuple(
        TimedCase(
            Case(f"n={n}", "cases", index),
            Call((Argument("x", "tensor", TensorMeta((n,), (1,), "float32")),)),
        )
        for index, n in enumerate([1024, 1_000_000])
    )
    workload = Workload(file, SOURCE, Target("double", (Parameter("x", "positional_or_keyword"),)), "spec", cases)
    baseline = tuple(CaseProfile(timed.case.label, Duration(ms, "estimated")) for timed in cases)
    finding = Finding("needless_fill", "aten.zeros_like writes a third of the bytes.", ("remove_host_work",), 0.6)
    return Brief("a100-sxm4-80gb", "108 SMs", "3.6.0", workload, baseline, (finding,), **changes)


BRIEF = make_brief()


def branch(id, speedups=(1.4, None), source=FASTER + SPEC, parent=None, **changes):
    return Branch(id, parent, STRATEGY, source, speedups, "estimated", **changes)


@dataclass
class Checker:
    """Fails any source that holds BUG."""

    sources: list = field(default_factory=list)
    message: str = "max error 0.5"

    def __call__(self, source):
        self.sources.append(source)
        return Verdict("fail", (Fault("wrong_values", self.message),)) if "BUG" in source else Verdict("pass")


class Rig:
    def __init__(self, server, recorded=(), before_call=lambda: None, search_docs=None, examples=None, **settings):
        self.requests, self.exchanges, self.steps, self.check = server.requests, [], [], Checker()
        self.model = connect(
            ModelSettings(**{"model": server.model, "base_url": server.url, **settings}),
            recorded={exchange.key: exchange for exchange in recorded},
            on_exchange=self.exchanges.append,
            before_call=before_call,
        )
        self.agent = OptimizerAgent(self.model, self.steps.append, search_docs, examples=examples)

    def write(self, brief=BRIEF):
        return self.agent.write(brief, STRATEGY, SOURCE, self.check)


@contextlib.contextmanager
def rigged(script, **options):
    with ScriptedServer(script) as server:
        yield Rig(server, **options)


def in_turn(*replies):
    """A script for a single thread. The last reply repeats."""
    pending = list(replies)
    return lambda request: pending.pop(0) if len(pending) > 1 else pending[0]
