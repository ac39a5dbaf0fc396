"""The Python API: the commands as functions. Each keyword is the flag of the same name."""

import contextlib
import dataclasses
import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from teco.commands import check_and_profile
from teco.commands.check_and_profile import setup_from_flags
from teco.commands.query import query_like
from teco.commands.settings import settings_from_flags
from teco.evaluation.runner.cluster import open_pool
from teco.knowledge.location import locate_store
from teco.knowledge.retrieval.query import Answer
from teco.knowledge.store import KnowledgeStore
from teco.orchestration import optimize as runs
from teco.orchestration.context import SilentObserver
from teco.orchestration.entry_points import with_every_entry
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.results import CheckResult, OptimizeResult, ProfileResult
from teco.records.results import strict_json as to_json
from teco.records.run.journal import RunSettings

__all__ = [
    "Answer",
    "CheckResult",
    "InputError",
    "OptimizeResult",
    "ProfileResult",
    "TecoError",
    "UncheckableError",
    "check",
    "optimize",
    "profile",
    "query",
    "to_json",
]

AnyPath = str | os.PathLike[str]
Command = str | Sequence[AnyPath]  # what follows `--`; text is split as a shell would
Status = Callable[[str], None]


def _ignore(text: str) -> None:
    pass


@dataclasses.dataclass
class _StatusOnly(SilentObserver):
    on_status: Status

    def status(self, text: str) -> None:
        self.on_status(text)


def optimize(
    file: AnyPath,
    *,
    spec: AnyPath | None = None,
    command: Command = (),
    target: str | Sequence[str] = (),
    gpu: str | None = None,
    python: AnyPath | None = None,
    allow_lower_precision: bool = False,
    model: str | None = None,
    base_url: str | None = None,
    price: str | None = None,
    timeout: float = RunSettings.timeout,
    reply_tokens: int = RunSettings.reply_tokens,
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | str | None = None,
    iterations: int = RunSettings.iterations,
    beam: int = RunSettings.beam,
    trials: int | None = None,
    revisions: int = RunSettings.revisions,
    max_cost: float | None = None,
    max_tokens: int | None = None,
    max_minutes: float | None = None,
    seed: int = RunSettings.seed,
    recall: bool = RunSettings.recall,
    cuda_graph: bool = False,
    apply: bool = False,
    out: AnyPath | None = None,
    knowledge: AnyPath | None = None,
    cluster: str | None = None,
    on_status: Status = _ignore,
) -> OptimizeResult:
    """Searches for a faster kernel, and writes a drop-in module with its patch and its test."""
    _require_at_least(1, beam=beam, timeout=timeout, reply_tokens=reply_tokens)
    _require_at_least(0, iterations=iterations, trials=trials, revisions=revisions, seed=seed)
    _require_at_least(0, max_cost=max_cost, max_tokens=max_tokens, max_minutes=max_minutes)
    command, python = _words(command, spec), os.fspath(python) if python else None
    extra_body = _as_json(extra_body)
    settings = settings_from_flags(locals())
    with open_pool(settings.python, cluster) if cluster else contextlib.nullcontext() as pool:
        around = with_every_entry(runs.Services(_store(knowledge), _StatusOnly(on_status), pool, applies=apply))
        return runs.optimize(Path(file), settings, around, out=_path(out))


def check(
    file: AnyPath,
    candidate: AnyPath | None = None,
    *,
    spec: AnyPath | None = None,
    command: Command = (),
    target: str | None = None,
    gpu: str | None = None,
    python: AnyPath | None = None,
    allow_lower_precision: bool = False,
    on_status: Status = _ignore,
) -> CheckResult:
    """Checks the file, or whether the candidate can replace it. A failed check is a result, not an error."""
    setup = setup_from_flags(file, spec, _words(command, spec), target, gpu, python, allow_lower_precision)
    return check_and_profile.check(setup, _path(candidate), on_status)


def profile(
    file: AnyPath,
    *,
    spec: AnyPath | None = None,
    command: Command = (),
    target: str | None = None,
    gpu: str | None = None,
    python: AnyPath | None = None,
    keep_reports: AnyPath | None = None,
    on_status: Status = _ignore,
) -> ProfileResult:
    """Times each case, and says why the kernel is slow."""
    setup = setup_from_flags(file, spec, _words(command, spec), target, gpu, python)
    return check_and_profile.profile(setup, _path(keep_reports), on_status)


def query(
    gpu: str,
    tags: str | Sequence[str] = (),
    *,
    triton: str | None = None,
    all_gpus: bool = False,
    limit: int = 10,
    knowledge: AnyPath | None = None,
    like: AnyPath | None = None,
    spec: AnyPath | None = None,
    target: str | None = None,
    python: AnyPath | None = None,
) -> Answer:
    """Ranks the worked examples, patterns and lessons that apply to a GPU, or to the kernel file `like`."""
    _require_at_least(1, limit=limit)
    wanted = tags.split(",") if isinstance(tags, str) else tags
    if like:
        setup = setup_from_flags(like, spec, (), target, gpu, python)
        return query_like(_store(knowledge), setup, wanted, triton, all_gpus, limit)
    return _store(knowledge).query(gpu, wanted, triton_version=triton, all_gpus=all_gpus, limit=limit)


def _words(command: Command, spec: AnyPath | None) -> tuple[str, ...]:
    if command and spec:
        raise InputError("give the workload either as `spec` or as `command`")
    try:
        return tuple(shlex.split(command) if isinstance(command, str) else map(str, command))
    except ValueError as error:
        raise InputError(f"`command` cannot be split into words: {error}") from None


def _as_json(fields: Mapping[str, Any] | str | None) -> str | None:
    try:
        return fields if fields is None or isinstance(fields, str) else json.dumps(dict(fields))
    except (TypeError, ValueError):
        raise InputError("`extra_body` must be a dict that can be written as JSON") from None


def _store(knowledge: AnyPath | None) -> KnowledgeStore:
    return KnowledgeStore(locate_store(_path(knowledge)))


def _path(path: AnyPath | None) -> Path | None:
    return Path(path) if path else None


def _require_at_least(least: int, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not number >= least:
            raise InputError(f"{name} must be at least {least}, not {number}")
