"""The rules that keep the tree readable."""

import ast
from collections import Counter

from tests.rewrites import ROOT

MODULES = sorted((ROOT / "teco").rglob("*.py"))


def test_no_folder_holds_more_than_15_modules():
    assert {folder: count for folder, count in Counter(path.parent for path in MODULES).items() if count > 15} == {}


def test_no_two_classes_share_a_name():
    nodes = (node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_package_says_what_it_is():
    packages = {path.with_name("__init__.py") for path in MODULES}
    assert [path for path in packages if not ast.get_docstring(ast.parse(path.read_bytes()))] == []
