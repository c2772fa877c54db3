"""An in-place move is all or nothing."""

import concurrent.futures
import contextlib
import gc
import itertools
import signal
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from placement import device_of, to_device, where
from placement._errors import PACKAGE_FOLDER
from tests.move.things import HALF, SINGLE, filling_a_device, kind_of
from tests.support import CPU, Box, numbers, start_simulator


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.rnn, self.norm = nn.Embedding(5, 3), nn.LSTM(3, 3), nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.tokens.weight
        self.mask, self.gains = numbers(), [nn.Parameter(numbers())]

    def forward(self, tokens):
        hidden = self.norm(self.rnn(self.tokens(tokens))[0])
        return self.head(hidden * self.mask * self.gains[0]).square().mean()


class NetWithOwnTo(Net):
    def to(self, device):
        return super().to(device)


class Refusing(nn.Module):
    def to(self, device):
        raise ValueError("no")


def trained(kind):
    model = kind()
    optimizer = torch.optim.Adam([*model.parameters(), *model.gains])
    model(torch.arange(5)).backward()
    optimizer.step()
    return model, optimizer


def fingerprint(model, optimizer):
    weights = [*model.parameters(), *model.gains, model.head.weight, *model.rnn._flat_weights]
    tensors = [*weights, *(weight.grad for weight in weights), *model.buffers(), model.mask]
    tensors += [*optimizer.param_groups[0]["params"], *optimizer.state]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [(id(t), type(t), t.device, t.dtype, t.requires_grad, t.tolist()) for t in tensors]


class FailingCopy(TorchDispatchMode):
    def __init__(self, number, error):
        super().__init__()
        self.left, self.error = number, error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten._foreach_copy_.default):
            self.left -= 1
            if self.left < 0:
                raise self.error
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Net, NetWithOwnTo])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_at_each_copy_in_turn(error, dtype, kind, device_or_meta):
    pair = trained(kind)
    before = fingerprint(*pair)
    for number in itertools.count():
        try:
            with FailingCopy(number, error):
                to_device(pair, device_or_meta, dtype=dtype)
            break
        except error:
            assert fingerprint(*pair) == before
    assert number > 15 and device_of(pair) == device_or_meta


@pytest.mark.parametrize("keep_parameters", [True, False])
def test_real_out_of_memory_at_each_size_frees_what_it_took(keep_parameters):
    pair = trained(Net)
    before = fingerprint(*pair)
    start_simulator()
    gc.collect()
    held = torch.sim.memory_allocated(1)
    for room in itertools.count(4, 12):
        start_simulator(memory=held + room, keep_parameters=keep_parameters)
        try:
            to_device(pair, 1)
            break
        except torch.OutOfMemoryError as error:
            assert "while moving batch[" in str(error)
            assert torch.sim.memory_allocated(1) == held and fingerprint(*pair) == before
    assert torch.sim.memory_allocated(1) - held > room - 12  # it needed no spare room


def test_ctrl_c_between_any_two_lines(device_or_meta):
    def interrupt_at(number):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
                return None
            if event == "line" and next(lines) == number:
                raise KeyboardInterrupt
            return trace

        return trace

    to_device(trained(Net), device_or_meta)
    pair, previous = trained(Net), sys.gettrace()
    before = fingerprint(*pair)
    for number in itertools.count(0, 23):
        try:
            sys.settrace(interrupt_at(number))
            to_device(pair, device_or_meta)
            break
        except KeyboardInterrupt:
            if device_of(pair) == device_or_meta:  # it came after the last change
                break
            assert fingerprint(*pair) == before
        finally:
            sys.settrace(previous)
    assert number > 1000 and device_of(pair) == device_or_meta


def test_a_later_failure_undoes_earlier_modules(device_or_meta):
    pair = trained(Net)
    before = fingerprint(*pair)
    with pytest.raises(ValueError, match=r"while moving batch\[1\]"):
        to_device([pair, Refusing()], device_or_meta)
    assert fingerprint(*pair) == before
    pair[0](torch.arange(5)).backward()


@pytest.mark.parametrize("back_to_cpu", [False, True])
def test_a_failed_cast_that_starts_on_the_device(back_to_cpu, device):
    pair = to_device(trained(Net), device)
    before = fingerprint(*pair)
    with pytest.raises(ValueError):
        to_device([pair, Refusing()], "cpu" if back_to_cpu else device, dtype=torch.bfloat16)
    assert fingerprint(*pair) == before


class Scoring(nn.Module):
    """Writes into a dict, a helper and a buffer, as torchmetrics and tensordict do."""

    def __init__(self):
        super().__init__()
        self.defaults, self.helper = {"total": numbers()}, Box(stride=numbers())
        self.register_buffer("count", numbers())

    def _apply(self, fn, recurse=True):
        self.defaults["total"] = fn(self.defaults["total"])
        self.helper.stride = fn(self.helper.stride)
        self.count.data = self.count.double()
        raise ValueError


