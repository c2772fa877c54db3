"""When compiled code is used again, and when it is built anew."""

import pytest
import torch

from placement._core.source import Binary, Source, build
from placement.kernels import Program
from tests.support import needs_linux

pytestmark = needs_linux  # kernel source has been compiled nowhere else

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
        self.builds, self.flags_from_environment = 0, []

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


def builds_for_two_uses(source):
    compiler = CountingCompiler()
    build(source, compiler)
    build(source, compiler)
    return compiler.builds


@pytest.mark.parametrize(
    ("code", "flags", "builds"),
    [
        ("#include <stdint.h>\n#include <cuda_bf16.h>", ["-O3"], 1),
        ("#include <gain.h>", [], 2),
        ("# include<cuda_utils.h>", [], 2),
        ('#include "cuda_bf16.h"', [], 2),
        ("#include NAMED_BY_A_MACRO", [], 2),
        ("#if __has_include(<gain.h>)\n#endif", [], 2),
        ("", ["-isystem", "folder"], 2),
        ("", ["-Wp,-include,gain.h"], 2),
        ("", ["@flags.txt"], 2),
    ],
)
def test_only_code_with_no_headers_of_its_own_is_kept(code, flags, builds):
    assert builds_for_two_uses(source_of(code, flags)) == builds


@pytest.mark.parametrize(("header", "builds"), [("unrelated.h", 1), ("math.h", 2)])
@pytest.mark.parametrize("variable", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_a_search_path_counts_if_it_hides_a_header(variable, header, builds, tmp_path, monkeypatch):
    (tmp_path / header).touch()
    monkeypatch.setenv(variable, f"{tmp_path}/missing:{tmp_path}")
    assert builds_for_two_uses(source_of()) == builds


@pytest.mark.parametrize(
    ("variable", "value", "include"),
    [("CPATH", "{}", "#include <outer.h>"), ("CXX", "c++ -include {}/outer.h", "")],
)
def test_a_change_in_a_nested_header_is_noticed(variable, value, include, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, value.format(tmp_path))
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    found = []
    for gain in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define GAIN {gain}\n")
        found.append(value_from(include + "\n__global__ void f(int* x) { *x = GAIN; }"))
    assert found == [1, 2]
