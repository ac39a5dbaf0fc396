import dataclasses
import functools
import secrets
from collections.abc import Iterator, Sequence

from teco.dispatch.codegen.earlier import has_earlier_change
from teco.dispatch.conditions import CallProperties, main_tensor
from teco.evaluation.autotuner_checks import MOST_CONFIGS, each_config, first_and_long_calls
from teco.evaluation.harness import Harness
from teco.evaluation.verification import real_gpu
from teco.evaluation.verification.baseline import Baseline, Expectation
from teco.evaluation.verification.checks import LARGEST, Check, CheckPlanner, as_given
from teco.evaluation.verification.gaps import coverage_of, not_checked, skipped_checks
from teco.evaluation.verification.judging import CandidateJudge, CheckOutcome, TriedCall, faults_to_report
from teco.evaluation.verification.reward_hacks import OriginalBehaviour
from teco.evaluation.verification.sanitizer import sanitize
from teco.evaluation.verification.sizing import SizeModel, learn_sizes, needs_gradients, runs_cleanly, total_elements
from teco.evaluation.verification.special_values import SpecialValues
from teco.evaluation.verification.timed_paths import PathGap, TimedPaths
from teco.records import codec
from teco.records.calls import Call
from teco.records.domain import Domain
from teco.records.errors import InputError
from teco.records.jobs.probe import Inputs, Observation, Probe
from teco.records.text import one_line
from teco.records.verdict import Fault, GuardCoverage, Tier, Verdict
from teco.records.workload import Case, TimedCase, Workload

_MOST_GROUPS = 8  # of cases that differ in dtype, layout or options, beyond which only own calls are checked
_LARGEST_IN_FLOAT64 = 2**25  # elements
_SANITIZED_CALLS = 4


