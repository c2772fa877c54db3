"""Runs programs under the `placement` command, in a folder of their own."""

import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.support import environment

FOR_CUDA = Path(__file__).parent / "redirect" / "for_cuda"
RUN = ("-m", "placement", "run")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
IS_REWRITTEN = "len((lambda x: x.cuda).__code__.co_names) > 1"

needs_the_startup_file = pytest.mark.skipif(
    not Path(sysconfig.get_path("purelib"), "placement_job.pth").exists(),
    reason="needs this package to be installed",
)


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip())
        return path

    def start(self, *words, paths=(), backend="cpu", start_new_session=False, **variables):
        stderr = variables.pop("stderr", subprocess.PIPE)
        variables = {"PLACEMENT_BACKEND": backend, **LOOPBACK, **variables}
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            env=environment(*paths, hide=False, TMPDIR=str(self.folder), **variables),
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=start_new_session,
        )

    def python(self, *words, stdin="", **settings):
        with self.start(*words, **settings) as process:
            try:
                outputs = process.communicate(stdin, timeout=600)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, *outputs)

    def run(self, code, *options, arguments=(), **settings):
        self.write("prog.py", code)
        return self.python(*RUN, *options, "prog.py", *arguments, **settings)

    def lines(self, code, *options, **settings):
        result = self.run(code, *options, **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()
