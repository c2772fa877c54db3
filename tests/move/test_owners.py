"""An object that has a `device` and owns modules ends up whole: moved, left or refused."""

import dataclasses

import pytest
import torch
from torch import nn

from placement import PlacementError, device_of, place, to_device
from tests.support import CPU, Box, numbers, warns_once


class Agent:
    def __init__(self, device=CPU):
        self.device, self.policy = device, nn.Linear(1, 1)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.optimizer = torch.optim.Adagrad([*self.policy.parameters(), self.log_alpha])
        self.buffer = Box(device=device, rows=numbers())


class Pipeline:
    __module__ = "transformers.pipelines.base"

    def __init__(self):
        self.model, self.device, self.dtype = nn.Linear(1, 1), CPU, torch.float32


def devices(agent):
    state = agent.optimizer.state[agent.log_alpha]["sum"]
    tensors = agent.policy.weight, agent.log_alpha, agent.buffer.rows, state
    return {*map(torch.device, (agent.device, agent.buffer.device)), *(t.device for t in tensors)}


def with_its_parts(agent):
    return agent, agent.policy, agent.optimizer


@pytest.mark.parametrize("spelled", [CPU, "cpu"])
def test_alone_it_is_left_whole_with_a_warning(spelled, device_or_meta):
    agent = Agent(spelled)
    with warns_once(r"batch\.policy \(a Linear\) stays.*all of it stays"):
        assert to_device(agent, device_or_meta) is agent
    assert devices(agent) == {CPU}


def test_a_property_says_a_device_too(device_or_meta):
    says = property(lambda self: self.models[0].weight.device)
    agent = type("Agent", (Box,), {"device": says})(models=[nn.Linear(1, 1)], scale=numbers())
    with warns_once("all of it stays"):
        assert to_device(agent, device_or_meta) is agent


@pytest.mark.parametrize("says", [None, "left camera", 3])
def test_another_kind_of_device_is_no_reason_to_stay(says, device_or_meta):
    result = Box(device=says, model=nn.Linear(1, 1), output=numbers())
    with warns_once("skip_keys"):
        assert to_device(result, device_or_meta).output.device == device_or_meta


def test_a_pipeline_does_not_claim_what_its_model_has_not_got(device_or_meta):
    with warns_once("all of it stays"):
        moved = to_device(Pipeline(), device_or_meta, dtype=torch.bfloat16)
    assert (moved.device, moved.dtype) == (CPU, torch.float32)


def test_what_is_beside_it_still_moves(device_or_meta):
    class Moving(Box):
        def to(self, device):
            return Moving(was_called=True)

    agent = Agent()
    agent.part = Moving()
    with warns_once("all of it stays"):
        moved = to_device([agent, agent.buffer.rows, Moving()], device_or_meta)
    assert moved[0] is agent
    assert (moved[1].device, moved[2].was_called) == (device_or_meta, True)
    assert (devices(agent), vars(agent.part)) == ({CPU}, {})


@pytest.mark.parametrize("spelled", [CPU, "cpu"])
def test_with_its_parts_it_moves_whole_and_in_place(spelled, device_or_meta):
    agent = Agent(spelled)
    log_alpha = agent.log_alpha
    assert to_device(with_its_parts(agent), device_or_meta)[0] is agent
    assert devices(agent) == {device_or_meta}
    assert type(agent.device) is type(spelled)
    assert agent.log_alpha is log_alpha


def test_it_moves_whole_around_a_model_with_its_own_to(device_or_meta):
    pipeline = Pipeline()
    pipeline.model.to = lambda *args: nn.Module.to(pipeline.model, *args)
    to_device((pipeline, pipeline.model), device_or_meta, dtype=torch.bfloat16)
    assert (pipeline.device, pipeline.dtype) == (device_or_meta, torch.bfloat16)


def test_a_trained_tensor_that_no_optimizer_names_keeps_its_identity(device):
    gain = numbers().requires_grad_()
    gain.grad = numbers()
    agent = Box(device=CPU, policy=nn.Linear(1, 1), gain=gain)
    to_device((agent, agent.policy), device)
    assert agent.gain is gain
    assert gain.device == gain.grad.device == device


def test_it_catches_up_with_a_model_that_was_moved_before(device):
    pipeline = Box(device=CPU, model=to_device(nn.Linear(1, 1), device), scale=numbers())
    assert to_device(pipeline, device).device == pipeline.scale.device == device


def test_a_result_on_its_models_device_is_copied_like_any_data(device):
    result = Box(device=device, model=to_device(nn.Linear(1, 1), device), labels=numbers())
    assert to_device(result, device).labels.device == device
    assert result.labels.device == CPU


def test_with_only_some_of_its_parts_it_is_refused(device_or_meta):
    agent = Agent()
    with pytest.raises(PlacementError, match=r"batch\[1\] would move while batch\[0\]\.optimizer"):
        to_device((agent, agent.policy), device_or_meta)
    assert devices(agent) == {CPU}


def test_skipping_its_model_but_not_its_own_weights_is_refused(device_or_meta):
    with pytest.raises(PlacementError, match=r"batch\.log_alpha would move"):
        to_device(Agent(), device_or_meta, skip_keys=["policy", "optimizer"])


