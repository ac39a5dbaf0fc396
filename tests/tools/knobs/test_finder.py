import ast
from pathlib import Path

import pytest

from teco.tools.knobs import find_knobs
from tests.tools.fake_judge import FakeJudge, launches_of, settings
from tests.tools.sources import AUTOTUNED_MATMUL, MATMUL, SCALE, SCALE_KERNEL

TRITONBENCH = Path(__file__).parents[3] / "TritonBench/data/TritonBench_G_v1"
needs_tritonbench = pytest.mark.skipif(not TRITONBENCH.is_dir(), reason="the TritonBench submodule is not checked out")

LAUNCH = "    scale[(triton.cdiv(n, BLOCK),)](x, n, BLOCK)\n"
BY_META = "    scale[lambda meta: (triton.cdiv(n, meta['BLOCK']),)](x, n)\n"
RUN = "def run(x, n):\n"


def knobs_of(source, size=100_000):
    return find_knobs(source, FakeJudge(source, [(size,)]).profile([source])[0], "run")


def names(source):
    return [knob.name for knob in knobs_of(source).knobs]


WAYS_TO_SET_A_BLOCK = {
    "variable": f"{RUN}    BLOCK = 4 * 32\n{LAUNCH}",
    "tuple": f"{RUN}    other, BLOCK = 1, 128\n{LAUNCH}",
    "alias": f"{RUN}    size = 128\n    BLOCK = size\n    scale[(triton.cdiv(n, size),)](x, n, BLOCK)\n",
    "literal twice": f"{RUN}    scale[(triton.cdiv(n, 128),)](x, n, BLOCK=128)\n",
    "literal and meta": RUN + BY_META.replace("(x, n)", "(x, n, BLOCK=128)"),
    "module constant": f"{RUN}{LAUNCH}BLOCK = 128\n",
    "cap": f"{RUN}    BLOCK = min(triton.next_power_of_2(n), 128)\n{LAUNCH}",
    "chosen cap": f"{RUN}    BLOCK = min(triton.next_power_of_2(n), 128 if n > 9 else 4)\n{LAUNCH}",
    "named cap": f"{RUN}    MOST = 256 // 2\n    BLOCK = min(MOST, triton.next_power_of_2(n))\n{LAUNCH}",
    "no cap yet": f"{RUN}    BLOCK = triton.next_power_of_2(n)\n{LAUNCH}",
    "condition": f"{RUN}    BLOCK = 64 if n < 9 else 128\n{LAUNCH}",
    "second condition": f"{RUN}    BLOCK = 128\n    BLOCK = 64 if n < 9 else BLOCK\n{LAUNCH}",
    "ladder": f"{RUN}    BLOCK = 64\n    if n > 9:\n        BLOCK = 128\n{LAUNCH}",
    "least size": f"{RUN}    BLOCK = min(triton.next_power_of_2(n), 128)\n    BLOCK = max(BLOCK, 1)\n{LAUNCH}",
    "least size by a condition": f"{RUN}    BLOCK = 128 if n > 9 else triton.next_power_of_2(n)\n{LAUNCH}",
    "caps by a condition": f"{RUN}    BLOCK = min(128, triton.next_power_of_2(n)) if n > 9 else 16\n{LAUNCH}",
    "ladder of caps": f"{RUN}    if n < 9:\n        BLOCK = triton.next_power_of_2(n)\n    else:\n"
    f"        BLOCK, other = min(128, triton.next_power_of_2(n)), 1\n{LAUNCH}",
    "a cap for small sizes": f"{RUN}    BLOCK = 128\n    if n < 9:\n        BLOCK = min(8, triton.next_power_of_2(n))\n"
    + LAUNCH,
    "ladder of tuples": f"{RUN}    tile = 64, 1\n    if n > 9:\n        tile = 128, 2\n    BLOCK, _ = tile\n{LAUNCH}",
    "helper": f"def pick(n):\n    return 128, 4\n{RUN}    BLOCK, warps = pick(n)\n{LAUNCH}",
    "helper's default": f"def go(x, n, BLOCK=128):\n{LAUNCH}{RUN}    go(x, n)\n",
    "helper's argument": f"def go(x, n, BLOCK):\n{LAUNCH}{RUN}    go(x, n, 128)\n",
    "target's default": f'def run(x, n, BLOCK=128):\n    """Doubles."""\n{LAUNCH}',
    "class constant": f"class Tile:\n    BLOCK = 128\n{RUN}{LAUNCH.replace('BLOCK', 'Tile.BLOCK')}",
    "table": f"{RUN}    sizes = {{'half': 128}}\n" + BY_META.replace("(x, n)", "(x, n, sizes['half'])"),
    "stored launcher": f"{RUN}    BLOCK = 128\n    go = scale[((n + BLOCK - 1) // BLOCK,)]\n    go(x, n, BLOCK)\n",
}
SOURCES = {name: SCALE_KERNEL + host for name, host in WAYS_TO_SET_A_BLOCK.items()} | {
    "kernel's default": SCALE_KERNEL.replace("constexpr", "constexpr = 128") + RUN + BY_META,
    "heuristic": "@triton.heuristics({'BLOCK': lambda a: 128, 'num_warps': lambda a: 8})\n"
    + SCALE_KERNEL
    + RUN
    + BY_META,
    "autotune": "@triton.autotune([triton.Config({'BLOCK': 128}), triton.Config({'BLOCK': 64})], key=[])\n"
    + SCALE_KERNEL
    + RUN
    + BY_META,
    "autotune helper": "def configs():\n    return [triton.Config({'BLOCK': size}) for size in (64, 128)]\n"
    "@triton.autotune(configs=configs(), key=[])\n" + SCALE_KERNEL + RUN + BY_META,
}


