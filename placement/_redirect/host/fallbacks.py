"""Tells whether the program is ready for CUDA to refuse `numpy()`, and would then download a copy.

The emulated GPU gives a view instead of refusing, so that what plain `python` runs still runs. A
program with a fallback must get the refusal, or it would hold a view where CUDA gives it a copy.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from itertools import dropwhile
from traceback import walk_stack

from placement._core.origin import is_torchs_or_ours
from placement._redirect.rewrite import files
from placement._redirect.rewrite.marks import last_name

__tracebackhide__ = True

_ANY_ERROR = ("Exception", "BaseException")


def is_type_error_expected() -> bool:
    """Return True if the caller is redirected code, inside a `try` that falls back on a TypeError.

    The `try` may be in any redirected frame on the stack.
    """
    stack = ((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
    places = list(dropwhile(lambda place: is_torchs_or_ours(place[0]), stack))
    if not (places and files.is_redirected(places[0][0])):  # such code takes it for a CPU tensor
        return False
    return any(files.is_redirected(file) and line in _tried_lines(file) for file, line in places)


@lru_cache(maxsize=256)
def _tried_lines(file: str) -> frozenset[int]:
    """Return the numbers of a file's lines that are in a `try` with a fallback for a TypeError."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was loaded
        return frozenset()
    blocks = (each for each in ast.walk(tree) if isinstance(each, ast.Try))
    return frozenset(
        line
        for block in blocks
        if any(map(_is_a_fallback, block.handlers))
        for line in range(block.lineno, (block.body[-1].end_lineno or 0) + 1)
    )


def _is_a_fallback(handler: ast.ExceptHandler) -> bool:
    """Return True if the handler catches a TypeError, and names that or `cpu`, and carries on."""
    caught = {last_name(each) for each in ast.walk(handler.type)} if handler.type else {"Exception"}
    nodes = [node for each in handler.body for node in ast.walk(each)]
    downloads = any("cpu" in (last_name(each), getattr(each, "value", None)) for each in nodes)
    is_meant = "TypeError" in caught or (downloads and not caught.isdisjoint(_ANY_ERROR))
    return is_meant and not isinstance(handler.body[-1], ast.Raise)
