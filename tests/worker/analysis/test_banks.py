import pytest

from teco.worker.analysis.banks import BankConflictCounter
from teco.worker.analysis.ptx import basic_blocks


def wavefronts(access, stride, swizzle=0):
    (block,) = basic_blocks(f"""
        mov.u32 %r1, %tid.x;
        mul.lo.s32 %r2, %r1, {stride};
        and.b32 %r3, %r1, {swizzle};
        shl.b32 %r4, %r3, 4;
        xor.b32 %r5, %r2, %r4;
        mov.b32 %r6, global_smem;
        add.s32 %r7, %r6, %r5;
        {access} %r8, [%r7+64];
    """)
    return BankConflictCounter(block.instructions).wavefronts(block.instructions[-1])


@pytest.mark.parametrize(
    ("access", "stride", "needed", "least"),
    [
        ("ld.shared.b32", 4, 1, 1),
        ("ld.shared.b32", 0, 1, 1),
        ("ld.shared.b32", 8, 2, 1),
        ("ld.shared.b32", 128, 32, 1),
        ("ld.shared.b32", 132, 1, 1),
        ("ld.shared.b16", 2, 1, 1),
        ("ld.shared.v4.b32", 16, 4, 4),
        ("ld.shared.v4.b32", 32, 8, 4),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16", 128, 32, 4),
    ],
)
def test_counts_passes_through_the_banks(access, stride, needed, least):
    assert wavefronts(access, stride) == (needed, least)


def test_a_swizzle_removes_the_conflicts():
    assert wavefronts("ldmatrix.sync.aligned.m8n8.x4.shared.b16", 128, swizzle=7) == (4, 4)
