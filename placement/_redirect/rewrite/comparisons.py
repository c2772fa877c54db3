"""Finds the comparisons that may concern a device. This module imports no torch."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from placement._redirect.rewrite.marks import (
    is_a_plain_literal,
    is_pytest_temporary,
    last_name,
    may_be_a_device,
)

__tracebackhide__ = True

_OPERATORS = {ast.Eq: "==", ast.NotEq: "!=", ast.In: "in", ast.NotIn: "not in"}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "in": lambda part, whole: part in whole,
    "not in": lambda part, whole: part not in whole,
    "startswith": lambda text, start: text.startswith(start),
}


class Test(NamedTuple):
    """A comparison of a device's type or text, which may be looking for the real vendor."""

    how: str
    is_on_the_left: bool


def compare(left: Any, right: Any, how: str, *_: object) -> Any:
    """Evaluate a comparison as it was written. `how` is its operator, such as "==" or "in"."""
    return _FUNCTIONS[how](left, right)


class DeviceTypes:
    """Finds the expressions of one file that may hold a device's type or string."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        """Collect the file's variables that are assigned a device's type or string."""
        self._variables: set[str] = set()
        for node in nodes:
            if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if self._may_be_a_device_type(node.value):
                    self._variables.update(filter(None, map(last_name, targets)))

    def test_in(self, node: ast.AST) -> Test | None:
        """Describe the node if it is a comparison of a device's type or string, or return None."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_plain = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
            is_one = (
                node.func.attr == "startswith"
                and is_plain
                and self._may_be_a_device_type(node.func.value)
            )
            return Test("startswith", True) if is_one and not node.keywords else None
        if not (isinstance(node, ast.Compare) and len(node.ops) == 1):
            return None
        if how := _OPERATORS.get(type(node.ops[0])):
            left, right = node.left, node.comparators[0]
            if self._may_test_the_vendor(left, right):
                return Test(how, True)
            if self._may_test_the_vendor(right, left):
                return Test(how, False)
        return None

    def case_strings(self, node: ast.Match) -> list[str]:
        """Return the strings in a `match`'s cases, in order, if it tests a device or its type."""
        parts = [part for case in node.cases for part in ast.walk(case.pattern)]
        values = (part.value for part in parts if isinstance(part, ast.Constant))
        classes = (last_name(part.cls) for part in parts if isinstance(part, ast.MatchClass))
        is_one = "device" in classes or self._may_be_a_device_type(node.subject)
        return [each for each in values if isinstance(each, str)] if is_one else []

    def _may_test_the_vendor(self, node: ast.expr, against: ast.expr) -> bool:
        """Return True if `node` may be a device type, and `against` a real vendor's name."""
        if is_a_plain_literal(against) or getattr(against, "value", None) in ("cuda", "cpu"):
            return False
        # Of any other object's `type`, only a test that spells out a name is worth a call.
        spells_a_name = not isinstance(against, (ast.Name, ast.Attribute, ast.Call))
        return self._may_be_a_device_type(node) or (_is_a_type_field(node) and spells_a_name)

    def _may_be_a_device_type(self, node: ast.expr) -> bool:
        """Return True if the expression may be a device's type or string."""
        if isinstance(node, ast.IfExp):
            return self._may_be_a_device_type(node.body) or self._may_be_a_device_type(node.orelse)
        if isinstance(node, ast.Call):
            return last_name(node) == "str" and any(map(_looks_like_a_device, node.args))
        if isinstance(node, ast.Attribute) and _is_a_type_field(node):
            return _looks_like_a_device(node.value)
        name = last_name(node)
        return name in self._variables or name.endswith("device_type")


def _is_a_type_field(node: ast.expr) -> bool:
    """Return True if the expression has the form `x.type`."""
    return isinstance(node, ast.Attribute) and node.attr == "type"


def _looks_like_a_device(node: ast.expr) -> bool:
    """Return True if the expression may be a device, counting the name `d`."""
    return may_be_a_device(node) or last_name(node) == "d"


def may_compare_devices(node: ast.Compare) -> bool:
    """Return True if this may be an `==` or `!=` between device objects."""
    operands = node.left, *node.comparators
    is_an_equality = all(isinstance(each, (ast.Eq, ast.NotEq)) for each in node.ops)
    has_a_literal = any(isinstance(each, ast.Constant) for each in operands)
    may_be_one = is_pytest_temporary(node.left) or any(map(_looks_like_a_device, operands))
    return is_an_equality and may_be_one and not has_a_literal
