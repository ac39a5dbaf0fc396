"""Whether the starter store's examples that TECO recalls for TritonBench-G's kernels apply to them.

    uv run python -m benchmarks.recall_fit TritonBench/data/TritonBench_G_v1 out [--half even] [--teco OTHER_CHECKOUT]

With `--model NAME [--base-url URL]` that model chooses among the examples, as it does in a run.
labels.json says, for each kernel, which of the labelled examples apply. A model wrote it from `--sheets`, which prints
the kernels and the examples. A checkout that has no examples recalls patterns from the same runs instead. Each of those
counts as applying if any example of its family does.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.halves import is_held_out
from benchmarks.recall_fit.ask import Diagnosed
from benchmarks.served_calls.optimizing import ROOT
from teco.agents.optimizer.strategist import Brief
from teco.agents.prompting import build_prompt, excerpt
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.statistics import margin_for
from teco.hardware.gpus import DEFAULT_GPU
from teco.knowledge.examples import sheets_of
from teco.knowledge.starter import STARTER_STORE, starter_runs
from teco.knowledge.store import KnowledgeStore
from teco.llm.client import connect
from teco.llm.settings import ModelSettings
from teco.orchestration.experience import chosen_advice
from teco.records import codec
from teco.records.run.model_calls import Exchange, Usage
from teco.records.run.strategy import TUNING_FAMILIES
from teco.tools.diagnosis import diagnose

_CALLS_AT_ONCE = 8
LABELS = Path(__file__).with_name("labels.json")
# A dead end that no diagnosis called for is never recalled, and neither is tuning.
_SHEETS = [each for run in starter_runs() for each in sheets_of(run) if each.diff and (each.won or each.symptoms)]
# By a name that survives a rebuild of the store, which the number of a step may not.
EXAMPLES = {f"{Path(sheet.path).stem.partition('--')[0]}/{sheet.technique}": sheet for sheet in _SHEETS}
NAMES = {f"starter/{sheet.path}": name for name, sheet in EXAMPLES.items()}


def diagnosed(file: Path, folder: Path) -> Path:
    if not (saved := folder / f"{file.stem}.json").exists():
        with open_evaluator(EvaluatorSetup(file, gpu=DEFAULT_GPU.name)) as seen:
            findings = diagnose(seen.gpu, seen.baseline)
            kernel = Diagnosed(seen.workload, seen.baseline, findings, seen.gpu.name, seen.environment.triton)
        folder.mkdir(parents=True, exist_ok=True)
        saved.write_text(codec.dumps(kernel))
    return saved


def brief_of(path: Path) -> Brief:
    kernel, margin = codec.loads(Diagnosed, path.read_bytes()), margin_for(DEFAULT_GPU, "estimated")
    return Brief(
        kernel.gpu, "", kernel.triton_version, kernel.workload, kernel.baseline, kernel.findings, margin=margin
    )


def chosen_by(settings: ModelSettings, kernels: Sequence[Path]) -> dict[str, list[set[str]]]:
    """In the form of `recalled_by`."""
    exchanges: list[Exchange] = []
    model = connect(settings, recorded={}, on_exchange=exchanges.append, before_call=lambda: None)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(model):
        store = KnowledgeStore(Path(folder))
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
            advice = list(threads.map(lambda path: chosen_advice(model, store, brief_of(path), print), kernels))
    usage = sum((each.usage for each in exchanges), Usage())
    print(f"{len(exchanges)} calls took {usage.input_tokens:,} tokens in and {usage.output_tokens:,} out")
    return {path.stem: [{NAMES[each.path]} for each in items] for path, items in zip(kernels, advice, strict=True)}


def sheets_for_labelling(kernels: Sequence[Path]) -> Iterator[str]:
    yield from (f"EXAMPLE {name}\n{sheet.page()}" for name, sheet in EXAMPLES.items())
    for path in kernels:
        brief = brief_of(path)
        code = excerpt(brief, brief.workload.source).text
        prompt = build_prompt("propose", brief, original=code, count=0, advice=(), taken=(), mistakes=())
        yield f"KERNEL {path.stem}\n{prompt.user.rpartition('Propose')[0]}"


def recalled_by(checkout: Path, kernels: Sequence[Path]) -> dict[str, list[set[str]]]:
    """By kernel and recalled item, the examples that it stands for."""
    with tempfile.TemporaryDirectory() as store:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        if not (checkout / STARTER_STORE.relative_to(ROOT)).exists():
            shutil.copytree(STARTER_STORE / "runs", Path(store, "runs"))
            index = [sys.executable, "-m", "teco", "rebuild-index", "--knowledge", store]
            subprocess.run(index, env=environment, cwd=store, check=True, capture_output=True)
        command = [sys.executable, Path(__file__).with_name("ask.py"), store, *kernels]
        answer = json.loads(subprocess.check_output(command, env=environment))
    return {
        kernel: [
            {NAMES[path]} if path in NAMES else {name for name, each in EXAMPLES.items() if each.family == family}
            for path, family in items
            if family not in TUNING_FAMILIES
        ]
        for kernel, items in answer.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path, help="the folder that keeps each kernel's diagnosis")
    parser.add_argument("--half", choices=("even", "odd"), default="odd", help="recall is developed on the even half")
    parser.add_argument("--teco", type=Path, default=ROOT, help="the checkout that recalls (default: this one)")
    parser.add_argument("--sheets", action="store_true", help="print what there is to label, and score nothing")
    parser.add_argument("--model", help="the model that chooses (default: the rules alone)")
    parser.add_argument("--base-url")
    arguments = parser.parse_args()
    labels = json.loads(LABELS.read_text(encoding="utf-8"))
    applying = {name: set(each) for name, each in labels["applies"].items()}
    names = [name for name in applying if is_held_out(name) == (arguments.half == "odd")]
    kernels = [diagnosed(arguments.suite / f"{name}.py", arguments.out.resolve()) for name in names]
    if arguments.sheets:
        print("\n\n".join(sheets_for_labelling(kernels)))
        return
    if unlabelled := EXAMPLES.keys() - set(labels["examples"]):
        parser.error(f"the starter store has changed: {min(unlabelled)} has no labels")
    if arguments.model:
        recalled = chosen_by(ModelSettings(arguments.model, arguments.base_url), kernels)
    else:
        recalled = recalled_by(arguments.teco.resolve(), kernels)
    hits = {name: [bool(item & applying[name]) for item in items] for name, items in recalled.items()}
    for name, items in recalled.items():
        shown = [f"{'+' if hit else '-'}{min(item, default='')}" for item, hit in zip(items, hits[name], strict=True)]
        print(f"{name:30}{len(applying[name]):3} apply  {'  '.join(shown)}")
    every = [hit for row in hits.values() for hit in row]
    served = [any(hits[name]) for name in names if applying[name]]
    quiet = [not recalled[name] for name in names if not applying[name]]
    print(f"{len(names) * len(EXAMPLES)} pairs, of which {sum(len(applying[name]) for name in names)} apply")
    print(f"{sum(every)} of {len(every)} recalled items apply")
    print(f"{sum(served)} of {len(served)} kernels with a fitting example get one")
    print(f"{sum(quiet)} of {len(quiet)} kernels without one get nothing")


if __name__ == "__main__":
    main()
