"""A real MCP client, talking to `teco mcp` over stdio."""

import json
import os
import re
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters

from teco.knowledge.store import KnowledgeStore
from tests.command_line import gpu_flag
from tests.rewrites import ROOT
from tests.small_kernel import kernel_file
from tests.torch_problems import problem

TWO_BLOCKS = """
@triton.jit
def scale_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    for part in tl.static_range(2):
        at = (2 * tl.program_id(0) + part) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < size) * 3, mask=at < size)


def scale(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), BLOCK=256)
    return out
"""


class Agent:
    def __init__(self, client):
        self.client, self.progress = client, []

    async def text(self, tool, *, fails=False, **arguments):
        async def heard(progress, total, message):
            self.progress.append(message)

        result = await self.client.call_tool(tool, arguments, progress_callback=heard)
        assert bool(result.is_error) == fails, result.content[0].text
        return result.content[0].text

    async def call(self, tool, **arguments):
        return json.loads(await self.text(tool, **arguments))


def talk(folder, conversation, *flags):
    arguments = ["-m", "teco", "mcp", "--knowledge", "store", *flags]

    async def run():
        server = StdioServerParameters(command=sys.executable, args=arguments, cwd=folder, env=dict(os.environ))
        async with Client(server) as client:
            return await conversation(Agent(client))

    return anyio.run(run)


def test_an_agent_takes_a_kernel_from_inspection_to_a_module_and_a_stored_run(tmp_path, any_gpu):
    file = kernel_file(tmp_path)

    async def first(agent):
        seen = await agent.call("inspect", file=str(file))
        assert "scale_kernel" in seen["seen"]["launches"][0]
        assert seen["timing"] == ("estimated" if any_gpu else "measured")
        assert "def scale(" in seen["source"] and "def inputs" not in seen["source"] and "DOMAIN" in seen["rules"]
        idea = dict(run_id=seen["run_id"], name="two blocks", family="rows_per_program", idea="Fewer programs.")

        wrong = await agent.call("submit", **idea, code=TWO_BLOCKS.replace("* 3", "* 4"), trials=0)
        assert wrong["verdict"] == "fail" and wrong["reasons"] and wrong["speedups"] == [None]
        right = await agent.call("submit", **idea, edits=[{"old": "* 4", "new": "* 3"}], parent=wrong["id"], trials=0)
        assert right["verdict"] == "pass" and right["wins"]
        assert "checking n2" in agent.progress
        [case] = right["measurement"]["cases"]
        assert case["speedup"] == right["speedups"][0] and case["launches"][0]["grid"] == [2048, 1, 1]
        assert seen["measurement"]["cases"][0]["launches"][0]["constants"] == {"BLOCK": 32}
        read = dict(run_id=seen["run_id"], candidate=right["id"], form="ptx")
        assert "st.global" in await agent.text("read_code", **read, kernel="scale_kernel")
        assert "but scale_kernel" in await agent.text("read_code", fails=True, **read, kernel="other")

        assert "choose from" in await agent.text("submit", fails=True, **idea | {"family": "x"}, code=TWO_BLOCKS)
        assert "not valid Python" in await agent.text("submit", fails=True, **idea, code="def (")
        assert "no candidate 'n9'" in await agent.text("tune", fails=True, run_id=seen["run_id"], candidate="n9")
        assert "not passed" in await agent.text("tune", fails=True, run_id=seen["run_id"], candidate="n1")
        assert "emit first" in await agent.text("record_lesson", fails=True, run_id=seen["run_id"], text="Too early.")
        assert "no such file" in await agent.text("inspect", fails=True, file="missing.py")
        return seen["run_id"]

    async def after_a_restart(agent):
        [journal] = tmp_path.rglob("*.journal.jsonl")
        before = journal.read_bytes()
        assert [each["verdict"] for each in await agent.call("candidates", run_id=run_id)] == ["fail", "pass"]
        assert journal.read_bytes() == before
        [tuned] = await agent.call("tune", run_id=run_id, candidate="n2", trials=1)
        assert "static_range" in await agent.text("source", run_id=run_id, candidate=tuned["id"])
        idea = dict(run_id=run_id, name="typo", family="other", idea="A typo.", trials=0)
        broken = await agent.call("submit", **idea, edits=[{"old": "x * 3", "new": "(x * 3"}])
        mended = await agent.call("submit", **idea, edits=[{"old": "(x * 3", "new": "3 * x"}], parent=broken["id"])
        assert (broken["verdict"], mended["verdict"]) == ("fail", "pass")
        result = await agent.call("emit", run_id=run_id)
        lesson = await agent.text("record_lesson", run_id=run_id, text="Tiny blocks idle.", family="rows_per_program")
        known = await agent.call("query_knowledge", gpu=result["gpu"])
        assert lesson in [each["path"] for each in known["results"]]
        assert "tl.static_range" in await agent.text("search_docs", query="static_range")
        assert (await agent.call("profile", file=str(file)))["cases"][0]["ms"] > result["cases"][0]["ms"]
        assert (await agent.call("check", file=str(file), candidate_file=result["module"]))["verdict"] == "pass"
        return result

    run_id = talk(tmp_path, first, *gpu_flag(any_gpu))
    result = talk(tmp_path, after_a_restart, *gpu_flag(any_gpu))

    assert result["speedup"] > 1.25
    assert result["configs"] or not any_gpu  # by the estimates, the original does as well with the same numbers
    stored = KnowledgeStore(tmp_path / "store").find_run("latest")
    assert (stored.run_id, stored.status) == (run_id, "finished")
    assert [attempt.outcome for attempt in stored.attempts][:2] == ["failed", "won"]


def test_it_answers_though_its_worker_cannot_start_and_has_the_tools_that_the_skill_names(tmp_path):
    async def conversation(agent):
        assert "no such executable" in await agent.text("search_docs", fails=True, query="dot")
        return {tool.name for tool in (await agent.client.list_tools()).tools}

    tools = talk(tmp_path, conversation, "--python", "no-such-python")
    skill = (ROOT / ".claude" / "skills" / "teco" / "SKILL.md").read_text()
    assert set(re.findall(r"(?:[Cc]all|Ask|with) `(\w+)`", skill)) - {"target"} <= tools
    assert json.loads((ROOT / ".mcp.json").read_text())["mcpServers"]["teco"]["args"][-2:] == ["teco", "mcp"]


@pytest.mark.slow
def test_an_agent_gets_inductors_version_of_pytorch_code_and_may_start_without_one(tmp_path, virtual_gpu):
    async def conversation(agent):
        seen = await agent.call("inspect", file=str(problem(tmp_path, "x * x.sigmoid()")))
        [first] = await agent.call("candidates", run_id=seen["run_id"])
        assert "PyTorch code" in seen["rules"] and first["verdict"] == "pass"
        assert (await agent.call("emit", run_id=seen["run_id"]))["torch"]["launches_triton"]
        seen = await agent.call("inspect", file=str(problem(tmp_path, "x.sort(1).values", name="2_Sort.py")))
        assert json.loads(await agent.text("candidates", run_id=seen["run_id"])) == []

    talk(tmp_path, conversation, "--gpu", virtual_gpu)
