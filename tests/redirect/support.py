"""Runs programs under `placement run`, in a folder of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import environment

FOR_CUDA = Path(__file__).parent / "for_cuda"
RUN = ("-m", "placement", "run")


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip())
        return path

    def python(self, *words, paths=(), stdin="", backend="cpu", **variables):
        variables = {"PLACEMENT_BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo", **variables}
        return subprocess.run(
            [sys.executable, *map(str, words)],
            env=environment(*paths, hide=False, TMPDIR=str(self.folder), **variables),
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def run(self, code, *options, arguments=(), **settings):
        self.write("prog.py", code)
        return self.python(*RUN, *options, "prog.py", *arguments, **settings)

    def lines(self, code, *options, **settings):
        result = self.run(code, *options, **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()
