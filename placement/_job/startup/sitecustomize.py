"""Python runs this as it starts, in each child of a job, because this folder leads its search path.

PYTHONPATH puts it there, or else `placement_job.pth` does. The child may be another Python, in
which `placement` is not installed or cannot run.
"""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _join_the_jobs() -> None:
    texts = [value for name, value in os.environ.items() if name.startswith("_PLACEMENT_JOB_")]
    if not (texts and sys.version_info >= (3, 10)):
        return
    import json

    package = os.path.dirname(os.path.dirname(_FOLDER))
    spec = importlib.util.spec_from_file_location("placement", os.path.join(package, "__init__.py"))
    if spec and spec.loader and "placement" not in sys.modules:
        sys.modules["placement"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["placement"])
    for job in sorted(map(json.loads, texts), key=lambda each: each["depth"]):
        importlib.import_module(job["module"]).join()


def _run_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize` that it finds."""
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
try:
    _join_the_jobs()
finally:
    _run_the_hidden_one()
