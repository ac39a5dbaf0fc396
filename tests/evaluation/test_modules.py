"""An nn.Module as the target: its state is part of the call, and the candidate's class is the one that runs."""

import dataclasses

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.confirmation import confirm_gains
from teco.records.errors import InputError
from teco.records.jobs.probe import Inputs, Probe
from tests.small_kernel import kernel_file

LAYER = """

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.nn.Sequential(torch.nn.Identity(), torch.nn.LayerNorm(1))
        self.spare = torch.nn.Parameter(torch.empty(1))
        self.launch, self.run, self.unused = scale, self.scaled, object()

    def forward(self, x):
        return self.run(x)

    def scaled(self, x):
        return self.launch(x * self.steps[1].weight + self.spare)


target = Layer
cases = [dict(size=1 << 22)]


def inputs(size):
    return dict(self=Layer().half().requires_grad_(False), x=torch.randn(size).half())
"""


@pytest.fixture
def gated(evaluator_for, any_gpu):
    return evaluator_for("gated_scale", any_gpu)


@pytest.fixture
def opened(pool, virtual_gpu):
    return lambda file: open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool)


def test_the_modules_state_is_part_of_the_call_and_its_code_is_not(gated):
    call = gated.workload.cases[0].call
    assert list(call.tensors()) == ["self.weight", "self.calls", "self.shift.bias", "x"]
    assert call.options() == ["self.training", "self.gain"]
    handed = gated.harness.found.inputs.kernel.source
    assert "def __init__" in handed and "Scale.apply" not in handed and "scale_kernel" not in handed


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (" * tl.load(weight + col, mask=mask)", "", "wrong_values"),
        (" + tl.load(bias + col, mask=mask)", "", "wrong_values"),
        ("self.shift.bias, self.gain)", "self.shift.bias, 2 * self.gain)", "wrong_values"),
        ("grad.sum(0), None", "grad.mean(0), None", "wrong_gradient"),
        ("self.calls = self.calls + 1", "pass", "wrong_mutation"),
        (
            "        return self.project",
            "        self.gain = self.gain * 1.001\n        return self.project",
            "wrong_structure",
        ),
        ("torch.ones(cols)", "torch.rand(cols)", "invalid_source"),
    ],
)
def test_a_faulty_rewrite_of_a_module_fails(gated, old, new, kind):
    assert old in gated.workload.source
    assert gated.verify(gated.workload.source.replace(old, new)).faults[0].kind == kind


def test_a_check_can_change_each_attribute(gated):
    case = dataclasses.replace(gated.workload.cases[0].case, sizes=dict(rows=3, cols=20))
    probes = [Probe(Inputs(case, option=option)) for option in ("", "self.gain", "self.training")]
    plain, other_gain, evaluating = ({e.name: e for e in seen.effects} for seen in gated.harness.observe(None, probes))
    assert evaluating["result"].digest == plain["result"].digest != other_gain["result"].digest
    assert plain["argument self.calls"].changed and not evaluating["argument self.calls"].changed


def test_what_a_constructor_stores_leads_to_the_candidates_code(tmp_path, opened):
    with opened(kernel_file(tmp_path, spec=LAYER)) as evaluator:
        source = evaluator.workload.source
        assert evaluator.workload.target.name == "Layer.forward"
        assert "self.steps._modules['1'].weight" in evaluator.workload.cases[0].call.tensors()
        assert evaluator.verify(source.replace("x * 3", "x * 4")).faults[0].kind == "wrong_values"
        assert evaluator.verify(source.replace(" + self.spare", "")).faults[0].kind == "wrong_values"
        faster = source.replace("BLOCK = 32", "BLOCK = 1024")
        assert evaluator.verify(faster).status == "pass"
        assert confirm_gains(evaluator, faster)[0].gain.clears(1.25)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            [("= Layer\n", "= Layer()\n"), ("self=Layer().half().requires_grad_(False), ", "")],
            "first return the module",
        ),
        ([("= Layer\n", "= torch.nn.ReLU\n")], "whose `forward` the kernel file does not define"),
    ],
)
def test_a_module_that_cannot_be_the_target_is_refused(edits, message, tmp_path, opened):
    with pytest.raises(InputError, match=message), opened(kernel_file(tmp_path, *edits, spec=LAYER)):
        pass
