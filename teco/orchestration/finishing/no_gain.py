"""Says why a run has no gain, and what to try. Each sentence rests on something that the run recorded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from teco.dispatch.plan import ORIGINAL
from teco.hardware.gpus import Gpu
from teco.hardware.roofline import roofline
from teco.orchestration.budget import INTERRUPTED
from teco.orchestration.policy import share_if_at_roofline, unclaimed_gains
from teco.records.results import OptimizedCase
from teco.records.run.state import Node, RunState
from teco.records.text import one_line
from teco.records.timing import geometric_mean
from teco.tools.knobs import Knobs, find_knobs
from teco.tools.knobs.syntax import mentioned

_MOST_LISTED = 3
_SEARCH = "run `teco optimize` with --iterations above 0"
_WITH_A_MODEL = "name a model with --model, which can restructure the code"


@dataclass(frozen=True)
class Cause:
    """One reason why a run has no gain, and what to try about it."""

    fact: str
    advice: str | None = None


def why_no_gain(
    state: RunState, gpu: Gpu, obstacles: Sequence[Cause], limit: str | None, cases: Sequence[OptimizedCase] = ()
) -> str:
    """`obstacles` kept faster candidates out of the module, and `limit` ended the search."""
    in_torch = state.started.workload.in_torch
    causes = [*obstacles[:1], *_lost_gains(state, explained=bool(obstacles) or in_torch)]
    causes[:0] = _beside_torch(state, cases) if in_torch else ()
    if limit:
        resume = f"go on with `teco optimize --resume {state.started.run_id}`"
        causes.append(
            Cause(f"the search stopped early: {limit}", resume + " and a higher limit" * (limit != INTERRUPTED))
        )
    # If something was faster, how the rest of the search went is beside the point.
    if len(causes) == bool(limit):
        causes += _of_the_search(state, gpu, cut_short=bool(limit))
    facts = [cause.fact for cause in causes]
    advice = list(dict.fromkeys(cause.advice for cause in causes if cause.advice))
    sentences = [fact[0].upper() + fact[1:] for fact in facts] + [f"What to try: {'; or '.join(advice)}"] * bool(advice)
    return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences)


def kernels_out_of_reach(state: RunState) -> list[str]:
    kernels = [launch.kernel for profile in state.started.baseline for launch in profile.launches]
    return sorted({kernel.function for kernel in kernels if kernel.file != state.started.workload.file})


def _beside_torch(state: RunState, cases: Sequence[OptimizedCase]) -> Iterator[Cause]:
    advice = "raise --trials, --beam or --iterations" + f"; or {_WITH_A_MODEL}" * (not state.settings.model)
    if all(case.strategy == ORIGINAL for case in cases):
        yield Cause(
            "the module has no Triton version, and only calls torch", None if state.settings.model else _WITH_A_MODEL
        )
        yield from _of_failures(state)
    elif not any(unclaimed_gains(state, node) for node in state.nodes.values()):
        ratio = geometric_mean([case.baseline_ms / case.ms for case in cases], state.weights)
        rival = "torch.compile" if any(case.baseline_ms == case.compiled_ms for case in cases) else "eager torch"
        too_little = f", and a gain is claimed only above {state.started.margin:.2f}x" * (ratio > 1)
        text = f"the Triton version is {ratio:.2f}x as fast as {rival} ({state.started.timing}){too_little}"
        yield Cause(text, advice)


def _lost_gains(state: RunState, *, explained: bool) -> Iterator[Cause]:
    nodes = list(state.nodes.values())
    for node in [node for node in nodes if node.rejections][:1]:
        faults = node.rejections[0].faults
        fault = one_line(node.rejections[0].problem, 300)
        advice = _see_report(state)
        if faults and all(each.kind == "special_values" for each in faults):
            planted = one_line(faults[0].input.rpartition("; ")[2], 100)
            advice = f"if no caller sends {planted}, say so in the spec's `never`; or {advice}"
        yield Cause(f"the fastest form of {_name(node)} failed the full checks: {fault}", advice)
    for node, guess in [(each, text) for each in nodes for text in unclaimed_gains(state, each).values()][:1]:
        yield Cause(
            f"the lower estimate of {_name(node)} rests on a guess that the original's does not: {guess}",
            "run `teco optimize` on a GPU, which measures it",
        )
    if explained:
        return
    gain, case = _best(state, [node for node in nodes if not node.rejections])
    if gain > state.started.margin:
        yield Cause(
            f"a candidate is {gain:.2f}x as fast on {case} ({state.started.timing}), but no rule was found that gives "
            "it that call without losing on others, or that gains enough over all cases to be worth a branch",
            "optimise for that case alone, or give it more weight in the spec's `weights`",
        )
    elif any(node.lost_its_gain for node in nodes):
        if state.started.timing == "measured":
            yield Cause("a candidate's gain did not hold when it was timed again", "run it again on an idle GPU")
        else:  # estimates have no noise
            yield Cause(
                "a candidate's gain did not hold in the module that was emitted for it, on new random inputs",
                "fix the values that the time depends on, or make the function that launches the kernel the target",
            )


def _of_the_search(state: RunState, gpu: Gpu, *, cut_short: bool) -> Iterator[Cause]:
    started, settings, nodes = state.started, state.settings, list(state.nodes.values())
    share = share_if_at_roofline(state, gpu, ())
    if share is not None and (settings.iterations or nodes):
        short = all(roofline(gpu, profile).bound == "launch" for profile in started.baseline)
        yield Cause(
            f"the original is already at {share:.0%} of the roofline or more on every case ({started.timing})"
            + ", as its calls take little longer than an empty launch" * short,
            "time larger cases" if short else "fuse it with the operations around it, so that there is less to do",
        )
    elif not settings.iterations and not any(node.iteration for node in nodes):
        given = "only earlier runs' candidates were tried" if nodes else "it was given no candidate"
        yield Cause(f"this run has 0 iterations of search, and {given}", _SEARCH)
    elif not any(node.trials for node in nodes) and not cut_short:
        yield from _of_no_trials(state)
    yield from _of_failures(state)
    if settings.model and settings.iterations and share is None and not cut_short:
        yield from _of_the_model(nodes)
    if any(node.trials or (node.leaders and node.leaders[0].source != started.workload.source) for node in nodes):
        yield _of_the_margin(state)
        knobs = _knobs_of_original(state)
        if knobs.knobs and knobs.left_alone and all(knob.family != "tile_sizes" for knob in knobs.knobs):
            advice = "if a block size that the caller passes only affects speed, give it a default, which TECO tunes"
            yield Cause(
                f"only warps and stages could be tuned: {_listed(knobs.left_alone, '; ')}",
                advice if _takes_a_block_size(state, knobs) else None,
            )
    if beyond := kernels_out_of_reach(state):
        yield Cause(
            f"the search cannot change {_listed(beyond)}, defined in code that could not be gathered from other files",
            "name the file that defines the kernel, or import it at the top of this one",
        )


def _knobs_of_original(state: RunState) -> Knobs:
    workload = state.started.workload
    return find_knobs(workload.source, state.started.baseline, workload.target.name, workload.edit)


def _takes_a_block_size(state: RunState, knobs: Knobs) -> bool:
    """Whether an argument of the target is passed on as the size of a block, and is no size of a tensor."""
    call = state.started.workload.cases[-1].call
    own = {each.path for each in call.arguments if all(each.value not in t.shape for t in call.tensors().values())}
    passed = (site.arguments.get(size) for site, body in knobs.footprints.items() for size in body.block_sizes)
    return any(value and mentioned(value) in own for value in passed)


def _of_no_trials(state: RunState) -> Iterator[Cause]:
    knobs, nodes = _knobs_of_original(state), list(state.nodes.values())
    if not knobs.knobs:
        why = f": {_listed(knobs.left_alone, '; ')}" if knobs.left_alone else ""
        yield Cause(f"there is no number to tune{why}", "set those numbers in code that TECO may edit")
        if not any(node.step.strategy.origin == "built_in" for node in nodes) and state.settings.iterations:
            yield Cause("no built-in rewrite applies", None if state.settings.model else _WITH_A_MODEL)
    elif 0 in [state.settings.trials if node.step.trials is None else node.step.trials for node in nodes]:
        yield Cause("no config was tried, as the number of trials is 0", "give --trials a number above 0")
    elif any(node.passed for node in nodes):
        yield Cause("the tuner found no other config to try", None if state.settings.model else _WITH_A_MODEL)
    elif not nodes:
        yield Cause("no candidate was proposed")


def _of_failures(state: RunState) -> Iterator[Cause]:
    nodes = list(state.nodes.values())
    if failed := [(n, n.written.verdict) for n in nodes if n.written and n.written.verdict and not n.passed]:
        name, problem = _name(failed[0][0]), one_line(failed[0][1].problem, 300)
        fact = f"{len(failed)} of {len(nodes)} candidates did not pass the checks, such as {name}: {problem}"
        yield Cause(fact, _see_report(state))
    for fault in [fault for node in nodes if node.tuned for fault in node.tuned.faults][:1]:
        if fault.kind == "unsupported":
            advice = "run `teco optimize` on a GPU, which compares values at the timed sizes"
            yield Cause(f"configs that were fastest could not be used: {one_line(fault.message, 300)}", advice)
        else:
            yield Cause(f"configs that were fastest were wrong: {one_line(str(fault), 300)}", _see_report(state))
    trials = [trial for node in nodes for trial in node.trials]
    if broken := sum(not any(trial.times) for trial in trials):
        yield Cause(f"{broken} of {len(trials)} trials did not compile or run")


def _of_the_model(nodes: Sequence[Node]) -> Iterator[Cause]:
    own = [node for node in nodes if node.step.strategy.origin == "model"]
    if not own:
        yield Cause("the model gave no strategy", "try the endpoint with `teco doctor`")
    elif unwritten := [_name(node) for node in own if not (node.written and node.written.source)]:
        yield Cause(f"the model gave no code for {_listed(unwritten)}")


def _of_the_margin(state: RunState) -> Cause:
    started, (gain, case) = state.started, _best(state, list(state.nodes.values()))
    advice = "raise --trials, --beam or --iterations" + f"; or {_WITH_A_MODEL}" * (not state.settings.model)
    if gain < 1.005:
        return Cause(f"nothing that passed the checks is faster than the original ({started.timing})", advice)
    margin = "the cost model's margin" if started.timing == "estimated" else "the noise margin"
    if started.timing == "estimated":
        advice = f"measure it on a GPU with `teco confirm {started.run_id}`; or {advice}"
    best = f"{gain:.2f}x on {case} ({started.timing})"
    return Cause(f"the best gain, {best}, is inside {margin} of {started.margin:.2f}x", advice)


def _best(state: RunState, nodes: Sequence[Node]) -> tuple[float, str]:
    labels = [item.case.label for item in state.started.workload.cases]
    return max(zip((gain or 0.0 for gain in state.speedups(nodes)), labels, strict=True))


def _see_report(state: RunState) -> str:
    return f"read the faults in `teco report {state.started.run_id}`"


def _name(node: Node) -> str:
    return f'"{one_line(node.step.strategy.name, 40)}"'


def _listed(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return separator.join([*items[:_MOST_LISTED], *more])
