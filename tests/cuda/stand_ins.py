"""Builds the stand-ins for NVML and the CUDA runtime, and describes a machine to them.

python -m tests.cuda.stand_ins {nvml,runtime} ARGS    runs `python ARGS` over two made-up A100s
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
GIB = 2**30
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 9, 12  # NVML's codes


@dataclass
class Card:
    name: str = "NVIDIA A100-SXM4-80GB"
    free: int | None = 80 * GIB  # None where NVML cannot size it
    capability: tuple = (8, 0)
    uuid: str = ""
    slices: tuple = ()
    is_lost: bool = False


def machine(cards, *, driver=13000, error=0):
    """The variables that make NVML show `cards`. They get the UUIDs that the runtime reports."""
    lines = []
    for number, card in enumerate(cards):
        card.uuid = card.uuid or "GPU-" + "-".join(str(number) * n for n in (8, 4, 4, 4, 12))
        parts = [("lost" if card.is_lost else "card", card), *(("slice", s) for s in card.slices)]
        for kind, part in parts:
            free = -1 if part.free is None else part.free
            lines.append("|".join(map(str, (kind, part.name, part.uuid, *part.capability, free))))
    return {
        "STAND_IN_CARDS": "\n".join(lines),
        "STAND_IN_DRIVER": str(driver),
        "STAND_IN_NVML_ERROR": str(error),
    }


def _built(source, name, *command):
    digest = hashlib.sha256((HERE / source).read_bytes()).hexdigest()[:16]
    library = HERE.parent.parent / "build" / f"stand-in-{digest}" / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            options = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", f"{folder}/{name}"]
            subprocess.run([*command, *options, HERE / source], check=True)
            Path(folder, name).replace(library)  # whole, even if another test is building it too
    return library


def nvml_library():
    return _built("nvml.c", "libnvidia-ml.so.1", "cc")


def runtime_library():
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    return _built("runtime.cpp", "libcuda.so.1", "c++", "-std=c++17", f"-I{headers}")


def main(level, *arguments):
    libraries = [nvml_library(), *([runtime_library()] if level == "runtime" else [])]
    variables = machine([Card(free=70 * GIB), Card(free=79 * GIB)])
    variables["LD_LIBRARY_PATH"] = os.pathsep.join(str(library.parent) for library in libraries)
    if level == "runtime":
        variables["LD_PRELOAD"] = str(libraries[1])
        variables["DISABLE_ADDMM_CUDA_LT"] = "1"  # it stands in for cuBLAS, and not for cuBLASLt
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)


if __name__ == "__main__":
    main(*sys.argv[1:])
