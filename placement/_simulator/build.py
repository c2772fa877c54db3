"""Compiles the simulator on first use."""

from __future__ import annotations

import platform
import subprocess
import sys
from pathlib import Path

import torch

from placement._core.build import cached, compiler
from placement._errors import PlacementError

_SOURCES = Path(__file__).parent / "csrc"


def compiled_library() -> Path:
    build = (torch.__version__, torch.version.git_version, _abi_flag(), platform.machine())
    sources = [source.read_bytes() for source in sorted(_SOURCES.iterdir())]
    return cached("simulator.so", (build, sources), _compile)


def _abi_flag() -> str:
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def _compile(output: Path) -> None:
    # Not torch.utils.cpp_extension: it needs ninja, and a killed build leaves its lock behind.
    command = [*compiler("The simulator"), "-std=c++20", "-O0", "-shared", "-fPIC", "-w"]
    command += [_abi_flag(), str(_SOURCES / "simulator.cpp"), "-o", str(output)]
    # Wheels keep headers and libraries in the package; conda keeps them under its prefix.
    for root in (Path(torch.__file__).parent, Path(sys.prefix)):
        command += [f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    command += ["-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise PlacementError(
            f"The simulator did not compile with {command[0]} against torch {torch.__version__}. "
            f"Name a C++20 compiler in CXX. It said:\n{result.stderr[-2000:]}"
        )
