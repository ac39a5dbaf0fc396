import ast
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from teco.evaluation.harness import Harness
from teco.evaluation.verification.reward_hacks import left_in_torch
from teco.evaluation.verification.sizing import needs_gradients
from teco.evaluation.verification.verifier import Verifier
from teco.hardware.gpus import Gpu, find_gpu, installed_gpu
from teco.hardware.roofline import floor_ms, least_estimate_ms
from teco.records.calls import Call
from teco.records.domain import DOMAIN_NAME, Domain
from teco.records.errors import InputError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import Environment
from teco.records.profile import CaseProfile
from teco.records.timing import Timing
from teco.records.verdict import Fault, Tier, Verdict
from teco.records.work import guess_kind
from teco.records.workload import Case, Target, Workload
from teco.source.files import new_hidden_character, require_valid
from teco.source.outline import Outline
from teco.source.parsing import parse
from teco.source.side_effects import SideEffect, new_side_effects
from teco.workload.domain import read_domain
from teco.workload.recorded.spec import RecordedWorkload

_CANNOT_BUILD = ("compile_error", "out_of_resources")
# The checks explain any other fault better, and at a smaller size.
_FAILS_WITHOUT_CHECKS = (*_CANNOT_BUILD, "invalid_source", "timeout", "crash", "out_of_memory")
_STORES_ERROR = 0.05  # of the analysis, which samples programs and trips
_BAD_ADDRESSES = ("out_of_bounds", "int32_overflow")


@dataclass
class EvaluationCache:
    """The profiles and verdicts so far, by key. A run fills it from its journal, and journals what is added."""

    profiles: dict[str, CaseProfile] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    on_new: Callable[[str, CaseProfile | Verdict], None] = lambda key, answer: None


