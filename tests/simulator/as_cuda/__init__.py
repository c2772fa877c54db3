"""These run under `placement simulate --as cuda -m pytest`, which `make test-as-cuda` does."""

import pytest

MARKS = [pytest.mark.stack, pytest.mark.real_machine]