def test_whatever_an_own_method_wrote_to_is_put_back(device_or_meta):
    model = Scoring()
    before = list(where(model))
    with pytest.raises(ValueError):
        to_device(model, device_or_meta)
    assert list(where(model)) == before


@pytest.mark.parametrize("fails_itself", [True, False])
def test_modules_behind_an_objects_to_are_put_back(fails_itself, device_or_meta):
    class Pipeline(Box):
        def to(self, device):
            self.model.to(device)
            if fails_itself:
                raise ValueError

    model = nn.Linear(1, 1)
    weight, pipeline = model.weight, Pipeline(model=model)
    with pytest.raises(ValueError):
        to_device(pipeline if fails_itself else [pipeline, Refusing()], device_or_meta)
    assert model.weight is weight
    assert device_of(model) == CPU


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("again_after", [None, 1, 7, 40])
@pytest.mark.parametrize("kind", [Net, NetWithOwnTo])
def test_real_signals_leave_the_model_and_torch_whole(
    kind, again_after, ctrl_c, device_or_meta, monkeypatch
):
    dropped = []  # Python drops a signal that lands in a finaliser, such as a generator's
    monkeypatch.setattr(sys, "unraisablehook", dropped.append)  # in C, so no signal lands in it

    def signal_at(number):
        calls = itertools.count()

        def profile(frame, event, _):
            if event == "call" and next(calls) == number:
                try:
                    ctrl_c()
                finally:
                    sys.setprofile(None)
                    if again_after:
                        sys.settrace(signal_again())

        return profile

    def signal_again():
        calls = itertools.count(1)
        return lambda *_: ctrl_c() if next(calls) == again_after else None

    to_device(trained(kind), device_or_meta, dtype=torch.bfloat16)
    pair, previous = trained(kind), sys.gettrace()
    before = fingerprint(*pair)
    for number in itertools.count(0, 97):
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(signal_at(number))
                to_device(pair, device_or_meta, dtype=torch.bfloat16)
            finally:
                sys.setprofile(None)
                sys.settrace(previous)
        assert torch.is_grad_enabled()
        assert torch._C._len_torch_function_stack() == 0
        if device_of(pair) == device_or_meta:
            if KeyboardInterrupt not in [
                event.exc_type for event in dropped
            ]:  # it came after the last change
                break
            pair = trained(kind)
            before = fingerprint(*pair)
        dropped.clear()
        assert fingerprint(*pair) == before
    assert number > 1000


def test_a_users_to_can_be_interrupted(ctrl_c, device_or_meta):
    class Hanging(nn.Linear):
        def to(self, device):
            super().to(device)
            torch.set_grad_enabled(False)
            ctrl_c()
            raise AssertionError("the signal was held")

    layer = Hanging(1, 1)
    with pytest.raises(KeyboardInterrupt):
        to_device(layer, device_or_meta)
    assert torch.is_grad_enabled()
    assert device_of(layer) == CPU


def test_a_programs_own_handler_gets_the_signal_between_tensors(ctrl_c, device_or_meta):
    class SignalAtFirstCopy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                if not events:
                    ctrl_c()
                events.append("copy")
            return func(*args, **(kwargs or {}))

    events, layer = [], nn.Linear(1, 1)
    previous = signal.signal(signal.SIGINT, lambda *_: events.append("signal"))
    with SignalAtFirstCopy():
        to_device(layer, device_or_meta)
    signal.signal(signal.SIGINT, previous)
    assert events == ["copy", "signal", "copy"]


class DuringCopies(TorchDispatchMode):
    """Calls `press` inside each copy, and counts the copies that begin and that end."""

    def __init__(self, press):
        super().__init__()
        self.press, self.begun, self.ended = press, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_a_copy = "copy" in func.__name__ and "shallow" not in func.__name__
        self.begun += is_a_copy
        if is_a_copy:
            self.press()
        result = func(*args, **(kwargs or {}))
        self.ended += is_a_copy
        return result


def test_ctrl_c_waits_for_the_tensor_that_is_being_copied(ctrl_c, sim):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(KeyboardInterrupt), DuringCopies(ctrl_c) as copies:
        to_device(model, sim[1])
    assert (copies.begun, copies.ended) == (1, 1)
    assert device_of(model) == CPU


def test_ctrl_c_waits_while_a_model_is_put_back(ctrl_c):
    model, device = filling_a_device()
    failed = []

    class Last(nn.Module):
        def to(self, device):
            failed.append(True)
            raise KeyboardInterrupt

    def press_after_the_failure():
        if failed:
            failed.append(True)
            ctrl_c()

    with pytest.raises(KeyboardInterrupt), DuringCopies(press_after_the_failure):
        to_device(nn.Sequential(model, Last()), device, dtype=HALF)
    assert len(failed) > 1
    assert {kind_of(layer.weight) for layer in model} == {(device, SINGLE)}