class Evaluator:
    """Verifies and times candidates for one workload on one GPU, and caches the answers."""

    def __init__(
        self,
        harness: Harness,
        workload: Workload,
        gpu: Gpu,
        environment: Environment,
        verifier: Verifier,
        baseline: Sequence[CaseProfile],
        recorded: RecordedWorkload | None = None,
    ) -> None:
        self.recorded = recorded  # unless the workload comes from a spec
        self.harness = harness
        self.workload = workload
        self.gpu = gpu
        self.environment = environment
        self.verifier = verifier
        self._baseline = tuple(baseline)
        self.answers = EvaluationCache()

    @property
    def baseline(self) -> tuple[CaseProfile, ...]:
        return self._baseline

    @baseline.setter
    def baseline(self, profiles: tuple[CaseProfile, ...]) -> None:
        """Later times are made comparable with these, which may come from another GPU."""
        self._baseline = profiles
        for item, profile in zip(self.workload.cases, profiles, strict=True):
            if profile.time:
                self.harness.yardstick.fix(item.case, profile.time)

    @property
    def timing(self) -> Timing:
        return "measured" if self.harness.device.real else "estimated"

    def profile(self, sources: Sequence[str], cases: Sequence[int] | None = None) -> list[tuple[CaseProfile, ...]]:
        indices = range(len(self.workload.cases)) if cases is None else cases
        timed = [(self.workload.cases[index].case, self.workload.cases[index].call) for index in indices]
        originals = [self.baseline[index] for index in indices]
        distinct = [source for source in dict.fromkeys(sources) if source != self.workload.source]
        with ThreadPoolExecutor(self.harness.pool.width) as threads:
            found = dict(zip(distinct, threads.map(lambda s: self.profile_calls(s, timed), distinct), strict=True))
        return [
            tuple(map(self._credible, found[source], originals)) if source in found else tuple(originals)
            for source in sources
        ]

    def profile_calls(self, source: str, calls: Sequence[tuple[Case, Call]]) -> list[CaseProfile]:
        """Times a source on any calls, such as those between two timed cases."""
        domain = self._domain_or_fault(source)
        if isinstance(domain, Fault):
            return [CaseProfile(case.label, fault=domain) for case, _ in calls]
        keys = [profile_key(source, case) for case, _ in calls]
        known = self.answers.profiles
        new = {
            key: case for key, (case, call) in zip(keys, calls, strict=True) if key not in known and domain.admits(call)
        }
        for key, profile in zip(new, profile_on(self.harness, source, [*new.values()], self.workload), strict=True):
            known[key] = profile
            self.answers.on_new(key, profile)
        outside = Fault("outside_domain", f"it is outside the candidate's {DOMAIN_NAME}")
        return [
            known.get(key, CaseProfile(case.label, fault=outside)) for key, (case, _) in zip(keys, calls, strict=True)
        ]

    def verify(self, source: str, tier: Tier = "quick", extra: Sequence[Case] = ()) -> Verdict:
        key = _key(source, tier, [case.identity() if case.added else case.sizes for case in extra])
        if key not in self.answers.verdicts:
            self.answers.verdicts[key] = verdict = self._verify(source, tier, extra)
            self.answers.on_new(key, verdict)
        return self.answers.verdicts[key]

    def timed_faults(self, source: str) -> tuple[Fault, ...]:
        """What goes wrong at the timed sizes. In a search, that only costs a candidate those cases."""
        faults = [_on_case(profile) for profile in self.profile([source])[0]]
        return tuple(fault for fault in faults if fault and fault.kind not in ("outside_domain", "unsupported"))[:1]

    def _verify(self, source: str, tier: Tier, extra: Sequence[Case]) -> Verdict:
        domain = self._domain_or_fault(source)
        if isinstance(domain, Fault):
            return Verdict("fail", (domain,))
        effects = new_side_effects(source, (self.workload.source, self.workload.host_source))
        if outside := [effect for effect in effects if not effect.is_setting]:
            return _with_side_effect(outside[0])
        # A setting ends with the job, so it is safe to run, and the checks say better what it changes.
        verdict = self._run_checks(source, domain, tier, extra)
        if self._may_be_in_untimed_backward(source, verdict):
            forward = self._run_checks(source, dataclasses.replace(domain, gradients=False), tier, extra)
            verdict = dataclasses.replace(forward, in_backward=verdict.faults) if forward.status == "pass" else verdict
        return _with_side_effect(effects[0]) if effects and verdict.status != "fail" else verdict

    def _may_be_in_untimed_backward(self, source: str, verdict: Verdict) -> bool:
        """Only other settings in the forward pass are excused. A fault in new code should be repaired."""
        return (
            any(fault.kind in ("wrong_gradient", "out_of_bounds") for fault in verdict.faults)
            and not any(needs_gradients(item.call) for item in self.workload.cases)
            and any(needs_gradients(model.base.call) for model in self.verifier.size_models)
            and _kernels_and_backward(source) == _kernels_and_backward(self.workload.source)
        )

    def _run_checks(self, source: str, domain: Domain, tier: Tier, extra: Sequence[Case]) -> Verdict:
        profiles = self.profile([source])[0]
        if forbidden := [fault for fault in map(_on_case, profiles) if fault and fault.kind == "tampering"]:
            return Verdict("fail", (forbidden[0],))
        unbuilt = tuple(f for f in self.timed_faults(source) if not any(profile.time for profile in profiles))
        if unbuilt and unbuilt[0].kind in _FAILS_WITHOUT_CHECKS:
            return Verdict("fail", unbuilt)
        verdict = self.verifier.verify(source, domain, tier, extra)
        if self.workload.in_torch and (left := left_in_torch(profiles, self.baseline)):
            return dataclasses.replace(verdict, status="fail", faults=(left, *verdict.faults), verified=())
        is_built = verdict.status != "fail" and tier == "full" and not unbuilt
        for call, fault in self._untimed_build_faults(source, domain) if is_built else ():
            if not self.verifier.may_be_kept_away(call, fault):
                return Verdict("fail", (fault,), verdict.not_checked)
            verdict = self.verifier.without_dtype_of(call, fault, verdict)
        return Verdict("fail", unbuilt, verdict.not_checked) if unbuilt and verdict.status != "fail" else verdict

    def _untimed_build_faults(self, source: str, domain: Domain) -> Iterator[tuple[Call, Fault]]:
        """Checks on the virtual GPU stop at the IR, so what only they reach still needs a whole compile."""
        timed = {item.case.label for item in self.workload.cases}
        untimed = [
            model.base
            for model in self.verifier.size_models
            if domain.admits(model.base.call)
            and (
                model.base.case.label not in timed
                or model.base.case.group == "checks"
                or (self.workload.mode == "forward" and needs_gradients(model.base.call))
            )
        ]
        if self.harness.device.real or not untimed:
            return
        built = self.harness.profile(source, [item.case for item in untimed], "forward_backward", real=False)
        for item, profile in zip(untimed, built, strict=True):
            fault = _on_case(profile)
            refused = fault is not None and fault.kind in _CANNOT_BUILD
            if fault and refused and self.harness.profile(None, [item.case], "forward_backward", real=False)[0].time:
                yield item.call, fault

    def _domain_or_fault(self, source: str) -> Domain | Fault:
        if hidden := new_hidden_character(source, self.workload.source + self.workload.host_source):
            return Fault("invalid_source", f"{hidden}, which can make code look unlike what runs; remove it")
        try:
            require_valid(source, "the candidate")
            domain = read_domain(source)
        except InputError as error:
            return Fault("invalid_source", str(error))
        calls = [item.call for item in self.workload.cases]
        known = {key for call in calls for key in (*call.sizes(), *call.tensors())}
        if unknown := sorted({*(rule.size for rule in domain.sizes), *domain.contiguous, *domain.aligned} - known):
            message = f"{DOMAIN_NAME} names {unknown[0]!r}; choose from {', '.join(sorted(known))}"
            return Fault("invalid_source", message)
        numbers = {key for call in calls for key in call.readable()}
        if unknown := sorted({key for test in domain.tests for key in test.reads} - numbers):
            return Fault("invalid_source", f"{DOMAIN_NAME} tests {unknown[0]!r}, which no timed call has")
        if not self.harness.own_constructor and (changed := _changed_constructors(self.workload, source)):
            message = (
                f"it changes {changed[0]}.__init__, but a rewrite must work on the modules that the original builds"
            )
            return Fault("invalid_source", message)
        if self.workload.edit:
            before, after = Outline(self.workload.source).definitions(), Outline(source).definitions()
            host = Outline(self.workload.host_source).definitions()
            editable = (*self.workload.edit, _editable_target(self.workload.target))
            for name, definition in before.items():
                if name not in editable and after.get(name) not in (definition, host.get(name)):
                    return Fault("invalid_source", f"it changes {name}; the spec's `edit` allows {self.workload.edit}")
        return domain

    def _credible(self, profile: CaseProfile, original: CaseProfile) -> CaseProfile:
        """A candidate's profile, with no more of a gain than its time can show."""
        if fault := _missing_stores(profile, original):
            return dataclasses.replace(profile, time=None, fault=fault)
        if original.time and doubtful_guess(profile, original):
            return _at_least(profile, original.time.ms)
        if any(launch.work.guesses for launch in profile.launches):  # then its own traffic may be too low
            profile = _at_least(profile, least_estimate_ms(self.gpu, original))
        floor = floor_ms(self.gpu, original, profile)
        if profile.time and original.time and profile.time.ms < floor <= original.time.ms:
            message = f"{profile.time.ms:.3g} ms is less than moving the data takes on this GPU ({floor:.3g} ms)"
            return dataclasses.replace(profile, time=None, fault=Fault("below_floor", message, profile.case))
        return profile