@pytest.mark.parametrize("way", SOURCES)
def test_a_new_value_reaches_the_kernel_and_the_grid(way):
    knobs = knobs_of(SOURCES[way])
    assert [knob.name for knob in knobs.knobs] == ["BLOCK", "num_warps"]
    (launch,) = launches_of(knobs.apply({"BLOCK": 512, "num_warps": 2}), 100_000)
    assert (launch.constants, launch.grid[0], launch.resources.num_warps) == ({"BLOCK": 512}, 196, 2)
    assert knobs.apply({}) == SOURCES[way]


@pytest.mark.parametrize(
    ("argument", "other_use", "is_knob"),
    [("block_size", "", True), ("group", "", False), ("block_size", "    assert n % block_size == 0\n", False)],
)
def test_a_block_size_that_the_caller_must_pass_is_a_knob_if_it_only_sizes_launches(argument, other_use, is_knob):
    source = SCALE_KERNEL + f"def run(x, n, {argument}):\n{other_use}{LAUNCH.replace('BLOCK', argument)}"
    tuned = find_knobs(source, target="run").apply({"BLOCK": 512})
    assert ("    block_size = 512  # tuned, in place of the caller's\n" in tuned) == is_knob == (tuned != source)


def test_the_target_keeps_its_signature():
    assert 'def run(x, n, BLOCK=128):\n    """Doubles."""\n' in knobs_of(SOURCES["target's default"]).apply(
        {"BLOCK": 64}
    )


@pytest.mark.parametrize(
    "host",
    [
        "    scale[(1,)](x, n, 131072)\n",
        "    scale[(1,)](x, n, triton.next_power_of_2(n))\n",
        f"    BLOCK = n\n{LAUNCH}",
        f"    BLOCK = min(2**20, triton.next_power_of_2(n))\n    if n > BLOCK: raise ValueError\n{LAUNCH}",
        f"    BLOCK = 128\n    scales = torch.empty(n // BLOCK)\n{LAUNCH}    return x, scales\n",
        f"    BLOCK = 128\n{LAUNCH}    scale[(1,)](x, n, BLOCK)\n",
        "    BLOCK, rows = 8, x.ndim and 1\n    x = x.view(n // BLOCK)\n    scale[(rows,)](x, n, BLOCK)\n",
    ],
    ids=[
        "literal covers",
        "rounded covers",
        "a size",
        "longer rows refused",
        "quantisation group",
        "another launch needs it",
        "divides something else",
    ],
)
def test_a_constant_with_a_meaning_is_no_knob(host):
    assert {name.partition("#")[0] for name in names(SCALE_KERNEL + RUN + host)} == {"num_warps"}


def test_only_launched_kernels_have_knobs_and_names_do_not_depend_on_that():
    source = MATMUL.replace("def run", "def unused") + SCALE
    assert names(source) == ["scale.BLOCK", "scale.num_warps"]
    assert {"scale.BLOCK", "matmul.BK", "matmul.num_stages"} < {knob.name for knob in find_knobs(source).knobs}


def test_dots_get_no_block_below_sixteen():
    assert {knob.values[0] for knob in knobs_of(MATMUL).knobs if knob.kind == "tile"} == {16}


