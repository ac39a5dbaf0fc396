"""Runs the trials for one variant, and sums them up as a Widening."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from teco.dispatch.conditions import CallProperties, argument_of, main_tensor
from teco.dispatch.guards import LARGEST_OPTION, is_opaque
from teco.dispatch.nearby_calls import with_sizes
from teco.dispatch.plan import Freedom, Widening
from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.verification.baseline import describe_input
from teco.evaluation.verification.checks import LARGEST, Check
from teco.evaluation.verification.judging import TriedCall
from teco.evaluation.verification.sizing import SizeModel, sizes_like, total_elements
from teco.evaluation.verification.verifier import Verifier
from teco.evaluation.widening.far_sizes import Direction, FarSizes
from teco.evaluation.widening.other_calls import COMMON_FLOATS, OtherCall, OtherCalls, changed_to, with_dtype
from teco.records.calls import Call
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs, Probe
from teco.records.workload import Case, TimedCase
from teco.workload.domain import read_domain

_MOST_GROUPS = 4  # of cases that differ in dtype, layout or options
_HARMLESS = ("matches", "refused", "undefined")


def widening_of(
    evaluator: Evaluator, launcher: CornerLauncher, source: str, served: Sequence[TimedCase], *, same_code: bool
) -> Widening:
    """`served` are the timed cases that the variant is to run. With `same_code` it only has other numbers."""
    trials = _Trials(evaluator, FarSizes(source, evaluator.verifier, launcher), same_code)
    groups = [(m, [item for item in served if m.describes(item.call)]) for m in evaluator.verifier.size_models]
    for model, cases in [group for group in groups if group[1]][:_MOST_GROUPS]:
        trials.run(model, cases)
    return trials.result()


def differences(verifier: Verifier, source: str) -> Iterator[str]:
    """Where a rewrite that passes the checks would need a guard. Callers may never go there, so these are no faults."""
    domain = read_domain(source)
    for model in verifier.size_models[:_MOST_GROUPS]:
        inputs, call = verifier.small_call(model, domain)
        if call is None:
            continue
        small, long = OtherCalls(inputs, call), _long_calls(verifier, model, domain)
        trials = {"where sizes are not related as in the workload": [each.inputs for each in small.other_paths()]}
        for path in _integer_options(call, model):
            trials[f"at another {path}"] = [each for calls in (small, *long) for each in calls.rough_integers(path)]
        for where, calls in trials.items():
            for given, tried in zip(calls, verifier.try_calls(source, calls), strict=True):
                if tried.outcome == "differs" and tried.call and domain.admits(tried.call):
                    example = describe_input(Check(Probe(given)), tried.call)
                    yield f"it differs from the original {where}, so callers must never send that [input: {example}]"
                    break


def _long_calls(verifier: Verifier, model: SizeModel, domain: Domain) -> list[OtherCalls]:
    return [OtherCalls(inputs, call) for inputs, call in verifier.long_calls(model, domain) if call]


def _fixed_sizes(call: Call, model: SizeModel) -> dict[str, int]:
    varied = model.varying()
    return {key: n for key, n in call.sizes().items() if key not in varied}


def _integer_options(call: Call, model: SizeModel) -> list[str]:
    """The integer arguments that are no sizes."""
    fixed, integers = _fixed_sizes(call, model), {argument.path for argument in call.arguments}
    axes = {n for key, n in fixed.items() if key not in integers}
    return [key for key, n in fixed.items() if key in integers and (n <= LARGEST_OPTION or n not in axes)]


def _floats(call: Call | None) -> dict[str, str]:
    return {path: meta.dtype for path, meta in call.tensors().items() if "float" in meta.dtype} if call else {}


class _Trials:
    def __init__(self, evaluator: Evaluator, far: FarSizes, same_code: bool) -> None:
        self._verifier, self._timed = evaluator.verifier, [item.call for item in evaluator.workload.cases]
        self._far, self._same_code, self._domain = far, same_code, read_domain(far.source)
        verdict = evaluator.verify(far.source, "full")
        self._wrong_gradients, self._overflows_early = bool(verdict.in_backward), bool(verdict.near_int32_limit)
        self._matched: list[Call] = []
        self._differing: list[Inputs] = []
        self._shown: dict[tuple[Freedom, str], bool] = {}

    def result(self) -> Widening:
        barred = ("larger", "leading axes", "any rank") if self._overflows_early else ()
        free = frozenset(key for key, is_shown in self._shown.items() if is_shown and key[0] not in barred)
        far = self._far
        return Widening(
            tuple(self._matched),
            tuple(far.launched),
            tuple(far.slower),
            free - self._declared(),
            self._same_code,
            tuple(self._differing),
            self._wrong_gradients,
            self._overflows_early,
        )

    def run(self, model: SizeModel, cases: Sequence[TimedCase]) -> None:
        inputs, call = self._verifier.small_call(model, self._domain)
        if call is None:
            return
        others, long = OtherCalls(inputs, call), _long_calls(self._verifier, model, self._domain)
        fixed, options = _fixed_sizes(call, model), _integer_options(call, model)
        largest = max(cases, key=lambda item: total_elements(item.call))
        self._dtypes(others, largest, cases)
        self._structure(others)
        if self._same_code:
            self._grant(call)
        self._gradients(others, long)
        self._compare([*others.other_paths(), *(() if self._same_code else others.for_a_rewrite())], call)
        self._keep(self._try(others.with_other_dtype_options()))  # code may branch on any dtype, so these stay listed
        for path in (*call.options(), *options):
            self._option(others, long, path, is_integer=path in options)
        directions = self._spec_sizes(others, model, cases)
        for value in dict.fromkeys(n for key, n in fixed.items() if key not in options):
            keys = [key for key, n in fixed.items() if n == value and key not in options]
            directions += self._fixed_size(others, largest, keys, value)
        unbounded = self._far.unbounded([direction for direction, _ in directions])
        for (direction, followers), is_free in zip(directions, unbounded, strict=True):
            self._show("larger", followers if direction.grows else (), is_free)
        limited = [k for k in call.sizes() if not (self._shown.get(("larger", k)) and self._shown.get(("ragged", k)))]
        self._followers(others, [key for key in limited if call.sizes()[key] > 1 and key not in options])

    def _followers(self, others: OtherCalls, keys: Sequence[str]) -> None:
        halved = [others.like(with_sizes(others.call, {key: others.call.sizes()[key] // 2})) for key in keys]
        for key, tried in zip(keys, self._verifier.try_calls(self._far.source, halved), strict=True):
            self._show("follows", [key], tried.outcome in ("refused", "undefined"))

    def _dtypes(self, others: OtherCalls, largest: TimedCase, cases: Sequence[TimedCase]) -> None:
        main = main_tensor(CallProperties(others.call))
        if main is None or "float" not in (own := others.call.tensors()[main].dtype):
            self._show("any dtype", [""], False)
            return
        dtypes = [dtype for dtype in (*COMMON_FLOATS, "float64") if dtype != own]
        tried = dict(zip(dtypes, self._try([others.like(with_dtype(others.call, d)) for d in dtypes]), strict=True))
        right = [dtype for dtype in dtypes if tried[dtype].outcome == "matches"]
        timed = [changed_to(largest.case, largest.call, with_dtype(largest.call, dtype)) for dtype in right]
        # float64 is tried only so that a guard which needs no dtype can say so.
        is_plain = not self._far.launcher.fills_shared_memory(self._far.source, largest.case)
        wanted = [(d, case) for d, case in zip(right, timed, strict=True) if d in COMMON_FLOATS]
        launching = [d for (d, _), ok in zip(wanted, self._far.launches([c for _, c in wanted]), strict=True) if ok]
        self._keep(tried[dtype] for dtype in launching)
        # A dtype that loses on the largest case may still gain on the others.
        losing = [dtype for dtype in launching if with_dtype(largest.call, dtype) in self._far.slower]
        self._far.launches([changed_to(c.case, c.call, with_dtype(c.call, dtype)) for dtype in losing for c in cases])
        is_harmless = all(map(self._is_harmless, tried.values()))
        self._show("any dtype", [""], is_plain and is_harmless and len(launching) == len(wanted))

    def _structure(self, others: OtherCalls) -> None:
        """Even the same code needs these: a table must not raise on a call that the original takes."""
        for other, tried in self._outcomes(list(others.with_unread_tensors())):
            for freedom in ("unread", "any kind"):
                self._show(freedom, other.subjects, tried.outcome == "matches")
            if tried.outcome == "matches":  # it is there for some call, such as scales for float8
                self._show("any dtype", [""], False)
        for other, tried in self._outcomes([*others.kinds_of_tensors(), *others.ranks()]):
            is_refused = tried.outcome in ("refused", "undefined")
            if other.freedom == "any kind":
                self._show_kind(other, tried)
                continue
            self._show("one rank", other.subjects, is_refused)
            self._show("any rank", other.subjects, self._is_harmless(tried))
            if other.freedom == "leading axes":
                self._show("leading axes", other.subjects, tried.outcome == "matches")

    def _grant(self, call: Call) -> None:
        """Other numbers change none of the code that unpacks arguments, and the full checks have varied layouts."""
        self._show("any layout", [""], True)
        facts = CallProperties(call)
        for path, kind in facts.kinds.items():
            if kind not in ("tensor", "None"):  # whether one is given often selects a branch
                self._show("any kind", [path], True)
            if kind == "object" and is_opaque(str(facts.values[path])):  # no guard could compare it
                self._show("any value", [path], True)

    def _compare(self, others: Sequence[OtherCall], start: Call) -> None:
        for other, tried in self._outcomes(others):
            self._show(other.freedom, other.subjects, self._is_harmless(tried))
            is_index = other.freedom == "any dtype" and _floats(tried.call) == _floats(start)
            self._keep([tried] if is_index else [])

    def _gradients(self, small: OtherCalls, long: Sequence[OtherCalls]) -> None:
        """Also on long calls: a backward pass that expects other blocks than the forward's is right within one."""
        tried = self._try([each.with_gradients() for each in (small, *long)])
        self._wrong_gradients |= any(each.outcome == "differs" for each in tried)
        is_known = all(self._is_harmless(each) and each.outcome != "unknown" for each in tried)
        self._show("gradients", [""], is_known and not self._wrong_gradients)
        self._keep(tried[:1] if is_known else [])

    def _option(self, others: OtherCalls, long: Sequence[OtherCalls], path: str, *, is_integer: bool) -> None:
        """Only matches show that a value does not matter: an original that takes few values refuses most trials."""
        near = []
        for other, tried in self._outcomes(list(others.option(path))):
            if other.freedom == "any value":
                near.append(tried)
            elif other.freedom == "int or float":
                self._show(other.freedom, [path], self._is_harmless(tried))
                self._show_kind(other, replace(tried, outcome="refused") if tried.outcome == "matches" else tried)
            else:
                self._show_kind(other, tried)
        far = self._try(others.arbitrary_integers(path)) if is_integer else []
        # A window or an offset may be beyond all of a small call, or within its first block.
        on_long = self._try([each for calls in long for each in calls.rough_integers(path)]) if is_integer else []
        is_sound = all(tried.outcome in _HARMLESS for tried in (*near, *far, *on_long))
        matches = [tried.outcome == "matches" for tried in (far[:2] if is_integer else near)]
        is_free = is_sound and (all(matches) if is_integer else any(matches) or len(near) == 1)
        is_unset = CallProperties(others.call).kinds[path] == "None"
        self._show("any kind" if is_unset else "any value", [path], is_free)
        self._keep(near if not is_integer or (is_sound and not is_free) else [])

    def _spec_sizes(
        self, others: OtherCalls, model: SizeModel, cases: Sequence[TimedCase]
    ) -> list[tuple[Direction, Sequence[str]]]:
        """The full checks have gone down to the smallest that the original takes, and through its ragged ones."""
        sizes = [sizes_like(model.base.case, item) for item in cases]
        small = others.inputs.case.sizes
        empties = [] if self._same_code else [replace(others.inputs, case=model.case(small | {n: 0})) for n in small]
        takes_empty = dict(zip(small, map(self._is_harmless, self._try(empties)), strict=False))

        def resized(start: dict[str, int], name: str, value: int) -> Case | None:
            value -= value % (1 if model.is_free(name) else model.floors[name])
            return model.case(start | {name: value}) if value > 0 else None

        directions: list[tuple[Direction, Sequence[str]]] = []
        for name, keys in model.followers.items():
            self._show("ragged", keys, True)
            self._show("smaller", keys, takes_empty.get(name, True))
            for extreme in (max, min):
                start = extreme(sizes, key=lambda each: (each[name], model.elements(each)))
                change = functools.partial(resized, start, name)
                directions.append((Direction(model.case(start), start[name], change, extreme is max), keys))
        return directions

    def _fixed_size(
        self, others: OtherCalls, timed: TimedCase, keys: Sequence[str], value: int
    ) -> list[tuple[Direction, Sequence[str]]]:
        """One that the spec never varies, such as a head size. Equal ones are taken to be one."""

        def at(*sizes: int) -> list[TriedCall]:
            calls = [with_sizes(others.call, dict.fromkeys(keys, size)) for size in sizes if size > 0]
            return self._try([others.like(call) for call in calls if total_elements(call) <= LARGEST])

        # The roughest size that the original takes shows whether the variant needs rounder ones.
        is_ragged, finest = None, 0
        for step in (1 << power for power in (0, *range(3, value.bit_length() - 1))):
            tried = next(iter(at(value - step if value > step else value + step)), None)
            if tried and is_ragged is None and tried.outcome in ("matches", "differs"):
                is_ragged = tried.outcome == "matches"
            if tried and tried.outcome == "matches":
                self._keep([tried])
                finest = step
                break
        smaller, larger = at(*dict.fromkeys([value // 2, value // 4, min(finest or 1, value - 1)])), at(value * 2)
        ways = [grows for grows, ran in ((False, smaller), (True, larger)) if ran and ran[0].outcome == "matches"]
        # A refusal may come from how the call was made up, unless the original takes another that was made alike.
        self._show("ragged", keys, bool(ways) if is_ragged is None else is_ragged)
        self._show("smaller", keys, (bool(ways) or value == 1) and all(map(self._is_harmless, smaller)))

        def resized(size: int) -> Case | None:
            call = with_sizes(timed.call, dict.fromkeys(keys, size))
            return changed_to(timed.case, timed.call, call) if size > 0 else None

        self._keep(smaller[:2])
        self._show("larger", keys, True in ways)
        return [(Direction(timed.case, value, resized, grows, is_fixed=True), keys) for grows in ways]

    def _outcomes(self, others: Sequence[OtherCall]) -> Iterable[tuple[OtherCall, TriedCall]]:
        return zip(others, self._try([other.inputs for other in others]), strict=True)

    def _try(self, inputs: Sequence[Inputs]) -> list[TriedCall]:
        tried = self._verifier.try_calls(self._far.source, inputs)
        self._differing += [given for given, each in zip(inputs, tried, strict=True) if each.outcome == "differs"]
        return tried

    def _is_harmless(self, tried: TriedCall) -> bool:
        """A rewrite that accepts more may have lost a check of its arguments. The same code still has them all."""
        return tried.outcome in _HARMLESS or (self._same_code and tried.outcome in ("accepts", "unknown"))

    def _keep(self, tried: Iterable[TriedCall]) -> None:
        self._matched += [each.call for each in tried if each.outcome == "matches" and each.call]

    def _show_kind(self, other: OtherCall, tried: TriedCall) -> None:
        self._show("any kind", other.subjects, self._is_harmless(tried))
        self._show("one kind", other.subjects, tried.outcome == "refused")

    def _show(self, freedom: Freedom, subjects: Iterable[str], holds: bool) -> None:
        for subject in subjects:
            self._shown[freedom, subject] = self._shown.get((freedom, subject), True) and holds

    def _declared(self) -> set[tuple[Freedom, str]]:
        """What the variant's own DOMAIN denies."""
        domain: Domain = self._domain
        denied: set[tuple[Freedom, str]] = {("any layout", "")} if domain.contiguous else set()
        for rule in domain.sizes:
            tests: dict[Freedom, object] = {"larger": rule.max, "smaller": rule.min > 1, "ragged": rule.multiple_of > 1}
            denied |= {(freedom, rule.size) for freedom, is_declared in tests.items() if is_declared}
            denied |= {(freedom, rule.size.partition(".shape")[0]) for freedom in ("any value", "leading axes")}
        return denied | {("leading axes", argument_of(key)) for test in domain.tests for key in test.reads}
