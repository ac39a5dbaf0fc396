"""`teco reflect`, `teco learn` and `teco experiment`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teco.cli.options import (
    BaseUrlOption,
    GpuOption,
    JsonOption,
    KnowledgeOption,
    ModelOption,
    PriceOption,
    PythonOption,
    ReplyTokensOption,
    SpecOption,
    TargetOption,
    TimeoutOption,
)
from teco.cli.output import console, print_json

if TYPE_CHECKING:
    from teco.commands.learning.reflect_and_learn import LearningServices


def reflect(
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    price: PriceOption = None,
    timeout: TimeoutOption = None,
    reply_tokens: ReplyTokensOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw lessons from the store's runs.

    It also merges duplicates, and marks the lessons that runs contradict.

    Example: teco reflect --model gpt-5
    """
    from teco.commands.learning import reflect_and_learn
    from teco.report.learning import show_reflection

    with _learning(knowledge, model, base_url, price, timeout, reply_tokens) as around:
        result = reflect_and_learn.reflect(around)
    print_json(result) if as_json else show_reflection(console(), result)


def learn(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Markdown, reST, HTML or Python files, or folders. Default: the installed Triton's API."),
    ] = None,
    python: PythonOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    price: PriceOption = None,
    timeout: TimeoutOption = None,
    reply_tokens: ReplyTokensOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Study documentation and kernels into hypotheses.

    It also names the API that they use and the installed Triton lacks.

    Example: teco learn triton/python/tutorials
    """
    from teco.commands.learning import reflect_and_learn
    from teco.report.learning import show_study

    with _learning(knowledge, model, base_url, price, timeout, reply_tokens) as around:
        result = reflect_and_learn.learn(around, paths or (), python)
    print_json(result) if as_json else show_study(console(), result)


def experiment(
    file: Annotated[Path | None, typer.Argument(help="The kernel to test on. Default: one of an earlier run.")] = None,
    hypothesis: Annotated[
        str | None, typer.Option(metavar="PATH", help="Test this one of the store's. Default: the most useful.")
    ] = None,
    spec: SpecOption = None,
    gpu: GpuOption = None,
    python: PythonOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    price: PriceOption = None,
    timeout: TimeoutOption = None,
    reply_tokens: ReplyTokensOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
    target: TargetOption = None,
) -> None:
    """Test a hypothesis by changing one factor of a kernel.

    The verdict goes into the store.

    Example: teco experiment examples/softmax.py
    """
    from teco.commands.learning import experiment
    from teco.report.learning import show_experiment

    with _learning(knowledge, model, base_url, price, timeout, reply_tokens) as around:
        result = experiment.experiment(
            around, file, spec=spec, gpu=gpu, python=python, hypothesis=hypothesis, target=target
        )
    print_json(result) if as_json else show_experiment(console(), result)


@contextlib.contextmanager
def _learning(
    knowledge: Path | None,
    model: str | None,
    base_url: str | None,
    price: str | None,
    timeout: float | None,
    reply_tokens: int | None,
) -> Iterator["LearningServices"]:
    from teco.commands.learning.reflect_and_learn import LearningServices
    from teco.knowledge.location import locate_store
    from teco.knowledge.store import KnowledgeStore
    from teco.orchestration.model_connection import model_settings
    from teco.records.run.journal import RunSettings
    from teco.report.progress import Progress

    store, own = KnowledgeStore(locate_store(knowledge)), RunSettings(model=model, base_url=base_url, price=price)
    chosen = model_settings(
        dataclasses.replace(own, timeout=timeout or own.timeout, reply_tokens=reply_tokens or own.reply_tokens)
    )
    with Progress(console(stderr=True)) as progress:
        yield LearningServices(store, chosen, progress.status)
