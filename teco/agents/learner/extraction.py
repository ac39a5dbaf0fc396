"""Extracts hypotheses from documents without a model: known techniques, launch options, and sentences about speed."""

import ast
import functools
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from teco.agents.reflector.fault_lessons import STATISTICS
from teco.hardware.gpus import GPUS
from teco.knowledge.claims import Conditions, Hypothesis
from teco.knowledge.names import normal_tag
from teco.knowledge.vocabulary import OPERATION_WORDS
from teco.records import codec
from teco.records.text import one_line
from teco.tools.docs.documents import Passage, parsed

_DEFAULTS = {"num_warps": 4, "num_stages": 3}  # Triton's, on NVIDIA GPUs
_MOST_QUOTES = 8
_GAIN = re.compile(
    r"\b(faster|slower|speeds? up|speedups?|outperforms?|"
    r"(improv|boost|increas|hurt|degrad|better|higher|best|maximi[sz])\w* (\w+ ){0,2}"
    r"(performance|throughput|occupancy)|"
    r"(reduc|hid|lower|sav|minimi[sz])\w* (\w+ ){0,2}(latency|overhead|traffic|bandwidth))\b",
    re.IGNORECASE,
)
_ABOUT_KERNELS = re.compile(
    r"\btl\.\w|num_warps|num_stages|\b(block.?size|til(e|es|ing)|warps?|coalesc\w+|registers?|shared memory|SRAM|L2|"
    r"atomics?|tensor.?cores?|mask(s|ing)|unroll\w*|vectori[sz]\w+|fus(ing|ion)|pipelin(ed|ing))\b",
    re.IGNORECASE,
)
_KNOB = r"(num_warps|num_stages|BLOCK\w*)"
_KNOB_BEATS = re.compile(rf"{_KNOB} ?= ?(\d{{1,5}}) [^.,;]{{0,60}}?\b(faster|slower) than (?:\1 ?= ?)?(\d{{1,5}})\b")
_KNOB_MOVED = re.compile(rf"{_KNOB} from (\d{{1,5}}) to (\d{{1,5}})\b")
_NEGATION = re.compile(r"\b(not|no|never|slower|hurts?|degrades?|avoid)\b|n't", re.IGNORECASE)


@dataclass(frozen=True)
class _Technique:
    sign: str
    family: str
    factor: str
    text: str
    tags: tuple[str, ...] = ()
    control: int | None = None
    treatment: int | None = None
    capability: int = 0  # the lowest major compute capability that has the hardware for it


def hypotheses_in(passages: Sequence[Passage]) -> list[Hypothesis]:
    """Those that an experiment can test most directly come first."""
    claims = [(passage, sentence) for passage in passages for sentence in speed_claims(passage)]
    stated = [found for passage, sentence in claims if (found := _knob_claim(sentence, passage.source))]
    plain = [
        Hypothesis(
            text=sentence, source=passage.source, conditions=_conditions_in(sentence), confidence=0.3, author=STATISTICS
        )
        for passage, sentence in claims
        if all(sentence != each.text for each in stated)
    ]
    return [*stated, *_techniques_in(passages), *_common_launch_options(passages), *plain[:_MOST_QUOTES]]


def speed_claims(passage: Passage) -> Iterator[str]:
    """Whole sentences that speak of both speed and the inside of a kernel."""
    if passage.kind == "code" or not _GAIN.search(passage.text):
        return
    prose = re.sub(r"(?s)```.*?(```|\Z)", "\n\n", passage.text)
    prose = re.sub(r":\w+:(?=`)|`|\*\*|(?<=\])\([^)\s]*\)", "", prose)
    prose = re.sub(r"(?m)^\s*(#+ .*|[=~^-]{3,}|\|.*)$", "\n", prose)  # headings and tables
    for paragraph in re.split(r"\n\s*\n|\n\s*(?:[-*]|\d+\.|:param) ", prose):
        for sentence in re.split(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.) (?=[A-Z]|num_|tl\.)", one_line(paragraph, 4000)):
            whole = 30 <= len(sentence) <= 320 and sentence.endswith(".")
            if whole and _GAIN.search(sentence) and _ABOUT_KERNELS.search(sentence):
                yield sentence


def shows_technique(passage: Passage) -> bool:
    return any(re.search(each.sign, passage.text, re.IGNORECASE) for each in _techniques())


