"""One module for each vendor's software stack. Only `Vendor` is public."""

import typing as _typing

__all__ = ["Vendor"]

if _typing.TYPE_CHECKING:
    from placement.vendors.base import Vendor
else:

    def __getattr__(name: str) -> object:
        """Load `Vendor` on first use, so that `packages` can be read with no torch."""
        if name != "Vendor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from placement.vendors.base import Vendor

        return Vendor

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
