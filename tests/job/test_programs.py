"""What Python or the shell can start, `placement run` starts in the same way, and redirects."""

import os
import py_compile
import subprocess
import sys
import zipapp
import zipfile

import pytest

from tests.project import IS_REWRITTEN, RUN
from tests.support import needs_posix

SHOW = f"""
import sys
print(sys.argv, sys.path[0], __name__, __file__, type(__loader__).__name__, input())
print({IS_REWRITTEN})
sys.exit(7)
"""
ARGUMENTS = ["a b", "", '"quoted" \\', "--help", "-m", "$HOME *", "\N{SNOWMAN}"]
SETTINGS = {"stdin": "typed\n", "PYTHONIOENCODING": "ascii:backslashreplace"}


@pytest.fixture
def forms(project):
    project.write("script.py", SHOW)
    project.write("no_suffix", SHOW)
    project.write("app/__main__.py", "import helper")
    project.write("app/helper.py", SHOW)
    zipapp.create_archive(project.folder / "app", interpreter="/usr/bin/env python3")
    with zipfile.ZipFile(project.folder / "modules.zip", "w") as archive:
        archive.writestr("inner/__init__.py", "")
        archive.writestr("inner/__main__.py", SHOW)
    py_compile.compile(project.folder / "script.py", project.folder / "compiled.pyc")
    return project


@pytest.mark.parametrize("words", ["no_suffix", "app", "app.pyz", "modules.zip/inner", "-m inner"])
@pytest.mark.parametrize("first", [RUN, (*RUN, sys.executable)], ids=["itself", "as a command"])
def test_each_of_pythons_forms(first, words, forms):
    words, settings = [*words.split(), *ARGUMENTS], {"paths": ["modules.zip"], **SETTINGS}
    plain, ours = forms.python(*words, **settings), forms.python(*first, *words, **settings)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout.replace("False", "True")), ours.stderr


@pytest.mark.parametrize("first", [RUN, (*RUN, sys.executable)], ids=["itself", "as a command"])
def test_a_compiled_file_runs_and_is_said_to_have_no_source(first, forms):
    plain, ours = (forms.python(*each, "compiled.pyc", **SETTINGS) for each in ((), first))
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert "compiled.pyc' has no source to rewrite" in ours.stderr


def test_so_is_a_compiled_module_in_a_zip_file(forms):
    with zipfile.ZipFile(forms.folder / "compiled.zip", "w") as archive:
        archive.write(forms.folder / "compiled.pyc", "__main__.pyc")
    result = forms.python(*RUN, "compiled.zip", **SETTINGS)
    assert result.returncode == 7
    assert "has no source to rewrite" in result.stderr


@needs_posix
@pytest.mark.parametrize(
    ("name", "first_line", "is_executable"),
    [
        ("job.sh", "", False),
        ("job.sh", "#!/bin/sh -e", False),
        ("job", "#!/usr/bin/env sh", False),
        ("job", "#!/bin/sh", True),
        ("bin/job", "#!/bin/sh", True),
        ("bin/job", "", True),
    ],
)
def test_a_shell_script(name, first_line, is_executable, forms):
    script = forms.write(name, f'{first_line}\nyes | head -0\n"{sys.executable}" script.py "$@"\n')
    script.chmod(0o755 if is_executable else 0o644)
    settings = {"PATH": f"{forms.folder / 'bin'}:{os.environ['PATH']}", **SETTINGS}
    plain = forms.python("script.py", *ARGUMENTS, **settings)
    ours = forms.python(*RUN, script.name, *ARGUMENTS, **settings)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout.replace("False", "True"))
    assert "Broken pipe" not in ours.stderr
    assert not list(forms.folder.glob("placement-*"))


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_a_batch_file_takes_its_arguments_as_text(forms):
    forms.write("job.bat", f'@"{sys.executable}" script.py %*\n')
    result = forms.python(*RUN, "job.bat", "a&b", "c d", **SETTINGS)
    assert result.returncode == 7
    assert "['script.py', 'a&b', 'c d']" in result.stdout
    assert "cannot be given" in forms.python(*RUN, "job.bat", "%PATH%").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "there is no script 'absent', and no such command on PATH"),
        (["python script.py"], "as separate words"),
        (["SEED=1", "python"], "set a variable before `placement`"),
        (["-u", "script.py"], "put `python` before"),
        (["empty"], "the folder 'empty' has no __main__.py"),
        (["exotic"], "is a script for '/bin/absent', which is not here"),
    ],
)
def test_what_is_none_of_these_gets_a_clear_error(words, message, project):
    project.write("empty/data", "")
    project.write("exotic", "#!/bin/absent\n")
    result = project.python(*RUN, *words)
    assert message in result.stderr
    assert (result.returncode, result.stdout) == (2, "")


@needs_posix
def test_a_folder_with_a_commands_name(project):
    project.write("echo/data", "")
    assert project.python(*RUN, "echo", "hello").stdout == "hello\n"
    project.write("echo/__main__.py", "")
    assert "both a folder here and the command" in project.python(*RUN, "echo").stderr


@needs_posix
@pytest.mark.parametrize("options", [[], ["--report"]])
def test_a_script_with_the_line_ends_of_windows_is_explained(options, project):
    if options and sys.platform != "linux":
        pytest.skip("needs the simulator")
    pytest.importorskip("torch", "2.9")
    script = project.folder / "job"
    script.write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    command = ("-m", "placement", "simulate", *options) if options else RUN
    result = project.python(*command, "job", backend="" if options else "cpu")
    assert result.returncode == 126
    assert "Unix line ends" in result.stderr


def test_where_the_device_is_cudas_it_hands_over_exactly(forms):
    code = "from placement._job import handover, program; import sys; "
    code += "handover.hand_over(program.find_program(sys.argv[1:]))"
    words = ["script.py", *ARGUMENTS]
    plain, ours = forms.python(*words, **SETTINGS), forms.python("-c", code, *words, **SETTINGS)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_off_linux_simulate_refuses_and_says_where_to_go(system, project):
    project.write("job.py", "print('ran')")
    code = "import sys, placement._cli as cli, placement._simulate.command; "
    code += f"sys.platform = {system!r}; cli.main(['simulate', 'job.py'])"
    result = project.python("-c", code, backend="")
    assert (result.returncode, result.stdout) == (2, "")
    assert ("WSL" if system == "win32" else "container") in result.stderr


def test_a_large_status_comes_back_from_a_child_as_it_would(project):
    project.write("job.py", "import os; os._exit(-1073741819)")
    status = subprocess.run([sys.executable, project.folder / "job.py"]).returncode
    assert project.python(*RUN, sys.executable, "job.py").returncode == status


@needs_posix
def test_a_syntax_error_under_the_installed_command(project):
    project.write("placement_command", "from placement._cli import main\nraise SystemExit(main())")
    project.write("job.py", "def (")
    result = project.python("placement_command", "run", "job.py", PYTHONMALLOC="debug")
    assert (result.returncode, "SyntaxError" in result.stderr) == (1, True)