class Verifier:
    """Decides whether a candidate is correct on one workload.

    The virtual GPU always takes part, since it sees data races and out-of-bounds accesses that a real one hides.
    """

    def __init__(self, harness: Harness, workload: Workload, *, seed: int, allow_lower_precision: bool) -> None:
        self._harness = harness
        self._workload = workload
        self._seed = seed + 1  # 0 stands for a recorded call's own values
        self._secret = secrets.randbits(30) + 2**20
        self._allow_lower_precision = allow_lower_precision
        self._virtual = Baseline(harness, real=False, scratch=workload.scratch)
        self._real = Baseline(harness, real=True, scratch=workload.scratch) if harness.device.real else None
        self._special = SpecialValues(self._virtual, workload.never)
        self._planned: dict[tuple[Domain, Tier], list[Check]] = {}

    @functools.cached_property
    def size_models(self) -> list[SizeModel]:
        cases = [*self._workload.cases, *self._declared]
        workload = self._workload
        models = learn_sizes(cases, self._virtual.observe, guessed=workload.guessed_sizes, in_torch=workload.in_torch)
        smallest = min((model.elements(model.minimal()) for model in models), default=0)
        if workload.in_torch and not workload.guessed_sizes and smallest > _LARGEST_IN_FLOAT64:
            raise InputError(
                f"its sizes shrink to no call under {smallest:,.0f} elements, and checks take up to "
                f"{_LARGEST_IN_FLOAT64:,}. Make the sizes arguments of `inputs`, or a problem's plain integer globals"
            )
        return models

    def soundness(self, tier: Tier = "full") -> Verdict:
        """The verdict on the original itself."""
        expectations = self._all_expectations(tier)
        own = [item for item in expectations if item.check.own and not item.doubted]
        own = [item for item in own if item.seen != real_gpu.NOT_RUN]  # the virtual GPU has judged those
        own.sort(key=lambda item: item.check.shrunk_from is not None)  # a call that was really made comes first
        broken = [item.dropped for item in own if item.dropped and item.dropped.kind == "out_of_bounds"]
        faults = {fault.kind: fault for fault in reversed([f for item in own for f in item.unsound] + broken)}
        usable = [item for item in expectations if not item.dropped]
        compared = _conclusive(usable)
        hints = {hint.code: hint.message for item in usable for hint in item.seen.conduct.false_hints}
        return Verdict(
            "fail" if faults else "pass" if compared else "unchecked",
            tuple(faults.values()),
            tuple(self._gaps(expectations, tier)),
            _calls(compared),
            tuple(f"the original has a false hint: {message}" for message in hints.values()),
        )

    def coverage(self, tier: Tier = "full") -> GuardCoverage:
        """Of the original's guards, by the checks that count."""
        return coverage_of(self._all_expectations(tier))

    def skipped_own_calls(self) -> list[str]:
        """Which of the workload's own calls could not be checked, and why."""
        planned = self._all_expectations("quick")
        return list(skipped_checks([item for item in planned if item.check.own and item.seen != real_gpu.NOT_RUN]))

    def own_expectations(self) -> list[Expectation]:
        """The original on its own calls, from the real GPU if they can be compared there."""
        plans = [planned for _, planned in reversed(self._plan(Domain(), "quick", ()))]
        usable = ([item for item in planned if item.check.own and not item.dropped] for planned in plans)
        return next(filter(None, usable), [])

    def uses_reference(self) -> bool:
        return any(pairing.reference for item in self.own_expectations() for pairing in item.pairings.values())

    def verify(self, source: str, domain: Domain, tier: Tier, extra: Sequence[Case] = ()) -> Verdict:
        """`extra` are further calls to check, by value if they are small enough and by address if not."""
        outcomes, expectations, path_gaps = self._run_checks(source, domain, tier, extra)
        skipped = [outcome for outcome in outcomes if _is_excused(outcome)]
        too_large = [o for o in outcomes if self.may_be_kept_away(o.expectation.seen.call, o.seen.fault)]
        outcomes = [outcome for outcome in outcomes if not _is_excused(outcome) and outcome not in too_large]
        unrun = [f"the candidate on {o.faults[0].input}: {one_line(o.faults[0].message)}" for o in skipped[:3]]
        notes = [*map(str, path_gaps), *self._gaps(expectations, tier), *unrun]
        faults = faults_to_report(outcomes)
        warnings: tuple[str, ...] = ()
        if not faults and tier == "full":
            faults, warnings = self._sweep_lengths(source, domain)
            warnings += tuple(_range_warnings(outcomes))
        if not faults and tier == "full" and self._real:
            found = sanitize(self._harness, source, _ragged_probes(outcomes)[-_SANITIZED_CALLS:])
            faults = (found,) if isinstance(found, Fault) else ()
            notes += [f"out-of-bounds accesses in the machine code: {found}"] if isinstance(found, str) else []
        # Where PyTorch code is left to itself, a match says nothing about a kernel.
        telling = [outcome for outcome in outcomes if outcome.seen.conduct.launches or not self._workload.in_torch]
        matched = _conclusive([outcome.expectation for outcome in telling])
        notes += self._limits(outcomes, has_matched=bool(matched))
        unreached = [*self._unreached_paths(source, path_gaps), *(() if self._real else unrun)]
        met = [outcome.meets_suite_tolerance for outcome in outcomes if outcome.meets_suite_tolerance is not None]
        verdict = Verdict("fail", faults, tuple(notes), (), warnings, all(met) if met else None)
        if not faults and matched and not unreached:
            late = self._faults_near_int32_limit(source, expectations, tier)
            verdict = dataclasses.replace(verdict, status="pass", verified=_calls(matched), near_int32_limit=late)
        elif not faults:
            verdict = dataclasses.replace(verdict, status="unchecked", unreached=next(iter(unreached), ""))
        for call, fault in ((o.expectation.seen.call, o.faults[0]) for o in too_large):
            verdict = self.without_dtype_of(call, fault, verdict)
        return verdict

    def _run_checks(
        self, source: str, domain: Domain, tier: Tier, extra: Sequence[Case]
    ) -> tuple[list[CheckOutcome], list[Expectation], list[PathGap]]:
        """On the virtual GPU, and unless that finds a fault, on the real one."""
        outcomes: list[CheckOutcome] = []
        expectations: list[Expectation] = []
        path_gaps: list[PathGap] = []
        runs = self._virtual.observe, functools.partial(self._harness.observe, source)
        paths = TimedPaths(source, domain, self._workload, self.size_models, *runs)
        for baseline, planned in self._plan(domain, tier, extra, source):
            expectations += planned
            if any(fault.kind != "unsupported" for outcome in outcomes for fault in outcome.faults):
                continue
            # The virtual GPU's runs count on a real one too, where some of the original's syncs go unseen.
            deciding = [item for item in planned if not _is_under_int32_limit(item.check)]
            outcomes += self._run_planned(source, baseline, deciding, expectations, tier)
            # A dispatcher's variants have each been down their own paths.
            if not (baseline.real or extra or any(outcome.faults for outcome in outcomes)):
                further = baseline.expect(list(paths.checks(outcomes, tier, self._seed)))
                expectations += further
                outcomes += self._run_planned(source, baseline, further, expectations, tier)
                is_comparable = _conclusive([outcome.expectation for outcome in outcomes])  # or size is not the cause
                path_gaps = paths.gaps(outcomes) if is_comparable and not self._real else []
        return outcomes, expectations, path_gaps

    def _faults_near_int32_limit(self, source: str, known: Sequence[Expectation], tier: Tier) -> tuple[Fault, ...]:
        """These run apart and last: they reject no candidate, but among the others a fault would skip later checks."""
        planned = [item for item in known if _is_under_int32_limit(item.check) and not item.real]
        outcomes = self._run_planned(source, self._virtual, planned, known, tier)
        return tuple(fault for outcome in outcomes if not _is_excused(outcome) for fault in outcome.faults)[:1]

    def _limits(self, outcomes: Sequence[CheckOutcome], *, has_matched: bool) -> Iterator[str]:
        """What is not checked in this candidate, beside what is not in any."""
        if (configs := max((o.seen.conduct.autotune_configs for o in outcomes), default=0)) > MOST_CONFIGS:
            yield f"{configs - MOST_CONFIGS} of the autotuner's {configs} configurations"
        if self._allow_lower_precision:
            yield "precision: it may be lower than the original's, and tolerances follow the candidate's"
        if outcomes and not has_matched and self._workload.in_torch:
            yield "its kernels, as it launches none on the calls that are small enough to compare"

    def _unreached_paths(self, source: str, gaps: Sequence[PathGap]) -> list[str]:
        """TECO's own dispatcher sends only large calls to some variants, which were compared before it was written."""
        if new := [str(gap) for gap in gaps if not gap.is_the_originals]:
            ours, theirs = (has_earlier_change(each, self._workload.target) for each in (source, self._workload.source))
            return new if theirs or not ours else []
        return []

    def may_be_kept_away(self, call: Call | None, fault: Fault | None) -> bool:
        """Whether the fault is only that of blocks which are too large for a dtype that is never timed."""
        if not (fault and fault.kind == "out_of_resources"):
            return False
        pairs = [
            zip(self._main_dtypes(call), self._main_dtypes(item.call), strict=True) for item in self._workload.cases
        ]
        return all(ours and ours != timed for pair in pairs for ours, timed in pair)

    def without_dtype_of(self, call: Call | None, fault: Fault, verdict: Verdict) -> Verdict:
        verified = tuple(each for each in verdict.verified if self._main_dtypes(each) != self._main_dtypes(call))
        return dataclasses.replace(verdict, verified=verified, too_large=verdict.too_large or (fault,))

    def _main_dtypes(self, call: Call | None) -> list[str | None]:
        """The guard of a variant that has only other numbers tests no other dtype."""
        mains = dict.fromkeys(main_tensor(CallProperties(item.call)) for item in self._workload.cases)
        tensors = call.tensors() if call else {}
        return [tensors[main].dtype if main in tensors else None for main in mains]

    def small_call(self, model: SizeModel, domain: Domain) -> tuple[Inputs, Call | None]:
        """The one that the checks vary."""
        base = self._base(CheckPlanner(model, domain, self._seed))
        return base.probe.inputs, self._virtual.observe([base.probe])[0].call

    def long_calls(self, model: SizeModel, domain: Domain) -> list[tuple[Inputs, Call | None]]:
        """In each, one size spans many blocks."""
        probes = [check.probe for check in CheckPlanner(model, domain, self._seed).long_calls()]
        return [(probe.inputs, seen.call) for probe, seen in zip(probes, self._virtual.observe(probes), strict=True)]

    def try_calls(self, source: str, inputs: Sequence[Inputs], *, dry: bool = False) -> list[TriedCall]:
        """On the virtual GPU. Unlike a check, a call that differs only keeps a condition in the candidate's guard."""
        probes = [Probe(each, dry=dry) for each in inputs]
        expected = self._virtual.expect([Check(probe, "size_dependent", optional=True) for probe in probes])
        usable = [item for item in (*expected, *self.own_expectations()) if not item.dropped]
        behaviour = OriginalBehaviour.of([item.seen.conduct for item in usable])
        wanted = [item for item in expected if item.seen.call and (item.seen.fault or not item.dropped)]
        judged = {id(o.expectation): o for o in self._run_candidate(source, self._virtual, wanted, behaviour, "quick")}
        tried = {codec.dumps(item.check.probe): TriedCall.of(item, judged.get(id(item))) for item in expected}
        return [tried[codec.dumps(probe)] for probe in probes]

    @functools.cached_property
    def _declared(self) -> list[TimedCase]:
        seen = self._virtual.observe([check.probe for check in as_given(self._workload.checks, dry=True)])
        return [TimedCase(case, item.call) for case, item in zip(self._workload.checks, seen, strict=True) if item.call]

    def _all_expectations(self, tier: Tier) -> list[Expectation]:
        return [item for _, items in self._plan(Domain(), tier, ()) for item in items]

    def _plan(
        self, domain: Domain, tier: Tier, extra: Sequence[Case], candidate: str = ""
    ) -> list[tuple[Baseline, list[Expectation]]]:
        planners = [CheckPlanner(model, domain, self._seed) for model in self.size_models]
        declared = as_given([item.case for item in self._declared if total_elements(item.call) <= LARGEST])
        own = [check for planner in planners for check in planner.own_calls(tier)]
        own += declared if tier == "full" else declared[:1]
        timed = [item.case for item in self._workload.cases]
        # First, to learn which faults the original always has. The quick checks' few calls may all be of no use.
        if all(item.dropped for item in self._virtual.expect(own)):
            own += [check for planner in planners for check in planner.own_calls("full")]
            self._virtual.expect(own)
        if (domain, tier) not in self._planned:
            self._planned[domain, tier] = list(self._derived(planners[:_MOST_GROUPS], tier))
        checks = [*own, *as_given(timed, dry=True), *self._planned[domain, tier], *self._extra(extra)]
        for planner, model in zip(planners[: _MOST_GROUPS if tier == "full" else 1], self.size_models, strict=False):
            checks += self._special.from_options(self._base(planner), model, (self._workload.source, candidate))
        expected = self._virtual.expect(checks)
        on_virtual = _inside(domain, expected)
        if self._real is None:
            return [(self._virtual, on_virtual)]
        wanted = [item.check for item in on_virtual if real_gpu.is_safe(item)]
        wanted += real_gpu.at_full_size(timed, extra) if tier == "full" else []
        undefined = list(real_gpu.undefined_cases(expected, [*timed, *extra], self.size_models))
        on_real = real_gpu.expect_on_real_gpu(self._real, wanted, own, undefined)
        return [(self._virtual, on_virtual), (self._real, _inside(domain, on_real))]

    def _derived(self, planners: Sequence[CheckPlanner], tier: Tier) -> Iterator[Check]:
        # The first group gets every variation, and so does the first that brings a backward pass.
        with_gradients = (index for index, model in enumerate(self.size_models) if needs_gradients(model.base.call))
        thorough = (0, next(with_gradients, 0))
        for position, planner in enumerate(planners):
            yield from planner.sizes(tier if position == 0 else "quick", self._secret)
            if position == 0 or tier == "full":
                base = self._base(planner)
                yield base
                yield from planner.variations(base, tier if position in thorough else "quick", self._secret)
                # Regenerated indices may be too odd to plant values among, so a recorded call is used too.
                recorded = planner.own_calls("quick")[-1:] if self.size_models[position].refits_indices() else []
                for start in (base, *recorded):
                    yield from self._special.from_guards(start, planner)
                    yield from self._special.uneven(start) if tier == "full" else ()
                    yield from self._special.unread(start) if position in thorough else ()
                if position in thorough:
                    yield from self._special.standard(
                        base, planner.long_calls(), self.size_models[position].base.call, tier
                    )
        if planners:
            yield from (check for name, check in planners[0].empty() if not self._special.excludes(name, 0))
            yield from planners[0].large_grids()
        if tier == "full" and planners:
            for over, under in zip(planners[0].huge(), planners[0].huge(under=True), strict=True):
                yield over
                fault = self._virtual.observe([over.probe])[0].fault
                if fault is None or fault.kind == "exception":  # or else its blocks may take minutes to compile
                    yield under

    def _base(self, planner: CheckPlanner) -> Check:
        options = planner.bases()
        return next((check for check in options if not self._virtual.expect([check])[0].dropped), options[-1])

    def _extra(self, cases: Sequence[Case]) -> Iterator[Check]:
        probes = [Probe(Inputs(case, self._seed), dry=True) for case in cases]
        for probe, seen in zip(probes, self._virtual.observe(probes), strict=True):
            dry = seen.call is None or total_elements(seen.call) > LARGEST
            yield Check(dataclasses.replace(probe, dry=dry), "size_dependent")

    def _run_planned(
        self, source: str, baseline: Baseline, planned: Sequence[Expectation], known: Sequence[Expectation], tier: Tier
    ) -> Iterator[CheckOutcome]:
        """`known` show how the original behaves."""
        usable = [item for item in known if not item.dropped]
        for other in (False, True):  # TF32 or a fallback to torch under another option excuses none under these
            behaviour = OriginalBehaviour.of([i.seen.conduct for i in usable if other or not i.has_other_option])
            if chosen := [item for item in planned if not item.dropped and item.has_other_option == other]:
                yield from self._run_candidate(source, baseline, chosen, behaviour, tier)

    def _run_candidate(
        self, source: str, baseline: Baseline, expectations: list[Expectation], behaviour: OriginalBehaviour, tier: Tier
    ) -> list[CheckOutcome]:
        suite = self._workload.problem.tolerance if self._workload.problem else None
        judge = CandidateJudge(baseline, self._harness.compare, self._allow_lower_precision, suite)

        def judged(items: Sequence[Expectation], seen: Sequence[Observation]) -> list[CheckOutcome]:
            return judge.judged(list(map(CheckOutcome, items, seen)), behaviour) if items else []

        def run(items: Sequence[Expectation]) -> list[CheckOutcome]:
            probes = [item.check.probe for item in items]
            seen = self._harness.observe(source, probes, real=baseline.real) if probes else []
            found = judged(items, seen)
            self._harness.discard(seen)  # a search would otherwise fill the disk
            return found

        outcomes = run(expectations)
        tuned = [o for o in outcomes if o.seen.conduct.autotune_configs and not o.expectation.check.probe.dry]
        if tier == "quick" or not tuned:
            return outcomes
        outcomes += run(list(each_config(tuned)))
        if baseline.real or any(outcome.faults for outcome in outcomes):
            return outcomes
        done = {codec.dumps(outcome.expectation.check.probe) for outcome in outcomes}
        further = {codec.dumps(item.check.probe): item for item in first_and_long_calls(tuned)}
        if failed := [o for o in run([item for key, item in further.items() if key not in done]) if o.faults]:
            # An emitted module holds the original, whose own autotuner may have the same fault.
            items = [outcome.expectation for outcome in failed]
            pairs = zip(failed, judged(items, baseline.observe([item.check.probe for item in items])), strict=True)
            outcomes += [ours for ours, own in pairs if not (own.faults and own.seen.conduct.autotune_configs)]
        return outcomes

    def _sweep_lengths(self, source: str, domain: Domain) -> tuple[tuple[Fault, ...], tuple[str, ...]]:
        """Compiling for every length is a fault, and autotuning for every length gets a warning."""
        warnings: tuple[str, ...] = ()
        for sweep in CheckPlanner(self.size_models[0], domain, self._seed).length_sweep():
            probes = [check.probe for check in sweep]
            original = self._virtual.observe(probes)
            if all(map(runs_cleanly, original)) and len({item.conduct.specialisations for item in original}) <= 2:
                seen = self._harness.observe(source, probes)
                where = "; ".join(probe.inputs.case.label for probe in probes[:2])
                if len({item.conduct.specialisations for item in seen}) == len(probes):
                    message = "it compiles anew for every length, where the original does not; pass lengths at run time"
                    return (Fault("recompiles", message, where),), ()
                before, after = (len({item.conduct.autotune_keys for item in each}) for each in (original, seen))
                if before < after == len(probes):
                    message = f"it autotunes again for every length ({where}), where the original does not"
                    warnings = (f"{message}. Use a coarser `key`, such as the next power of two",)
        return (), warnings

    def _gaps(self, expectations: Sequence[Expectation], tier: Tier) -> Iterator[str]:
        return not_checked(expectations, tier, self._workload, has_real_gpu=self._real is not None)


