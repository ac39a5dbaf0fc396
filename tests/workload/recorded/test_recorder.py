"""The recorder inside other people's programs. No kernel is needed for that."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from teco.commands.capture import CaptureSettings, capture
from teco.records.errors import InputError, TecoError
from tests.workload.recorded.programs import recorded, write

OPS = """
    import torch

    def double(x, factor=2):
        "Doubles."
        return x * factor

    TABLE = {"double": double}

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3, None

    triple = Triple.apply
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (folder := tmp_path / "my prójet").mkdir()
    write(folder, {"pkg/__init__.py": "from .ops import double", "pkg/ops.py": OPS})
    monkeypatch.chdir(folder)


def shapes(recording):
    return {call.arguments[0].tensor.shape: recording.counts[key] for key, call in recording.calls.items()}


def here(**files):
    write(Path.cwd(), {f"{name}.py": text for name, text in files.items()})


def test_every_route_to_the_function_is_seen_and_the_program_cannot_tell(monkeypatch):
    here(
        sitecustomize="import builtins; builtins.customised = True",
        train="""
        import inspect, os, pickle, sys, torch
        import sitecustomize
        import pkg.ops
        from pkg import double
        from torch.utils._python_dispatch import TorchDispatchMode

        class Counting(TorchDispatchMode):
            seen = []
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                self.seen.append(operator.__name__)
                return operator(*args, **(kwargs or {}))

        assert customised and "recording" not in sitecustomize.__file__ and sys.gettrace() is None
        assert (double.__doc__, str(inspect.signature(double))) == ("Doubles.", "(x, factor=2)")
        assert pickle.loads(pickle.dumps(double)) is double
        x, state = torch.ones(5), torch.get_rng_state()
        with Counting():
            assert double(x).tolist() == [2] * 5
        assert Counting.seen == ["mul.Tensor"] and torch.equal(state, torch.get_rng_state())
        pkg.ops.double(x), pkg.ops.TABLE["double"](x=x)
        try:
            double(torch.ones(9), None)
        except TypeError:
            pass
        if os.fork() == 0:
            double(x), double(torch.ones(6))
            os._exit(0)
        os.wait()
        os.kill(os.getpid(), 9)
        """,
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    recording = recorded("pkg.ops:double", "-m", "train")
    assert recording.status == -signal.SIGKILL
    assert shapes(recording) == {(5,): 4, (6,): 1}


def test_a_function_of_the_script_is_seen_in_spawned_children_too():
    here(
        train="""
        import multiprocessing, torch

        def double(x):
            return x * 2

        def work(size):
            double(torch.ones(size))

        if __name__ == "__main__":
            work(3)
            child = multiprocessing.get_context("spawn").Process(target=work, args=(4,))
            child.start(), child.join()
        """
    )
    recording = recorded("train.py:double", "train.py")
    assert (recording.status, shapes(recording)) == (0, {(3,): 1, (4,): 1})


def test_an_autograd_function_is_seen_through_its_alias_under_pytest():
    here(
        test_it="""
        import torch
        from pkg.ops import triple

        def test_it():
            x = torch.ones(4, requires_grad=True)
            triple(x, 3).sum().backward()
            assert x.grad.tolist() == [3] * 4
            with torch.no_grad():
                triple(x, 3)
        """
    )
    recording = recorded("pkg.ops:Triple.apply", "-m", "pytest", "-q", "--rootdir", ".", "test_it.py")
    calls = [call.arguments for call in recording.calls.values()]
    assert recording.status == 0
    assert [(x.key, x.tensor.requires_grad, factor.key) for x, factor in calls] == [
        ("x", True, "factor"),
        ("x", False, "factor"),
    ]


def test_max_calls_ends_a_program_behind_a_shell_and_a_reexport_names_the_real_file():
    here(
        train="""
        import fcntl, time, torch, pkg
        fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
        for step in range(50):
            pkg.double(torch.ones(2), step)
        time.sleep(600)
        """
    )
    recording = recorded("pkg:double", "-c", '"$0" train.py; true', sys.executable, max_calls=50, launcher=["sh"])
    assert recording.stopped and recording.crowded and recording.counts.total() == 50
    assert recording.definition.file.endswith("pkg/ops.py")
    assert subprocess.run(["flock", "--timeout", "60", "lock", "true"], check=False).returncode == 0


@pytest.mark.parametrize(
    ("function", "code", "error", "words"),
    [
        ("double", "", InputError, "name the function as"),
        ("missing.py:double", "", InputError, "no such file"),
        ("plain:double", "pass", TecoError, "never loaded plain"),
        ("plain:double", "import plain", InputError, "defines no double"),
        ("plain:Thing", "import plain", InputError, "is a class"),
        ("plain:Thing.run", "import plain", InputError, "not a static or class method"),
        ("plain:value", "import plain; raise SystemExit(7)", InputError, "is a int.*status 7"),
    ],
)
def test_nothing_to_record_is_explained(function, code, error, words):
    here(plain="value = 1\nclass Thing:\n    def run(self): ...")
    with pytest.raises(error, match=words):
        capture(function, [sys.executable, "-c", code], CaptureSettings())


def test_a_taken_output_and_a_missing_program_are_refused_at_once(tmp_path):
    (taken := tmp_path / "spec.py").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        capture("pkg:double", ["no-such-program"], CaptureSettings(output=taken))
    with pytest.raises(InputError, match="cannot run no-such-program"):
        capture("pkg:double", ["no-such-program"], CaptureSettings())
    assert taken.read_text() == "mine"
