"""`teco check` and `teco profile`: verify and time a kernel without changing it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from os import PathLike, fspath
from pathlib import Path

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.problem_sizes import within_problem
from teco.evaluation.runner.pool import WorkerPool
from teco.evaluation.verification.baseline import Expectation
from teco.evaluation.verification.gaps import VIRTUAL_GPU_LIMITS
from teco.evaluation.widening.trials import differences
from teco.hardware.roofline import roofline
from teco.orchestration.finishing.result import estimate_error
from teco.orchestration.opening import DEFAULT_OUT, make_folder, saved_note
from teco.records.errors import InputError, UncheckableError
from teco.records.kernel import Location
from teco.records.results import CheckResult, Explanation, ProfiledCase, ProfileResult, SuiteVerdict
from teco.records.verdict import Fault, Verdict
from teco.records.work import guess_kind
from teco.source.files import normalised, read_as_saved, require_valid
from teco.source.outline import Outline
from teco.tools.diagnosis import diagnose, diagnose_counters
from teco.tools.ncu import Ncu, read_report
from teco.workload.domain import domain_source, read_domain

Status = Callable[[str], None]

_ORIGINS = {
    "spec": "its spec",
    "own_calls": "the file's own tests and benchmarks",
    "command": "the command",
    "tritonbench": "TritonBench's performance script, with the file's own test as checks",
}


def setup_from_flags(
    file: str | PathLike[str],
    spec: str | PathLike[str] | None,
    command: Sequence[str] | None,
    target: str | None,
    gpu: str | None,
    python: str | PathLike[str] | None,
    allow_lower_precision: bool | None = None,
) -> EvaluatorSetup:
    return EvaluatorSetup(
        file=Path(file),
        spec=Path(spec) if spec and not command else None,  # a command overrides TECO_SPEC
        gpu=gpu,
        python=fspath(python) if python else None,
        allow_lower_precision=bool(allow_lower_precision),
        target=target,
        command=tuple(command or ()),
    )


def check(
    setup: EvaluatorSetup,
    candidate: Path | None = None,
    on_status: Status = lambda text: None,
    pool: WorkerPool | None = None,
) -> CheckResult:
    text = normalised(read_as_saved(candidate)) if candidate else None
    with open_evaluator(setup, on_status, pool) as evaluator:
        on_status("checking the original")
        verdict = soundness = evaluator.verifier.soundness("full" if text is None else "quick")
        notes = _notes(evaluator, list_other_entries=text is None or bool(setup.target))
        if text is not None:
            on_status("checking the candidate")
            notes += [f"the original is unsound: {fault}" for fault in soundness.faults]
            verdict = _verdict_on_answer(evaluator, text, str(candidate))
            for name in _other_entries(evaluator) if not setup.target else ():
                on_status(f"checking the candidate's {name}")
                verdict = _joined(verdict, _verdict_on_entry(name, setup, evaluator, text), name)
                notes.append(f"the verdict also covers {name}")
        problem = evaluator.workload.problem
        gaps = verdict.not_checked if verdict.status == "unchecked" else ()
        unchecked = [gap for gap in gaps if gap not in VIRTUAL_GPU_LIMITS]
        return CheckResult(
            verdict=verdict.status,
            reasons=(*map(str, verdict.faults), *unchecked[-3:]),
            not_checked=verdict.not_checked,
            gpu=evaluator.gpu.name,
            real_gpu=evaluator.timing == "measured",
            compared_with="reference" if evaluator.verifier.uses_reference() else "original",
            faults=verdict.faults,
            calls_verified=len(verdict.verified),
            seen=explain(evaluator),
            notes=tuple(notes),
            coverage=evaluator.verifier.coverage(),
            warnings=tuple(dict.fromkeys(soundness.warnings + verdict.warnings)),
            has_candidate=text is not None,
            suite=SuiteVerdict(problem.suite, str(problem.tolerance), verdict.meets_suite_tolerance)
            if problem and text
            else None,
        )


def verdict_on(evaluator: Evaluator, text: str, name: str = "the candidate") -> Verdict:
    """Verifies a whole replacement file: it must pass every check, and run on every timed case."""
    try:
        require_valid(text, name)
    except InputError as error:
        return Verdict("fail", (Fault("invalid_source", str(error)),))
    source = Outline(text).library()
    verdict = evaluator.verify(source, "full").for_every_call()
    if verdict.status != "fail" and (faults := evaluator.timed_faults(source)):
        return dataclasses.replace(verdict, status="fail", faults=faults, verified=())
    found = tuple(differences(evaluator.verifier, source)) if verdict.status == "pass" else ()
    return dataclasses.replace(verdict, warnings=verdict.warnings + found)


def _verdict_on_answer(evaluator: Evaluator, text: str, name: str) -> Verdict:
    """An answer to a benchmark problem is held only to calls that its suite could make."""
    if problem := evaluator.workload.problem:
        evaluator.harness.own_constructor = problem.suite == "KernelBench"
        with contextlib.suppress(InputError):  # the verdict says what is wrong with it
            require_valid(text, name)
            text += f"\n{domain_source(within_problem(read_domain(text), evaluator.workload))}"
    return verdict_on(evaluator, text, name)


def _verdict_on_entry(name: str, setup: EvaluatorSetup, first: Evaluator, text: str) -> Verdict:
    recording = first.recorded.recording if first.recorded else None
    setup = dataclasses.replace(setup, target=name, recording=recording)
    try:
        with open_evaluator(setup, pool=first.harness.pool) as other:
            return verdict_on(other, text)
    except (InputError, UncheckableError) as error:
        return Verdict("unchecked", not_checked=(str(error),))


def _joined(first: Verdict, other: Verdict, name: str) -> Verdict:
    """A file passes only if each of its entry points does."""
    status = max(first.status, other.status, key=("pass", "unchecked", "fail").index)
    faults = tuple(dataclasses.replace(fault, message=f"in {name}: {fault.message}") for fault in other.faults)
    unchecked = tuple(f"in {name}: {text}" for text in other.not_checked if text not in first.not_checked)
    verified = first.verified + other.verified if status == "pass" else ()
    return Verdict(
        status, first.faults + faults, first.not_checked + unchecked, verified, first.warnings + other.warnings
    )


def _other_entries(evaluator: Evaluator) -> list[str]:
    return [name for name in evaluator.workload.entries if name != evaluator.workload.target.name]


def profile(
    setup: EvaluatorSetup,
    out: Path | None = None,
    on_status: Status = lambda text: None,
    pool: WorkerPool | None = None,
) -> ProfileResult:
    """ncu's reports are kept in `out`, if it is given."""
    with open_evaluator(setup, on_status, pool) as evaluator:
        workload, notes = evaluator.workload, _notes(evaluator)
        ncu = Ncu(evaluator.harness, workload.mode, out or evaluator.harness.pool.new_folder(), notes.append)
        counters = [ncu.profile(None, item.case, f"original-{index}") for index, item in enumerate(workload.cases)]
        cases = []
        for item in evaluator.baseline:
            assert item.time is not None
            limit, operators = roofline(evaluator.gpu, item), tuple(op.name for op in item.torch_ops)
            cases.append(ProfiledCase(item.case, item.time.ms, limit.share, limit.bound, item.launches, operators))
        if evaluator.timing == "estimated":
            launches = [launch for item in evaluator.baseline for launch in item.launches]
            guesses = {
                (each.kernel.function, guess_kind(text)): text for each in launches for text in each.work.guesses
            }
            notes += [f"the estimate of {kernel} rests on a guess: {text}" for (kernel, _), text in guesses.items()]
        findings = diagnose(evaluator.gpu, evaluator.baseline, counters)
        return ProfileResult(
            evaluator.timing, tuple(cases), findings, evaluator.gpu.name, estimate_error(evaluator), tuple(notes)
        )