def _inside(domain: Domain, expectations: list[Expectation]) -> list[Expectation]:
    return [item for item in expectations if item.seen.call is None or domain.admits(item.seen.call)]


def _conclusive(expectations: list[Expectation]) -> list[Expectation]:
    """Those that compare values. Only own calls are shown to catch a wrong result, so without one none count."""
    by_value = [item for item in expectations if not item.check.probe.dry and item.seen.conduct.does_work]
    return by_value if any(item.check.own for item in by_value) else []


def _ragged_probes(outcomes: Sequence[CheckOutcome]) -> list[Probe]:
    """Of those that ran on the real GPU."""
    ran = [outcome.expectation for outcome in outcomes if outcome.expectation.real]
    return [item.check.probe for item in ran if item.check.means == "size_dependent"]


def _is_under_int32_limit(check: Check) -> bool:
    return check.means == "int32_overflow" and check.optional


def _is_excused(outcome: CheckOutcome) -> bool:
    """The virtual GPU cannot run the candidate."""
    return outcome.seen.fault is not None and outcome.seen.fault.kind == "unsupported"


def _range_warnings(outcomes: Sequence[CheckOutcome]) -> Iterator[str]:
    before = {step.format for outcome in outcomes for step in outcome.expectation.seen.conduct.lossy_steps}
    after = {step.format for outcome in outcomes for step in outcome.seen.conduct.lossy_steps}
    if "float16x2" in after and before.isdisjoint(("float16", "float16x2")):
        yield "it splits values into two float16 parts, so values beyond 65,504 overflow, unlike in the original"


def _calls(expectations: Sequence[Expectation]) -> tuple[Call, ...]:
    return tuple(dict.fromkeys(item.seen.call for item in expectations if item.seen.call))
