"""Decides whether a rewrite may take the original's place, with no guard."""

import ast
import dataclasses
import functools
from collections.abc import Sequence

from teco.dispatch.corners import Corners
from teco.dispatch.guards import guard_finalist
from teco.dispatch.plan import DispatchPlan, Finalist, Leaf
from teco.dispatch.widening import widened, without_losses
from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.timing.statistics import SMALLEST_GAIN
from teco.evaluation.widening.trials import widening_of
from teco.records.domain import Domain
from teco.records.jobs.protocol import DeviceChoice
from teco.records.timing import Duration
from teco.source.definitions import Definitions
from teco.source.statements import Function, is_kernel
from teco.workload.domain import read_domain

_SMALL_GPU = "a10"  # the least shared memory since Ampere, and none of the later instructions


class Replacement:
    """Such a rewrite runs on every GPU and call, and for all code that shares the definitions which it changes."""

    def __init__(self, evaluator: Evaluator, launcher: CornerLauncher, baseline: Sequence[Duration]) -> None:
        self._evaluator, self._launcher, self._baseline = evaluator, launcher, baseline
        self.is_fit = functools.cache(self._is_fit)

    def _is_fit(self, source: str) -> bool:
        """The cheapest tests come first."""
        tests = (self._changes_only_its_own, self._never_loses, self._launches_on_a_small_gpu, self._needs_no_guard)
        is_anywhere = (
            read_domain(source) == Domain() and not self._evaluator.workload.in_torch
        )  # torch also runs on CPUs
        return is_anywhere and all(test(source) for test in tests)

    def _changes_only_its_own(self, source: str) -> bool:
        workload = self._evaluator.workload
        old, new = (Definitions(each, workload.file) for each in (workload.source, source))
        if workload.patched or workload.borrowed or any(statement.registers for statement in old.statements):
            return False
        own, codes = old.closure([workload.target.root]), {statement.code for statement in new.statements}
        changed = {n for s in old.defining(own & new.names) if s.code not in codes for n in s.binds}
        outside = [s for s in old.statements if not s.binds & own]
        if any(s.uses & (changed - {workload.target.root, *workload.target.aliases}) for s in outside):
            return False
        return all(_signature(old.function(n)) == _signature(new.function(n)) for n in changed if n[0] != "_")

    def _never_loses(self, source: str) -> bool:
        pairs = zip(self._evaluator.profile([source])[0], self._baseline, strict=True)
        return all(profile.time and profile.time / old <= SMALLEST_GAIN for profile, old in pairs)

    def _launches_on_a_small_gpu(self, source: str) -> bool:
        workload, small = self._evaluator.workload, DeviceChoice(_SMALL_GPU)
        harness, cases = dataclasses.replace(self._evaluator.harness, device=small), [c.case for c in workload.cases]
        profiles = harness.profile(source, cases, workload.mode, real=False)
        failing = [case for case, profile in zip(cases, profiles, strict=True) if profile.fault]
        return all(profile.fault for profile in harness.profile(None, failing, workload.mode, real=False))

    def _needs_no_guard(self, source: str) -> bool:
        evaluator, workload = self._evaluator, self._evaluator.workload
        if (verdict := evaluator.verify(source, "full").for_every_call()).status != "pass":
            return False
        widening = widening_of(evaluator, self._launcher, source, workload.cases, same_code=False)
        finalist = Finalist("rewrite", source, Domain(), tuple(self._baseline), verdict.verified, widening=widening)
        calls = [item.call for item in workload.cases]
        plan = without_losses(
            DispatchPlan(Leaf(finalist.name), (guard_finalist(workload.target, finalist, calls),)), calls
        )
        forms = widened(plan, calls).variants[0].forms
        if not forms or any(form.structure or form.conditions or form.gains for form in forms):
            return False
        corners = Corners(plan, plan.variants[0], calls, (*verdict.verified, *widening.matched))
        return self._launcher.check([(source, corners)])[0].failed is None


def _signature(function: Function | None) -> str:
    return ast.dump(function.args) if function and not is_kernel(function) else ""
