"""One module for each vendor's software stack. Only `Vendor` is public."""

from placement.vendors.base import Vendor

__all__ = ["Vendor"]