def _techniques_in(passages: Sequence[Passage]) -> Iterator[Hypothesis]:
    for technique in _techniques():
        sign = re.compile(technique.sign, re.IGNORECASE)
        if found := [each for each in passages if sign.search(each.text)]:
            gpus = [name for name, gpu in GPUS.items() if gpu.capability[0] >= technique.capability > 0]
            yield Hypothesis(
                text=technique.text,
                source=min(found, key=lambda each: each.kind == "api" and not sign.search(each.source + "(")).source,
                family=technique.family,
                conditions=Conditions(technique.tags, tuple(gpus)),
                factor=technique.factor,
                control=technique.control,
                treatment=technique.treatment,
                confidence=_confidence(len({_file(each) for each in found})),
                author=STATISTICS,
            )


def _knob_claim(sentence: str, source: str) -> Hypothesis | None:
    """From "num_warps=8 is faster than 4", or "raising num_stages from 2 to 4 improves performance"."""
    if (beats := _KNOB_BEATS.search(sentence)) and not _NEGATION.search(sentence.replace("slower than", "")):
        knob, values = beats[1], (beats[4], beats[2]) if beats[3] == "faster" else (beats[2], beats[4])
    elif (moved := _KNOB_MOVED.search(sentence)) and not _NEGATION.search(sentence):
        knob, values = moved[1], (moved[2], moved[3])
    else:
        return None
    control, treatment = map(int, values)
    return _knob_hypothesis(sentence, source, _conditions_in(sentence), knob, control, treatment, confidence=0.5)


def _common_launch_options(passages: Sequence[Passage]) -> Iterator[Hypothesis]:
    """Hypotheses from launch options that most kernels of one kind set to the same value, other than the default."""
    choices: dict[tuple[str, str], dict[tuple[str, int], str]] = defaultdict(dict)  # the source, by file and value
    with_dots = {_file(passage) for passage in passages if "tl.dot" in passage.text}
    for passage in passages:
        tags = _conditions_in(_file(passage).rpartition("/")[2]).tags
        for knob, value in _launch_options(passage) if tags else ():
            if knob != "num_stages" or _file(passage) in with_dots:  # stages do nothing elsewhere
                choices[tags[0], knob].setdefault((_file(passage), value), passage.source)
    for (tag, knob), chosen in sorted(choices.items()):
        ((value, files),) = Counter(value for _, value in chosen).most_common(1)
        if value != (default := _DEFAULTS[knob]) and 2 * files > len(chosen):
            text = f"In {tag.replace('_', ' ')} kernels, {knob}={value} is faster than Triton's default of {default}."
            source = next(source for (_, each), source in chosen.items() if each == value)
            yield _knob_hypothesis(text, source, Conditions((tag,)), knob, default, value, _confidence(files))


def _launch_options(passage: Passage) -> Iterator[tuple[str, int]]:
    """Literals in `kernel[grid](...)`. Those in an autotuner's list are only candidates, and do not count."""
    tree = parsed(passage.text) if passage.kind == "code" and "num_" in passage.text else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
            for keyword in node.keywords:
                value = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
                if keyword.arg in _DEFAULTS and type(value) is int:
                    yield keyword.arg, value


def _knob_hypothesis(
    text: str, source: str, conditions: Conditions, knob: str, control: int, treatment: int, confidence: float
) -> Hypothesis:
    return Hypothesis(
        text=text,
        source=source,
        family="warps_and_stages" if knob in _DEFAULTS else "tile_sizes",
        conditions=conditions,
        factor=knob,
        control=control,
        treatment=treatment,
        confidence=confidence,
        author=STATISTICS,
    )


def _conditions_in(text: str) -> Conditions:
    """The first kind of operation that the text names. In prose, "reduces" and "sort" seldom mean one."""
    words = re.sub(r"reduc(?!tion)|sort_of", "", normal_tag(text))
    return Conditions(tuple(kind for kind, pattern in OPERATION_WORDS.items() if pattern.search(words))[:1])


def _confidence(files: int) -> float:
    """0.4 from one file, and towards 0.7 from many."""
    return round(0.7 - 0.6 / (files + 1), 2)


def _file(passage: Passage) -> str:
    return "" if passage.kind == "api" else passage.source.rpartition(", line ")[0]


@functools.cache
def _techniques() -> tuple[_Technique, ...]:
    text = resources.files(__package__).joinpath("techniques.toml").read_text(encoding="utf-8")
    return tuple(codec.decode(_Technique, each) for each in tomllib.loads(text)["techniques"])
