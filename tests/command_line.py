"""Runs `teco` as a user would."""

import json
import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "teco", *map(str, arguments)]


def teco(*arguments, cwd, env=None):
    return subprocess.run(command(*arguments), cwd=cwd, env=env, capture_output=True, text=True, check=False)


def teco_json(*arguments, cwd, exit_code=0):
    done = teco(*arguments, "--json", cwd=cwd)
    assert done.returncode == exit_code, done.stderr
    return json.loads(done.stdout)


def gpu_flag(name):
    return ("--gpu", name) if name else ()
