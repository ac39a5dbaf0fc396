"""Shape dispatch: chooses which variant runs on which calls, and writes the module, patch and test for that."""

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.codegen.emitted_tests import render_test
from teco.dispatch.codegen.patch import render_patch
from teco.dispatch.plan import ORIGINAL, Boundary, BoundarySample, DispatchPlan, Finalist, Probe, Regime, Variant
from teco.dispatch.regimes import plan_dispatch

__all__ = [
    "ORIGINAL",
    "Boundary",
    "BoundarySample",
    "DispatchPlan",
    "Finalist",
    "Probe",
    "Regime",
    "Variant",
    "emit_module",
    "plan_dispatch",
    "render_patch",
    "render_test",
]
