"""Finishes a run whose variants and times are given, which takes a fraction of a search."""

import contextlib
import dataclasses
import math
from unittest import mock

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.runner.pool import JobOutcome
from teco.evaluation.timing.statistics import BLOCKS
from teco.orchestration.context import OptimizationContext, SilentObserver
from teco.orchestration.finishing.finisher import Finisher
from teco.records.jobs.protocol import PairedTimes, PairedTimingJob
from teco.records.run import journal
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration
from teco.records.verdict import Verdict


class GivenTimes:
    """A pool whose final timing always shows a gain, unless `crash` gives a fault for the job."""

    def __init__(self, pool, crash):
        self._pool, self._crash = pool, crash

    def __getattr__(self, name):
        return getattr(self._pool, name)

    def run(self, job, **options):
        if not isinstance(job, PairedTimingJob):
            return self._pool.run(job, **options)
        fault = self._crash(job)
        times = PairedTimes("estimated", (2.0,) * BLOCKS, (1.0,) * BLOCKS, (2.0,) * BLOCKS, None)
        return JobOutcome(() if fault else (times,), fault, self._pool.scratch)


def edited(source, *edits):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return source


def finished(
    evaluator, folder, variants, *, faults_of=lambda source: (), crash=lambda job: None, tiers=("quick", "full")
):
    """The emitted module and the run's notes. `variants` holds a source and its speedups by case, under each name.

    Every source counts as right wherever the original was checked, unless `faults_of` finds fault with it
    in one of `tiers`.
    """
    harness = dataclasses.replace(evaluator.harness, pool=GivenTimes(evaluator.harness.pool, crash))
    trusting = Evaluator(
        harness, evaluator.workload, evaluator.gpu, evaluator.environment, evaluator.verifier, evaluator.baseline
    )
    sound = evaluator.verifier.soundness("quick")
    trusting.verify = lambda source, tier="quick", *_: (
        Verdict("fail", faults) if tier in tiers and (faults := faults_of(source)) else sound
    )
    trusting.timed_faults = lambda source: ()
    workload, gpu, baseline = evaluator.workload, evaluator.gpu.name, evaluator.baseline
    started = journal.Started("run", "", journal.RunSettings(), workload, gpu, "estimated", "", baseline, 1.25)
    with contextlib.closing(OptimizationContext(folder / "run.journal.jsonl", SilentObserver(), started)) as context:
        for name, (source, speedups) in variants.items():
            times = [Duration(old.ms / gain, "estimated") for old, gain in zip(context.baseline, speedups, strict=True)]
            step = journal.Step(name, Strategy(name, "tile_sizes", "", 0.5, origin="built_in"))
            context.record(journal.Planned(1, (step,)))
            context.record(journal.Tuned(name, (journal.Leader(source, {}, tuple(times)),)))
        with mock.patch("teco.evaluation.widening.far_sizes._LOSS", math.inf):  # the given gains hold everywhere
            return Finisher(context, trusting).finish(), context.notes
