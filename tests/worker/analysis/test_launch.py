import pytest
from pytest import approx

from teco.records import codec
from teco.records.work import KernelWork
from teco.worker.analysis import analyse_launch
from tests.worker.analysis import kernels
from tests.worker.analysis.compiling import Tensor, compile_launch, work_of

N = 2**24


def matmul_work(dtype="fp16", precision="tf32", **options):
    n = 1024
    tensors = [Tensor(n * n, dtype)] * 3
    return work_of(kernels.matmul, (16, 16), *tensors, n, BLOCK=64, DEPTH=32, PRECISION=precision, **options)


def test_a_copy_moves_each_byte_once_in_wide_accesses():
    work = work_of(kernels.copy, (N // 1024,), Tensor(N), Tensor(N), N, 1, BLOCK=1024)
    assert work.bytes_moved == work.unique_bytes == 8 * N
    assert [(access.kind, access.argument, access.width_bytes, access.coalescing) for access in work.accesses] == [
        ("load", "x", 16, 1.0),
        ("store", "y", 16, 1.0),
    ]
    assert work.phases[0].instructions.round_trips == 1
    assert codec.loads(KernelWork, codec.dumps(work)) == work


def test_an_odd_size_narrows_the_accesses():
    work = work_of(kernels.copy, (N // 1024,), Tensor(N), Tensor(N), N - 1, 1, BLOCK=1024)
    assert [access.width_bytes for access in work.accesses] == [4, 4]


def test_a_strided_load_wastes_its_sectors():
    work = work_of(kernels.copy, (N // 1024,), Tensor(64 * N), Tensor(N), N, 64, BLOCK=1024)
    assert work.accesses[0].coalescing == 4 / 32
    assert work.phases[0].l2_bytes == 1024 * (32 + 4)


def test_masked_lanes_move_nothing():
    work = work_of(kernels.softmax, (100,), Tensor(64_000), Tensor(64_000), 640, BLOCK=1024)
    assert work.bytes_moved == 8 * 64_000


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "rtx-5090"])
def test_a_matmul_is_counted_alike_on_every_architecture(gpu):
    work = matmul_work(gpu=gpu)
    loop = work.phases[1]
    assert (work.tensor_flops, work.fma_dot_flops, work.dot_bits) == (2 * 1024**3, 0, 16)
    assert (loop.trips, loop.prefetch) == (32, 2)
    assert work.unique_bytes == 3 * 2 * 1024**2
    executed = sum(each.instructions.warp_mma_flops + each.instructions.group_mma_flops for each in work.phases)
    assert executed * 4 * work.programs == work.tensor_flops


def test_neighbouring_programs_share_their_tiles():
    sets = {each.programs: each.unique_bytes for each in matmul_work().working_sets}
    panel, tile = 64 * 1024 * 2, 64 * 64 * 2
    assert (sets[1], sets[16]) == (2 * panel + tile, 17 * panel + 16 * tile)


def test_one_stage_leaves_a_loop_waiting_on_every_trip():
    loop = matmul_work(num_stages=1).phases[1]
    assert (loop.prefetch, loop.instructions.round_trips) == (0, loop.trips)


def test_an_exact_float32_dot_misses_the_tensor_cores():
    work = matmul_work("fp32", "ieee")
    assert (work.tensor_flops, work.fma_dot_flops) == (0, 2 * 1024**3)
    assert work.phases[1].instructions.fp32 * 2 * 128 * work.programs == approx(work.fma_dot_flops)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_tensor_descriptors_count_like_pointers(gpu):
    work = work_of(kernels.described_matmul, (16, 16), *[Tensor(2**20, "fp16")] * 3, 1024, BLOCK=64, gpu=gpu)
    assert (work.unique_bytes, work.bytes_moved) == (3 * 2**21, 33 * 2**21)
    assert work.phases[1].prefetch == 2


def test_float64_is_told_apart():
    single, double = (
        work_of(kernels.softmax, (8,), Tensor(1024, dtype), Tensor(1024, dtype), 128, BLOCK=128)
        for dtype in ("fp32", "fp64")
    )
    assert single.fp64_flops == single.phases[0].instructions.fp64 == 0
    assert double.fp64_flops == double.flops > 0
    assert double.phases[0].instructions.fp64 > 0


@pytest.mark.parametrize("kernel", [kernels.normalise, kernels.normalise_backwards], ids=["forwards", "backwards"])
def test_a_second_pass_returns_to_the_same_bytes(kernel):
    work = work_of(kernel, (64,), Tensor(N), Tensor(N), N // 64, BLOCK=1024)
    assert [phase.trips for phase in work.phases] == [1, 256, 256]
    assert (work.unique_bytes, work.working_sets[-1].streamed_bytes) == (8 * N, 12 * N)


def test_trips_that_depend_on_the_program_are_averaged():
    work = work_of(kernels.prefix_sums, (100_000,), Tensor(N), Tensor(N), BLOCK=128)
    assert work.phases[1].trips == approx(50_000, rel=0.01)
    assert work.imbalance == approx(2, rel=0.01)


def test_programs_that_read_a_growing_prefix_touch_all_of_it():
    work = work_of(kernels.prefix_sums, (16,), Tensor(16 * 128), Tensor(16 * 128), BLOCK=128)
    assert work.unique_bytes == approx(2 * 16 * 128 * 4)


def test_lengths_in_a_small_tensor_give_the_trips():
    lengths = Tensor(4, "i32", [128, 0, 1280, 640])
    work = work_of(kernels.ragged_sums, (4,), Tensor(8192), Tensor(4), lengths, 2048, BLOCK=128)
    assert (work.phases[1].trips, work.guesses) == (4, ())


def test_unknown_lengths_are_guessed_alike_for_every_block_size():
    small, large = (
        work_of(kernels.ragged_sums, (4,), Tensor(8192), Tensor(4), Tensor(4, "i32"), 2048, BLOCK=block)
        for block in (128, 256)
    )
    assert small.bytes_moved == large.bytes_moved
    assert "the trips of the loop" in small.guesses[0]


def test_follows_early_returns_and_while_loops():
    work = work_of(kernels.fill_while, (16,), Tensor(N), N, 4, BLOCK=128)
    assert (work.bytes_moved, work.unique_bytes, work.guesses) == (4 * N, 4 * N, ())
    assert work.imbalance == approx(4, rel=0.01)


def test_programs_that_return_early_touch_no_memory():
    work = work_of(kernels.fill_while, (2**14,), Tensor(N), 2**20, 2**10, BLOCK=1024)
    assert work.unique_bytes == approx(4 * 2**20, rel=0.1)


def test_nested_loops_multiply_and_branches_divide():
    work = work_of(kernels.nested_fill, (1,), Tensor(N), 128, 1024, BLOCK=128)
    assert [phase.trips for phase in work.phases] == approx([1, 128, 128 * 1024])
    assert work.bytes_moved == approx(4 * N, rel=0.02)
    assert work.phases[2].instructions.special == approx(64 * 1024, rel=0.02)


def test_a_gather_touches_only_the_rows_that_it_names():
    def unique_bytes(indices):
        return work_of(kernels.gather, (64,), Tensor(2**30), indices, Tensor(64 * 128), WIDTH=128).unique_bytes

    assert unique_bytes(Tensor(64, "i32", [7] * 64)) == approx(65 * 512 + 256, rel=0.01)
    assert unique_bytes(Tensor(64, "i32")) == approx(128 * 512 + 256, rel=0.01)


def test_atomics_on_one_address_queue_up():
    one, many = (
        work_of(kernels.accumulate, (1024,), Tensor(2**17), Tensor(8 * slots), slots, BLOCK=128) for slots in (1, 512)
    )
    assert one.atomic_sectors == many.atomic_sectors == 1024
    assert (one.atomic_depth, many.atomic_depth) == approx((1024, 2), rel=0.01)


def test_a_library_functions_array_is_not_a_spill():
    launch = compile_launch(kernels.sine, (8,), Tensor(1024), Tensor(1024), BLOCK=128)
    work = analyse_launch(*launch)
    assert work.local_array_bytes >= launch[-1].spill_bytes > 0
    assert (len(work.phases), work.phases[0].instructions.round_trips) == (1, 1)
    assert work.phases[0].instructions.fp64 == 0  # only huge angles need it


def test_needs_no_line_information(monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    work = matmul_work()
    assert work.phases[1].instructions.warp_mma_flops * 4 * work.programs == work.tensor_flops


@pytest.mark.parametrize("stage", range(3))
def test_unreadable_code_still_gives_the_bytes(stage):
    launch = list(compile_launch(kernels.copy, (N // 1024,), Tensor(N), Tensor(N), N, 1, BLOCK=1024))
    launch[stage] = "nonsense {"
    work = analyse_launch(*launch)
    assert work.unique_bytes == 8 * N
    assert bool(work.guesses) == (stage == 0)