def test_skipping_its_model_moves_its_data_and_keeps_its_device(device_or_meta):
    pipeline = Pipeline()
    pipeline.outputs = numbers()
    moved = to_device(pipeline, device_or_meta, skip_keys="model")
    assert (moved.device, moved.outputs.device) == (CPU, device_or_meta)


def test_a_failure_puts_its_device_back(device_or_meta):
    class Interrupting(nn.Module):
        def to(self, device):
            raise KeyboardInterrupt

    agent = Agent()
    with pytest.raises(KeyboardInterrupt):
        to_device((*with_its_parts(agent), nn.Sequential(Interrupting())), device_or_meta)
    assert devices(agent) == {CPU}


@pytest.mark.parametrize("slots", [False, True])
def test_a_record_owns_its_modules_and_so_moves_whole(slots, device_or_meta):
    record = dataclasses.make_dataclass("Run", ["device", "model"], slots=slots)
    run = record("cpu", nn.Linear(1, 1))
    assert to_device(run, device_or_meta) is run
    assert torch.device(run.device) == device_of(run.model) == device_or_meta


def test_settings_that_hold_no_weights_keep_their_device(device_or_meta):
    settings = dataclasses.make_dataclass("Settings", ["device", "activation"])("cpu", nn.ReLU())
    assert to_device(settings, device_or_meta).device == "cpu"


def test_a_placed_object_is_whole(device_or_meta):
    assert devices(place(device_or_meta)(lambda: Agent())()) == {device_or_meta}


def test_a_wrapper_of_the_module_that_is_passed_need_not_be(device_or_meta):
    model = nn.Linear(1, 1)
    trainer = Box(device=CPU, model=model, wrapped=nn.Sequential(model))
    assert to_device((trainer, model), device_or_meta)[0].device == device_or_meta


def test_a_trained_tensor_of_an_object_with_no_device_may_part_from_a_skipped_model(device):
    agent = Box(policy=nn.Linear(1, 1), gain=numbers().requires_grad_())
    assert to_device(agent, device, skip_keys="policy").gain.device == device


def test_a_frozen_record_is_copied_whole_and_keeps_its_own_data(device_or_meta):
    record = dataclasses.make_dataclass("Batch", ["device", "model", "x"], frozen=True)
    batch = record("cpu", nn.Linear(1, 1), numbers())
    moved = to_device(batch, device_or_meta)
    assert torch.device(moved.device) == device_of(moved) == device_or_meta
    assert batch.x.device == CPU


def test_its_helpers_stay_the_same_objects(device_or_meta):
    agent = Agent()
    buffer, agent.storage = agent.buffer, Box(device="xpu")
    to_device(with_its_parts(agent), device_or_meta)
    assert agent.buffer is buffer
    assert agent.storage.device == "xpu"  # which never was the agent's


def test_a_skipped_device_is_not_rewritten(device_or_meta):
    agent = Agent()
    to_device(with_its_parts(agent), device_or_meta, skip_keys="device")
    assert agent.device == CPU


def test_a_helper_whose_data_is_skipped_keeps_its_device(device_or_meta):
    agent = Agent()
    to_device(with_its_parts(agent), device_or_meta, skip_keys="rows")
    assert (agent.device, agent.buffer.device) == (device_or_meta, CPU)


def test_an_index_stays_an_index_where_it_can(sim):
    trainer = Box(device=0, model=nn.Linear(1, 1).to(sim[0]))
    assert to_device((trainer, trainer.model), 1)[0].device == 1
    assert to_device((trainer, trainer.model), CPU)[0].device == CPU


def test_a_device_that_is_only_the_classes_default_is_set_on_the_object(device_or_meta):
    kind = type("Trainer", (Box,), {"device": CPU})
    trainer = kind(model=nn.Linear(1, 1))
    to_device((trainer, trainer.model), device_or_meta)
    assert (trainer.device, kind.device) == (device_or_meta, CPU)


def test_modules_that_are_kept_in_a_helper_count(device_or_meta):
    agent = Box(device=CPU, networks=Box(policy=nn.Linear(1, 1)), scale=numbers())
    with warns_once("all of it stays"):
        assert to_device(agent, device_or_meta) is agent
    to_device((agent, agent.networks.policy), device_or_meta)
    assert agent.device == agent.scale.device == device_or_meta


def test_it_is_whole_beside_a_part_that_is_kept_back_and_cast(device_or_meta):
    class Offloading(nn.Sequential):
        def to(self, device, dtype):
            self[0].to(dtype=dtype)
            self[1].to(device, dtype)

    trainer = Box(device=CPU, model=Offloading(nn.Linear(1, 1), nn.Linear(1, 1)))
    to_device((trainer, trainer.model), device_or_meta, dtype=torch.bfloat16)
    assert trainer.device == device_or_meta


def test_a_record_is_refused_too_if_only_its_model_is_skipped(device_or_meta):
    record = dataclasses.make_dataclass("Run", ["device", "model", "gain"])
    run = record(CPU, nn.Linear(1, 1), numbers().requires_grad_())
    with pytest.raises(PlacementError, match=r"batch\.gain would move"):
        to_device(run, device_or_meta, skip_keys="model")
