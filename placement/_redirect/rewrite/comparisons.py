"""Which comparisons may concern a device. This module imports no torch."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from placement._redirect.rewrite.marks import (
    is_a_plain_literal,
    is_pytests,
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
    """Return what the comparison gives as it was written."""
    return _FUNCTIONS[how](left, right)


class DeviceTypes:
    """The expressions of one file that may hold a device's type or text."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._variables: set[str] = set()
        for node in nodes:
            if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if self._is_one(node.value):
                    self._variables.update(filter(None, map(last_name, targets)))

    def test_in(self, node: ast.AST) -> Test | None:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_plain = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
            is_one = node.func.attr == "startswith" and is_plain and self._is_one(node.func.value)
            return Test("startswith", True) if is_one and not node.keywords else None
        if not (isinstance(node, ast.Compare) and len(node.ops) == 1):
            return None
        if how := _OPERATORS.get(type(node.ops[0])):
            left, right = node.left, node.comparators[0]
            if self._is_tested(left, right):
                return Test(how, True)
            if self._is_tested(right, left):
                return Test(how, False)
        return None

    def names_in(self, node: ast.Match) -> list[str]:
        """Return the texts that its cases look for, in order, if its subject is a device's type."""
        parts = (part for case in node.cases for part in ast.walk(case.pattern))
        values = (part.value for part in parts if isinstance(part, ast.Constant))
        return [v for v in values if isinstance(v, str)] if self._is_one(node.subject) else []

    def _is_tested(self, node: ast.expr, against: ast.expr) -> bool:
        if is_a_plain_literal(against) or getattr(against, "value", None) in ("cuda", "cpu"):
            return False
        # Of any other object's `type`, only a test that spells out a name is worth a call.
        spells_a_name = not isinstance(against, (ast.Name, ast.Attribute, ast.Call))
        return self._is_one(node) or (_is_a_type_field(node) and spells_a_name)

    def _is_one(self, node: ast.expr) -> bool:
        if isinstance(node, ast.IfExp):
            return self._is_one(node.body) or self._is_one(node.orelse)
        if isinstance(node, ast.Call):
            return last_name(node) == "str" and any(map(_may_be_one, node.args))
        if isinstance(node, ast.Attribute) and _is_a_type_field(node):
            return _may_be_one(node.value)
        name = last_name(node)
        return name in self._variables or name.endswith("device_type")


def _is_a_type_field(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "type"


def _may_be_one(node: ast.expr) -> bool:
    return may_be_a_device(node) or last_name(node) in ("d", "dev")


def may_be_of_two_devices(node: ast.Compare) -> bool:
    operands = node.left, *node.comparators
    is_an_equality = all(isinstance(each, (ast.Eq, ast.NotEq)) for each in node.ops)
    has_a_literal = any(isinstance(each, ast.Constant) for each in operands)
    may_be_one = is_pytests(node.left) or any(map(_may_be_one, operands))
    return is_an_equality and may_be_one and not has_a_literal
