"""Which installed packages see CUDA."""

import pytest

from tests.project import IS_REWRITTEN, RUN

ASK = f"print({IS_REWRITTEN})"
NEVER_RUN = "def later():\n    {}\n"


@pytest.fixture
def install(project):
    def write(**sources):
        for name, source in sources.items():
            project.write(f"site-packages/{name.replace('__', '/', 1)}.py", source)
        return {"paths": [project.folder / "site-packages"]}

    return write


def test_a_package_is_redirected_if_any_of_its_files_imports_torch(project, install):
    lines = {
        "import torch": True,
        "import os, numpy as np, torch.nn as nn": True,
        "from torch.nn import Linear": True,
        "if True: import torch": True,
        "importlib.import_module('torch')": True,
        "import torch_like, pytorch  # not torch": False,
    }
    for number, line in enumerate(lines):
        files = {f"kit{number}____init__": ASK, f"kit{number}__deep": NEVER_RUN.format(line)}
        settings = install(**files)
    code = f"for n in range({len(lines)}): __import__(f'kit{{n}}')"
    assert project.lines(code, **settings) == list(map(str, lines.values()))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "True True False"),
        (["--skip", " Kit "], "False False False"),
        (["--skip=kit.part", "--package", "plain"], "True False True"),
        (["--skip", "kit", "--package", "kit.part"], "False True False"),
    ],
)
def test_the_most_exact_name_decides(options, expected, project, install):
    uses_torch = NEVER_RUN.format("import torch") + ASK
    settings = install(kit____init__=uses_torch, kit__part=ASK, plain=ASK)
    assert project.lines("import kit.part, plain", *options, **settings) == expected.split()


def test_an_editable_package_can_be_skipped(project):
    project.write("checkout/kit.py", ASK)
    assert project.lines("import kit", "--skip", "kit", paths=["checkout"]) == ["False"]


def test_vendors_and_compilers_see_the_truth(project, install):
    uses_torch = NEVER_RUN.format("import torch") + ASK
    settings = install(torch_musa=uses_torch, taichi=uses_torch, torch_acme=uses_torch)
    project.write("site-packages/acme-1.dist-info/METADATA", "Name: acme")
    entry = "[torch.backends]\nacme = torch_acme:load"
    project.write("site-packages/acme-1.dist-info/entry_points.txt", entry)
    assert project.lines("import torch_musa, taichi, torch_acme", **settings) == ["False"] * 3


def test_an_upgrade_that_brings_torch_is_noticed(project, install):
    assert project.lines("import kit", **install(kit____init__=ASK)) == ["False"]
    assert project.lines("import kit", **install(kit__new="import torch")) == ["True"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--skip", "pytets"],
            "--skip 'pytets' names no installed package. Did you mean 'pytest'?",
        ),
        (["--skip", "_pytest.confg"], "no installed package. Did you mean '_pytest.config'?"),
        (["--skip", "pytest", "--package", "PyTest"], "by both --package and --skip"),
    ],
)
def test_a_bad_name_runs_nothing(options, message, project):
    result = project.python(*RUN, *options, "-m", "this")
    assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)


def test_an_error_in_a_library_names_the_option_that_may_help(project, install):
    failing = "def fail(): raise RuntimeError('No CUDA GPUs')\ndef call(f): f()\n"
    settings = install(kit=failing + NEVER_RUN.format("import torch"), plain=failing)

    def said(code):
        return project.run(f"import kit, plain\n{code}", **settings).stderr

    assert "try `placement run --skip kit`" in said("kit.fail()")
    assert "Try `placement run --package plain`" in said("plain.fail()")
    assert "placement run" not in said("kit.call(lambda: 1 / 0)")


@pytest.mark.slow
def test_a_library_that_is_left_out_gets_the_cpu_and_its_autocast_for_both_sides(project, install):
    library = """
        import torch
        def square(x, device):
            with torch.autocast("cpu"):
                print(device, (x @ x).dtype)
    """
    code = """
        import kit, torch
        kit.square(torch.eye(2), device="cuda:0")
        kit.square(torch.eye(2).cuda(), device=torch.device("cuda"))
    """
    lines = project.lines(code, "--skip", "kit", **install(kit=library))
    assert lines == ["cpu torch.bfloat16"] * 2


@pytest.mark.slow
def test_the_report_and_the_notice_count_libraries_and_children(project, install):
    settings = install(kit="import torch\ndef work(): torch.ones(1).pin_memory().cuda()")
    project.write("child.py", "import kit, torch\nkit.work()\ntorch.cuda.get_device_capability()")
    code = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    first, packages, _, *changes = project.run(code, "--report", **settings).stderr.splitlines()
    assert first.startswith("placement: the work ran on cpu (")
    assert first.endswith("MiB.")
    assert packages == "Redirected packages: kit."
    assert [" ".join(line.split()) for line in changes] == [
        "child.py:2 cuda is cpu",
        "child.py:2 memory is not pinned",
        "child.py:3 the compute capability is made up: (8, 0)",
    ]
