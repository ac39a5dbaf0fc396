"""Knobs where production code keeps them: in dicts, tables, computed lists and hooks."""

import sys
import types

import pytest

from teco.tools.knobs import find_knobs
from tests.rewrites import kernel_path
from tests.tools.fake_judge import Config, FakeJudge, launches_of
from tests.tools.sources import SCALE_KERNEL

RUN = "def run(x, n):\n"
PICK = "def pick(n):\n    return {'BLOCK': 128, 'num_warps': 8}\n"
TABLE = """import json\nTABLE = json.loads('{"1": {"BLOCK": 128, "num_warps": 8}}')\n"""
# The grid is worked out on the host, so it is right only if the host sees the tuned value.
LAUNCH = "    scale[(triton.cdiv(n, config['BLOCK']),)](x, n, **config)\n"
BY_META = "    scale[lambda meta: (triton.cdiv(n, meta['BLOCK']),)](x, n)\n"
GO = "def go(x, blocks, n, config):\n    scale[(blocks,)](x, n, **config)\n"

DICTS = {
    "literal": f"{RUN}    config = {{'BLOCK': 128, 'num_warps': 1}}\n{LAUNCH}",
    "no warps": f"{RUN}    config = dict(BLOCK=128)\n{LAUNCH}",
    "of a variable": f"{RUN}    size = 128\n    scale[(triton.cdiv(n, size),)](x, n, **{{'BLOCK': size}})\n",
    "built up": f"{RUN}    config = {{}}\n    config['BLOCK'] = 128\n    config.update(num_warps=8)\n{LAUNCH}",
    "default entry": f"{RUN}    config = {{}}\n    config.setdefault('BLOCK', 128)\n{LAUNCH}",
    "ladder": f"{RUN}    config = {{'BLOCK': 64}}\n"
    f"    if n > 9:\n        config |= dict(BLOCK=128, num_warps=8)\n{LAUNCH}",
    "condition": f"{RUN}    config = {{'BLOCK': 64}} if n < 9 else {{'BLOCK': 128}}\n{LAUNCH}",
    "module constant": f"{RUN}{LAUNCH}config = {{'BLOCK': 128}}\n",
    "imported": f"from elsewhere import config\n{RUN}{LAUNCH}",
    "helper": f"{PICK}{RUN}    config = pick(n)\n{LAUNCH}",
    "imported helper": f"from elsewhere import pick\n{RUN}    config = pick(n)\n{LAUNCH}",
    "helper in place": PICK + RUN + LAUNCH.replace("config", "pick(n)"),
    "one of its results": f"{PICK}{RUN}    rows, config = 1, pick(n)\n    rows, config = [rows, config]\n{LAUNCH}",
    "merged": f"{PICK}{RUN}    base = {{'BLOCK': 64}}\n    config = {{**base, **pick(n)}}\n{LAUNCH}",
    "JSON table": f"{TABLE}{RUN}    config = TABLE['1']\n{LAUNCH}",
    "table or default": f"{TABLE}{RUN}    config = TABLE.get('2')\n"
    f"    if not config:\n        config = {{'BLOCK': 128}}\n{LAUNCH}",
    "looked up": f"{PICK}{RUN}    config = pick(n)\n" + LAUNCH.replace("**config", "config['BLOCK']"),
    "popped": f"{PICK}{RUN}    config = pick(n).copy()\n    size = config.pop('BLOCK')\n"
    "    if n:\n        size = min(size, 4096)\n    scale[(triton.cdiv(n, size),)](x, n, size, **config)\n",
    "passed down": f"{PICK}{GO}{RUN}    config = pick(n)\n    go(x, triton.cdiv(n, config['BLOCK']), n, config)\n",
    "passed as keywords": f"def go(x, n, **config):\n{LAUNCH}{RUN}    go(x, n, BLOCK=128)\n",
    "passed to a method": f"{PICK}class Op:\n  def go(self, x, n, config):\n{LAUNCH}{RUN}    Op().go(x, n, pick(n))\n",
    "the caller's or a default": f"{PICK}def run(x, n, config=None):\n    config = config or pick(n)\n{LAUNCH}",
    "read before an update": f"{PICK}{RUN}    config = pick(n)\n    blocks = triton.cdiv(n, config['BLOCK'])\n"
    "    config.update(pick(n))\n    scale[(blocks,)](x, n, **config)\n",
    "beside another dict": f"{PICK}{RUN}    config, extra = pick(n), {{}}\n" + LAUNCH.replace("g)", "g, **extra)"),
}
LISTS = {
    "filtered": "every = [triton.Config({key: size}) for key in ['BLOCK'] for size in (64, 128)]\n"
    "@triton.autotune(list(filter(lambda each: each.kwargs['BLOCK'] > 64, every)), key=[])\n",
    "imported": "import triton\nfrom elsewhere import configs\n@triton.autotune(configs, key=[])\n",
    "imported without triton": "import elsewhere\n@triton.autotune(elsewhere.configs, key=[])\n",
}
SOURCES = {name: SCALE_KERNEL + host for name, host in DICTS.items()} | {
    f"{name} list": above + SCALE_KERNEL + RUN + BY_META.replace("(x, n)", "(x, n, **{})")
    for name, above in LISTS.items()
}


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch):
    config, hooked = {"BLOCK": 128, "num_warps": 8}, []
    configs = [Config({"BLOCK": 128}, pre_hook=lambda values: hooked.append(values["BLOCK"]))]
    module = types.SimpleNamespace(config=config, pick=lambda n: config, configs=configs, hooked=hooked)
    monkeypatch.setitem(sys.modules, "elsewhere", module)
    return module


