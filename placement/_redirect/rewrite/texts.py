"""Finds where a program may turn a device into its name. This module imports no torch.

The name may be tested, or used as a device again, so it must be CUDA's. A longer text is a message,
and shows the real device.
"""

from __future__ import annotations

import ast
import re
from itertools import pairwise
from typing import Any

from placement._redirect.rewrite.marks import last_name

_FUNCTIONS = ("str", "repr", "format", "ascii")
_METHODS = ("__str__", "__repr__")
_BY_FORMAT = re.compile(r"\{0?(![rs])?\}(:(\d+|\{[^{}]*\}))?")  # "{}", "{}:0" or "{}:{}"
_OPTION = re.compile(r"--[\w-]*device[= ]$")  # in a command line for a child
_BY_PERCENT = re.compile(r"%[rs](:(\d+|%[dis]))?")


def named_value(node: ast.AST) -> tuple[Any, str | int] | None:
    """Locate the value whose name this node gives, with at most an index after it.

    Return the node or list that holds the value, and its field or position there, or else None.
    """
    match node:
        case ast.Call(func=ast.Name(id=name), args=[value]) if name in _FUNCTIONS:
            return None if isinstance(value, ast.Starred) else (node.args, 0)
        case ast.Call(func=ast.Attribute(attr=name), args=[]) if name in _METHODS:
            return node.func, "value"
        case ast.Call(func=ast.Attribute(ast.Constant(str(text)), "format"), args=[value, *_]):
            is_a_name = _BY_FORMAT.fullmatch(text) and not isinstance(value, ast.Starred)
            return (node.args, 0) if is_a_name else None
        case ast.Call(ast.Attribute(ast.Constant(str(text)), "format"), [], [named]):
            return (named, "value") if text == f"{{{named.arg}}}" else None
        case ast.BinOp(ast.Constant(str(text)), ast.Mod(), right) if _BY_PERCENT.fullmatch(text):
            items = getattr(right, "elts", None) if isinstance(right, ast.Tuple) else None
            is_listed = items and not isinstance(items[0], ast.Starred)
            return (items, 0) if is_listed else (node, "right")
        case ast.JoinedStr([ast.FormattedValue() as first, *_]):
            text = "".join(
                str(each.value) if isinstance(each, ast.Constant) else "{}" for each in node.values
            )
            if _BY_FORMAT.fullmatch(text):
                return first, "value"
    for before, value in pairwise(node.values) if isinstance(node, ast.JoinedStr) else ():
        if (
            isinstance(value, ast.FormattedValue)
            and isinstance(before, ast.Constant)
            and _OPTION.search(str(before.value))
        ):
            return value, "value"
    return None


def converters_in(call: ast.Call) -> list[ast.expr]:
    """Return the `str` in `map(str, ...)` or `dumps(..., default=str)`, which may get a device.

    Anywhere else, as in `field(default=str)`, the class itself may be meant.
    """
    name = last_name(call)
    if name in ("dump", "dumps"):
        given = [each.value for each in call.keywords if each.arg == "default"]
    else:
        given = call.args[:1] if name == "map" and isinstance(call.func, ast.Name) else []
    return [each for each in given if isinstance(each, ast.Name) and each.id == "str"]
