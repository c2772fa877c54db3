"""No Python child leaves the job."""

import multiprocessing
import shutil
import sys

import pytest

from tests.project import IS_REWRITTEN, RUN, needs_the_startup_file
from tests.support import ROOT, needs_posix

ASK = f"print({IS_REWRITTEN})"


@needs_the_startup_file
@pytest.mark.parametrize("flag", ["-I", "-E", "-s"])
def test_one_that_ignores_the_environment(flag, project):
    code = "import sys; print(sys.flags, sys.path)\n"
    project.write("child.py", code + ASK)
    plain, ours = (
        project.python(*first, flag, "child.py") for first in ((), (*RUN, sys.executable))
    )
    assert ours.stdout == plain.stdout.replace("\nFalse", "\nTrue")


@needs_the_startup_file
@needs_posix
@pytest.mark.parametrize("line", ["PYTHONPATH=. {}", "unset PYTHONPATH; {}", "env PYTHONPATH= {}"])
def test_one_whose_shell_has_replaced_the_path(line, project):
    project.write("child.py", ASK)
    result = project.python(*RUN, "sh", "-c", line.format(f"'{sys.executable}' child.py"))
    assert result.stdout == "True\n"


@needs_posix
def test_one_that_lacks_this_package(project):
    assert project.python("-m", "venv", "--without-pip", "bare").returncode == 0
    assert project.python(*RUN, "bare/bin/python", "-c", ASK).stdout == "True\n"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_each_start_method(method, project):
    code = f"""
        import multiprocessing, os
        def ask(): {ASK}
        if __name__ == "__main__":
            os.environ.pop("PYTHONPATH")
            child = multiprocessing.get_context({method!r}).Process(target=ask)
            child.start(), child.join()
    """
    assert project.lines(code) == ["True"]


@needs_posix
def test_one_that_posix_spawn_gives_an_environment_of_its_own(project):
    words = [sys.executable, "-c", ASK]
    code = f"import os; os.waitpid(os.posix_spawn({words[0]!r}, {words}, {{}}), 0)"
    assert project.lines(code) == ["True"]


def test_outside_a_job_the_startup_file_does_nothing(project):
    shutil.copy(ROOT / "placement/_job/startup/placement_job.pth", project.folder)
    code = "import site, sys; before = set(sys.modules), [*sys.path, FOLDER]; "
    code += "site.addsitedir(FOLDER); print([m for m in set(sys.modules) - before[0] "
    code += "if 'encodings' not in m and 'locale' not in m], sys.path == before[1])"
    assert (
        project.python("-c", code.replace("FOLDER", repr(str(project.folder)))).stdout
        == "[] True\n"
    )


@needs_posix
@pytest.mark.parametrize(
    "env",
    [
        "env={b'PYTHONPATH': b'mine'}",
        "*[-1, *[None] * 5, True, False, None, {'PYTHONPATH': 'mine'}]",
    ],
)
def test_one_whose_environment_is_given_in_an_unusual_way(env, project):
    project.write("mine/child.py", ASK)
    code = (
        f"import subprocess, sys; subprocess.Popen([sys.executable, '-m', 'child'], {env}).wait()"
    )
    assert project.lines(code) == ["True"]


def test_code_that_starts_as_multiprocessings_own_does(project):
    code = f"from multiprocessing.pool import Pool; {ASK}"
    assert project.python(*RUN, sys.executable, "-c", code).stdout == "True\n"


def test_the_lines_of_a_console(project):
    assert "True" in project.python(*RUN, "-m", "code", stdin=f"{ASK}\n").stdout


def test_an_expression_at_a_debuggers_prompt(project):
    project.write("job.py", "pass")
    assert "True" in project.python(*RUN, "-m", "pdb", "job.py", stdin=f"p {IS_REWRITTEN}\n").stdout
