"""The `placement` command with no subcommand."""

import subprocess
import sys

from tests.support import environment


def test_a_closed_pipe_is_no_error():
    command = [sys.executable, "-m", "placement", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as job:
        job.stdout.close()
        assert b"BrokenPipe" not in job.stderr.read()
