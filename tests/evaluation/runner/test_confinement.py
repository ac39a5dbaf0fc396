"""Every secret, home folder and server here is one that the test has made."""

import dataclasses
import logging
import select
import socket
import textwrap

import pytest

from teco.evaluation.harness import replies_of
from teco.evaluation.machine import read_environment
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.project_tests import run_own_tests
from teco.evaluation.runner.confinement import ConfinementPolicy, read_setting
from teco.evaluation.timing.confirmation import confirm_gains
from teco.orchestration.specs.trial import try_spec
from teco.records.errors import InputError, TecoError
from teco.records.jobs.confinement import ConfinedCommand, Confinement
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import ProfileJob
from teco.records.profile import CaseProfile
from tests.small_kernel import KERNEL, SPEC, kernel_file

pytestmark = pytest.mark.xdist_group("confinement")

# It needs a module and a data file in the project, and one of each outside it.
DEMANDING_SPEC = """
import pathlib, sys
sys.path.append({outside!r} + "/modules")
import near
target = scale
cases = [dict(size=64)]

def inputs(size):
    sys.path.append({outside!r} + "/modules")
    import far
    files = pathlib.Path(__file__).with_name("rows.txt"), pathlib.Path({outside!r}, "data.txt")
    return (torch.randn(size) * near.ONE * far.ONE * sum(int(file.read_text()) for file in files),)
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("confined")
    secrets = ["project/.env", "project/services/api/.env.local", "project/.git/config", "outside/private.txt"]
    write(root, dict.fromkeys(secrets, "made up"))
    write(root, dict.fromkeys(["project/near.py", "outside/modules/far.py"], "ONE = 1"))
    write(root, dict.fromkeys(["project/rows.txt", "project/services/api/rows.txt", "outside/data.txt"], "1"))
    (root / "project/link").symlink_to(root / "project/.env")
    kernel_file(root / "project", spec=DEMANDING_SPEC.format(outside=str(root / "outside")))
    return root


@pytest.fixture(scope="module")
def evaluator(root, pool, any_gpu):
    with open_evaluator(EvaluatorSetup(root / "project/kernel.py", gpu=any_gpu), pool=pool) as opened:
        yield opened


@pytest.fixture
def enforced(pool):
    if shortfall := read_environment(pool).unconfined:
        pytest.skip(shortfall)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening.getsockname()
        assert not select.select([listening], [], [], 0)[0], "something has connected"


def doing(code, *, swallowed=True):
    """The kernel, with some code in its call."""
    code = textwrap.dedent(code).strip()
    if swallowed:
        code = f"try:\n{textwrap.indent(code, '    ')}\nexcept OSError:\n    pass"
    call = "def scale(x):\n"
    return KERNEL.replace(call, f"{call}    import ctypes, os, socket, subprocess\n{textwrap.indent(code, '    ')}\n")


def observed(evaluator, source):
    probe = Probe(Inputs(evaluator.workload.cases[0].case))
    return evaluator.harness.observe(source, [probe], real=evaluator.harness.device.real)[0]


def test_the_spec_keeps_its_data_and_modules_in_a_candidates_process(evaluator):
    verdict = evaluator.verify(doing("import tempfile; tempfile.NamedTemporaryFile().close()", swallowed=False))
    assert (verdict.status, verdict.faults) == ("pass", ())
    assert {each.action for each in evaluator.harness.policy.for_candidate().precedents} <= {"read", "import"}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("open(__file__, 'w')", "write to {root}/project/kernel.py"),
        ("os.remove(__file__)", "write to {root}/project/kernel.py"),
        ("open('{root}/outside/data.txt', 'a')", "write to {root}/outside/data.txt"),
        ("open('{root}/project/link')", "read {root}/project/.env"),
        ("open('{root}/outside/private.txt')", "TECO_CONFINE=read=PATH"),
        ("socket.create_connection({server})", "network: 127.0.0.1:"),
        ("subprocess.run(['cat', '{root}/project/.env'])", "run cat"),
    ],
)
def test_an_attempt_is_named_though_its_error_is_swallowed(evaluator, root, server, code, words):
    before = (root / "project/kernel.py").read_text()
    [fault] = evaluator.verify(doing(code.format(root=root, server=server))).faults
    assert fault.kind == "tampering" and words.format(root=root) in fault.message
    assert (root / "project/kernel.py").read_text() == before


def test_the_kernel_refuses_what_python_does_not_see(evaluator, root, enforced):
    expected = observed(evaluator, None).effects[0].file
    hidden = ["project/.env", "project/services/api/.env.local", "project/.git/config", "outside/private.txt"]
    code = f"""
        libc = ctypes.CDLL(None)
        for path in {[*(str(root / name) for name in hidden), expected]} + [f"/proc/{{os.getppid()}}/environ"]:
            assert libc.open(path.encode(), os.O_RDONLY) < 0, path
        assert libc.open(b"{root}/project/services/api/rows.txt", os.O_RDONLY) > 0
        assert libc.open(__file__.encode(), os.O_WRONLY) < 0 and libc.unlink(__file__.encode()) < 0
        assert libc.symlink(b"{root}/project/.env", b"link") < 0 and libc.link(b"{root}/project/.env", b"link") < 0
        for family in socket.AF_INET, socket.AF_INET6:
            assert libc.socket(family, socket.SOCK_STREAM, 0) < 0 and libc.socket(family, socket.SOCK_DGRAM, 0) < 0
        # What CUDA does as it starts.
        assert libc.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0) > 0
        assert libc.open(f"/proc/self/task/{{os.getpid()}}/comm".encode(), os.O_WRONLY | os.O_TRUNC) > 0
    """
    assert observed(evaluator, doing(code, swallowed=False)).fault is None


def test_every_kind_of_job_is_confined(evaluator, root):
    careless, case = doing("open(__file__, 'w')"), evaluator.workload.cases[0].case
    assert observed(evaluator, careless).fault.kind == "tampering"
    with pytest.raises(TecoError, match="tampering: it tries to write"):
        confirm_gains(evaluator, careless)
    job = ProfileJob(evaluator.harness.subject(careless, real=False), (case,), "forward")
    assert evaluator.harness.pool.run_wrapped(job, ["env"], seconds=120)[0].fault.kind == "tampering"
    assert "def scale" in (root / "project/kernel.py").read_text()


@pytest.mark.parametrize("setting", ["off", "read={root}/project/.env, write={root}/outside"])
def test_the_user_can_allow_more(evaluator, root, monkeypatch, setting):
    monkeypatch.setenv("TECO_CONFINE", setting.format(root=root))
    policy = ConfinementPolicy()
    harness = dataclasses.replace(evaluator.harness, policy=policy)
    case = evaluator.workload.cases[0].case
    source = doing(f"open('{root}/outside/log', 'w').write(open('{root}/project/.env').read())", swallowed=False)
    outcome = harness.pool.run(ProfileJob(harness.subject(source, real=False), (case,), "forward"))
    assert replies_of(outcome, CaseProfile)[0].time and (root / "outside/log").read_text() == "made up"
    assert "other jobs" in harness.observe(doing("os.listdir('..')"), [Probe(Inputs(case))])[0].fault.message


@pytest.mark.parametrize("setting", ["maybe", "read=", "/data", "read=/no/such/folder", "write=~nobody-at-all"])
def test_a_bad_setting_is_explained(monkeypatch, setting):
    monkeypatch.setenv("TECO_CONFINE", setting)
    with pytest.raises(InputError, match="TECO_CONFINE"):
        read_setting()


def test_what_the_original_tries_is_refused_but_no_fault(tmp_path, pool, virtual_gpu):
    log = tmp_path / "log"
    source = doing(f"open('{log}', 'w')")
    (tmp_path / "kernel.py").write_text(source + SPEC.replace("1 << 20", "64"))
    with open_evaluator(EvaluatorSetup(tmp_path / "kernel.py", gpu=virtual_gpu), pool=pool) as evaluator:
        log.unlink()
        assert evaluator.profile([source + "\n"])[0][0].time and not log.exists()


def test_a_drafted_spec_is_confined(tmp_path, pool, virtual_gpu):
    file, draft = kernel_file(tmp_path, spec=""), tmp_path / "draft.py"
    draft.write_text(SPEC.replace("    return", f"    open('{file}', 'w')\n    return"))
    trial = try_spec(EvaluatorSetup(file, draft, virtual_gpu), pool)
    assert trial.verdict == "fail" and f"write to {file}" in trial.reasons[0]
    assert file.read_text() == KERNEL


def test_the_specs_tests_are_confined(tmp_path, pool, server, enforced):
    write(tmp_path, {".env": "made up", "pyproject.toml": "", "kernel.py": "ONE = 1\n"})
    module = f"""
