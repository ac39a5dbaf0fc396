"""The agents' tool-calling loop: runs one task on smolagents' ToolCallingAgent.

Each step's prompt is rebuilt from the task's state instead of growing a chat. That keeps it short, and keeps
out tool-call ids and reasoning traces, which differ between runs and between providers.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, ValidationError

from teco.llm.client import ChatModel, Prompt
from teco.llm.replies import ToolCall, json_values
from teco.records.text import one_line

# Importing smolagents loads any .env above its own folder, which could redirect the user's key and code.
_variables = set(os.environ)
try:
    import smolagents
    from smolagents.models import ChatMessageToolCallFunction, get_tool_json_schema
    from smolagents.monitoring import Timing
finally:
    for _added in os.environ.keys() - _variables:
        del os.environ[_added]

_MOST_CALLS_PER_REPLY = 40


class ToolError(Exception):
    """A tool was used wrongly. The message goes back to the model."""


@dataclass(frozen=True)
class Action:
    """A tool. The docstring of `arguments` describes it to the model."""

    name: str
    arguments: type[BaseModel]
    run: Callable[[Any], str]  # returns what it did, in a few words


class Task(Protocol):
    """One job for a model: its tools, the prompt for each step, and whether it is done."""

    prose_form: str  # what `read_prose` understands, for a server that silently drops the tools

    @property
    def actions(self) -> Sequence[Action]: ...

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        """`mistakes` are those of the last reply."""
        ...

    def read_prose(self, text: str) -> Sequence[ToolCall]:
        """The tool calls that a plain-text reply is taken to mean."""
        ...

    def settle(self, flawless: bool) -> str:
        """Runs after each reply's calls, `flawless` if none failed. Returns the outcome in a few words."""
        ...

    @property
    def done(self) -> bool: ...


class ListTask:
    """Base of the tasks whose answer is one list, which the model submits through the first action."""

    actions: list[Action]
    done = False

    def read_prose(self, text: str) -> list[ToolCall]:
        return bare_arguments(text, self.actions[0])


def converse(model: ChatModel, label: str, task: Task, max_steps: int, on_step: Callable[[str], None]) -> str:
    """Asks the model until the task is done, at most `max_steps` times. Returns the last step's last mistake, or ''."""
    adapter = _ModelAdapter(model, label, task)
    agent = _Agent(task.actions, adapter)
    mistakes: list[str] = []
    for number in range(1, max_steps + 1):
        prompt = task.prompt(mistakes)
        # Without the number, a repeated mistake would repeat the request, and be answered from the record.
        adapter.prompt = prompt if number == 1 else prompt.followed_by(f"This is reply {number} of {max_steps}.")
        mistakes = agent.take_step(number)
        outcome = task.settle(flawless=not mistakes)
        summary = "; ".join(part for part in (*dict.fromkeys(agent.results), *mistakes, outcome) if part)
        on_step(one_line(f"{label}, step {number}: {summary}", 240))
        if task.done:
            break
    return mistakes[-1] if mistakes else ""


def bare_arguments(text: str, action: Action) -> list[ToolCall]:
    """Reads JSON in prose as the arguments of a tool whose only parameter is a list."""
    (parameter,) = action.arguments.model_fields
    values = list(json_values(text))
    wrapped = [value for value in values if isinstance(value, dict) and parameter in value]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [ToolCall(action.name, wrapped[-1] if wrapped else {parameter: items})] if values else []


