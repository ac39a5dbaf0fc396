import json

import pytest

from teco.records.errors import InputError
from teco.workload.discovery import read_kernel_file
from tests.torch_problems import SCALED_ROWS, definition, workload


def spec_names(path):
    """Its `cases` and `checks`, read without torch."""
    lines = [line for line in read_kernel_file(path).spec.source.split("\n") if line.startswith(("cases", "checks"))]
    exec("\n".join(lines), names := {})
    return names["cases"], names["checks"]


def test_the_ends_of_many_workloads_are_timed_and_the_others_checked(tmp_path):
    cases, checks = spec_names(definition(tmp_path, [workload(rows) for rows in (50, 1, *range(60, 80), 9000, 9000)]))
    assert len(cases) == 6 and {1, 9000} <= {case["rows"] for case in cases} and len(checks) == 17


def test_a_constant_axis_shrinks_only_if_no_call_would_be_small(tmp_path):
    assert spec_names(definition(tmp_path))[0][0] == {"rows": 7}
    square = SCALED_ROWS["inputs"] | {"weight": {"shape": ["half", "hidden"], "dtype": "bfloat16"}}
    assert spec_names(definition(tmp_path, inputs=square))[0][0] == {"rows": 7, "hidden": 4096}


def test_the_strictest_tolerance_is_the_problems(tmp_path):
    folder = definition(tmp_path, [workload(1), workload(2, tolerance={"max_atol": 1e-3})])
    assert str(read_kernel_file(folder).problem.tolerance) == "atol 0.001, rtol 0.01, for 0.99 of the elements"


def test_flashinfers_layout_and_files_as_people_save_them(tmp_path):
    file, traces = tmp_path / "definitions" / "gate" / "Größe.JSON", tmp_path / "workloads" / "gate" / "Größe.jsonl"
    lines = [json.dumps({"definition": "x", "workload": workload(rows), "solution": None}) for rows in (3, 5)]
    for path, text in ((file, json.dumps(SCALED_ROWS, indent=1)), (traces, "\n".join([*lines, "", ""]))):
        path.parent.mkdir(parents=True)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert spec_names(file)[0] == [{"rows": 3}, {"rows": 5}]


def axes(**changes):
    return dict(axes=SCALED_ROWS["axes"] | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(workloads=[]), "has no workloads"),
        (axes(rows={"type": "VAR"}), "axes: type: expected .*'var'.*, got 'VAR'"),
        (dict(workloads=[{"axes": {}}]), "no value for the axis rows"),
        (dict(workloads=[workload(1), [1]]), "line 2, is no workload"),
        (dict(workloads=[workload(1, scale="__import__('os')")]), "no finite number"),
        (dict(workloads=[{"axes": {"rows": 1}, "inputs": {"x": {"type": "safetensors", "path": "a/b"}}}]), "a/b"),
        (dict(workloads=[{"axes": {"rows": 1}, "inputs": {"x": {"type": "custom"}}}]), "no custom_inputs_entrypoint"),
        (dict(reference="def run(:"), "syntax error"),
        (dict(reference="import torch"), "defines no `run`"),
        (dict(reference=None), "is no problem's definition"),
        (axes(half={"type": "expr", "expression": "print(1)"}), "no arithmetic"),
        (axes(half={"type": "expr", "expression": "half + 1"}), "depends on itself"),
        (axes(**{"a b": {"type": "var"}}), "cannot be a name"),
        (dict(inputs={"x": {"shape": ["rows"], "dtype": "float4_e2m1"}}), "float4_e2m1, which TECO cannot check"),
        (dict(inputs={"x": {"shape": ["exit()"], "dtype": "float16"}}), "which is no axis"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        read_kernel_file(definition(tmp_path, **changes))
