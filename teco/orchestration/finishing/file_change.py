import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.codegen.emitted_tests import standalone_test_files
from teco.dispatch.codegen.patch import applied, patched_text, unified_diff
from teco.dispatch.plan import DispatchPlan
from teco.evaluation.corner_launches import call_in_words
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.project_tests import run_own_tests
from teco.orchestration.finishing.emitted_inputs import inputs_for_test
from teco.orchestration.finishing.output_folder import Files, OutputFolder, kept_note
from teco.orchestration.finishing.tables import FinishedEntry, apply_tables, config_files
from teco.records.calls import Call
from teco.records.errors import InputError, Interrupted, TecoError
from teco.records.files import write_atomically
from teco.records.packages import install_folder, place_of, project_root
from teco.records.results import OptimizeResult
from teco.records.workload import Case, Workload
from teco.source.files import normalised, read_as_saved, repository_root, saved_encoding
from teco.source.outline import Outline
from teco.workload.launchers import with_launchers
from teco.workload.problems.definition import short_name, solution_file


@dataclass(frozen=True)
class EmittedFiles:
    module: str
    test: str
    patch: str | None
    patch_root: str | None
    configs: str | None = None
    patched_tables: tuple[str, ...] = ()
    table_notes: tuple[str, ...] = ()  # not for the journal, as a resumed run may write another patch
    solution: str | None = None


class FileChange:
    """The change to one kernel file: a dispatcher for each entry point, each added on top of the one before."""

    def __init__(self, evaluator: Evaluator, parts: Sequence[tuple[Workload, DispatchPlan]]) -> None:
        self._gpu, self._timing, self._file = evaluator.gpu, evaluator.timing, Path(evaluator.workload.file)
        self._evaluator, self._parts = evaluator, parts
        self.module = parts[0][0].host_source
        self._hosted: list[tuple[Workload, DispatchPlan]] = []
        for workload, plan in parts:
            hosted = dataclasses.replace(workload, host=self.module)
            self._hosted.append((hosted, plan))
            self.module = emit_module(
                hosted, plan, gpu=self._gpu.name, capability=self._gpu.capability, timing=self._timing
            )

    def patched(self) -> str:
        """The file as it is saved, tests and all, with the change."""
        text = read_as_saved(self._file)
        if not Outline(normalised(text)).binds(self._parts[0][0].target.root):
            text = with_launchers(text)
        for position, (workload, plan) in enumerate(self._parts):
            hosted = dataclasses.replace(workload, host=Outline(normalised(text)).library()) if position else workload
            text = patched_text(
                text, hosted, plan, gpu=self._gpu.name, capability=self._gpu.capability, timing=self._timing
            )
        return text

    def write(
        self,
        folder: Path,
        suffix: str,
        note: Callable[[str], None],
        evaluators: Sequence[Evaluator] = (),
        *,
        entries: Sequence[FinishedEntry] = (),
        has_gain: bool = True,
    ) -> EmittedFiles:
        """With several entry points, `evaluators` has that of each. `entries` also has those without a gain."""
        stem, output = re.sub(r"\W|^(?=\d)", "_", short_name(self._file)), OutputFolder(folder)
        configs = config_files(entries, self._root())
        first, plan = self._parts[0]
        is_for_patching = has_gain and not first.problem  # a problem's answer is a file of its own
        patch, patch_notes = self._patch() if is_for_patching and not configs.patch else (configs.patch, [])
        has_answer = first.problem and first.problem.suite == "SOL-ExecBench" and (plan.variants or not first.in_torch)
        solution = solution_file(first.problem, self.module, self._gpu.name) if first.problem and has_answer else None
        has_copy = len(self._parts) == 1 and bool(first.borrowed)
        pairs = zip(evaluators or [self._evaluator], self._parts, strict=True)
        inputs = [inputs_for_test(evaluator, folder) if plan.variants else None for evaluator, (_, plan) in pairs]

        @functools.cache
        def files(tag: str) -> Files:
            name = f"{stem}{tag}_{suffix}"
            # Without a patch, an earlier run's goes: it would not match the module beside it.
            found = {f"{name}.py": self.module.encode(), f"{name}.patch": patch}
            for position, (workload, plan) in enumerate(self._hosted):
                paths, number = self._import_path(folder), f"_{position + 1}" if position else ""
                found |= standalone_test_files(
                    workload, plan, name, paths, inputs[position], self._gpu.capability, number
                )
            found |= configs.named(name)
            found |= {f"{stem}{tag}_solution.json": solution} if solution else {}
            return found | ({f"{stem}{tag}_working_copy.py": first.source.encode()} if has_copy else {})

        tag = output.free_tag(files)
        try:
            output.write(files(tag))
        except TecoError as error:
            advice = f"The journal in {folder} holds the results, so `teco optimize --resume {folder}` writes them all"
            raise TecoError(f"{error}. {advice}") from None
        module, patch_name, test, *_ = files(tag)
        if tag:
            note(f"{kept_note(output.taken(files('')))}. The module is {module}, and its other files are named alike")
        if has_copy:
            modules = ", ".join(dict.fromkeys(item.module for item in first.borrowed))
            copy = f"{stem}{tag}_working_copy.py"
            note(f"code from {modules} was searched in {copy}, and the findings give its line numbers")
        for text in patch_notes:
            note(text)
        where = (str(folder / patch_name), str(self._root())) if patch else (None, None)
        table, patched = configs.path(folder, Path(module).stem), tuple(table.path for table in configs.own)
        answer = str(folder / f"{stem}{tag}_solution.json") if solution else None
        return EmittedFiles(
            str(folder / module), str(folder / test), where[0], where[1], table, patched, configs.notes, answer
        )

    def _import_path(self, folder: Path) -> list[str]:
        source = self._parts[0][0].host_source
        place = place_of(self._file, source)
        if install_folder(self._file) or not (place.package or Outline(source).foreign_names()):
            return []
        roots = [place.root] if place.package else [project_root(self._file), place.root]
        return [os.path.relpath(root, folder) for root in dict.fromkeys(roots) if root]

    def _root(self) -> Path:
        here = Path.cwd() if self._file.is_relative_to(Path.cwd()) else self._file.parent
        return install_folder(self._file) or repository_root(self._file) or here

    def _patch(self) -> tuple[bytes | None, list[str]]:
        """With a note if there should be one but is not."""
        if not any(plan.variants for _, plan in self._parts):
            return None, []
        try:
            diff = unified_diff(read_as_saved(self._file), self.patched(), os.path.relpath(self._file, self._root()))
            return diff.encode(saved_encoding(self._file)), []
        except (InputError, UnicodeError) as error:
            return None, [f"no patch was written: {error}"]


