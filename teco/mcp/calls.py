"""Runs MCP tool calls in threads, off the event loop, and reports their progress."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from teco.records.errors import TecoError
from teco.records.results import strict_json
from teco.records.run import journal
from teco.records.run.state import RunState
from teco.records.text import one_line, visible

if TYPE_CHECKING:
    from teco.mcp.session import McpSession

_HEARTBEAT_SECONDS = 10  # clients give up on a call that stays silent


def reply_text(result: Any) -> str:
    """A client shows it in a terminal, and may copy it into a file."""
    if isinstance(result, str):
        return visible(result)
    return json.dumps(_all_visible(strict_json(result)), ensure_ascii=False)


def _all_visible(data: Any) -> Any:
    if isinstance(data, dict):
        return {visible(key): _all_visible(value) for key, value in data.items()}
    if isinstance(data, list):
        return [*map(_all_visible, data)]
    return visible(data) if isinstance(data, str) else data


class ProgressReporter:
    """An Observer that passes a run's progress to the client. Any thread may call it."""

    def __init__(self, context: Context[Any, Any]) -> None:
        self._context, self._loop = context, anyio.lowlevel.current_token()
        self._steps = itertools.count(1)
        self.latest = "starting"
        self.is_heard = True

    async def send(self, text: str) -> None:
        self.latest = one_line(text)
        if self.is_heard:
            await self._context.report_progress(next(self._steps), None, self.latest)

    def status(self, text: str) -> None:
        with contextlib.suppress(Exception):  # the work continues if the client disconnects
            anyio.from_thread.run(self.send, text, token=self._loop)

    def agent_step(self, text: str) -> None:
        pass

    def event(self, event: journal.Event, state: RunState) -> None:
        if isinstance(event, journal.Planned) and event.steps:
            self.status(f"checking {', '.join(step.id for step in event.steps)}")
        elif isinstance(event, journal.Tried):
            self.status(f"tuning {event.node}, trial {len(state.nodes[event.node].trials)}")


class SessionHolder:
    """Holds the MCP session, which starts in the background so that the server can answer at once."""

    def __init__(self, knowledge: Path | None, python: str | None) -> None:
        self._session: Future[McpSession] = Future()
        threading.Thread(target=self._warm_up, args=(knowledge, python), daemon=True).start()

    async def call(self, context: Context[Any, Any], work: Callable[["McpSession", ProgressReporter], Any]) -> str:
        """The result as JSON, or as it is if it is text. A cancelled call still finishes, into its run's journal."""
        reporter = ProgressReporter(context)

        def run() -> Any:
            try:
                return work(self._session.result(), reporter)
            except (TecoError, OSError) as error:
                return ToolError(visible(str(error)))  # raised here, it would be wrapped in an ExceptionGroup

        async def keep_alive() -> None:
            while True:
                await anyio.sleep(_HEARTBEAT_SECONDS)
                await reporter.send(reporter.latest)

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_alive)
                result = await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
                tasks.cancel_scope.cancel()
        finally:
            reporter.is_heard = False
        if isinstance(result, ToolError):
            raise result
        return reply_text(result)

    def close(self) -> None:
        if self._session.done() and not self._session.exception():
            self._session.result().pool.close()  # first, as it ends the calls that are under way
            self._session.result().close()

    def _warm_up(self, knowledge: Path | None, python: str | None) -> None:
        try:
            from teco.evaluation.runner.pool import WorkerPool

            pool = WorkerPool(python)  # it imports torch while the rest of TECO loads

            from teco.knowledge.location import locate_store
            from teco.knowledge.store import KnowledgeStore
            from teco.mcp.session import McpSession

            self._session.set_result(McpSession(KnowledgeStore(locate_store(knowledge)), pool))
        except Exception as error:
            self._session.set_exception(error)