def test_narrowing_an_autotune_list_keeps_the_other_choices_and_the_hook():
    source = "hook = print\n" + AUTOTUNED_MATMUL.replace("num_warps=4,", "num_warps=4, pre_hook=hook,")
    tuned = knobs_of(source).apply({"BN": 128})
    assert settings(launches_of(tuned, 256)) == {
        "BM": 64,
        "BN": 128,
        "BK": 32,
        "num_warps": 4,
        "num_stages": 2,
    }
    assert tuned.count("triton.Config") == 1 and "pre_hook=hook" in tuned


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [("cached_autotune", {"BM", "BN", "BK", "num_warps", "num_stages"}), ("tuned", set())],
)
def test_an_autotuner_under_another_name_is_never_given_its_options_twice(wrapper, expected):
    source = f"{wrapper} = triton.autotune\n" + AUTOTUNED_MATMUL.replace("@triton.autotune", f"@{wrapper}")
    knobs = knobs_of(source).knobs
    assert {knob.name for knob in knobs} == expected
    assert all(knob.autotuner for knob in knobs)


def test_a_ladder_that_is_no_longer_read_goes():
    ladder = "    warps = 4\n    if n > 9:\n        warps = 8\n"
    source = SCALE.replace(RUN, RUN + ladder).replace("BLOCK=BLOCK", "BLOCK=BLOCK, num_warps=warps")
    assert knobs_of(source).apply({"num_warps": 2}) == SCALE.replace("BLOCK=BLOCK", "BLOCK=BLOCK, num_warps=2")


@pytest.mark.parametrize(("newline", "mark"), [("\n", ""), ("\r\n", "\ufeff")])
def test_layout_comments_and_line_ends_survive(newline, mark):
    def file(block, more):
        call = f"(\n        x,\n        n,  # größe\n        BLOCK={block},  # 块\n{more}    )\n"
        return mark + (SCALE_KERNEL + RUN + BY_META.replace("(x, n)\n", call)).replace("\n", newline)

    assert knobs_of(file(128, "")).apply({"BLOCK": 64, "num_warps": 8}) == file(64, "        num_warps=8,\n")


@needs_tritonbench
def test_lightning_attention():
    knobs = find_knobs((TRITONBENCH / "lightning_attention.py").read_text(encoding="utf-8"))
    tiles = [knob.name for knob in knobs.knobs if knob.kind == "tile"]
    assert tiles == [
        "_fwd_kernel.BLOCK",
        "_fwd_kernel.BLOCK_MODEL",
        "_bwd_intra_kernel.BLOCK",
        "_bwd_inter_kernel.CBLOCK",
    ]
    assert knobs.divisible == (("_bwd_intra_kernel.BLOCK", "_bwd_inter_kernel.CBLOCK"),)
    assert "BLOCK_MODEL = min(triton.next_power_of_2(e), 16)" in knobs.apply({"_fwd_kernel.BLOCK_MODEL": 16})


@needs_tritonbench
def test_a_quarter_of_tritonbench_stays_valid_python():
    for path in sorted(TRITONBENCH.glob("*.py"))[::4]:
        knobs = find_knobs(path.read_text(encoding="utf-8"))
        compile(ast.parse(knobs.apply({knob.name: knob.values[1] for knob in knobs.knobs})), path.name, "exec")


def test_a_block_that_covers_the_row_is_no_knob_even_if_it_sets_the_rows_of_a_loop():
    source = """
@triton.jit
def scale(x, rows, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        tl.store(x + (start + tl.arange(0, ROWS))[:, None] * n + tl.arange(0, BLOCK)[None, :], 0.0)

def run(x, rows, n):
    block = triton.next_power_of_2(n)
    scale[(216,)](x, rows, n, ROWS=max(1, 4096 // block), BLOCK=block)
"""
    assert [knob.name for knob in find_knobs(source).knobs] == ["num_warps"]


def test_a_group_size_is_no_knob_because_the_rows_of_a_program_depend_on_it():
    source = """
@triton.jit
def scale(x, ROWS: tl.constexpr, GROUP: tl.constexpr):
    tl.store(x + (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * GROUP + tl.arange(0, GROUP)[None, :], 0.0)

def run(x, rows, n):
    group = 8
    groups = n // group
    ROWS = max(1, 1024 // (groups * group))
    scale[(triton.cdiv(rows, ROWS),)](x, ROWS, group)
"""
    assert "GROUP" not in [knob.name for knob in find_knobs(source).knobs]