def knobs_of(source):
    return find_knobs(source, FakeJudge(source, [(100_000,)]).profile([source])[0], "run")


@pytest.mark.parametrize("way", SOURCES)
def test_a_new_value_reaches_the_kernel_and_the_host(way, elsewhere):
    knobs = knobs_of(SOURCES[way])
    assert [knob.name for knob in knobs.knobs] == ["BLOCK", "num_warps"]
    (launch,) = launches_of(knobs.apply({"BLOCK": 512, "num_warps": 2}), 100_000)
    assert (launch.constants, launch.grid[0], launch.resources.num_warps) == ({"BLOCK": 512}, 196, 2)
    assert knobs.apply({}) == SOURCES[way]
    assert elsewhere.config == {"BLOCK": 128, "num_warps": 8}  # the original shares it


def test_a_table_gets_one_more_line_and_a_literal_other_numbers():
    config = {"BLOCK": 512, "num_warps": 2}
    line = '    config = {**config, "BLOCK": 512, "num_warps": 2}\n'
    assert knobs_of(SOURCES["JSON table"]).apply(config) == SOURCES["JSON table"].replace(LAUNCH, line + LAUNCH)
    assert knobs_of(SOURCES["literal"]).apply(config) == SOURCES["literal"].replace("128", "512").replace(
        ": 1}", ": 2}"
    )


def test_a_caller_that_the_workload_does_not_reach_keeps_its_config():
    other = "def other(x, n):\n    config = pick(n)\n    go(x, 1, n, config)\n"
    assert knobs_of(SOURCES["passed down"] + other).apply({"BLOCK": 512}).endswith(other)


def test_a_dict_that_the_caller_gives_is_left_alone_with_the_reason():
    knobs = knobs_of(f"{SCALE_KERNEL}def run(x, n, config={{'BLOCK': 128}}):\n{LAUNCH}")
    assert not knobs.knobs
    assert "num_warps of scale may be in a `**` argument that comes from the caller" in knobs.left_alone[1]


def test_a_size_in_a_dict_is_no_knob():
    knobs = knobs_of(f"{SCALE_KERNEL}{RUN}    config = {{'BLOCK': n}}\n{LAUNCH}")
    assert [knob.name for knob in knobs.knobs] == ["num_warps"]


@pytest.mark.parametrize(
    "above",
    [
        LISTS["imported"],
        "import elsewhere\ndef note(values):\n    elsewhere.hooked.append(values['BLOCK'])\n"
        "def configs(hook=None):\n    return [triton.Config({'BLOCK': 128}, pre_hook=hook)]\n"
        "@triton.autotune(configs(hook=note), key=[])\n",
        "import elsewhere\ndef configs(seen):\n    def note(values):\n        seen.append(values['BLOCK'])\n"
        "    return [triton.Config({'BLOCK': 128}, pre_hook=note)]\n"
        "@triton.autotune(configs(elsewhere.hooked), key=[])\n",
    ],
    ids=["imported", "a helper's argument", "a closure"],
)
def test_a_tuned_config_keeps_a_hook_that_its_list_does_not_spell(above, elsewhere):
    launches_of(knobs_of(above + SCALE_KERNEL + RUN + BY_META).apply({"BLOCK": 512}), 100_000)
    assert elsewhere.hooked == [128, 512]


def test_a_block_that_only_a_hook_gives_to_a_descriptor_is_a_tile_of_its_dot():
    knobs = find_knobs(kernel_path("tma_prehook").read_text())
    assert (knobs.knobs[0].name, knobs.knobs[0].values) == ("BLOCK", (16, 32, 64, 128, 256, 512))
    (body,) = knobs.footprints.values()
    assert (body.dots[0].m.id, body.dots[0].n.value, body.hidden_blocks) == ("BLOCK", 64, False)
