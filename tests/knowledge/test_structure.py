import textwrap

import pytest

from teco.knowledge.characterize import characterize
from teco.knowledge.structure import structure_of
from tests.knowledge.test_characterize import SOFTMAX, workload

LOOP_TRAITS = {"loop_reduction", "carried_state", "independent_trips", "repeated_passes", "masked_trips"}
LOAD = "tl.load(x + at + tl.arange(0, B))"


def traits(body):
    head = "@triton.jit\ndef kernel(x, y, n, B: tl.constexpr):\n    rows = tl.program_id(0) * B + tl.arange(0, B)\n"
    return set(structure_of(head + textwrap.indent(textwrap.dedent(body), "    "), ()))


def loop(*lines, stop="n"):
    return f"for at in range(0, {stop}, B):\n" + "".join(f"    {line}\n" for line in lines)


MASKED = "cols = at + tl.arange(0, B)", f"total += tl.where(rows[:, None] >= cols[None, :], {LOAD}, 0)"
WINDOWED = "cols = at + tl.arange(0, B)", f"total += tl.where(rows[:, None] - cols[None, :] < 9, {LOAD}, 0)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (loop(f"total += {LOAD}") + "tl.store(y, total)", {"loop_reduction"}),
        (loop(f"v = {LOAD}", "h = h * 0.5 + v", "tl.store(y + at, h)"), {"carried_state"}),
        (loop(f"v = {LOAD}", "tl.store(y + at, tl.cumsum(v) + seen)", "seen += tl.sum(v)"), {"carried_state"}),
        (loop(f"tl.store(y, {LOAD} * 2)", "y += B"), {"independent_trips"}),
        (loop(f"total += {LOAD}") + loop(f"tl.store(y + at, {LOAD} / total)"), {"loop_reduction", "repeated_passes"}),
        (loop(*MASKED), {"loop_reduction", "masked_trips"}),
        (loop(*WINDOWED), {"loop_reduction", "masked_trips"}),
        (loop(*MASKED, stop="(tl.program_id(0) + 1) * B"), {"loop_reduction"}),
        ("tl.store(y + rows, tl.load(x + rows))", set()),
    ],
)
def test_loops_are_told_apart_by_what_they_carry(body, expected):
    assert traits(body) & LOOP_TRAITS == expected


def test_a_running_maximum_and_an_indirection_are_seen():
    online = loop(f"v = {LOAD}", "new = tl.maximum(top, tl.max(v))", "total = total * tl.exp(top - new)", "top = new")
    assert "online_softmax" in traits(online) and "gather" not in traits(online)
    assert "gather" in traits("x += tl.load(y + tl.program_id(0)) * n\ntl.store(y, tl.load(x))")


@pytest.mark.parametrize(
    ("old", "new", "tag"),
    [("first", "FlashDecoding", "decode"), ("(x, y,", "(x, block_tables,", "paged"), ("first", "fused_moe", "moe")],
)
def test_tags_follow_what_people_call_a_kernel(old, new, tag):
    assert tag in characterize(workload(SOFTMAX.replace(old, new)), (), ()).tags
    assert tag not in characterize(workload(SOFTMAX.replace("first", "decoder_pager")), (), ()).tags
