import contextlib
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from teco.agents.experimenter.agent import needs_model
from teco.evaluation.opening import EvaluatorSetup
from teco.knowledge.claims import Hypothesis
from teco.knowledge.names import normal_gpu, normal_tag, release
from teco.knowledge.schema import RunRecord
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import InputError
from teco.records.profile import Finding
from teco.records.run.journal import read_journal
from teco.records.run.state import RunState
from teco.records.text import one_line

_RECENT_RUNS = 300


@dataclass(frozen=True)
class OpenHypotheses:
    """The hypotheses that an experiment could still teach something about."""

    hypotheses: dict[str, Hypothesis]
    runs: Sequence[RunRecord]  # the latest first
    named: bool  # the user chose, so an earlier verdict is no reason to skip it

    @classmethod
    def of(cls, store: KnowledgeStore, name: str | None) -> "OpenHypotheses":
        every = {path: each for path, each in store.hypotheses().items() if not each.merged_into}
        if name is None:
            hypotheses = {path: each for path, each in every.items() if not is_measured(each)}
            if not hypotheses:
                raise InputError(f"{store.path} has no open hypothesis; `teco learn` makes some")
        elif not (hypotheses := {path: each for path, each in every.items() if Path(path).stem == Path(name).stem}):
            near = "".join(f"; did you mean {m}?" for m in difflib.get_close_matches(name[:200], every, 1, 0.4))
            raise InputError(f"there is no hypothesis '{one_line(name, 80)}' in {store.path}{near}")
        return cls(hypotheses, store.runs(_RECENT_RUNS), named=name is not None)

    def ranked(self, findings: Sequence[Finding]) -> list[str]:
        """The most useful first."""
        return sorted(self.hypotheses, key=lambda path: (-self._usefulness(path, findings), path))

    def objection(self, path: str, kernel: RunRecord) -> str | None:
        """Why the hypothesis cannot be tested on this run's kernel, GPU and timing. None if it can."""
        hypothesis, conditions = self.hypotheses[path], self.hypotheses[path].conditions
        if conditions.gpus and normal_gpu(kernel.gpu) not in map(normal_gpu, conditions.gpus):
            return "it is about other GPUs"
        if conditions.triton and release(kernel.triton_version) not in map(release, conditions.triton):
            return "it is about another Triton"
        if unmet := _unmet_tags(hypothesis, kernel):
            return f"it needs a kernel tagged {', '.join(unmet)}"
        if self.named:
            return None
        if hypothesis.verdict in ("supported", "refuted") and kernel.timing == "estimated":
            return "it has an estimated verdict, which only a real GPU can improve on"
        place = kernel.fingerprint, kernel.gpu, kernel.timing
        if any((run.fingerprint, run.gpu, run.timing) == place for run in self._experiments(path)):
            return "it has been tried on this kernel"
        return None

    def earlier_kernels(self, like: EvaluatorSetup, *, has_model: bool) -> Iterator[EvaluatorSetup]:
        """The files of earlier runs that still exist. Those that suit most of the untried hypotheses come first."""

        def expected_use(run: RunRecord) -> float:
            paths = [path for path, each in self.hypotheses.items() if has_model or not needs_model(each)]
            suited = [path for path in paths if not _unmet_tags(self.hypotheses[path], run)]
            untried = [p for p in suited if all(each.fingerprint != run.fingerprint for each in self._experiments(p))]
            return sum(self._usefulness(path, ()) for path in untried)

        # An experiment has no journal, so the latest optimisation is the one that knows the file's spec.
        ordered = sorted(self.runs, key=lambda run: (run.kind == "optimize", run.time))
        latest = {(run.file, run.target): run for run in ordered if like.target in (None, run.target)}
        for run in sorted(latest.values(), key=lambda run: (expected_use(run), run.time), reverse=True):
            if Path(run.file).is_file():
                yield replace(like, file=Path(run.file), spec=_spec_of(run), target=run.target)

    def _usefulness(self, path: str, findings: Sequence[Finding]) -> float:
        """The uncertainty that a verdict would remove, weighted up if the diagnosis suggests its strategy family."""
        hypothesis = self.hypotheses[path]
        uncertainty = 0.1 + 4 * hypothesis.confidence * (1 - hypothesis.confidence)
        need = max((each.severity for each in findings if hypothesis.family in each.families), default=0.0)
        cost = 2 if needs_model(hypothesis) else 1
        repetition = 1 if hypothesis.verdict == "open" else 2 + len(self._experiments(path))
        return uncertainty * (1 + need) / cost / repetition

    def _experiments(self, path: str) -> list[RunRecord]:
        runs = (run for run in self.runs if run.kind == "experiment")
        return [run for run in runs if any(path in attempt.strategy.advice for attempt in run.attempts)]


def is_measured(hypothesis: Hypothesis) -> bool:
    """Whether it is settled by more than estimates: by a measurement, or by a person."""
    timings = {each.timing for each in hypothesis.evidence}
    return hypothesis.verdict in ("supported", "refuted") and timings != {"estimated"}


def _unmet_tags(hypothesis: Hypothesis, run: RunRecord) -> list[str]:
    return sorted(set(map(normal_tag, hypothesis.conditions.tags)) - set(map(normal_tag, run.characteristics.tags)))


def _spec_of(run: RunRecord) -> Path | None:
    with contextlib.suppress(InputError):  # the journal may have been deleted
        if run.journal and (spec := RunState(read_journal(Path(run.journal))).settings.spec):
            return Path(spec)
    return None
