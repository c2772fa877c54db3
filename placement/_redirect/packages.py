"""Decides which packages are redirected or left out by name. This module imports no torch."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Container, Iterable
from difflib import get_close_matches
from glob import escape, glob
from pathlib import Path
from typing import NoReturn

from placement._select.required import vendors_packages

# These compile Python for something other than torch, or speak to NVIDIA's driver themselves.
_COMPILERS = (
    *("triton", "numba", "taichi", "warp", "tilelang", "helion", "cutlass", "tvm", "tvm_ffi"),
    *("cupy", "cupyx", "jax", "jaxlib", "cuda", "kernels", "functorch", "torchgen"),
)
_NEVER = {"torch", "placement"}


def named_packages(added: list[str], skipped: list[str]) -> dict[str, bool]:
    """Return, by import name, whether to redirect each package that overrides the default rule.

    `added` and `skipped` are the values of `--package` and `--skip`; compilers and vendors'
    packages are skipped unless added. Raise a ValueError for an unknown name, one in both lists, or
    an added torch or placement.
    """
    known = _known_names() if added or skipped else {}
    to_add, to_skip = (
        _import_names("--package", added, known),
        _import_names("--skip", skipped, known),
    )
    if never := _NEVER & {name.partition(".")[0] for name in to_add}:
        raise ValueError(f"--package cannot name {never.pop()}, which must see the real device.")
    if both := to_add & to_skip:
        raise ValueError(f"{both.pop()} is named by both --package and --skip. Leave one out.")
    left_out = (*_COMPILERS, *vendors_packages(), *to_skip)
    return dict.fromkeys(left_out, False) | dict.fromkeys(to_add, True)


def _import_names(option: str, typed: list[str], known: dict[str, set[str]]) -> set[str]:
    """Return the lower-case import names that an option's values mean.

    A distribution's name stands for all its packages. Raise a ValueError for an unknown name.
    """
    names: set[str] = set()
    for text in (part for each in typed for part in each.split(",")):
        first, dot, rest = text.strip().rstrip(".").lower().partition(".")
        if _normalize_name(first) not in known:
            _refuse(option, text, get_close_matches(first, known, 1))
        packages = known[_normalize_name(first)]
        folders = _subfolders(sys.path, packages)
        for part in rest.split(".") if rest and folders else ():
            if part not in (there := _module_names(folders)):
                guesses = get_close_matches(part, there, 1)
                _refuse(option, text, [text.strip().lower().replace(part, n) for n in guesses])
            folders = _subfolders(folders, {part})
        names |= {f"{package}{dot}{rest}" for package in packages}
    return names


def _refuse(option: str, text: str, guesses: list[str]) -> NoReturn:
    """Raise the ValueError for an option's value that names no package."""
    guess = "".join(f" Did you mean {each!r}?" for each in guesses)
    raise ValueError(
        f"{option} {text!r} names no installed package.{guess} Give the name that is "
        "imported, and repeat the option for each package."
    )


def _subfolders(folders: Iterable[str], names: Container[str] | None = None) -> list[str]:
    """Return the folders inside these ones: all, or those with one of the lower-case `names`."""
    inside = (each for folder in folders for each in glob(os.path.join(escape(folder), "*", "")))
    return [each for each in inside if names is None or Path(each).name.lower() in names]


def _module_names(folders: list[str]) -> set[str]:
    """Return the lower-case names that can be imported from the folders, namespaces included."""
    names = [each.name for each in pkgutil.iter_modules(folders)]
    names += [Path(each).name for each in _subfolders(folders)]
    return {name.lower() for name in names}


def _normalize_name(name: str) -> str:
    """Return a package's name in lower case, with underscores for dashes and dots."""
    return re.sub(r"[-_.]", "_", name.lower())


def _known_names() -> dict[str, set[str]]:
    """Map the normalized name of each installed package or distribution to its import names."""
    from importlib.metadata import packages_distributions

    of_distributions: dict[str, set[str]] = {}
    providers = packages_distributions()
    for package, distributions in providers.items():
        for distribution in distributions:
            of_distributions.setdefault(_normalize_name(distribution), set()).add(package.lower())
    packages = [*_NEVER, *providers, *_module_names(sys.path)]
    return of_distributions | {_normalize_name(package): {package.lower()} for package in packages}