def test_two_threads_may_move_a_model_each(sim):
    both_are_moving = threading.Barrier(2, timeout=60)

    class Meeting(nn.Linear):
        def to(self, device):
            both_are_moving.wait()
            return super().to(device)

    models = [Meeting(1, 1), Meeting(1, 1)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(to_device, models, [sim[1]] * 2))
    assert device_of(models) == sim[1]


def test_a_model_moves_on_another_thread(device_or_meta):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        moved = pool.submit(to_device, trained(NetWithOwnTo), device_or_meta).result()
    assert device_of(moved) == device_or_meta


def rescaled(layer):
    layer.weight.data = layer.weight.data * 2


def transposed(layer):
    layer.weight.data = layer.weight.data.t()


def quantised(layer):
    layer.weight.requires_grad_(False).data = layer.weight.data.char()


def made_trainable(layer):
    layer.ids.data = layer.ids.float()
    layer.ids.requires_grad_()


def with_other_data_everywhere(layer):
    for tensor in (layer.weight.grad, layer.table, layer.ids):
        tensor.data = tensor.data + 1


@pytest.mark.parametrize(
    "change", [rescaled, transposed, quantised, made_trainable, with_other_data_everywhere]
)
def test_data_that_an_own_method_replaced_on_the_same_device_is_put_back(change, device):
    class Changing(nn.Linear):
        def to(self, device):
            change(self)
            raise ZeroDivisionError

    def state():
        tensors = layer.weight, layer.weight.grad, layer.table, layer.ids
        return [(t.dtype, t.requires_grad, t.data_ptr(), t.tolist()) for t in tensors]

    layer = Changing(2, 2)
    layer.weight.grad, layer.table = numbers(2, 2), numbers()
    layer.register_buffer("ids", torch.arange(3))
    before = state()
    with pytest.raises(ZeroDivisionError):
        to_device(layer, device)
    assert state() == before


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_with_no_storage_to_compare_are_put_back():
    class Odd(nn.LazyLinear):
        def to(self, device):
            self(numbers())
            self.links.data = self.links.data * 2
            raise ZeroDivisionError

    layer = Odd(1)
    layer.links, layer.rows = numbers().to_sparse(), numbers(2, 2).to_sparse_csr()
    layer.ragged = torch.nested.nested_tensor([numbers(1), numbers(2)])
    layer.result = numbers().requires_grad_().to_sparse()
    with pytest.raises(ZeroDivisionError):
        to_device(layer, "meta")
    assert type(layer.weight) is nn.UninitializedParameter
    assert layer(numbers(5)).shape == (1,)
    assert layer.links.to_dense().tolist() == [1, 2, 3]
    assert layer.result.grad_fn is not None


@pytest.mark.parametrize(
    "change",
    [
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: layer.register_buffer("count", layer.count, persistent=False),
    ],
)
def test_hooks_and_registrations_that_an_own_method_changed_are_put_back(change, device_or_meta):
    class Changing(nn.Linear):
        def to(self, device):
            change(self)
            raise ZeroDivisionError

    layer = Changing(3, 1)
    layer.register_buffer("count", numbers())
    layer.register_forward_hook(lambda _, __, output: output + 1)
    before = type(layer), list(layer.state_dict()), layer(numbers()).tolist()
    with pytest.raises(ZeroDivisionError):
        to_device(layer, device_or_meta)
    assert (type(layer), list(layer.state_dict()), layer(numbers()).tolist()) == before


def test_a_slot_that_an_own_method_filled_is_emptied(device_or_meta):
    class Cache:
        __slots__ = ("on_device", "table")

    class Caching(nn.Module):
        def to(self, device):
            self.cache.on_device = self.cache.table.to(device)
            raise ZeroDivisionError

    model = Caching()
    model.cache = Cache()
    model.cache.table = numbers()
    with pytest.raises(ZeroDivisionError):
        to_device(model, device_or_meta)
    assert not hasattr(model.cache, "on_device")


def test_a_handler_that_an_own_to_installs_before_a_move_of_its_own_stays(ctrl_c, device_or_meta):
    class Handling(nn.Sequential):
        def to(self, device):
            signal.signal(signal.SIGINT, handler)
            to_device(self[0], device)

    def handler(*_):
        pass

    to_device(Handling(nn.Linear(1, 1)), device_or_meta)
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is handler


def test_a_handler_that_an_own_to_installs_stays(ctrl_c, device_or_meta):
    class Handling(nn.Linear):
        def to(self, device):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return super().to(device)

    to_device(Handling(1, 1), device_or_meta)
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is signal.SIG_IGN