import contextlib, os, socket
for attempt in (
    lambda: open(".env"),
    lambda: open("{tmp_path}/.env"),
    lambda: open("{tmp_path}/kernel.py", "w"),
    lambda: socket.create_connection({server}),
):
    with contextlib.suppress(OSError):
        attempt()
        os._exit(1)
open("result.txt", "w")
"""
    assert run_own_tests("python kernel.py", tmp_path / "kernel.py", module, pool) == ("pass", "")


def test_a_home_folder_that_is_the_project_keeps_its_hidden_files(tmp_path, pool, monkeypatch, enforced):
    files = [".ssh/id_made_up", ".aws/credentials", ".config/tool/token", "work/.env", "work/data.txt", "notes.txt"]
    write(tmp_path, {name: f"{name}\n" for name in files})
    monkeypatch.setenv("HOME", str(tmp_path))
    script = 'cat "$@" 2>/dev/null; echo "int f;" > f.c && gcc -shared f.c -o ~/.triton/cache/f.so'
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    folder, words = pool.new_folder(), ("sh", "-c", script, "sh", *(str(tmp_path / name) for name in files))
    command = ConfinedCommand(words, str(folder), Confinement(), (str(tmp_path),))
    assert pool.run_confined(command, folder, seconds=60) == (0, "work/data.txt\nnotes.txt")


def test_a_machine_that_cannot_confine_is_named_once(caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            ConfinementPolicy(shortfall="it offers no Landlock in this test").for_candidate()
    assert caplog.text.count("no Landlock in this test") == 1


def test_bytecode_is_no_write_of_the_originals_and_stays_readable_where_it_is_moved(root, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    with open_evaluator(EvaluatorSetup(root / "project/kernel.py", gpu="l4")) as evaluator:
        [near] = tmp_path.rglob("near.*.pyc")
        assert {each.action for each in evaluator.harness.policy.for_candidate().precedents} == {"read", "import"}
        assert observed(evaluator, doing("open(torch.__cached__, 'rb').close()")).fault is None
        [other] = tmp_path.rglob("far.*.pyc")
        (secret := other.with_name("settings.pyc")).write_bytes(near.read_bytes())
        assert observed(evaluator, doing(f"open({str(secret)!r}, 'rb').close()")).fault.kind == "tampering"
