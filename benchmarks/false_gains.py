"""How often the confirmation claims a gain, on simulated timings with noise and drift."""

import argparse

import numpy as np

from teco.evaluation.timing.statistics import BLOCKS, SMALLEST_GAIN, assess_gain, run_off
from teco.records.jobs.protocol import PairedTimes

NOISE = 0.03  # of a block's median, which is harsher than of one call
DRIFT = 0.05  # over one confirmation
CANDIDATES, CASES = 200, 6


def noisy_times(random: np.random.Generator, speedup: float) -> PairedTimes:
    """Original, candidate and control take shuffled turns, as in the worker, on a clock that wanders."""
    turns = 3 * BLOCKS
    drift = random.normal(0, DRIFT) * np.linspace(0, 1, turns) + random.normal(0, DRIFT / turns**0.5, turns).cumsum()
    slowness = np.exp(drift + random.normal(0, NOISE, turns)).reshape(BLOCKS, 3)
    original, candidate, control = random.permuted(slowness, axis=1).T
    return PairedTimes("measured", tuple(original), tuple(candidate / speedup), tuple(control))


def run_claims(random: np.random.Generator, best: float, cases: int) -> tuple[bool, bool]:
    """Whether screening alone, and the whole protocol, claim a gain on any case."""
    truth = np.array([best, *[1.0] * (CANDIDATES - 1)])

    def time(name: str, among: list[int]) -> list[float]:
        return list(np.exp(random.normal(0, NOISE, len(among))) / truth[int(name)])

    original = np.exp(random.normal(0, NOISE, cases))
    screened = {str(number): time(str(number), list(range(cases))) for number in range(CANDIDATES)}
    final = np.array(list(run_off(screened, time).values()))
    winners = [
        final[:, case].argmin() for case in range(cases) if original[case] / final[:, case].min() > SMALLEST_GAIN
    ]
    by_screening = (original / np.min(list(screened.values()), axis=0) > SMALLEST_GAIN).any()
    return bool(by_screening), any(assess_gain(noisy_times(random, truth[winner])).claimed for winner in winners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs, random = parser.parse_args().runs, np.random.default_rng(0)
    screened, confirmed = np.mean([run_claims(random, 1.0, CASES) for _ in range(runs)], axis=0)
    print(f"{CANDIDATES} identical candidates: claimed in {confirmed:.2%}, and by screening alone in {screened:.1%}")
    alone = np.mean([assess_gain(noisy_times(random, 1.1)).claimed for _ in range(runs)])
    print(f"a true 10% gain that reaches confirmation: claimed in {alone:.1%}")
    hidden = np.mean([run_claims(random, 1.1, 1)[1] for _ in range(runs)])
    print(f"a true 10% gain among {CANDIDATES - 1} identical candidates, 1 case: claimed in {hidden:.1%}")


if __name__ == "__main__":
    main()
