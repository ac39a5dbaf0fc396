"""Follows a pointer parameter through a kernel, to the loads and stores that it reaches."""

import ast
from dataclasses import dataclass

from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.syntax import assignments, called, find_all, parameters, stored
from teco.tools.rewrites.draft import DeclinedError, address, require


@dataclass(frozen=True)
class PointerUses:
    mentions: tuple[ast.Name, ...]  # of the parameter itself, but for those that ask for its dtype
    dtype_reads: tuple[ast.Name, ...]  # of the parameter, or of a pointer that is made from it
    loads: tuple[ast.Call, ...]
    stores: tuple[ast.Call, ...]


def pointer_uses(module: KernelModule, kernel: ast.FunctionDef, parameter: str) -> PointerUses:
    """Raises DeclinedError if the kernel does anything with the pointer but move it, load and store."""
    pairs = [pair for node in ast.walk(kernel) for pair in assignments(node)]
    pointers = {parameter}
    while more := {name for target, value in pairs if _moves(value, pointers) for name in stored(target)} - pointers:
        pointers |= more
    require(pointers.intersection(parameters(kernel)) == {parameter})
    moved = {target: value for target, value in pairs if isinstance(target, ast.Name) and _moves(value, pointers)}
    mentions, dtype_reads, accesses = [], [], []
    for name in (each for each in find_all(kernel, ast.Name) if each.id in pointers):
        whole: ast.AST = name
        while isinstance(user := module.parents[whole], ast.expr) and _moves(user, pointers):
            whole = user
        match user:
            case ast.Attribute(attr=word) if whole is name and (
                word == "dtype" or (word, name.id) == ("type", parameter)
            ):
                dtype_reads.append(name)
                continue
            case ast.AugAssign(target, ast.Add() | ast.Sub()) if target is name:
                pass
            case ast.Call() if called(user) in ("load", "store") and address(user) is whole:
                accesses.append(user)
            case _ if name not in moved and whole not in moved.values():
                raise DeclinedError
        mentions += [name] * (name.id == parameter)
    loads, stores = (tuple(each for each in accesses if called(each) == word) for word in ("load", "store"))
    return PointerUses(tuple(mentions), tuple(dtype_reads), loads, stores)


def _moves(node: ast.expr, pointers: set[str]) -> bool:
    """Whether it is one of the pointers, plus or minus something."""
    match node:
        case ast.Name(name):
            return name in pointers
        case ast.BinOp(left, ast.Add(), right):
            return _moves(left, pointers) or _moves(right, pointers)
        case ast.BinOp(inner, ast.Sub()) | ast.Subscript(inner):
            return _moves(inner, pointers)
    return False
