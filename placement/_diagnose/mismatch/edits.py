"""Words the edit that moves operands where the failing line reads them."""

from __future__ import annotations

import ast
import copy
import linecache
import re
from types import TracebackType

from placement._diagnose.mismatch.source import operands


def replacements(node: ast.AST, entry: TracebackType, names: list[str], device: str) -> list[str]:
    """Of each operand, or of the whole expression if its name also stands elsewhere on the line."""
    names = list(dict.fromkeys(names))
    frame = entry.tb_frame
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    text, line = ast.get_source_segment("".join(lines), node), lines[entry.tb_lineno - 1]

    def stands_only_as_an_operand(name: str) -> bool:
        on_the_line = re.findall(rf"(?<![\w.]){re.escape(name)}(?!\w)", line)
        return 0 < len(on_the_line) <= len(_operands_called(node, [name]))

    if all(map(stands_only_as_an_operand, names)):
        return [f"replace `{name}` with to_device({name}, {device})." for name in names]
    # `deepcopy` takes what its memo has for an object, and `unparse` writes any name as it is.
    wrapped = {
        id(operand): ast.Name(f"to_device({ast.unparse(operand)}, {device})")
        for operand in _operands_called(node, names)
    }
    edited = copy.deepcopy(node, wrapped)
    old = text if text and "\n" not in text else ast.unparse(node)
    return [f"replace `{old}` with {ast.unparse(edited)}."]


def _operands_called(node: ast.AST, names: list[str]) -> list[ast.expr]:
    given = list(operands(node))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        given.append(node.func.value)
    return [each for each in given if ast.unparse(each) in names]