@dataclass(frozen=True)
class ModuleCheck:
    """The outcome of checking the module as it will be emitted."""

    module: str = ""
    problem: str | None = None
    not_checked: tuple[str, ...] = ()


def check_module(parts: Sequence[tuple[Evaluator, DispatchPlan]], extra: Sequence[Case] = ()) -> ModuleCheck:
    """Puts the module for these entry points through the full checks of each, and through the spec's tests."""
    first, not_checked = parts[0][0], list[str]()
    try:
        change = FileChange(first, [(evaluator.workload, plan) for evaluator, plan in parts])
        for evaluator, plan in parts:
            verdict = evaluator.verify(change.module, "full", extra).for_every_call()
            # Each variant has passed by itself, so small calls may all go to the PyTorch code.
            passes = verdict.status == "pass" or evaluator.workload.in_torch
            if (faults := verdict.faults or evaluator.timed_faults(change.module)) or not passes:
                return ModuleCheck(problem=str(next(iter(faults), verdict.problem)))
            if admitted := _wrong_call_admitted(evaluator, plan, change.module):
                return ModuleCheck(problem=f"its guard admits {call_in_words(admitted)}, on which the result differs")
            not_checked += verdict.not_checked
    except Interrupted:
        raise
    except TecoError as error:
        return ModuleCheck(problem=str(error))
    problem, untested = pass_own_tests(change, first)
    return ModuleCheck(change.module, problem, (*not_checked, *untested))


def _wrong_call_admitted(evaluator: Evaluator, plan: DispatchPlan, module: str) -> Call | None:
    """Runs the guards themselves on the calls that a variant is known to get wrong."""
    wrong = [inputs for each in plan.variants if each.widening for inputs in each.widening.differing]
    tried = evaluator.verifier.try_calls(module, wrong) if wrong else []
    return next((each.call for each in tried if each.outcome == "differs"), None)


def pass_own_tests(change: FileChange, evaluator: Evaluator) -> tuple[str | None, tuple[str, ...]]:
    """What fails in the spec's `tests` with the patch applied, and what they leave unchecked."""
    workload = evaluator.workload
    if not workload.tests:
        return None, ()
    try:
        text = normalised(change.patched())
    except InputError:  # the file has been edited meanwhile
        text = change.module
    tests = functools.partial(run_own_tests, workload.tests, Path(workload.file), text)
    status, reason = evaluator.harness.with_device(tests, real=evaluator.harness.device.real)
    problem = f"the spec's tests fail: {reason}" if status == "fail" else None
    return problem, (f"the spec's tests: {reason}",) * (status == "unchecked")


def apply_result(result: OptimizeResult) -> OptimizeResult:
    """Replaces the kernel file in one step."""
    if not result.patch:
        return dataclasses.replace(result, notes=(*result.notes, "there is no patch to apply"))
    if result.patched_tables:
        apply_tables(Path(result.patch), result.patched_tables)
        return dataclasses.replace(result, applied=True)
    file = Path(result.file)
    try:
        encoding = saved_encoding(file)
        patched = applied(Path(result.patch).read_bytes().decode(encoding), read_as_saved(file))
        write_atomically(file, patched.encode(encoding))
    except (InputError, OSError) as error:
        raise InputError(f"{result.patch} was written, but cannot be applied to {file}: {error}") from None
    return dataclasses.replace(result, applied=True)
