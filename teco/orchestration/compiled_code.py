"""The IR of the original and the winners, copied from Triton's cache into a run's folder. Nothing is compiled."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from teco.evaluation.evaluator import profile_key
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.output_folder import Files, OutputFolder, kept_note
from teco.records.errors import TecoError
from teco.records.kernel import bare_ptx, binary_of
from teco.records.profile import CaseProfile, Launch
from teco.records.run.journal import Chosen
from teco.records.run.state import RunState

MOST_KERNELS = 12  # of the original, and of each winner
MOST_CHARACTERS = 200_000  # of one file
_LARGEST_CACHED = 20_000_000
_STAGES = ("ttgir", "ptx")
_LOCATIONS = re.compile(r"^#loc.*\n| loc\((?:#loc\d*|unknown)\)| loc\(.*?#loc\d*\)\)", re.MULTILINE)


def keep_ir(state: RunState, folder: Path) -> None:
    """Of the original, and of the winners once there are any. A cache out of reach or a full disk costs only the IR."""
    chosen = state.finished.chosen if state.finished else ()
    for profiles in (state.started.baseline, *(winner_profiles(state, each) for each in chosen)):
        for launch in distinct_launches(profiles)[:MOST_KERNELS]:
            with contextlib.suppress(OSError, ValueError):
                if (note := _copy(launch, OutputFolder(folder))) and isinstance(state, OptimizationContext):
                    state.note(note)


def kept_ir(launch: Launch, folder: Path) -> dict[str, str]:
    """By stage. Empty if it was not kept."""
    tag = OutputFolder(folder).free_tag(lambda tag: {_kept_name(launch, stage, tag): None for stage in _STAGES})
    for each in (tag, ""):  # earlier versions kept no list of their files
        with contextlib.suppress(OSError, ValueError):
            return {stage: _read(folder / _kept_name(launch, stage, each)) for stage in _STAGES}
    return {}


def winner_profiles(state: RunState, chosen: Chosen) -> list[CaseProfile]:
    """On the cases that it serves."""
    cases = [state.started.workload.cases[index].case for index in chosen.cases]
    keys = [profile_key(chosen.leader.source, case) for case in cases]
    return [state.profiles[key] for key in keys if key in state.profiles]


def distinct_launches(profiles: Iterable[CaseProfile]) -> list[Launch]:
    return list({launch.binary: launch for profile in profiles for launch in profile.launches}.values())


def _copy(launch: Launch, output: OutputFolder) -> str | None:
    """Returns what the user should know, if anything."""
    texts = cached_ir(launch)

    def files(tag: str) -> Files:
        return {_kept_name(launch, stage, tag): _shortened(text).encode() for stage, text in texts.items()}

    tag = output.free_tag(files)
    try:
        output.write(files(tag))
    except TecoError as error:
        return f"some IR was not kept: {error}"
    return f"{kept_note(output.taken(files('')))}. That IR is in ir{tag}" if tag else None


def cached_ir(launch: Launch) -> dict[str, str]:
    for file in Path(launch.cache).glob("*.ptx") if launch.cache else ():
        # The folder may be another machine's, so the hash must show that this is the code that was timed.
        if binary_of(ptx := _read(file)) == launch.binary:
            return {"ttgir": _LOCATIONS.sub("", _read(file.with_suffix(".ttgir"))), "ptx": bare_ptx(ptx)}
    return {}


def _shortened(text: str) -> str:
    left_out = len(text) - MOST_CHARACTERS
    return text[:MOST_CHARACTERS] + f"\n// {left_out:,} more characters were not kept\n" * (left_out > 0)


def _kept_name(launch: Launch, stage: str, tag: str) -> str:
    return f"ir{tag}/" + re.sub(r"[^\w-]", "_", f"{launch.kernel.function[:80]}-{launch.binary}") + f".{stage}"


def _read(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _LARGEST_CACHED:
        raise ValueError(f"{path} is no file of IR")
    return path.read_text(encoding="utf-8")
