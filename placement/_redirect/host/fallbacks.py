"""Tells whether the program is ready for CUDA to refuse `numpy()`, and would then download a copy.

The emulated GPU gives a view instead of refusing, so that what plain `python` runs still runs. But
a program with a fallback must not hold a view where CUDA gives it a copy.
"""

from __future__ import annotations

import ast
import linecache
import sys
from enum import IntEnum
from functools import lru_cache
from itertools import dropwhile, islice
from traceback import walk_stack

from placement._core.origin import is_torchs_or_ours
from placement._redirect.rewrite import files
from placement._redirect.rewrite.marks import last_name

__tracebackhide__ = True

_ANY_ERROR = {"Exception", "BaseException"}


class Fallback(IntEnum):
    """What the program does after a TypeError."""

    NONE = 0
    CARRIES_ON = 1  # perhaps to download, perhaps only to report the error
    DOWNLOADS = 2


def fallback_of_the_caller() -> Fallback:
    """Return how the calling code, if redirected, handles a TypeError, or its own caller does.

    A `try` that is further up is unlikely to be meant for this.
    """
    stack = ((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
    for file, line in islice(dropwhile(lambda place: is_torchs_or_ours(place[0]), stack), 2):
        if not files.is_redirected(file):  # such code takes it for a CPU tensor
            break
        if fallback := _fallbacks_by_line(file).get(line):
            return fallback
    return Fallback.NONE


@lru_cache(maxsize=256)
def _fallbacks_by_line(file: str) -> dict[int, Fallback]:
    """Return the innermost fallback for a TypeError, for each of a file's lines that has one."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was loaded
        return {}
    return {
        line: fallback
        for block in ast.walk(tree)
        if isinstance(block, (ast.Try, ast.With)) and (fallback := _fallback_of(block))
        for line in range(block.lineno, (block.body[-1].end_lineno or 0) + 1)
    }


def _fallback_of(block: ast.Try | ast.With) -> Fallback:
    """Return how a `try` or a `suppress` handles a TypeError.

    A handler of every error counts only if it ignores them, or names `cpu`.
    """
    if isinstance(block, ast.With):
        calls = (each.context_expr for each in block.items)
        lists = (_names_in(each) for each in calls if last_name(each) == "suppress")
        return Fallback(any(each & {"TypeError", *_ANY_ERROR} for each in lists))
    for handler in block.handlers:
        caught = _names_in(handler.type) if handler.type else _ANY_ERROR
        if caught & {"TypeError", *_ANY_ERROR} and not isinstance(handler.body[-1], ast.Raise):
            if "cpu" in _names_in(handler):
                return Fallback.DOWNLOADS
            return Fallback("TypeError" in caught or isinstance(handler.body[0], ast.Pass))
    return Fallback.NONE


def _names_in(tree: ast.AST) -> set[str]:
    """Return the names in a piece of syntax, and its constants as text."""
    nodes = ast.walk(tree)
    return {str(n.value) if isinstance(n, ast.Constant) else last_name(n) for n in nodes}
