"""Tells whether the program is ready for CUDA to refuse `numpy()`, and would then download a copy.

The emulated GPU gives a view instead of refusing, so that what plain `python` runs still runs. But
a program with a fallback must get the refusal, or it would hold a view where CUDA gives a copy.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import dropwhile
from traceback import walk_stack

from placement._core.origin import is_torchs_or_ours
from placement._redirect.rewrite import files
from placement._redirect.rewrite.marks import last_name

__tracebackhide__ = True

_Block = ast.Try | ast.With
_ANY_ERROR = {"Exception", "BaseException"}


def is_type_error_expected() -> bool:
    """Return True if redirected code on the stack has a fallback for the refusal.

    A `try` above the caller's caller is unlikely to be meant for it, unless it plainly downloads.
    """
    stack = ((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
    places = dropwhile(lambda place: is_torchs_or_ours(place[0]), stack)
    is_near = True
    for depth, (file, line) in enumerate(places):
        is_near &= depth < 2 and files.is_redirected(file)
        is_a_fallback = _has_a_fallback if is_near else _downloads_after_a_type_error
        if files.is_redirected(file) and line in _lines_guarded(file, is_a_fallback):
            return True
    return False


@lru_cache(maxsize=256)
def _lines_guarded(file: str, is_a_fallback: Callable[[_Block], bool]) -> frozenset[int]:
    """Return the numbers of a file's lines that are in a `try` or `with` of the given kind."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was loaded
        return frozenset()
    return frozenset(
        line
        for block in ast.walk(tree)
        if isinstance(block, (ast.Try, ast.With)) and is_a_fallback(block)
        for line in range(block.lineno, (block.body[-1].end_lineno or 0) + 1)
    )


def _downloads_after_a_type_error(block: _Block) -> bool:
    """Return True for a fallback with a handler that names both TypeError and `cpu`."""
    handlers = map(_names_in, getattr(block, "handlers", ()))
    return any({"TypeError", "cpu"} <= names for names in handlers) and _has_a_fallback(block)


def _has_a_fallback(block: _Block) -> bool:
    """Return True if a `try` or `suppress` carries on after a TypeError, as if to download.

    Its handler names `cpu`. Or else it guards one conversion, and names that error or ignores it.
    """
    first, *rest = block.body
    is_named = isinstance(first, ast.Assign) and isinstance(first.targets[0], ast.Name)
    is_a_conversion = not rest and (is_named or isinstance(first, ast.Return))
    if isinstance(block, ast.With):
        calls = (each.context_expr for each in block.items)
        lists = (_names_in(each) for each in calls if last_name(each) == "suppress")
        return is_a_conversion and any(each & {"TypeError", *_ANY_ERROR} for each in lists)
    for handler in block.handlers:
        caught = _names_in(handler.type) if handler.type else _ANY_ERROR
        if caught & {"TypeError", *_ANY_ERROR} and not isinstance(handler.body[-1], ast.Raise):
            is_meant = "TypeError" in caught or type(handler.body[0]) in (ast.Pass, ast.Continue)
            return "cpu" in _names_in(handler) or (is_a_conversion and is_meant)
    return False


def _names_in(tree: ast.AST) -> set[str]:
    """Return the names in a piece of syntax, and its constants as text."""
    nodes = ast.walk(tree)
    return {str(n.value) if isinstance(n, ast.Constant) else last_name(n) for n in nodes}
