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
_BY_FORMAT = re.compile(r"\{\w*(![rs])?\}(:(\d+|\{[^{}]*\}))?")  # "{}", "{}:0" or "{}:{}"
_FIELD_BY_FORMAT = re.compile(r"\{\w*\.(type|index)[!:}]")
_OPTION = re.compile(r"--[\w-]*device[= ]$")  # in a command line for a child
_BY_PERCENT = re.compile(r"%(\(\w+\))?[rs](:(\d+|%(\(\w+\))?[dis]))?")


def named_value(node: ast.AST) -> tuple[Any, str | int] | None:
    """Locate the value whose name this node gives, with at most an index after it.

    Return the node or list that holds the value, and its field or position there, or else None.
    """
    match node:
        case ast.Call(func=ast.Name(id=name), args=[value]) if name in _FUNCTIONS:
            return None if isinstance(value, ast.Starred) else (node.args, 0)
        case ast.Call(func=ast.Attribute(attr=name), args=[]) if name in _METHODS:
            return node.func, "value"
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


def fills_a_naming_template(node: ast.AST) -> bool:
    """Return True for a `"...".format(...)` or `"..." % x` that may give a device's name."""
    match node:
        case ast.Call(func=method):
            return is_a_naming_method(method)
        case ast.BinOp(ast.Constant(str(text)), ast.Mod()):
            return bool(_BY_PERCENT.fullmatch(text))
    return False


def is_a_naming_method(node: ast.AST) -> bool:
    """Return True for the `format` of a template that is a name alone, or reads a device's type."""
    match node:
        case ast.Attribute(ast.Constant(str(text)), "format" | "format_map"):
            return bool(_BY_FORMAT.fullmatch(text) or _FIELD_BY_FORMAT.search(text))
    return False


def converters_in(call: ast.Call) -> list[ast.expr]:
    """Return `f` in `map(f)`, `groupby(key=f)` or `dumps(default=f)`, if it may name a device.

    Anywhere else, as in `field(default=str)`, the object itself may be meant.
    """
    name = last_name(call)
    if name in ("dump", "dumps"):
        given = [each.value for each in call.keywords if each.arg == "default"]
    else:
        given = call.args[:1] if name == "map" and isinstance(call.func, ast.Name) else []
    if name == "groupby":
        given = [each.value for each in call.keywords if each.arg == "key"]
    return [each for each in given if _may_name_a_device(each)]


def _may_name_a_device(function: ast.expr) -> bool:
    """Return True for `str`, `repr`, `format` and `attrgetter("type")`."""
    match function:
        case ast.Name("str" | "repr" | "format"):
            return True
        case ast.Call(args=[ast.Constant("type" | "index")]):
            return last_name(function) == "attrgetter"
    return False
