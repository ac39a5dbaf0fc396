import dataclasses

import pytest

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.conditions import CallProperties, layout_of
from teco.dispatch.corners import Corners
from teco.dispatch.exclusions import excluding
from teco.dispatch.plan import ORIGINAL
from teco.records.domain import Domain, SizeRule
from tests.dispatch.builders import A100, SMALL, call, finalist, matrix, plan_for, tensor, workload


def corners_of(timed, *finalists, signature="x"):
    plan = plan_for(workload(timed, signature=signature), *finalists)
    variant = next(variant for variant in plan.variants if variant.name == finalists[0].name)
    return Corners(plan, variant, timed, finalists[0].verified)


def shapes(calls):
    return {each.tensors()["x"].shape for each in calls}


def test_each_size_is_at_its_largest_aligned_ragged_and_at_its_smallest():
    corners = corners_of([matrix(64, 1000)], finalist("v", [0.5]))
    assert shapes(corners.for_the_compiler()) == {(64, 992), (63, 991), (1, 992), (64, 1)}


def test_corners_lie_inside_the_regime():
    timed = [matrix(64, 128), matrix(64, 32_768)]
    corners = corners_of(timed, finalist("wide", [1.2, 0.5]), finalist("narrow", [0.5, 1.2]))
    assert {cols for _, cols in shapes(corners.for_the_compiler())} == {2049, 32_767, 32_768}


def test_every_product_of_sizes_gets_its_turn_under_a_limit_on_elements():
    timed = [call(x=tensor(4096, 8, 256)), call(x=tensor(64, 32, 4096))]
    corners = corners_of(timed, finalist("v", [0.5] * 2, verified=[call(x=tensor(1, 1, 1)), call(x=tensor(3, 5, 7))]))
    assert {(4096, 32, 256), (256, 32, 4096), (4096, 2, 4096)} <= shapes(corners.for_the_grid())


def test_a_dtype_or_a_gradient_that_only_the_checks_saw_gets_the_timed_sizes():
    verified = [*SMALL, matrix(3, 17, dtype="float64"), matrix(3, 17, requires_grad=True)]
    found = corners_of([matrix(64, 1024)], finalist("v", [0.5], verified=verified)).for_the_compiler()
    assert matrix(64, 1024, dtype="float64", requires_grad=True) in found


def test_tied_sizes_move_together_and_keep_to_the_domain():
    def flat(rows, cols):
        return call(x=tensor(rows, cols), y=tensor(2 * rows), n=rows * cols)

    domain = Domain((SizeRule("x.shape[1]", multiple_of=3),))
    variant = finalist("v", [0.5] * 2, verified=[flat(1, 3), flat(5, 21)], domain=domain)
    assert flat(64, 960) in corners_of([flat(64, 300), flat(20, 999)], variant, signature="x, y, n").for_the_compiler()


def test_a_corner_takes_each_verified_layout():
    verified = [*SMALL, *(matrix(3, 17, strides=each) for each in ((1, 3), (33, 1), (0, 1), (34, 2)))]
    corners = corners_of([matrix(64, 1024)], finalist("v", [0.5], verified=verified))
    found = [each.tensors()["x"] for each in corners.in_other_layouts(matrix(64, 1024))]
    assert {layout_of(meta): meta.strides for meta in found} == {
        "transposed": (1, 64),
        "padded": (1040, 1),
        "expanded": (0, 1),
        "strided": (2048, 2),
    }


@pytest.mark.parametrize(
    ("corner", "also_out"),
    [
        (matrix(4096, 70), matrix(8, 65)),
        (matrix(8, 64, dtype="float64"), matrix(3, 17, dtype="float64")),
        (matrix(8, 64, requires_grad=True), matrix(3, 17, requires_grad=True)),
        (matrix(8, 64, aligned=False), matrix(3, 17, aligned=False)),
    ],
    ids=["size", "dtype", "gradient", "alignment"],
)
def test_a_narrowed_guard_drops_the_corner_and_keeps_the_timed_cases(corner, also_out):
    timed = [matrix(rows, 64) for rows in (8, 128, 4096)]
    variant = finalist("v", [0.5] * 3, verified=[*SMALL, also_out])
    assert plan_for(workload(timed), variant).choose(corner) == "v"
    plan = plan_for(workload(timed), dataclasses.replace(variant, unlaunchable=(corner,)))
    assert {plan.choose(each) for each in (corner, also_out)} == {ORIGINAL}
    assert {plan.choose(each) for each in (*timed, matrix(1000, 33))} == {"v"}


def test_the_module_keeps_out_a_gradient_or_an_alignment_that_did_not_launch(child):
    def pair(**options):
        return call(x=tensor(3, 17, **options), y=tensor(3, 17, **options))

    corners = (pair(requires_grad=True), pair(aligned=False))
    variant = finalist("v", [0.5], "def f(x, y):\n    return 'v'\n", verified=[pair(), *corners])
    work = workload([pair()], "def f(x, y):\n    return 'original'\n", signature="x, y")
    module = emit_module(work, plan_for(work, dataclasses.replace(variant, unlaunchable=corners)), **A100)
    script = "result = [m.f(x, y) for y in (x, x.clone().requires_grad_(), torch.ones(52)[1:].view(3, 17))]"
    assert child.run(module, script) == ["v", ORIGINAL, ORIGINAL]


def test_a_second_difference_of_a_call_that_ran_does_not_let_the_corner_in_again():
    def pair(first, second):
        return CallProperties(call(x=tensor(3, 17, dtype=first), y=tensor(3, 17, dtype=second)))

    ran = [pair("bfloat16", "float16"), pair("float16", "float16")]
    [condition] = excluding(pair("float16", "float32"), ran)
    assert [condition.holds(each) for each in (*ran, pair("bfloat16", "float32"))] == [True, True, False]
