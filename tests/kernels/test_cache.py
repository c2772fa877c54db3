"""When compiled code is used again, and when it is built anew."""

import pytest
import torch

from placement._core.source import Binary, Source, build
from placement.kernels import Program

DAMAGE = {
    "empty": lambda data: b"",
    "first bytes": lambda data: data[:5],
    "half": lambda data: data[: len(data) // 2],
    "all but a byte": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "garbage": lambda data: b"\xff\xfe" * 500,
    "one letter": lambda data: data[:3] + data[3:4].swapcase() + data[4:],
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "placement"


class CountingCompiler:
    name = target = identity = "made-up"

    def __init__(self):
        self.builds = 0

    def text(self, source):
        return source.text("#include <math.h>\n", source.code)

    def compile(self, source):
        self.builds += 1
        return Binary(b"machine code" * 9, {})


def source_of(code="", flags=()):
    return Source(code, "", "", {}, (), False, {"made-up": list(flags)}, None)


def value_from(code):
    Program(code)["f"](x := torch.zeros(1, dtype=torch.int32), grid=1, block=1)
    return x.item()


def damage_all(folder, change):
    for file in folder.iterdir():
        file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_built_again_once(damage, cache):
    compiler = CountingCompiler()
    binary = build(source_of(), compiler)
    damage_all(cache, DAMAGE[damage])
    assert build(source_of(), compiler) == binary
    build(source_of(), compiler)
    assert compiler.builds == 2


def test_a_kernel_runs_after_its_file_is_truncated(cache):
    code = "__global__ void f(int* x) { *x = 7; }"
    value_from(code)
    damage_all(cache, DAMAGE["half"])
    assert value_from(code) == 7
