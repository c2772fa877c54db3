"""What is refused before a kernel runs, and how compiled code is kept."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch

from placement import PlacementError
from placement.kernels import CompileError, Program
from tests.kernels.kernel_source import new_program
from tests.support import environment, needs_linux

pytestmark = needs_linux  # kernel source has been compiled nowhere else

PROGRAM = new_program()
ONE = {"grid": 1, "block": 1}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: (x, x, 1.0), TypeError, "takes 4 arguments, and was given 3"),
        (lambda x: (x.double(), x, 1.0, 4), TypeError, r"1 .* is const float\*.*float64"),
        (lambda x: (x, None, 1.0, 4), TypeError, "takes a tensor of torch.float32, not None"),
        (lambda x: (x, x.to("meta"), 1.0, 4), ValueError, "is on meta"),
        (lambda x: (x[::2], x, 1.0, 2), ValueError, "not contiguous"),
        (lambda x: (x.cfloat()[:1].conj().imag, x, 1.0, 1), ValueError, "lazy view"),
        (lambda x: (x, x, 1.0, 2**31), OverflowError, "int, which cannot hold 2147483648"),
        (lambda x: (x, x, 1e39, 4), OverflowError, "float, which cannot hold"),
        (lambda x: (x, x, 1.0, 4.0), TypeError, "takes an integer, not 4.0"),
        (lambda x: (x, x, x[0], 4), TypeError, "takes a number"),
        (lambda x: (x.clone().requires_grad_(), x, 0.0, 4), RuntimeError, "autograd.Function"),
        (lambda x: (1, 2, 3, 4), TypeError, "needs a tensor"),
    ],
)
def test_a_wrong_argument(change, error, words, compiling):
    x = torch.ones(4, device=compiling)
    with pytest.raises(error, match=words):
        PROGRAM["scale<float>"](*change(x), **ONE)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(
    "sizes",
    [
        *({"block": block} for block in (0, 1025, (64, 32), (1, 1, 65), (1, 1, 1, 1))),
        *({"grid": grid} for grid in (-1, 2**31, (1, 65536))),
        *({"shared_bytes": size} for size in (-1, 2**20)),
    ],
    ids=str,
)
def test_a_launch_beyond_the_limits(sizes, compiling):
    with pytest.raises(ValueError, match="allows it|one to three"):
        PROGRAM["swap_pairs"](torch.ones(4, device=compiling), **ONE | sizes)


def test_a_misaligned_tensor(compiling):
    with pytest.raises(ValueError, match="aligned to 16"):
        PROGRAM["swap_pairs"](torch.ones(5, device=compiling)[1:], **ONE)


def test_a_compile_error_quotes_the_authors_line(compiling):
    source = "__global__ void f(float* x) {\n  x[0] = misspelt;  // \x1b[2J\n}"
    with pytest.raises(CompileError, match=r"2 \|   x\[0\] = misspelt;") as caught:
        Program(source)["f"](torch.ones(1, device=compiling), **ONE)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.source == source
    assert "misspelt" in error.log
    assert "\x1b" not in str(error)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: PROGRAM["scale"], KeyError, "in kernels="),
        (lambda: PROGRAM["left_out"](torch.ones(1), **ONE), PlacementError, "#if leaves it out"),
        (
            lambda: PROGRAM["add"](*[torch.ones(1, device="meta")] * 3, 1, **ONE),
            PlacementError,
            "@kernel",
        ),
        (lambda: PROGRAM["add"].prepare(2.5), TypeError, "whole numbers"),
        (lambda: PROGRAM["add"].prepare(4, 0), ValueError, "blocks of"),
        (lambda: PROGRAM.set_constant("tap", torch.ones(5)), KeyError, "only \\['taps'"),
        (lambda: PROGRAM.set_constant("taps", torch.ones(4)), TypeError, "5 values .* given 4"),
        (lambda: PROGRAM.set_constant("taps", [1] * 5), TypeError, "takes a tensor"),
        (lambda: PROGRAM.set_constant("fixed", torch.ones(2)), TypeError, "is const"),
        (lambda: PROGRAM.compile_for("ampere"), ValueError, "such as 'sm_90'"),
        (lambda: Program("", options=["-O3"]), ValueError, "is a dict"),
        (lambda: Program("", defines={"a b": 1}), ValueError, "no name for a macro"),
        (lambda: Program(b""), TypeError, "as text"),
    ],
)
def test_other_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_struct_cannot_be_passed():
    program = Program("struct S { int a; }; __global__ void f(float* x, S s) {}")
    with pytest.raises(TypeError, match="its parts one by one"):
        program["f"](torch.ones(1), 1, **ONE)


def test_a_barrier_in_a_branch_is_found_on_the_host():
    program = Program("""__global__ void f(float* x, bool split) {
      if (split && threadIdx.x) __syncthreads();
      else __syncthreads();
      atomicAdd(x, 1);
    }""")
    x = torch.zeros(1)
    with pytest.raises(PlacementError, match="__syncthreads\\(\\) on line 2"):
        program["f"](x, True, grid=1, block=4)
    program["f"](x, False, grid=1, block=4)
    assert x.item() == 4


def test_a_machine_without_a_compiler_is_told_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(PlacementError, match="Install g\\+\\+"):
        new_program()["add"].max_threads_per_block("cpu")


def test_options_and_keep_and_a_changed_header(tmp_path):
    source = '#include "value.h"\n__global__ void f(int* x) { *x = VALUE + MORE; }'
    x, found = torch.zeros(1, dtype=torch.int32), []
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        options = {" Host": f"-I{tmp_path} -DMORE=10", "cuda": ["--not-for-the-host"]}
        Program(source, options=options, keep=tmp_path / "kept")["f"](x, **ONE)
        found.append(x.item())
    assert found == [11, 12]
    assert source in (tmp_path / "kept/host.cu").read_text()
    assert (tmp_path / "kept/host.bin").read_bytes().startswith(b"\x7fELF")


def test_a_changed_header_in_angle_brackets_is_noticed(tmp_path):
    source = f"#include <{tmp_path}/value.h>\n__global__ void f(int* x) {{ *x += VALUE; }}"
    x = torch.zeros(1, dtype=torch.int32)
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        Program(source)["f"](x, **ONE)
    assert x.item() == 3


def test_processes_that_start_at_once_compile_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"""#!/bin/sh
        case "$*" in *-shared*) echo >> {tmp_path}/builds;; esac
        exec c++ "$@"
    """)
    compiler.chmod(0o755)
    code = "from placement.kernels import Program; p = Program('__global__ void f() {}');"
    command = [sys.executable, "-c", code + "print(p['f'].max_threads_per_block('cpu'))"]
    variables = environment(XDG_CACHE_HOME=str(tmp_path), CXX=str(compiler))
    jobs = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(2)]
    assert [job.communicate()[0] for job in jobs] == [b"1024\n"] * 2
    assert (tmp_path / "builds").read_text() == "\n"


def test_a_model_that_holds_a_program_can_be_copied():
    model = torch.nn.Linear(1, 1)
    model.program, model.launch = PROGRAM, PROGRAM["add"].prepare(1)
    assert copy.deepcopy(model).program is PROGRAM


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="slow to load under the sanitizer")
def test_the_sanitizer_catches_an_overrun_as_the_manual_says():
    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    if not os.path.isabs(library("libasan.so")):
        pytest.skip("this compiler has no address sanitizer")
    code = (
        "import torch; from placement.kernels import Program\n"
        "options = {'host': '-fsanitize=address -g --param=asan-stack=0'}\n"
        "program = Program('__global__ void f(float* x) { x[threadIdx.x]++; }', options=options)\n"
        "program['f'](torch.zeros(10), grid=1, block=11)"
    )
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    variables = environment(LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert b"heap-buffer-overflow" in result.stderr


def test_a_program_can_be_pickled():
    program = Program("__global__ void f(int* x) { *x = N; }", defines={"N": 3})
    x = torch.zeros(1, dtype=torch.int32)
    pickle.loads(pickle.dumps(program))["f"](x, **ONE)
    assert x.item() == 3


def test_another_source_file_among_the_options_is_linked(tmp_path):
    (tmp_path / "seven.cpp").write_text("int seven() { return 7; }")
    source, x = "int seven();\n__global__ void f(int* x) { *x = seven(); }", torch.zeros(1).int()
    Program(source, options={"host": [str(tmp_path / "seven.cpp")]})["f"](x, **ONE)
    assert x.item() == 7


def test_edge_cases_have_a_gpus_results(compiling):
    source = """__global__ void f(int* x, float large) {
      assert(large < 0);
      x[threadIdx.x] = __shfl_xor_sync(15, int(threadIdx.x), 2, 2);
      if (threadIdx.x == 0) x[4] = __float2int_rn(large);
    }"""
    x = torch.zeros(5, dtype=torch.int32, device=compiling)
    Program(source, defines={"NDEBUG": 1})["f"](x, 7e10, grid=1, block=4)
    assert x.tolist() == [0, 1, 0, 1, 2**31 - 1]


def test_a_pickled_program_keeps_each_devices_constants(sim):
    program = Program("__constant__ float c[1]; __global__ void f(float* x) { x[0] = c[0]; }")
    for value, device in enumerate(sim, start=1):
        program.set_constant("c", torch.full((1,), value / 1, device=device))
    copy = pickle.loads(pickle.dumps(program))
    results = [torch.zeros(1, device=device) for device in (*sim, "cpu")]
    for result in results:
        copy["f"](result, **ONE)
    assert [result.item() for result in results] == [1, 2, 2]