@pytest.mark.parametrize(("returned", "expected"), [("parts.sum()", ["SPLITS", "num_warps"]), ("parts", ["num_warps"])])
def test_the_number_of_splits_is_no_knob_where_it_is_a_size_of_the_result(returned, expected):
    source = f"""
@triton.jit
def add_up(x, parts, n, SPLITS: tl.constexpr):
    total = 0.0
    for at in range(tl.program_id(0), n, SPLITS):
        total += tl.load(x + at)
    tl.store(parts + tl.program_id(0), total)
def run(x, n):
    SPLITS = 4
    parts = torch.empty(SPLITS)
    add_up[(SPLITS,)](x, parts, n, SPLITS)
    return {returned}
"""
    assert [knob.name for knob in find_knobs(source, target="run").knobs] == expected


@pytest.mark.parametrize("host", ["def run(x, n):\n    block = 64\n", "def run(x, n, block):\n"])
@pytest.mark.parametrize(("value", "is_knob"), [("x / tl.max(tl.abs(x))", False), ("tl.abs(x)", True)])
def test_a_block_whose_values_are_scaled_by_its_own_maximum_is_no_knob(host, value, is_knob):
    source = f"""
@triton.jit
def quantise(values, peaks, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + at, mask=at < n)
    tl.atomic_max(peaks, tl.max(x))
    tl.store(values + at, {value}, mask=at < n)
{host}    quantise[(triton.cdiv(n, block),)](x, x, n, block)
"""
    assert ("BLOCK" in [knob.name for knob in find_knobs(source, target="run").knobs]) == is_knob


def test_a_method_that_is_the_target_keeps_its_default():
    source = f"{SCALE_KERNEL}class Layer:\n    def forward(self, x, n, BLOCK=128):\n    {LAUNCH}"
    knobs = find_knobs(source, None, "Layer.forward")
    assert "def forward(self, x, n, BLOCK=128):\n        BLOCK = 512\n" in knobs.apply({"BLOCK": 512})


def test_a_kernel_that_is_compiled_first_is_tuned_in_its_warmup():
    host = "    compiled = scale.warmup(x, n, 128, num_warps=8, grid=(1,))\n    compiled[(n, 1, 1)](x, n, 128)\n"
    knobs = find_knobs(SCALE_KERNEL + RUN + host, target="run")
    assert knobs.apply({"num_warps": 2}) == SCALE_KERNEL + RUN + host.replace("=8", "=2")


def test_a_loops_block_that_borrows_the_grids_variable_is_a_knob_of_its_own():
    source = """\
@triton.jit
def scores(q, k, out, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, 16)
    for start in range(0, n, BLOCK_N):
        at = start + tl.arange(0, BLOCK_N)
        tile = tl.dot(tl.load(q + rows[:, None] * 16 + dims), tl.load(k + dims[:, None] + at * 16))
        tl.store(out + rows[:, None] * n + at, tile)

def run(x, n):
    BLOCK = 128
    scores[(triton.cdiv(n, BLOCK),)](x, x, x, n, BLOCK_M=BLOCK, BLOCK_N=BLOCK)
"""
    [launch] = launches_of(knobs_of(source).apply({"BLOCK_M": 64, "BLOCK_N": 32}), 1024)
    assert (launch.grid[0], launch.constants["BLOCK_M"], launch.constants["BLOCK_N"]) == (16, 64, 32)


@pytest.mark.parametrize(
    ("stages", "tuned"), [("DEPTH", ["DEPTH"]), ("3", []), ("None", ["num_stages"]), ("DEPTH + 1", ["num_stages"])]
)
def test_a_loops_own_stages_are_tuned_in_place_of_the_launchs(stages, tuned):
    source = MATMUL.replace("range(0, K, BK)", f"tl.range(0, K, BK, num_stages={stages})")
    source = source.replace("        total +=", "        for _ in tl.static_range(2):\n            total +=")
    source = source.replace("BK: tl.constexpr", "BK: tl.constexpr, DEPTH: tl.constexpr").replace(
        "BK=32", "BK=32, DEPTH=2"
    )
    knobs = knobs_of(source)
    assert [knob.name for knob in knobs.knobs if knob.kind == "num_stages"] == tuned
    assert ("DEPTH=5" in knobs.apply({"DEPTH": 5})) == ("DEPTH" in tuned)