def profile_from_report(path: Path) -> ProfileResult:
    counters = read_report(path)
    cases = tuple(ProfiledCase(kernel.name, kernel.ms) for kernel in counters.kernels)
    note = "these are ncu's durations: it runs each kernel alone, so they differ from a benchmark's"
    return ProfileResult("measured", cases, diagnose_counters(counters), counters.gpu, notes=(note, *counters.notes))


def _notes(evaluator: Evaluator, *, list_other_entries: bool = True) -> list[str]:
    workload, notes = evaluator.workload, []
    if evaluator.recorded and workload.origin == "command":
        make_folder(DEFAULT_OUT.resolve())
        notes.append(saved_note(evaluator.recorded.keep(Path(workload.file), DEFAULT_OUT.resolve())))
    notes += [*workload.notes, *workload.not_covered]
    if list_other_entries and (others := _other_entries(evaluator)):
        notes.append(f"this covers {workload.target.name}; --target chooses another: {', '.join(others)}")
    return notes


def explain(evaluator: Evaluator) -> Explanation:
    workload, own = evaluator.workload, evaluator.verifier.own_expectations()
    effects = [effect for item in own for effect in item.seen.effects]
    parameters = ", ".join(parameter.name for parameter in workload.target.parameters)
    return Explanation(
        target=f"{workload.target.name}({parameters})",
        workload=(f"the {workload.problem.suite} problem" if workload.problem else _ORIGINS[workload.origin])
        + (", timed with the backward pass" if workload.mode != "forward" else ""),
        cases=tuple(item.case.label for item in workload.cases),
        launches=_distinct(_call_chain(each) for item in own for each in item.seen.conduct.sites)
        or _distinct(name for item in own for name in item.seen.conduct.operators),
        gradients=_distinct(e.name.removeprefix("gradient of ") for e in effects if e.role == "gradient" and e.tensor),
        mutated=_distinct(effect.name for effect in effects if effect.changed),
        aliases=_distinct(f"{effect.name} shares memory with {effect.aliases}" for effect in effects if effect.aliases),
        tolerances=tuple({name: text for item in reversed(own) for name, text in _tolerances(item)}.values()),
    )


def _call_chain(site: tuple[Location, ...]) -> str:
    return " -> ".join(f"{place.function} ({Path(place.file).name}:{place.line})" for place in site)


def _tolerances(item: Expectation) -> Iterator[tuple[str, str]]:
    for name, comparison in item.comparisons.items():
        effect = item.pairings[name].expected
        tolerance = item.tolerance(effect)
        limits = tolerance.limits(comparison)
        if comparison.custom is not None:
            allowed = "the spec's `compare`"
        elif "float" in tolerance.dtype:
            allowed = f"relative error of {limits.tensor:.1e} overall, {limits.row:.1e} per row, "
            allowed += f"{limits.element:.1e} per element"
        else:
            allowed = "exact"
        yield name, f"{name} ({tolerance.dtype}): {allowed}"


def _distinct(texts: Iterator[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
