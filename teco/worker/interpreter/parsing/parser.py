"""Parses TTIR and TTGIR as MLIR prints them: one op to a line, and a region opened by a line's last brace."""

import re
from collections import ChainMap
from dataclasses import replace
from functools import lru_cache

from teco.worker.interpreter.parsing.nodes import Block, IrFunction, IrModule, Op, Region, Successor, Type, Value
from teco.worker.interpreter.parsing.syntax import (
    STRING,
    Locations,
    closing_bracket,
    parse_attributes,
    parse_type,
    parse_types,
    split_outside_brackets,
    unquote,
)

_NAME = r"[\w.$-]+"
_HEAD = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_USE = re.compile(rf"%({_NAME}(?:#\d+)?)")
_BINDING = re.compile(rf"%({_NAME}) = %({_NAME}(?:#\d+)?)")
_SUCCESSOR = re.compile(r"\^(\w+)(?:\(([^:]*):)?")
_TOKEN = re.compile(
    rf"%(?P<use>{_NAME}(?:#\d+)?)|(?P<dictionary>\{{)|@(?P<callee>{STRING}|{_NAME})"
    rf"|(?P<key>\w+) = (?P<value>[\w.]+)|(?P<word>{STRING}|-?\w[\w.]*)"
)
_FUNCTION = re.compile(rf"tt\.func (?:(\w+) )?@({STRING}|{_NAME})")
_UNKNOWN = Type("unknown")


class ParseError(ValueError):
    """The text is not Triton IR in a form that this parser knows."""


@lru_cache(maxsize=64)
def parse_module(text: str) -> IrModule:
    """The tree is cached and shared between callers, who must not change it."""
    parser = _Parser(text)
    try:
        return parser.module()
    except (ValueError, IndexError, KeyError) as error:
        raise ParseError(f"cannot parse the IR at `{parser.current_line()[:200]}`: {error}") from error


def _strip_location(line: str) -> tuple[str, str]:
    start = line.rfind(" loc(")
    if start < 0 or not line.endswith(")") or line.count("(", start) != line.count(")", start):
        return line, ""
    return line[:start], line[start + 5 : -1]


@lru_cache(maxsize=4096)
def _result_types(name: str, signature: str, count: int) -> tuple[Type, ...]:
    """Many ops print only their operands' types, from which the results' follow."""
    if name.partition(".")[2].startswith("async_"):
        return (Type("!ttg.async.token"),) * count
    for separator in (" -> ", " to "):
        parts = split_outside_brackets(signature, separator)
        if len(parts) > 1:
            types = parse_types(parts[-1])
            return types * 2 if name == "tt.split" else (types + (_UNKNOWN,) * count)[:count]
    types = parse_types(signature)
    if not types:
        return (Type("i1") if name == "arith.constant" else _UNKNOWN,) * count
    if name == "tt.load":
        return (replace(types[0], is_pointer=False, container=""),)
    if name in ("arith.cmpi", "arith.cmpf"):
        return (replace(types[0], element="i1"),)
    if name == "tt.make_tensor_descriptor":
        return (replace(types[-1], container="tensordesc"),)
    if name == "tt.addptr":
        return types[:1]
    if name == "tt.unsplat":
        return (replace(types[0], shape=(), encoding=""),)
    return types if len(types) == count else types[-1:] * count


