"""Checks the names given to `--package`, since a misspelt one would silently do nothing."""

from __future__ import annotations

import pkgutil
import re
from difflib import get_close_matches
from importlib.metadata import packages_distributions


def package_names(typed: list[str]) -> list[str]:
    """As they are imported, in lower case. A distribution stands for all its packages."""
    known = _known_names() if typed else {}
    names: list[str] = []
    for text in typed:
        first, dot, rest = text.strip().lower().partition(".")
        if _plain(first) not in known:
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(first, known, 1))
            raise ValueError(
                f"--package {text!r} names no installed package.{guess} Give the name that is "
                "imported, and repeat the option for each package."
            )
        names += [f"{package}{dot}{rest}" for package in sorted(known[_plain(first)])]
    if never := {"torch", "placement"} & {name.partition(".")[0] for name in names}:
        raise ValueError(f"--package cannot name {never.pop()}, which must see the real device.")
    return names


def _plain(name: str) -> str:
    return re.sub(r"[-_.]", "_", name.lower())


def _known_names() -> dict[str, set[str]]:
    of_distributions: dict[str, set[str]] = {}
    providers = packages_distributions()
    for package, distributions in providers.items():
        for distribution in distributions:
            of_distributions.setdefault(_plain(distribution), set()).add(package.lower())
    packages = [*providers, *(module.name for module in pkgutil.iter_modules())]
    return of_distributions | {_plain(package): {package.lower()} for package in packages}
