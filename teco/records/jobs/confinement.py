"""What a job that runs model-written or stored code may do, and which files count as secrets."""

import re
from dataclasses import dataclass
from typing import Literal

SETTING = "TECO_CONFINE"
_SECRET_FILE = re.compile(
    r"\.env(rc|[._-].*)?|.*\.env|\.(git|hg|svn|ssh|aws|azure|gnupg|kube|docker|netrc|pypirc|npmrc|git-credentials)"
    r"|.*\.(pem|key|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)|\.?(secrets?|credentials)\.(json|toml|ya?ml|ini|cfg|txt)"
    r"|\.(secrets?|credentials)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AccessAttempt:
    """Something that code did, or tried, beyond what every confined job may do."""

    action: Literal["read", "write", "import", "run", "network"]
    target: str  # a real path, a program or an address; for `import`, the folder that modules came from


@dataclass(frozen=True)
class Accesses:
    """The last reply of a job in `learn` mode, if it has any."""

    seen: tuple[AccessAttempt, ...]


@dataclass(frozen=True)
class Confinement:
    # `learn` is for the user's own code: it refuses nothing. `off` only watches the files of other jobs.
    mode: Literal["enforce", "learn", "off"] = "enforce"
    readable: tuple[str, ...] = ()  # by the user's word, so with any secrets in them
    writable: tuple[str, ...] = ()
    precedents: tuple[AccessAttempt, ...] = ()  # of the original and its spec


@dataclass(frozen=True)
class ConfinedCommand:
    """A command that is to run confined, with `folder` as its own."""

    words: tuple[str, ...]
    folder: str
    confinement: Confinement
    projects: tuple[str, ...] = ()


def is_secret(name: str) -> bool:
    """By the name of a file or a folder."""
    return _SECRET_FILE.fullmatch(name) is not None
