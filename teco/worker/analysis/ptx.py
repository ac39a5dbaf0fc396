"""Splits PTX into basic blocks, each with the loop that it lies in."""

import re
from dataclasses import dataclass, field

from teco.worker.interpreter.dataflow import reachable

_REGISTER = re.compile(r"%[a-z]+\d+")
_BLOCK_START = re.compile(r"\$?L__(BB\d+_\d+):|// %bb\.\d+:")
_ENCLOSING_LOOP = re.compile(r"in Loop: Header=(BB\d+_\d+)")
_LIBRARY_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"[^"]*triton/language/', re.MULTILINE)
_LOCAL_ARRAY = re.compile(r"__local_depot\d+\[(\d+)\]")
_TYPE_BITS = re.compile(r"\.(?:[busf]|bf)(\d+)(x2)?$")
_VECTOR = re.compile(r"\.v(\d)\.")
_WITHOUT_RESULT = ("st.", "stmatrix", "red.", "cp.", "bar", "bra")


@dataclass(slots=True)
class Instruction:
    opcode: str  # with its modifiers: "ld.global.v4.b32"
    operands: str
    predicate: str  # "%p3", "!%p3" or ""
    line: int  # in the user's source

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def width(self) -> int:
        """The bytes that one thread moves, for an instruction that accesses memory."""
        if self.name == "cp":
            size = re.search(r"\],\s*(0x[0-9a-f]+|\d+)", self.operands)
            return int(size[1], 0) if size else 16
        bits, vector = _TYPE_BITS.search(self.opcode), _VECTOR.search(self.opcode)
        element = int(bits[1]) // (4 if bits[2] else 8) if bits else 4
        return element * (int(vector[1]) if vector else 1)

    def registers(self) -> tuple[list[str], list[str]]:
        """The registers that it writes, and those that it reads."""
        written, read = "", self.operands
        if not self.opcode.startswith(_WITHOUT_RESULT):
            written, _, read = read.partition("}" if read.startswith("{") else ",")
        return _REGISTER.findall(written), _REGISTER.findall(read + self.predicate)


@dataclass(eq=False, slots=True)
class BasicBlock:
    label: str = ""
    loop: str = ""  # the label of the innermost loop's header
    instructions: list[Instruction] = field(default_factory=list)


def basic_blocks(ptx: str) -> list[BasicBlock]:
    library_files = set(_LIBRARY_FILE.findall(ptx))
    blocks, line = [BasicBlock()], 0
    for raw in ptx.partition("\t.section")[0].split("\n"):
        text = raw.strip()
        if text.startswith("."):
            words = text.split(maxsplit=3)
            # Code inlined from Triton's library belongs to the user's line before it.
            if words[0] == ".loc" and words[1] not in library_files:
                line = int(words[2].rstrip(",")) or line
            continue
        if start := _BLOCK_START.match(text):
            blocks.append(BasicBlock(start[1] or ""))
        code, _, comment = text.partition("//")
        if "Loop Header" in comment:
            blocks[-1].loop = blocks[-1].label
        elif enclosing := _ENCLOSING_LOOP.search(comment):
            blocks[-1].loop = enclosing[1]
        for statement in code.split(";")[:-1]:
            words = statement.lstrip("{} \t").split(maxsplit=1)
            predicate = ""
            if len(words) == 2 and words[0].startswith("@"):
                predicate, words = words[0][1:], words[1].split(maxsplit=1)
            if words and words[0][0].isalpha():
                blocks[-1].instructions.append(Instruction(words[0], "".join(words[1:]), predicate, line))
    if "// %bb." not in ptx:  # before Triton 3.3, LLVM's comments are off
        blocks = [part for block in blocks for part in _split_after_branches(block)]
        _mark_loops(blocks)
    return [block for block in blocks if block.instructions or block.label]


def _split_after_branches(block: BasicBlock) -> list[BasicBlock]:
    parts = [BasicBlock(block.label)]
    for instruction in block.instructions:
        if instruction.name != "bra" and any(map(_jump_target, parts[-1].instructions[-1:])):
            parts.append(BasicBlock())
        parts[-1].instructions.append(instruction)
    return parts


def _jump_target(instruction: Instruction) -> str:
    """Inline assembly may jump too, but only within itself."""
    target = _BLOCK_START.match(f"{instruction.operands}:") if instruction.name == "bra" else None
    return target[1] if target else ""


def _mark_loops(blocks: list[BasicBlock]) -> None:
    """A block heads a loop if something jumps to it that cannot be reached without it."""
    labelled = {block.label: block for block in blocks}
    following: dict[BasicBlock, list[BasicBlock]] = {}
    preceding: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    for index, block in enumerate(blocks):
        ends = any(each.name in ("bra", "ret", "exit") and not each.predicate for each in block.instructions[-1:])
        targets = [labelled[label] for label in map(_jump_target, block.instructions[-2:]) if label]
        following[block] = targets + ([] if ends else blocks[index + 1 : index + 2])
        for target in following[block]:
            preceding[target].append(block)
    loops = {}
    for header in (block for block in blocks if block.label):
        outside = _reached(blocks[:1], following, without=header)
        if latches := [block for block in preceding[header] if block not in outside]:
            loops[header.label] = {header, *_reached(latches, preceding, without=header)}
    for label in sorted(loops, key=lambda label: -len(loops[label])):
        for block in loops[label]:
            block.loop = label


def _reached(
    start: list[BasicBlock], edges: dict[BasicBlock, list[BasicBlock]], without: BasicBlock
) -> set[BasicBlock]:
    return reachable(start, lambda block: () if block is without else edges[block]) - {without}


def without_slow_paths(blocks: list[BasicBlock]) -> list[BasicBlock]:
    """Drops the math library's code for rare inputs, such as the sine of a huge angle.

    Only that code uses local arrays, and a branch on the same source line jumps over it.
    """
    positions = {f"$L__{block.label}": index for index, block in enumerate(blocks)}
    slow = {block for block in blocks if any(".local" in each.opcode for each in block.instructions)}
    for index, block in enumerate(blocks if slow else ()):
        for branch in block.instructions[-2:]:
            skipped = blocks[index + 1 : positions.get(branch.operands, 0)]
            if not slow.isdisjoint(skipped) and all(
                each.line == branch.line for inner in skipped for each in inner.instructions
            ):
                slow.update(skipped)
    return [block for block in blocks if block not in slow]


def local_array_bytes(ptx: str) -> int:
    """With the padding that the stack may give them."""
    return sum(-(-int(size) // 16) * 16 for size in _LOCAL_ARRAY.findall(ptx))
