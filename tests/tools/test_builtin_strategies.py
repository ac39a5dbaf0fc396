from dataclasses import replace

from teco.records.profile import Finding
from teco.records.run.strategy import FAMILIES
from teco.tools.builtin_strategies import builtin_moves
from tests.tools.fake_judge import FakeJudge
from tests.tools.sources import AUTOTUNED_MATMUL, MATMUL, SCALE


def moves_of(source, findings=(), **workload):
    judge = FakeJudge(source, [(1024,)])
    return builtin_moves(source, replace(judge.workload, **workload), judge.profile([source])[0], findings)


def test_tuning_moves_keep_the_source_and_rewrites_change_it():
    moves = moves_of(MATMUL)
    assert [move.strategy.family for move in moves] == ["tile_sizes", "program_order", "mask_elision"]
    assert [move.source == MATMUL for move in moves] == [True, False, False]
    assert moves[0].families == {"tile_sizes", "warps_and_stages"}
    assert all(move.strategy.origin == "built_in" and move.strategy.family in FAMILIES for move in moves)


def test_what_mends_the_worst_finding_goes_first():
    findings = [Finding("needless_traffic", "", ("program_order",), 0.8), Finding("narrow", "", ("mask_elision",), 0.4)]
    families = [move.strategy.family for move in moves_of(MATMUL, findings)]
    assert families == ["program_order", "tile_sizes", "mask_elision"]


def test_rewrites_combine_and_none_applies_twice():
    source, made = AUTOTUNED_MATMUL, []
    while rewritten := [move for move in moves_of(source) if move.source != source]:
        made.append(rewritten[0].strategy.family)
        source = rewritten[0].source
    assert made == ["program_order", "fixed_config"]


def test_only_the_names_that_the_workload_allows_are_changed():
    source = SCALE.replace("def run", "def launch") + "def run(x, n):\n    launch(x, n)\n"
    families = {name: [move.strategy.family for move in moves_of(source, edit=(name,))] for name in ("scale", "launch")}
    assert families == {"scale": ["mask_elision"], "launch": ["tile_sizes"]}


def test_generated_code_that_nests_deeply_or_doubles_still_gets_moves():
    doubling = "    n = n + n\n" * 60
    chain = f"    tl.store(x, {' + '.join(['n'] * 700)} < n)\n"
    for lines in (doubling, chain):
        source = SCALE.replace("    offsets =", lines + "    offsets =")
        assert moves_of(source)[0].strategy.family == "tile_sizes"