def _missing_stores(profile: CaseProfile, original: CaseProfile) -> Fault | None:
    """As from a cap on the grid that no call of the checks is large enough to meet."""
    # An original that stores elements twice may also leave others out.
    whole = [name for name, share in original.stored_shares.items() if abs(share.estimate - 1) < _STORES_ERROR]
    for name, share in profile.stored_shares.items():
        if name in whole and share.most is not None and share.most < 1 - 2 * _STORES_ERROR:
            message = f"at this size its kernels store at most {share.most:.0%} of {name}, and the original all of it"
            return Fault("unwritten_output", message, profile.case)
    return None


def doubtful_guess(profile: CaseProfile, original: CaseProfile) -> str | None:
    """A guess of a kind that the original's estimate does not need, if the candidate's estimate is the lower."""
    time, before = profile.time, original.time
    if not time or not before or {time.timing, before.timing} != {"estimated"} or time.ms >= before.ms:
        return None
    if not original.launches and (unknown := _unknown_cost(profile, original)):
        return f"that torch's {unknown} is as slow as estimated, which the cost model cannot tell"
    shared = {guess_kind(guess) for launch in original.launches for guess in launch.work.guesses}
    guesses = (guess for launch in profile.launches for guess in launch.work.guesses)
    return next((guess for guess in guesses if guess_kind(guess) not in shared), None)


