"""Which packages are redirected by name, and which are left out. This module imports no torch."""

from __future__ import annotations

import pkgutil
import re
from difflib import get_close_matches

from placement._select.required import vendors_packages

# These compile Python for something other than torch, or speak to NVIDIA's driver themselves.
_COMPILERS = (
    *("triton", "numba", "taichi", "warp", "tilelang", "helion", "cutlass", "tvm", "tvm_ffi"),
    *("cupy", "cupyx", "jax", "jaxlib", "cuda", "kernels", "functorch", "torchgen"),
)
_NEVER = {"torch", "placement"}


def named_packages(added: list[str], skipped: list[str]) -> dict[str, bool]:
    """Return whether to redirect each package that the rule does not decide, by its import name.

    Raise a ValueError for a name that is misspelt, since it would silently do nothing.
    """
    known = _known_names() if added or skipped else {}
    to_add, to_skip = (
        _imported_as("--package", added, known),
        _imported_as("--skip", skipped, known),
    )
    if never := _NEVER & {name.partition(".")[0] for name in to_add}:
        raise ValueError(f"--package cannot name {never.pop()}, which must see the real device.")
    if both := to_add & to_skip:
        raise ValueError(f"{both.pop()} is named by both --package and --skip. Leave one out.")
    left_out = (*_COMPILERS, *vendors_packages(), *to_skip)
    return dict.fromkeys(left_out, False) | dict.fromkeys(to_add, True)


def _imported_as(option: str, typed: list[str], known: dict[str, set[str]]) -> set[str]:
    """Return the names in lower case. A distribution stands for all its packages."""
    names: set[str] = set()
    for text in (part for each in typed for part in each.split(",")):
        first, dot, rest = text.strip().lower().partition(".")
        if _plain(first) not in known:
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(first, known, 1))
            raise ValueError(
                f"{option} {text!r} names no installed package.{guess} Give the name that is "
                "imported, and repeat the option for each package."
            )
        names |= {f"{package}{dot}{rest}" for package in known[_plain(first)]}
    return names


def _plain(name: str) -> str:
    return re.sub(r"[-_.]", "_", name.lower())


def _known_names() -> dict[str, set[str]]:
    from importlib.metadata import packages_distributions

    of_distributions: dict[str, set[str]] = {}
    providers = packages_distributions()
    for package, distributions in providers.items():
        for distribution in distributions:
            of_distributions.setdefault(_plain(distribution), set()).add(package.lower())
    packages = [*_NEVER, *providers, *(module.name for module in pkgutil.iter_modules())]
    return of_distributions | {_plain(package): {package.lower()} for package in packages}
