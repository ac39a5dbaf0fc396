from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from teco.agents.optimizer.strategist import Brief, CandidateDraft, Check
from teco.agents.prompting import build_prompt, excerpt
from teco.agents.tool_loop import Action, ToolError
from teco.llm.client import Prompt
from teco.llm.replies import ToolCall, code_blocks, listed, unfenced
from teco.records.run.strategy import Strategy
from teco.records.text import one_line
from teco.records.verdict import Setback, Verdict
from teco.source.editing import EditError, replace_definitions, replace_text, statements

MAX_CHECKS = 3  # one attempt and two repairs
_MAX_SEARCHES = 2
_MAX_MODULE_CHARACTERS = 400_000

# JSON can spell lone surrogates, which no file can hold.
_Code = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]


class _Edit(BaseModel):
    old: _Code = Field(description="Text that stands exactly once in the current module.")
    new: _Code


class _EditText(BaseModel):
    """Replaces exact pieces of text, in order. Cheapest for changing a few lines."""

    edits: Annotated[list[_Edit], BeforeValidator(listed)] = Field(description="Every edit of this version.")


class _ReplaceDefinitions(BaseModel):
    """Replaces top-level functions, classes and constants by name, and adds new ones. The rest stays."""

    code: _Code = Field(description="Whole definitions with their decorators, and any new imports.")


class _ReplaceModule(BaseModel):
    """Replaces everything. For when most of the module changes."""

    source: _Code = Field(description="The whole module.")


class _GiveUp(BaseModel):
    """Ends the work, if the strategy cannot apply here."""

    reason: str = Field(default="", description="One sentence.")


class _SearchDocs(BaseModel):
    """Searches Triton's documentation."""

    query: str = Field(description="A few keywords.")


class WriteTask:
    """Lets the model edit the module, checks each version, and asks for repairs."""

    prose_form = "the changed functions, each whole, in one Python code block"

    def __init__(
        self,
        brief: Brief,
        strategy: Strategy,
        parent_source: str,
        check: Check,
        donor_source: str | None,
        search_docs: Callable[[str], str] | None,
    ) -> None:
        self._brief, self._strategy, self._check = brief, strategy, check
        self._start = self._parent = excerpt(brief, parent_source)
        self._donor = donor_source and excerpt(brief, donor_source).text
        self._module = self._parent.text
        self._checked: dict[str, Verdict] = {}
        self._documents: list[str] = []
        self._gave_up = False
        self.actions = [
            Action("edit_text", _EditText, self._edit_text),
            Action("replace_definitions", _ReplaceDefinitions, self._replace_definitions),
            Action("replace_module", _ReplaceModule, self._replace_module),
            Action("give_up", _GiveUp, self._give_up),
        ]
        if search_docs:
            self.actions.append(Action("search_docs", _SearchDocs, lambda a: self._search(search_docs, a.query)))
        self._edited = False
        self._repeated = False

    def go_on_from(self, source: str, verdict: Verdict) -> None:
        """Takes a module that has failed as the first version."""
        self._start = excerpt(self._brief, source)
        self._module = self._start.text
        self._checked[self._module] = verdict

    @property
    def done(self) -> bool:
        passed = any(verdict.status == "pass" for verdict in self._checked.values())
        return passed or self._gave_up or len(self._checked) >= MAX_CHECKS

    def draft(self) -> CandidateDraft:
        if not self._checked:
            return CandidateDraft()
        module, verdict = list(self._checked.items())[-1]
        faults = dict.fromkeys(fault for each in self._checked.values() for fault in each.faults)
        setbacks = tuple(Setback(fault, repaired=verdict.status == "pass") for fault in faults)
        return CandidateDraft(self._start.restore(module), verdict, setbacks)

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        return build_prompt(
            "write",
            self._brief,
            strategy=self._strategy,
            module=self._module,
            parent=self._parent.text,
            original=excerpt(self._brief, self._brief.workload.source).text,
            donor=self._donor,
            verdicts=list(self._checked.values()),
            module_was_checked=list(self._checked)[-1:] == [self._module],
            documents=self._documents,
            repeated=self._repeated,
            mistakes=mistakes,
        )

    def read_prose(self, text: str) -> list[ToolCall]:
        """Code blocks that define something are the rewrite. Others show usage, or quote a line."""
        calls = []
        for block in code_blocks(text):
            try:
                parts = statements(block)
            except EditError:
                # Broken code still counts, so that the model is told what is wrong with it.
                if "def " in block:
                    calls.append(ToolCall("replace_definitions", {"code": block}))
                continue
            if self._is_whole_module(block):
                calls = [ToolCall("replace_module", {"source": block})]
            elif any(part.is_definition for part in parts):
                calls.append(ToolCall("replace_definitions", {"code": block}))
        return calls

    def settle(self, flawless: bool) -> str:
        """A version is checked once all the edits of a reply have applied."""
        edited, self._edited, self._repeated = self._edited, False, False
        if not (edited and flawless) or self._gave_up:
            return ""
        if self._module == self._parent.text or self._module in self._checked:
            self._repeated = True
            return "nothing new to check"
        verdict = self._checked[self._module] = self._check(self._start.restore(self._module))
        return ", ".join([verdict.status, *map(str, verdict.faults[:1])])

    def _is_whole_module(self, block: str) -> bool:
        """Whether it has the target, and needs no name that only the current module has."""
        parts = statements(block)
        defined = {name for part in parts for name in part.binds}
        missing = {name for part in parts for name in part.uses} - defined
        try:
            current = {name for part in statements(self._module) for name in part.binds}
        except EditError:
            current = {name for part in statements(self._parent.text) for name in part.binds}
        return self._brief.workload.target.name.partition(".")[0] in defined and not missing & current

    def _edit_text(self, arguments: _EditText) -> str:
        problems = []
        for number, edit in enumerate(arguments.edits, 1):
            try:
                self._set_module(replace_text(self._module, edit.old, edit.new))
            except EditError as error:
                problems.append(f"edit {number} (`{one_line(edit.old, 80)}`) was not applied: {error}")
        if problems:
            raise ToolError("; ".join(problems[:5]))
        return "edited text"

    def _replace_definitions(self, arguments: _ReplaceDefinitions) -> str:
        try:
            self._set_module(replace_definitions(self._module, unfenced(arguments.code)))
        except EditError as error:
            raise ToolError(str(error)) from error
        return "replaced definitions"

    def _replace_module(self, arguments: _ReplaceModule) -> str:
        self._set_module(unfenced(arguments.source))
        return "replaced the module"

    def _set_module(self, module: str) -> None:
        if len(module) > max(_MAX_MODULE_CHARACTERS, 2 * len(self._parent.text)):
            raise ToolError("the module would be far too long")
        self._module, self._edited = module.replace("\r\n", "\n").strip("\n") + "\n", True

    def _give_up(self, arguments: _GiveUp) -> str:
        self._gave_up = True
        return f"gave up: {arguments.reason}"

    def _search(self, search_docs: Callable[[str], str], query: str) -> str:
        if len(self._documents) >= _MAX_SEARCHES:
            raise ToolError("no searches are left")
        self._documents.append(f"{one_line(query)}\n{search_docs(query)}")
        return f"searched the docs for {query}"