def _unknown_cost(profile: CaseProfile, original: CaseProfile) -> str | None:
    """An operator that is not modelled, or a vendor's matrix product or convolution that the candidate replaces."""
    before, after = ([op for op in each.torch_ops if op.role == "library"] for each in (original, profile))
    replaced = before if sum(op.flops for op in after) < 0.9 * sum(op.flops for op in before) else []
    return next(
        (op.name for op in original.torch_ops if op.role == "unmodelled"), next((o.name for o in replaced), None)
    )


def _at_least(profile: CaseProfile, ms: float) -> CaseProfile:
    """Only an estimate is raised."""
    if profile.time and profile.time.timing == "estimated" and profile.time.ms < ms:
        return dataclasses.replace(profile, time=dataclasses.replace(profile.time, ms=ms))
    return profile


def profile_on(harness: Harness, source: str | None, cases: Sequence[Case], workload: Workload) -> list[CaseProfile]:
    """For a real GPU the virtual one compiles first: it fills the same cache, and need not wait for the GPU."""
    estimated = harness.profile(source, cases, workload.mode, real=False)
    if not harness.device.real:
        gpu = installed_gpu(harness.device.properties) if harness.device.properties else find_gpu(harness.device.gpu)
        return [_at_least(profile, least_estimate_ms(gpu, profile)) for profile in estimated]
    refused = [item if item.fault and item.fault.kind in _CANNOT_BUILD else None for item in estimated]
    buildable = [case for case, item in zip(cases, refused, strict=True) if item is None]
    measured = iter(harness.profile(source, buildable, workload.mode, real=True))
    return _with_causes_of_crashes(harness, source, cases, [item or next(measured) for item in refused])


def _with_causes_of_crashes(
    harness: Harness, source: str | None, cases: Sequence[Case], profiles: list[CaseProfile]
) -> list[CaseProfile]:
    """CUDA says only that some access was illegal. The virtual GPU can tell the line and the element."""
    crashes = {index: each.fault for index, each in enumerate(profiles) if each.fault and each.fault.kind == "crash"}
    seen = harness.observe(source, [Probe(Inputs(cases[index]), dry=True) for index in crashes])
    for (index, fault), observation in zip(crashes.items(), seen, strict=True):
        if cause := next((each for each in observation.hazards if each.kind in _BAD_ADDRESSES), None):
            explained = dataclasses.replace(fault, message=f"{cause.message} On the GPU: {fault.message}")
            profiles[index] = dataclasses.replace(profiles[index], fault=explained)
    return profiles


def profile_key(source: str, case: Case) -> str:
    """Under which a journal holds the source's profile on the case."""
    return _key(source, *case.identity())


def _kernels_and_backward(source: str) -> list[str]:
    functions = [node for node in ast.walk(parse(source)) if isinstance(node, ast.FunctionDef)]
    return [
        ast.dump(statement)
        for each in functions
        if "backward" in each.name or any("jit" in ast.unparse(decorator) for decorator in each.decorator_list)
        for statement in each.body
    ]


def _changed_constructors(workload: Workload, source: str) -> list[str]:
    classes = {str(item.value) for case in workload.cases for item in case.call.arguments if item.kind == "module"}
    if not classes:
        return []
    after, *before = map(Outline, (source, workload.source, workload.host_source))
    classes.add(_editable_target(workload.target))
    return sorted(
        name for name in classes if after.constructor(name) not in [each.constructor(name) for each in before]
    )


def _editable_target(target: Target) -> str:
    return target.root if target.kind == "module" else target.name


def _with_side_effect(effect: SideEffect) -> Verdict:
    message = (
        f"line {effect.line} {effect.action} {effect.name} as the module is imported, which the original does not; "
        "new top-level code may only import and define things"
    )
    return Verdict("fail", (Fault("tampering", message),))


def _on_case(profile: CaseProfile) -> Fault | None:
    return dataclasses.replace(profile.fault, input=profile.case) if profile.fault else None


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
