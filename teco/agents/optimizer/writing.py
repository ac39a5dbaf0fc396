import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from teco.agents.optimizer import writing_tools as tools
from teco.agents.optimizer.strategist import Brief, CandidateDraft, Check, Workbench
from teco.agents.prompting import build_prompt, excerpt
from teco.agents.tool_loop import Action, ToolError
from teco.llm.client import Prompt
from teco.llm.replies import ToolCall, code_blocks, unfenced
from teco.records.errors import InputError
from teco.records.run.measurement import Measurement
from teco.records.run.strategy import FAMILIES, Strategy
from teco.records.text import one_line
from teco.records.verdict import Setback, Verdict
from teco.source.editing import EditError, replace_definitions, replace_text, statements
from teco.tools.example_search import ExampleSearch

MAX_CHECKS = 3  # until a version passes: one attempt and two repairs
_SPARE_STEPS = 2  # for reading, or for an edit that fails to apply
_MOST_IDLE_STEPS = 2  # in a row, once a version has passed
_MAX_SEARCHES = 3
_MOST_LISTINGS = 2  # in one prompt
_MAX_MODULE_CHARACTERS = 400_000
_WORTH_KEEPING = 1.02  # a later version is usually longer, so a tie goes to the earlier one


@dataclass(frozen=True)
class CodeVersion:
    """One module that the model wrote, and what came of it."""

    module: str  # as the model sees it
    source: str  # as it was checked
    verdict: Verdict
    strategy: Strategy  # in the model's words for this version
    change: str = ""
    measurement: Measurement | None = None

    @property
    def passed(self) -> bool:
        return self.verdict.status == "pass"


