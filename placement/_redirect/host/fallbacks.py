"""Tells whether the program is ready for CUDA to refuse `numpy()`, and would then download a copy.

The emulated GPU gives a view instead of refusing, so that what plain `python` runs still runs. But
a program with a fallback must get the refusal, or it would hold a view where CUDA gives a copy.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from itertools import dropwhile, islice, takewhile
from traceback import walk_stack

from placement._core.origin import is_torchs_or_ours
from placement._redirect.rewrite import files
from placement._redirect.rewrite.marks import last_name

__tracebackhide__ = True

_ANY_ERROR = {"Exception", "BaseException"}


def is_type_error_expected() -> bool:
    """Return True if the calling code is redirected, and it or its caller has a fallback.

    A `try` that is further up is unlikely to be meant for this.
    """
    stack = ((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
    places = islice(dropwhile(lambda place: is_torchs_or_ours(place[0]), stack), 2)
    redirected = takewhile(lambda place: files.is_redirected(place[0]), places)
    return any(line in _lines_with_a_fallback(file) for file, line in redirected)


@lru_cache(maxsize=256)
def _lines_with_a_fallback(file: str) -> frozenset[int]:
    """Return the numbers of a file's lines that are in a block with a fallback for a TypeError."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was loaded
        return frozenset()
    return frozenset(
        line
        for block in ast.walk(tree)
        if isinstance(block, (ast.Try, ast.With)) and _has_a_fallback(block)
        for line in range(block.lineno, (block.body[-1].end_lineno or 0) + 1)
    )


def _has_a_fallback(block: ast.Try | ast.With) -> bool:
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
