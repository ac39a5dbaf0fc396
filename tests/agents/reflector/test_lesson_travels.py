"""From one kernel's failure, through the real search, store and recall, to the prompts about other kernels."""

import pytest

from teco.agents.reflector.agent import reflect_after_run
from teco.orchestration.optimize import Services, optimize
from teco.records.run.journal import RunSettings
from tests import scripted_server as scripted
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

RULE = "has no tl.tripled"
ROW_SUM = [
    ("tl.store(out_ptr + at, x * 3, mask=at < size)", "tl.store(out_ptr + tl.program_id(0), tl.sum(x))"),
    ("x_ptr + at, mask=at < size", "x_ptr + at, mask=at < size, other=0.0"),
    ("torch.empty_like(x)", "x.new_empty(triton.cdiv(x.numel(), 32))"),
    ("scale", "block_sum"),
]


def test_a_lesson_from_a_failure_reaches_a_similar_kernel_and_no_other(tmp_path, store, pool, virtual_gpu, monkeypatch):
    monkeypatch.setattr("teco.orchestration.planners.builtin_moves", lambda *arguments: [])  # they only take time

    def prompts_for(file, rewrite):
        def script(request):
            if request.task == "propose":
                return scripted.proposes(scripted.strategy("cheaper", "cheaper_math"))
            return rewrite if request.task == "write" and request.attempt == 1 else scripted.gives_up()

        with scripted.ScriptedServer(script) as server:
            settings = RunSettings(gpu=virtual_gpu, model=server.model, base_url=server.url, iterations=1, beam=1)
            result = optimize(file, settings, Services(store, pool=pool), out=tmp_path / file.stem)
        reflect_after_run(store, store.find_run(result.run_id), None)
        return "\n".join(request.text for request in server.requests if request.task == "write")

    first = prompts_for(kernel_file(tmp_path, name="first.py"), scripted.edits(("x * 3", "tl.tripled(x)")))
    assert first and RULE not in first
    similar = kernel_file(tmp_path, ("x * 3", "x + 7"), ("scale", "shift"), name="second.py")
    assert RULE in prompts_for(similar, scripted.gives_up())
    unrelated = prompts_for(kernel_file(tmp_path, *ROW_SUM, name="third.py"), scripted.gives_up())
    assert "block_sum_kernel" in unrelated and RULE not in unrelated