class _Parser:
    def __init__(self, text: str) -> None:
        self._lines: list[str] = []
        self._next = 0
        self._aliases: dict[str, str] = {}
        locations: dict[str, str] = {}
        for raw in text.split("\n"):
            line = raw.strip()
            if line.startswith(("#", "!")):
                name, _, definition = line.partition(" = ")
                (locations if definition.startswith("loc(") else self._aliases)[name] = definition
            elif line and not line.startswith("//"):
                self._lines.append(line)
        self._locations = Locations(locations)
        self._scope: ChainMap[str, Value] = ChainMap()
        self._used_early: dict[str, Value] = {}  # blocks need not be printed in the order that they run

    def current_line(self) -> str:
        return self._lines[self._next - 1] if self._lines else ""

    def module(self) -> IrModule:
        header = self._take()
        if not header.startswith("module"):
            raise ValueError("expected a module")
        attributes = {}
        if " attributes {" in header:
            attributes = parse_attributes(header[header.index("{") + 1 : header.rindex("}")])
        functions = {}
        while not (line := self._take()).startswith("}"):
            if (match := _FUNCTION.match(line)) and line.endswith("{"):
                function = self._function(line, match)
                functions[function.name] = function
        if not any(function.is_public for function in functions.values()):
            raise ValueError("the module has no kernel")
        return IrModule(functions, attributes, self._aliases)

    def _take(self) -> str:
        if self._next == len(self._lines):
            raise ValueError("the text ends early")
        self._next += 1
        return self._lines[self._next - 1]

    def _function(self, line: str, match: re.Match[str]) -> IrFunction:
        body, closing = self._region(self._parameters(line, match.end()))
        if self._used_early:
            raise ValueError(f"%{next(iter(self._used_early))} is never defined")
        for value in body.blocks[0].arguments:
            value.is_parameter = True
        location = self._locations.resolve(_strip_location(closing)[1])
        return IrFunction(unquote(match[2]), match[1] != "private", body, location)

    def _parameters(self, line: str, opening: int) -> list[Value]:
        parameters = []
        for text in split_outside_brackets(line[opening + 1 : closing_bracket(line, opening)], ","):
            name, _, rest = _strip_location(text)[0].partition(": ")
            type_text, *dictionary = split_outside_brackets(rest, " {")
            attributes = parse_attributes(dictionary[0][:-1]) if dictionary else {}
            parameters.append(Value(name[1:], parse_type(type_text), None, attributes))
        return parameters

    def _region(self, arguments: list[Value]) -> tuple[Region, str]:
        """Reads up to the closing brace, and returns the line that holds it too."""
        self._scope = self._scope.new_child()
        block = Block("", list(map(self._define, arguments)))
        region = Region([block])
        while not (line := self._take()).startswith("}"):
            if not line.startswith("^"):
                block.ops.append(self._op(line))
                continue
            if block.ops:
                block = Block()
                region.blocks.append(block)
            block.label = re.split(r"[(:]", line[1:], maxsplit=1)[0]
            if line[len(block.label) + 1] == "(":
                block.arguments = list(map(self._define, self._parameters(line, len(block.label) + 1)))
        self._scope = self._scope.parents
        return region, line

    def _define(self, value: Value) -> Value:
        if early := self._used_early.pop(value.name, None):
            early.type, early.producer = value.type, value.producer
            value = early
        self._scope.maps[0][value.name] = value
        return value

    def _use(self, name: str) -> Value:
        for names in self._scope.maps:
            if name in names:
                return names[name]
        return self._used_early.setdefault(name, Value(name, _UNKNOWN))

    def _op(self, line: str) -> Op:
        opens_region = line.endswith("{")
        line, location = (line[:-1].rstrip(" ("), "") if opens_region else _strip_location(line)
        match = _HEAD.match(line)
        if not match:
            raise ValueError("expected an operation")
        op, text = Op(match[2]), match[3]
        if not opens_region and op.name == "ttg.warp_specialize":
            opens_region = self._take() == "default {"
        if opens_region:
            signature, location = self._op_with_regions(op, text)
        elif op.name.startswith("cf."):
            signature = ""
            self._branch(op, text)
        else:
            signature = self._operands(op, text)
        op.location, op.column, op.in_library = self._locations.resolve_fully(location)
        if match[1]:
            names: list[str] = []
            for group in match[1].split(", "):
                name, _, count = group[1:].partition(":")
                names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
            types = _result_types(op.name, signature, len(names))
            op.results = tuple(self._define(Value(name, type_, op)) for name, type_ in zip(names, types, strict=True))
        return op

    def _operands(self, op: Op, text: str) -> str:
        """Fills in the operands, attributes and keywords, and returns the text of the types."""
        if "{" in text or '"' in text:
            text, *rest = split_outside_brackets(text, " : ")
            signature = rest[-1] if rest else ""
            text = " ".join([text, *rest[:-1]])
            if not rest and len(parts := split_outside_brackets(text, " -> ")) == 2:
                text, signature = parts  # inline assembly without operands has only a result type
        else:
            text, _, signature = text.partition(" : ")
        if op.name == "arith.constant":
            op.attributes["value"] = text.rpartition("} ")[2].strip()
            return signature
        operands, keywords, position = list(op.operands), [], 0
        while token := _TOKEN.search(text, position):
            position = token.end()
            if token.lastgroup == "use":
                operands.append(self._use(token["use"]))
            elif token.lastgroup == "dictionary":
                position = closing_bracket(text, token.start())
                op.attributes.update(parse_attributes(text[token.end() : position]))
            elif token.lastgroup == "callee":
                op.attributes["callee"] = unquote(token["callee"])
            elif token.lastgroup == "value":
                op.attributes[token["key"]] = token["value"]
            else:
                keywords.append(unquote(token["word"]))
        op.operands, op.keywords = tuple(operands), op.keywords + tuple(keywords)
        return signature

    def _branch(self, op: Op, text: str) -> None:
        op.operands = tuple(map(self._use, _USE.findall(text.partition("^")[0])))
        op.successors = tuple(
            Successor(label, tuple(map(self._use, _USE.findall(operands))))
            for label, operands in _SUCCESSOR.findall(text)
        )

    def _op_with_regions(self, op: Op, text: str) -> tuple[str, str]:
        arguments: list[Value] = []
        if op.name in ("scf.for", "scf.while"):
            bindings = _BINDING.findall(text)
            operands = [self._use(initial) for _, initial in bindings]
            arguments = [Value(name, value.type) for (name, _), value in zip(bindings, operands, strict=True)]
            if op.name == "scf.for":
                operands[1:1] = map(self._use, _USE.findall(text)[2:4])
            op.operands = tuple(operands)
        else:
            self._operands(op, text.partition(" -> ")[0])
        signature = ""
        if " -> " in text:
            results = text.partition(" -> ")[2].partition(" attributes")[0]
            signature = f"() -> {results}"
        while True:
            region, closing = self._region(arguments)
            op.regions.append(region)
            while closing == "}" and self._lines[self._next].startswith("partition"):
                closing = self._take()  # ttg.warp_specialize gives each further region a header line
            if not closing.endswith("{"):
                break
            arguments = self._parameters(closing, closing.index("(")) if "(%" in closing else []
        closing, location = _strip_location(closing)
        trailing = self._operands(op, " " + closing[1:].lstrip(")").replace(" attributes ", " ") + " ")
        return trailing.strip() or signature, location