class WriteTask:
    """Lets the model edit the module, checks and measures each version, and keeps the best that passed.

    If `check` is no Workbench, nothing is measured, and the first version that passes ends the task.
    """

    prose_form = "the changed functions, each whole, in one Python code block"

    def __init__(
        self,
        brief: Brief,
        strategy: Strategy,
        parent_source: str,
        check: Check,
        donor_source: str | None,
        search_docs: Callable[[str], str] | None,
        examples: ExampleSearch | None = None,
    ) -> None:
        self._workbench = check if isinstance(check, Workbench) else None
        self._revisions = brief.revisions if self._workbench else 0
        self._brief, self._strategy, self._check = replace(brief, revisions=self._revisions), strategy, check
        self._parent_source = parent_source  # whose lines the diagnosis counts
        self._start = self._parent = excerpt(brief, parent_source)
        self._at_start = self._workbench.measure_start() if self._workbench else None
        self._donor = donor_source and excerpt(brief, donor_source).text
        self._module, self._described = self._parent.text, strategy
        self._versions: list[CodeVersion] = []
        self._documents: list[str] = []
        self._from_store: list[tuple[str, str]] = []  # what was asked, and the answer
        self._listings: dict[str, str] = {}  # by title, until the next version
        self._changes: list[str] = []  # since the last version
        self._edited = self._repeated = self._finishing = self._ended = False
        self._idle_steps, self._last_words = 0, ""
        self._previous: Measurement | None = None  # of the version that the module is made from; None for the start
        self.actions = [
            Action("edit_text", tools.EditText, self._edit_text),
            Action("replace_definitions", tools.ReplaceDefinitions, self._replace_definitions),
            Action("replace_module", tools.ReplaceModule, self._replace_module),
            Action("give_up", tools.GiveUp, self._give_up),
        ]
        if search_docs:
            self.actions.append(Action("search_docs", tools.SearchDocs, lambda a: self._search(search_docs, a.query)))
        if examples:
            self.actions += [
                Action("query_store", tools.QueryStore, lambda a: self._look_up(examples.query, ", ".join(a.tags))),
                Action("open_example", tools.OpenExample, lambda a: self._look_up(examples.open, a.path)),
            ]
        if self._workbench:
            self.actions.append(Action("read_code", tools.ReadCode, self._read_code))
        if self._revisions:
            self.actions += [
                Action("go_back", tools.GoBack, self._go_back),
                Action("finish", tools.Finish, self._finish),
            ]

    def go_on_from(self, source: str, verdict: Verdict) -> None:
        """Takes a module that has failed as the first version."""
        self._start = excerpt(self._brief, source)
        self._module = self._start.text
        self._versions.append(CodeVersion(self._module, self._start.restore(self._module), verdict, self._strategy))

    @property
    def most_steps(self) -> int:
        return MAX_CHECKS + _SPARE_STEPS + self._revisions + _SPARE_STEPS * bool(self._revisions)

    @property
    def done(self) -> bool:
        best = self._best()
        at_roofline = bool(best and best.measurement and best.measurement.at_roofline)
        is_idle = bool(best and self._idle_steps >= _MOST_IDLE_STEPS)
        return self._ended or at_roofline or is_idle or self._versions_left() <= 0

    def draft(self) -> CandidateDraft:
        if not self._versions:
            return CandidateDraft(last_words=self._last_words)
        kept = self._best() or self._versions[-1]
        last_pass = max((at for at, each in enumerate(self._versions) if each.passed), default=-1)
        repaired = {fault: at < last_pass for at, each in enumerate(self._versions) for fault in each.verdict.faults}
        strategy = replace(kept.strategy, family=self._family_that_gained_most(kept))
        return CandidateDraft(
            kept.source,
            kept.verdict,
            tuple(Setback(fault, repaired=was) for fault, was in repaired.items()),
            strategy=strategy if kept.passed and strategy != self._strategy else None,
            hints=kept.measurement.hints if kept.measurement else (),
            dead_ends=tuple(self._dead_ends()),
            last_words=self._last_words,
        )

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        numbers = {each.module: number for number, each in enumerate(self._versions, 1)}
        best, passed = self._best(), [each for each in self._versions if each.passed]
        return build_prompt(
            "write",
            self._brief,
            strategy=self._strategy,
            module=self._module,
            parent=self._parent.text,
            parent_source=self._parent_source,
            last_correct=passed[-1].module if passed else self._parent.text,
            original=excerpt(self._brief, self._brief.workload.source).text,
            donor=self._donor,
            at_start=self._at_start,
            versions=self._versions,
            current=numbers.get(self._module),
            best=best and numbers[best.module],
            has_gained=not (best and best.measurement) or best.measurement.score > self._start_score(),
            versions_left=self._versions_left(),
            documents=self._documents,
            from_store=self._from_store,
            listings=self._listings,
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
        """A version is checked and measured once all the edits of a reply have applied."""
        edited, finishing = self._edited, self._finishing
        self._edited = self._finishing = False
        self._idle_steps += 1
        is_new = self._module not in (self._parent.text, *(each.module for each in self._versions))
        self._repeated = edited and flawless and not is_new
        if self._ended or not flawless or not (is_new and (edited or finishing)):
            self._ended |= finishing and flawless and self._best() is not None
            return "nothing new to check" * self._repeated
        version = self._add_version()
        self._ended = finishing and version.passed
        if version.measurement:
            speedups = " ".join(f"{each.speedup:.2f}x" if each.speedup else "-" for each in version.measurement.cases)
            return f"pass, {speedups} {version.measurement.timing}"
        return ", ".join([version.verdict.status, *map(str, version.verdict.faults[:1])])

    def _add_version(self) -> CodeVersion:
        source, measurement = self._start.restore(self._module), None
        verdict = self._check(source)
        if self._workbench and self._revisions and verdict.status == "pass":
            measurement = self._previous = self._workbench.measure(source, self._previous)
        change = one_line(" ".join(dict.fromkeys(self._changes)), 300)
        if change and (self._best() or self._described.name != self._strategy.name):
            idea = self._described.idea if self._best() else "Written in place of the proposed strategy."
            self._described = replace(self._described, idea=f"{one_line(idea, 1490 - len(change))} Then: {change}")
        self._versions.append(CodeVersion(self._module, source, verdict, self._described, change, measurement))
        self._changes, self._listings, self._idle_steps = [], {}, 0
        return self._versions[-1]

    def _best(self) -> CodeVersion | None:
        best, score = None, 0.0
        for version in (each for each in self._versions if each.passed):
            own = version.measurement.score if version.measurement else 0.0
            if best is None or own > score * _WORTH_KEEPING:
                best, score = version, own
        return best

    def _start_score(self) -> float:
        return self._at_start.score if self._at_start else 0.0

    def _dead_ends(self) -> Iterator[str]:
        """A first version is the strategy itself, and a slower one may still lead to a faster."""
        timed = [(each.change, each.measurement.score) for each in self._versions if each.measurement]
        for place, (change, _) in enumerate(timed):
            before, since = ([score for _, score in part] for part in (timed[:place], timed[place:]))
            if change and before and max(since) <= max(before) * _WORTH_KEEPING:
                yield change

    def _family_that_gained_most(self, kept: CodeVersion) -> str:
        """The store credits the whole gain to one family, and a model names that of its last small edit."""
        gains: dict[str, float] = {kept.strategy.family: 1.0}
        best = self._start_score()
        for version in self._versions[: self._versions.index(kept) + 1] if best else ():
            if version.measurement and (score := version.measurement.score) > best:
                gains[version.strategy.family] = gains.get(version.strategy.family, 1.0) * score / best
                best = score
        return max(gains, key=gains.__getitem__)

    def _versions_left(self) -> int:
        first_pass = next((number for number, each in enumerate(self._versions, 1) if each.passed), None)
        return (MAX_CHECKS if first_pass is None else first_pass + self._revisions) - len(self._versions)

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

    def _edit_text(self, arguments: tools.EditText) -> str:
        problems = []
        for number, edit in enumerate(arguments.edits, 1):
            try:
                self._set_module(replace_text(self._module, edit.old, edit.new), arguments)
            except EditError as error:
                problems.append(f"edit {number} (`{one_line(edit.old, 80)}`) was not applied: {error}")
        if problems:
            raise ToolError("; ".join(problems[:5]))
        return "edited text"

    def _replace_definitions(self, arguments: tools.ReplaceDefinitions) -> str:
        try:
            self._set_module(replace_definitions(self._module, unfenced(arguments.code)), arguments)
        except EditError as error:
            raise ToolError(str(error)) from error
        return "replaced definitions"

    def _replace_module(self, arguments: tools.ReplaceModule) -> str:
        self._set_module(unfenced(arguments.source), arguments)
        return "replaced the module"

    def _set_module(self, module: str, words: tools.DescribedEdit) -> None:
        if len(module) > max(_MAX_MODULE_CHARACTERS, 2 * len(self._parent.text)):
            raise ToolError("the module would be far too long")
        self._module, self._edited = module.replace("\r\n", "\n").strip("\n") + "\n", True
        old, family = self._described, re.sub(r"[\s-]+", "_", words.family.strip().lower())
        name = one_line(words.name, 48) or old.name
        self._described = replace(old, name=name, family=family if family in FAMILIES else old.family)
        self._changes.append(words.change)

    def _go_back(self, arguments: tools.GoBack) -> str:
        if not 0 <= arguments.version <= len(self._versions):
            raise ToolError(f"the versions are 0 to {len(self._versions)}")
        earlier = [(self._parent.text, self._strategy), *((each.module, each.strategy) for each in self._versions)]
        self._module, self._described = earlier[arguments.version]
        measured = (each.measurement for each in reversed(self._versions[: arguments.version]) if each.measurement)
        self._previous = next(measured, None)
        self._changes = [f"From version {arguments.version}:"]
        return f"went back to version {arguments.version}"

    def _finish(self, arguments: tools.Finish) -> str:
        if not (self._best() or self._edited):
            raise ToolError("no version has passed yet")
        self._finishing, self._last_words = True, one_line(arguments.reason, 300)
        return f"finished: {arguments.reason}"

    def _give_up(self, arguments: tools.GiveUp) -> str:
        self._ended, self._last_words = True, one_line(arguments.reason, 300)
        return f"gave up: {arguments.reason}"

    def _search(self, search_docs: Callable[[str], str], query: str) -> str:
        if len(self._documents) >= _MAX_SEARCHES:
            raise ToolError("no searches are left")
        self._documents.append(f"{one_line(query)}\n{search_docs(query)}")
        self._idle_steps = -1
        return f"searched the docs for {query}"

    def _look_up(self, ask: Callable[[str], str], words: str) -> str:
        if len(self._from_store) >= _MAX_SEARCHES:
            raise ToolError("no look-ups in the store are left")
        self._from_store.append((one_line(words), ask(words)))
        self._idle_steps = -1
        return f"asked the store for {words}"

    def _read_code(self, arguments: tools.ReadCode) -> str:
        assert self._workbench is not None
        timed = [each for each in self._versions if each.measurement]
        source = next((each.source for each in reversed(timed) if each.module == self._module), None)
        source = source or (timed[-1].source if timed else None)
        kernel, form = arguments.kernel.strip(), arguments.form
        try:
            if form == "python":
                text = self._start.left_out(kernel)
            else:
                text = self._workbench.compiled(source, kernel, form, arguments.case, arguments.page)
        except (InputError, EditError) as error:
            text = f"Not available: {error}"  # no mistake, since whether it is can differ between two runs
        title = f"{form} of {one_line(kernel, 60)}, case {arguments.case}, page {arguments.page}"
        self._listings = dict([*self._listings.items(), (title, text)][-_MOST_LISTINGS:])
        self._idle_steps = -1
        return f"read the {title}"
