"""The MCP server's tools. The agent reads their docstrings. Heavy modules are imported late, for a quick start."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations
from pydantic import Field

from teco import __version__
from teco.agents.optimizer.writing_tools import TextEdit
from teco.commands.settings import settings_from_flags
from teco.mcp.calls import ProgressReporter, SessionHolder
from teco.records.run.journal import RunSettings
from teco.records.run.measurement import CompiledForm
from teco.records.run.strategy import Strategy
from teco.records.text import one_line

if TYPE_CHECKING:
    from teco.evaluation.opening import EvaluatorSetup
    from teco.mcp.session import McpSession

_INSTRUCTIONS = """\
You rewrite a Triton kernel; TECO checks, tunes and times each rewrite, and remembers what worked. Call `inspect`, \
then `submit` a few different strategies and deepen the best, then `emit`. Never edit the kernel file or its spec \
while a run is open. Report times as TECO labels them: an estimated time is not a measurement."""

Call = Context[Any, Any]
File = Annotated[str, Field(description="The kernel file, best as an absolute path, or an installed module's name.")]
Spec = Annotated[str | None, Field(description="A file that defines `target`, `cases` and `inputs`.")]
Gpu = Annotated[str | None, Field(description="Default: the installed GPU. Any other is virtual.")]
Target = Annotated[str | None, Field(description="The entry point, if the file has several.")]
RunId = Annotated[str, Field(description="From `inspect`.")]
Trials = Annotated[int | None, Field(ge=0, le=1000, description="For the tuner. Default: 20, or 8 if estimated.")]


class Tools:
    """The MCP tools, one method each. `defaults` come from the server's own flags."""

    def __init__(self, desk: SessionHolder, defaults: RunSettings, out: Path | None) -> None:
        self._run, self._defaults, self._out = desk.call, defaults, out

    async def inspect(self, call: Call, file: File, spec: Spec = None, gpu: Gpu = None, target: Target = None) -> str:
        """Start a run. Gives its id, the launch chain, the original's times and diagnosis, what earlier runs learned,
        the source to rewrite and the rules that rewrites must keep."""
        settings = settings_from_flags(dict(spec=spec, gpu=gpu or None, target=target or None), self._defaults)
        return await self._run(
            call, lambda session, progress: session.inspect(Path(file), settings, self._out, progress)
        )

    async def submit(
        self,
        call: Call,
        run_id: RunId,
        name: Annotated[str, Field(description="A few words for the strategy.")],
        family: Annotated[str, Field(description="One of the families that `inspect` lists.")],
        idea: Annotated[str, Field(description="What changes, and why that should be faster.")],
        code: Annotated[
            str, Field(description="Whole top-level definitions. Each replaces its namesake or is added.")
        ] = "",
        parent: Annotated[str | None, Field(description="The candidate to build on or repair. Default: none.")] = None,
        cases: Annotated[list[int] | None, Field(description="The cases that it should win, from 0.")] = None,
        trials: Trials = None,
        edits: Annotated[list[TextEdit] | None, Field(description="Small changes to the parent's text.")] = None,
    ) -> str:
        """Check a rewrite against the original, and if it passes, tune and time it. Gives the verdict with its
        reasons, and a measurement: each case's speedup and change from the parent, each launch's time, bytes,
        registers and occupancy, the tuner's trials, and what still holds it back."""
        strategy = Strategy(one_line(name, 60), family, one_line(idea, 1000), 0.5, tuple(cases or ()))
        return await self._run(
            call,
            lambda session, progress: session.submit(run_id, strategy, code, parent, trials, progress, edits or ()),
        )

    async def tune(self, call: Call, run_id: RunId, candidate: str | None = None, trials: Trials = None) -> str:
        """Search more block sizes, warps and stages for a candidate. Without one, try TECO's built-in strategies."""
        return await self._run(call, lambda session, progress: session.tune(run_id, candidate, trials, progress))

    async def candidates(self, call: Call, run_id: RunId) -> str:
        """List a run's candidates with their verdicts and speedups, also those whose call timed out."""
        return await self._run(call, lambda session, _: session.candidates(run_id))

    async def source(self, call: Call, run_id: RunId, candidate: str | None = None) -> str:
        """A candidate's code with the tuner's numbers, or the original's. Reasons and findings name its lines."""
        return await self._run(call, lambda session, _: session.source(run_id, candidate))

    async def read_code(
        self,
        call: Call,
        run_id: RunId,
        kernel: Annotated[str, Field(description="The function's name.")],
        candidate: Annotated[str | None, Field(description="Default: the original.")] = None,
        form: CompiledForm = "ttgir",
        case: Annotated[int | None, Field(description="Whose launch. Default: the first with that kernel.")] = None,
        page: int = 1,
    ) -> str:
        """A page of a kernel's compiled code. TTGIR shows layouts, conversions and pipelining; PTX the instructions."""
        return await self._run(call, lambda session, _: session.read_code(run_id, candidate, kernel, form, case, page))

    async def emit(self, call: Call, run_id: RunId) -> str:
        """Put the winners through every check, write the module, its patch and its test, and store the run. The kernel
        file is not changed. More candidates may follow, and then another `emit`."""
        return await self._run(call, lambda session, progress: session.emit(run_id, progress))

    async def profile(self, call: Call, file: File, spec: Spec = None, gpu: Gpu = None, target: Target = None) -> str:
        """Time each case of a kernel file, with each launch's resources and a diagnosis. It starts no run."""
        return await self._run(
            call, lambda session, progress: session.profile(self._setup(file, spec, gpu, target), progress)
        )

    async def check(
        self,
        call: Call,
        file: File,
        candidate_file: Annotated[str | None, Field(description="A whole rewrite of the file.")] = None,
        spec: Spec = None,
        gpu: Gpu = None,
        target: Target = None,
    ) -> str:
        """Say whether a kernel file is sound, or whether another file may replace it. It starts no run."""
        candidate = Path(candidate_file) if candidate_file else None
        return await self._run(
            call, lambda session, progress: session.check(self._setup(file, spec, gpu, target), candidate, progress)
        )

    async def query_knowledge(self, call: Call, gpu: str, tags: list[str] | None = None) -> str:
        """Rank the stored worked examples, dead ends, patterns and lessons for a GPU. Tags are kinds of kernel,
        findings or families: paged, decode, too_few_programs, split_reduction."""
        return await self._run(call, lambda session, _: session.query(gpu, tags or ()))

    async def open_example(self, call: Call, path: str) -> str:
        """Read a worked example that `inspect` or `query_knowledge` named: its diff, and its gain on each shape."""
        return await self._run(call, lambda session, _: session.store.example(path).page())

    async def record_lesson(
        self,
        call: Call,
        run_id: Annotated[str, Field(description="The emitted run that is its evidence.")],
        text: Annotated[str, Field(description="One or two sentences that would help with another kernel.")],
        kind: Literal["speed", "correctness", "compile"] = "speed",
        family: Annotated[str | None, Field(description="What it is about. The run must have tried it.")] = None,
        tags: list[str] | None = None,
    ) -> str:
        """Keep a lesson for later runs. Gives its path in the store. Results need none: `emit` stores them."""

        def work(session: "McpSession", _: ProgressReporter) -> str:
            from teco.knowledge.claims import Lesson

            lesson = Lesson(text=text, kind=kind, family=family, author="a model, through MCP")
            return session.record_lesson(run_id, lesson, tags or ())

        return await self._run(call, work)

    async def search_docs(self, call: Call, query: str) -> str:
        """Search the installed Triton's API, and the documents that `teco learn` has studied. A function's full
        name alone gives its whole docstring."""
        return await self._run(call, lambda session, _: session.search_docs(query))

    def _setup(self, file: str, spec: str | None, gpu: str | None, target: str | None) -> "EvaluatorSetup":
        from teco.commands.check_and_profile import setup_from_flags

        own = self._defaults
        return setup_from_flags(file, spec, (), target, gpu or own.gpu, own.python, own.allow_lower_precision)


def serve(defaults: RunSettings, knowledge: Path | None, out: Path | None) -> None:
    """Runs the server until stdin closes."""
    holder = SessionHolder(knowledge, defaults.python)
    tools = Tools(holder, defaults, out)
    server = MCPServer("teco", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")
    # Any tool that loads a kernel runs its code, so few are read-only.
    for tool in (tools.inspect, tools.profile, tools.check, tools.submit, tools.tune, tools.emit, tools.record_lesson):
        server.add_tool(tool, structured_output=False)
    searches = tools.query_knowledge, tools.open_example, tools.search_docs
    for reader in (tools.candidates, tools.source, tools.read_code, *searches):
        server.add_tool(reader, annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
    try:
        server.run("stdio")
    finally:
        holder.close()
