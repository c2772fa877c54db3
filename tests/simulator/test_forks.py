import os
import signal

import pytest
import torch

from placement import PlacementError, to_device
from tests.support import needs_simulator, run_code

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_a_fork(work):
    """The name of the error that it raises there, if any."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            work()
            os.write(writer, b"nothing")
        except Exception as error:
            os.write(writer, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as pipe:
        return pipe.read()


@pytest.mark.parametrize(
    ("work", "raised"),
    [
        (lambda x: x + 1, "RuntimeError"),
        (lambda x: x.cpu(), "RuntimeError"),
        (lambda x: torch.ones(2, device=x.device), "RuntimeError"),
        (lambda x: torch.ones(2).pin_memory(), "RuntimeError"),
        (lambda x: torch.accelerator.synchronize(), "RuntimeError"),
        (lambda x: to_device(torch.ones(2), 0), PlacementError.__name__),
        (lambda x: torch.manual_seed(0), "nothing"),
        (lambda x: torch.ones(x.shape).sum(), "nothing"),
    ],
)
def test_after_the_device_was_used(work, raised, sim):
    x = torch.ones(2, device=sim[0])
    assert in_a_fork(lambda: work(x)) == raised


@needs_simulator
@pytest.mark.slow
def test_a_child_may_be_first_and_the_cpu_goes_on_after_threads():
    code = """
        import torch
        from placement.testing import simulate
        from tests.simulator.test_forks import in_a_fork

        device = simulate()[0]
        print(in_a_fork(lambda: torch.ones(2, device=device).sum().item()))
        torch.set_num_threads(2)
        torch.ones(2**22, device=device).sum()
        print(in_a_fork(lambda: torch.ones(2**22).sum()))
    """
    assert run_code(code).split() == ["nothing", "nothing"]
