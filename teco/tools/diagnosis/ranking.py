"""Turns the symptoms of every kernel of every case into a few ranked findings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from teco.hardware.gpus import Gpu
from teco.records.profile import CaseProfile, Finding
from teco.records.text import counted
from teco.tools.diagnosis import rules
from teco.tools.diagnosis.facts import SHORTEST_KERNEL_MS, CallFacts
from teco.tools.diagnosis.from_code import call_facts
from teco.tools.diagnosis.from_ncu import report_facts, with_counters
from teco.tools.diagnosis.rules import AT_ROOFLINE, WORTH_SAYING, Symptom
from teco.tools.ncu.counters import CaseCounters

MOST_FINDINGS = 5


def diagnose(
    gpu: Gpu, profiles: Sequence[CaseProfile], counters: Sequence[CaseCounters | None] = ()
) -> tuple[Finding, ...]:
    """The worst first. `counters` go with `profiles`, one by one."""
    cases = []
    for profile, seen in zip_longest(profiles, counters[: len(profiles)]):
        if profile.fault is None:
            call = with_counters(call_facts(gpu, profile), seen) if seen else call_facts(gpu, profile)
            cases.append(_of_case(call, headroom=1 - call.roofline.share if call.roofline else 1.0))
    return _ranked(cases)


def diagnose_counters(counters: CaseCounters) -> tuple[Finding, ...]:
    """For a report alone. It does not say what work was necessary, so no roofline limits a finding."""
    return _ranked([_of_case(report_facts(counters), headroom=1.0)])


def _of_case(call: CallFacts, headroom: float) -> list[Symptom]:
    """One symptom of each name, with the evidence of its worst instance and the severity of them all."""
    symptoms, total = list(rules.of_call(call)), sum(call.durations)
    for kernel in call.kernels:
        # A kernel that does little more than start has nothing to gain.
        weight = (kernel.ms - SHORTEST_KERNEL_MS) / total if kernel.ms > 2 * SHORTEST_KERNEL_MS else 0.0
        for symptom in rules.of_kernel(kernel):
            line = symptom.line or kernel.line
            place = f"{kernel.name} (line {line})" if line else kernel.name
            evidence = f"{place} {symptom.evidence}"
            symptoms.append(replace(symptom, severity=symptom.severity * weight, evidence=evidence))
    merged = []
    for name, alike in _by_name(symptoms).items():
        severity = WORTH_SAYING if name == AT_ROOFLINE else min(headroom, sum(each.severity for each in alike))
        if severity >= WORTH_SAYING:
            evidence = f"On {call.case}, {alike[0].evidence}" if call.case else alike[0].evidence
            merged.append(replace(alike[0], severity=severity, evidence=evidence))
    return merged


def _ranked(cases: Sequence[Sequence[Symptom]]) -> tuple[Finding, ...]:
    findings = []
    for name, alike in _by_name(symptom for case in cases for symptom in case).items():
        # Halfway between the worst case and the average one, so that a fault of one regime still shows.
        severity = (alike[0].severity + sum(each.severity for each in alike) / len(cases)) / 2
        others = f" Also on {counted(len(alike) - 1, 'other case')}." * (len(alike) > 1)
        findings.append(Finding(name, f"{alike[0].evidence}.{others}", alike[0].families, round(severity, 2)))
    faults = sorted((each for each in findings if each.name != AT_ROOFLINE), key=lambda each: -each.severity)
    done = [each for each in findings if each.name == AT_ROOFLINE]
    return (*faults[: MOST_FINDINGS - len(done)], *done)


def _by_name(symptoms: Iterable[Symptom]) -> dict[str, list[Symptom]]:
    """The worst first."""
    groups = defaultdict(list)
    for symptom in sorted(symptoms, key=lambda each: -each.severity):
        groups[symptom.name].append(symptom)
    return groups
