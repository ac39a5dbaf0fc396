import pytest

from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import Services, optimize
from teco.records.errors import NoWorkloadError, TecoError
from teco.records.run.journal import RunSettings
from teco.workload.template import spec_template
from tests.scripted_server import ScriptedServer, says
from tests.small_kernel import KERNEL, SPEC, kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

GOOD = SPEC.replace("1 << 20", "4096")


def drafts(spec):
    return says(f"Here it is.\n```python\n{spec}```")


@pytest.fixture
def run(tmp_path, pool, virtual_gpu):
    file = kernel_file(tmp_path, spec="")

    def optimise(script=None, **settings):
        around = Services(KnowledgeStore(tmp_path / "store"), pool=pool, may_write_spec=True)
        with ScriptedServer(script, script_preflight=True) as server:
            model = dict(model=server.model, base_url=server.url, price="0,10000", reply_tokens=100) if script else {}
            given = RunSettings(gpu=virtual_gpu, iterations=0, **model, **settings)
            return optimize(file, given, around, out=tmp_path / "out")

    return optimise


def in_turn(*specs):
    """Each reply costs a dollar."""

    def script(request):
        if "# Kernel file" not in request.text:
            return says("OK")
        script.asked.append(request.text)
        return drafts(specs[len(script.asked) - 1])

    script.asked = []
    return script


def test_a_draft_is_repaired_saved_paid_for_and_never_drafted_again(run, tmp_path):
    with pytest.raises(NoWorkloadError):
        run()  # the untouched template gives way to the draft
    script = in_turn(GOOD + "scratch = ['x']\n", GOOD.replace("(size),)", "(size), 2)"), GOOD)
    result = run(script)
    saved = (tmp_path / "kernel_spec.py").read_text()
    assert saved.startswith("# Model-written") and saved.endswith(GOOD)
    assert "may not define `scratch`" in script.asked[1] and "do not fit the signature" in script.asked[2]
    assert result.usage.dollars == pytest.approx(4)  # with the preflight
    run(script)
    assert len(script.asked) == 3 and (tmp_path / "kernel_spec.py").read_text() == saved


def test_drafts_that_weaken_the_checks_are_never_taken(run, tmp_path):
    script = in_turn(
        GOOD + "torch.allclose = print\n",
        GOOD + "globals()['compare'] = lambda actual, expected: torch.equal(actual, expected)\n",
        GOOD.replace("4096", "'4096'").replace("randn(size)", "randn(int(size))"),
        GOOD.replace("randn", "zeros"),
    )
    with pytest.raises(TecoError, match=r"no usable spec.*\$5.00.*could not tell.*kernel_spec_refused.py"):
        run(script)
    reasons = ["sets an attribute", "may not define `compare`", "sizes as integers"]
    assert all(reason in asked for reason, asked in zip(reasons, script.asked[1:], strict=True))
    assert not (tmp_path / "kernel_spec.py").exists()


def test_drafting_obeys_max_cost(run):
    script = in_turn(*["import os\n"] * 4)
    with pytest.raises(TecoError, match=r"limit of \$3.5 was reached.*may not import os"):
        run(script, max_cost=3.5)
    assert len(script.asked) == 2


def test_a_template_says_what_to_fill_in_and_then_works(run, tmp_path):
    spec = tmp_path / "kernel_spec.py"
    with pytest.raises(NoWorkloadError, match=r"the template .*kernel_spec.py: replace FILL_IN on lines 5, 12"):
        run()
    spec.write_text(begun := spec.read_text().replace("rows=FILL_IN, cols=FILL_IN", "rows=8, cols=100"))
    for script in (None, in_turn()):
        with pytest.raises(NoWorkloadError, match="not filled in yet: replace FILL_IN on line 12"):
            run(script)
    assert spec.read_text() == begun
    spec.write_text(begun.replace("x=FILL_IN", "x=torch.randn(rows, cols)"))
    assert [item.case for item in run().cases] == ["rows=8, cols=100"]


def test_a_template_of_an_autograd_function_is_positional_and_keeps_defaults():
    source = KERNEL + (
        "class Scale(torch.autograd.Function):\n"
        "    @staticmethod\n"
        "    def forward(ctx, x: torch.Tensor, eps=1e-5):\n"
        "        return scale(x)\n"
        "fast_scale = Scale.apply\n"
    )
    template = spec_template(source)
    assert "target = fast_scale  # or scale, Scale.apply" in template
    assert template.endswith("return (\n        FILL_IN,  # x: torch.Tensor\n        1e-05,  # eps\n    )\n")