class _Tool(smolagents.Tool):  # type: ignore[misc]
    output_type = "string"  # any other makes smolagents import torch
    skip_forward_signature_validation = True

    def __init__(self, action: Action) -> None:
        super().__init__()
        schema = action.arguments.model_json_schema()
        self.action, self.name = action, action.name
        self.description = " ".join(schema["description"].split())
        self.inputs = {name: _simplified(each, schema.get("$defs", {})) for name, each in schema["properties"].items()}

    def forward(self, arguments: Any) -> str:
        for name, schema in self.inputs.items():
            # Models often send the list, or its one item, without the object around it.
            bare = isinstance(arguments, list) or (isinstance(arguments, dict) and name not in arguments)
            if bare and schema["type"] == "array":
                arguments = {name: arguments}
        if not isinstance(arguments, dict):
            raise ToolError("the arguments are not a valid JSON object")
        try:
            validated = self.action.arguments.model_validate(arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3]]
            raise ToolError("; ".join(problems)) from error
        return self.action.run(validated)


class _ModelAdapter(smolagents.Model):  # type: ignore[misc]
    """Presents the shared ChatModel to smolagents, with the task's prompt in place of the agent's memory."""

    def __init__(self, model: ChatModel, label: str, task: Task) -> None:
        super().__init__()
        self._model, self._label, self._task = model, label, task
        self.prompt = Prompt("", "", "", "")

    def generate(self, _memory: Any, tools_to_call_from: Sequence[_Tool], **_: Any) -> Any:
        reply = self._model.ask(self._label, self.prompt, [get_tool_json_schema(t) for t in tools_to_call_from])
        if reply.cut_off:
            raise ToolError("the reply was cut off and none of it was used; send less, and think more briefly")
        calls = reply.calls or self._task.read_prose(reply.text)
        if not calls:
            raise ToolError(f"the reply called no tool. If you have none, send {self._task.prose_form}")
        if len(calls) > _MOST_CALLS_PER_REPLY:
            raise ToolError(f"a reply may hold at most {_MOST_CALLS_PER_REPLY} calls")
        # smolagents keeps one call per id, and some servers give every call the same id.
        numbered = [
            smolagents.ChatMessageToolCall(
                ChatMessageToolCallFunction(call.arguments, call.name), id=str(number), type="function"
            )
            for number, call in enumerate(calls)
        ]
        return smolagents.ChatMessage(smolagents.MessageRole.ASSISTANT, reply.text, numbered)


class _Agent(smolagents.ToolCallingAgent):  # type: ignore[misc]
    def __init__(self, actions: Sequence[Action], adapter: _ModelAdapter) -> None:
        super().__init__(
            [_Tool(action) for action in actions],
            adapter,
            prompt_templates=smolagents.EMPTY_PROMPT_TEMPLATES,
            max_tool_threads=1,  # edits apply in order
            verbosity_level=smolagents.LogLevel.OFF,
        )
        del self.tools["final_answer"]  # the task knows when it is done, which saves a call
        self.results: list[str] = []
        self._mistakes: list[str] = []

    def take_step(self, number: int) -> list[str]:
        """Returns the model's mistakes, and raises whatever else went wrong as it was first raised."""
        self.results, self._mistakes = [], []
        failure = None
        try:
            self.step(smolagents.ActionStep(step_number=number, timing=Timing(start_time=0)))
        except smolagents.AgentGenerationError as wrapper:
            failure = wrapper.__cause__
        except smolagents.AgentExecutionError:
            self._mistakes.append("there is no final_answer tool")
        if isinstance(failure, ToolError):
            self._mistakes.append(str(failure))
        elif failure is not None:
            raise failure
        return self._mistakes

    def execute_tool_call(self, name: str, arguments: Any) -> str:
        """Unlike the base class, it coerces arguments, and lets errors that are not the model's through."""
        try:
            if name not in self.tools:
                raise ToolError(f"no such tool; use {' or '.join(self.tools)}")
            self.results.append(self.tools[name].forward(arguments))
        except ToolError as error:
            self._mistakes.append(f"{one_line(name, 40)}: {error}")
        return ""


def _simplified(schema: Any, definitions: dict[str, Any]) -> Any:
    """The schema without references, which several providers refuse, and without titles and defaults."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _simplified(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _simplified(value, definitions) for key, value in schema.items() if key not in ("title", "default")}
