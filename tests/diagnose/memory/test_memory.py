"""`where()` with no argument, `reclaim()`, and the out-of-memory error, in a script."""

import gc
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement import explain, place, reclaim, to_device, where
from tests.support import needs_simulator, run_code, start_simulator

MIB = 2**20


def mebibytes(count, device="sim:0"):
    return torch.zeros(count * MIB, dtype=torch.uint8, device=device)


def large_holders():
    return [
        (row.path.partition(" in ")[0], row.nbytes // MIB) for row in where() if row.nbytes >= MIB
    ]


@pytest.fixture(autouse=True)
def with_no_garbage():
    gc.collect()


def test_holders_come_largest_first_and_a_storage_counts_once(sim):
    views = [view[:1] for view in mebibytes(4).chunk(2)]
    again, other = views[0], mebibytes(8, sim[1])
    assert large_holders() == [("other", 8), ("views", 4)]
    assert f"again in {sys._getframe().f_code.co_name}()" in str(where())
    del again, other


def test_closures_generators_and_gradients_are_followed(sim):
    def make(table):
        return lambda: table

    def suspended():
        table = mebibytes(2)
        yield
        yield table

    closure, generator = make(mebibytes(3)), suspended()
    next(generator)
    weight = nn.Parameter(torch.zeros(MIB // 8, device=sim[0]))
    weight.grad = torch.zeros_like(weight)
    assert large_holders() == [("closure", 3), ("generator", 2), ("weight", 1)]
    del closure


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older ones may hide what a graph saved")
def test_weights_count_for_the_model_and_saved_tensors_for_the_loss(sim):
    optimizer = torch.optim.SGD((model := to_device(nn.Linear(1024, 256), 0)).parameters())
    loss = model(torch.ones(512, 1024, device=sim[0])).sum()
    rows = {row.path.split()[0]: row for row in where()}
    assert (rows["model"].nbytes // MIB, rows["loss"].nbytes // MIB) == (1, 0)
    assert [row.nbytes for row in where() if "autograd graph" in row.path] == [2 * MIB]
    assert "optimizer" not in rows
    del loss, optimizer


@pytest.mark.skipif(bool(sys.gettrace()), reason="a traced frame keeps its variables' snapshot")
def test_looking_runs_no_checkpoint_again_and_keeps_nothing_alive(sim):
    calls, before = [], torch.sim.memory_allocated(0)
    x = torch.ones(4, device=sim[0], requires_grad=True)
    loss = checkpoint(lambda x: calls.append(1) or x.sin(), x, use_reentrant=False)
    reports = where(), where(x)
    del x, loss
    assert calls == [1]
    assert torch.sim.memory_allocated(0) == before
    del reports


def test_what_no_name_reaches_is_the_remainder(sim, monkeypatch):
    monkeypatch.setattr(nn.Linear, "hidden", mebibytes(5), raising=False)
    assert ("(no name reaches it)", 5) in [(row.path, row.nbytes // MIB) for row in where()]


def test_an_objects_total_is_what_its_views_pin(sim):
    views = [part[:4096] for part in mebibytes(4).chunk(2)]
    assert "4.0 MiB" in str(where(views)).splitlines()[1]
    assert [row.nbytes for row in where(views)] == [4096, 4096]


def test_reclaim_frees_the_last_traceback_and_no_variable(sim, capsys):
    def step():
        activations = mebibytes(6)
        raise RuntimeError(len(activations))

    kept = mebibytes(1)
    try:
        step()
    except RuntimeError as error:
        sys.last_value = error
    assert large_holders() == [("the last traceback", 6), ("kept", 1)]
    assert reclaim() == 6 * MIB
    assert capsys.readouterr().out.startswith("Freed 6.0 MiB. Dropped: the last traceback.")
    assert large_holders() == [("kept", 1)]
    del kept


def test_with_no_accelerator_there_is_nothing_to_show_or_free():
    output = run_code("import placement; print(placement.where()); print(placement.reclaim())")
    assert output == "No tensor is on an accelerator.\nFreed 0 B.\n0\n"


def test_running_out_of_memory_names_the_largest_holders():
    start_simulator(memory=16 * MIB)

    def step():
        activations = mebibytes(10)
        return activations + 1

    with pytest.raises(torch.OutOfMemoryError) as caught, explain(), explain():
        step()
    assert str(caught.value).count("10.0 MiB  on sim:0  activations in step()") == 1
    assert "smaller batch" in str(caught.value)


def test_a_placed_model_that_does_not_fit_has_a_short_traceback():
    start_simulator(memory=MIB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        place(lambda: nn.Linear(1024, 1024))()
    assert len(caught.traceback) <= 5


def test_variables_of_one_name_in_nested_calls_are_all_found(sim):
    def forward(depth):
        x = mebibytes(depth)
        return forward(depth - 1) if depth > 1 else large_holders(), len(x)

    assert forward(2)[0][0] == [("x", 2), ("x", 1)]


def test_a_dict_from_locals_keeps_its_entries(sim):
    rate = 0.1
    settings = locals()
    where()
    assert settings["rate"] == rate


def test_the_error_also_names_callers_and_what_libraries_hold():
    start_simulator(memory=16 * MIB)
    model = to_device(nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))), 0)

    def inner():
        with explain():
            model(torch.ones(4096, 64, device="sim:0"))

    kept = mebibytes(3)
    with pytest.raises(torch.OutOfMemoryError, match="the failed call") as caught:
        inner()
    assert "3.0 MiB  on sim:0  kept in" in str(caught.value)
    del kept


def test_fake_tensors_hold_no_memory(sim):
    kept, example = mebibytes(1), (torch.ones(4, 3, device=sim[0]),)
    model, batch = nn.Linear(3, 3).to(sim[0]), torch.export.Dim("batch")
    exported = torch.export.export(model, example, dynamic_shapes=[{0: batch}])
    with torch._subclasses.FakeTensorMode():  # noqa: SLF001
        planned = mebibytes(64)
    traced = [node.meta["val"] for node in exported.graph.nodes if node.op == "placeholder"]
    assert large_holders() == [("kept", 1)]
    assert [(row.shape, row.nbytes) for row in where([traced[-1], planned])] == [
        ((4, 3), 0),
        ((64 * MIB,), 0),
    ]
    del kept


@pytest.mark.parametrize("name", ["shape", "dtype", "grad", "layout", "is_nested", "device"])
def test_a_subclass_whose_property_raises_hides_nothing(name, sim):
    def refuse(self):
        raise TypeError("not one value")

    odd = mebibytes(2).as_subclass(type("Odd", (torch.Tensor,), {name: property(refuse)}))
    assert large_holders() == [("odd", 2)]
    assert [(row.device, row.nbytes) for row in where([odd])] == [(sim[0], 2 * MIB)]


@needs_simulator
@pytest.mark.slow
def test_the_shells_own_variables_are_not_named_wherever_it_is_installed(tmp_path):
    (tmp_path / "IPython").symlink_to(*pytest.importorskip("IPython").__path__)
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        from placement.testing import simulate
        simulate(memory=2**24)
        for cell in (
            "%load_ext placement\\nimport torch",
            "def step():\\n hidden = torch.ones(2**20, device='sim'); hidden.repeat(8)",
            "step()",
        ):
            InteractiveShell.instance(colors="nocolor").run_cell(cell, store_history=True)
    """
    output = run_code(code, paths=[tmp_path], IPYTHONDIR=str(tmp_path))
    assert "on sim:0  hidden in step()" in output
    assert " in run_" not in output


def test_a_subclass_that_refuses_every_function_is_listed(sim):
    refuse = classmethod(lambda *_, **__: NotImplemented)
    odd = mebibytes(1).as_subclass(type("Odd", (torch.Tensor,), {"__torch_function__": refuse}))
    assert [(row.device, row.nbytes) for row in where([odd])] == [(sim[0], MIB)]


def test_a_wrapper_counts_only_what_it_wraps(sim):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    odd = torch.Tensor._make_wrapper_subclass(Wrapper, (MIB,), device=sim[0])  # noqa: SLF001
    odd.inner = mebibytes(2)
    assert large_holders() == [("odd", 2)]


def test_the_row_of_a_single_tensor_describes_it(sim):
    table = torch.ones(64, 32, device=sim[1])
    (row,) = (row for row in where() if row.path.split()[0] == "table")
    assert (row.device, row.dtype, row.shape) == (sim[1], torch.float32, (64, 32))
    assert row.nbytes == table.nbytes


def test_reclaim_frees_a_traceback_that_is_kept_without_its_error(sim):
    def step():
        activations = mebibytes(1)
        raise ValueError(len(activations))

    try:
        step()
    except ValueError as error:
        sys.last_traceback = error.__traceback__
    assert reclaim() >= MIB
