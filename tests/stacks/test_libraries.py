"""`to_device` against plain `.to`, on small real objects from other libraries."""

import pkgutil

import pytest
import torch
from torch import nn

from placement import device_of, to_device, where
from tests.move.differential import differences, outputs, seeded
from tests.support import CPU, numbers, start_simulator, warns_once

pytestmark = pytest.mark.stack
HALF = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [None, HALF])


@pytest.fixture
def gpu(host):
    """It keeps parameters, as CUDA does. Elsewhere, plain `.to` itself breaks several of these."""
    return start_simulator()[1]


def both(make, device, dtype=None):
    plain = seeded(make)
    plain = plain.to(device, dtype) if dtype else plain.to(device)
    return to_device(seeded(make), device, dtype=dtype), plain


def diffusion_pipeline():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    pipeline = DDIMPipeline(unet, DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@each_dtype
def test_a_diffusers_pipeline(dtype, gpu):
    def denoised(pipeline):
        image = torch.randn(1, 3, 8, 8).to(gpu, pipeline.unet.dtype)
        pipeline.scheduler.set_timesteps(3)
        for step in pipeline.scheduler.timesteps:
            noise = pipeline.unet(image, step).sample
            image = pipeline.scheduler.step(noise, step, image).prev_sample
        return image

    ours, plain = both(diffusion_pipeline, gpu, dtype)
    assert differences(ours, plain) == []
    assert ours.device == gpu
    image = seeded(denoised, ours)
    assert image.isfinite().all()
    assert outputs(image) == outputs(seeded(denoised, plain))


def test_a_diffusers_pipeline_is_rolled_back(gpu):
    pipeline = diffusion_pipeline()
    start_simulator(memory=torch.sim.memory_allocated(1) + 20_000)
    with pytest.raises(torch.OutOfMemoryError, match=r"batch\.unet\."):
        to_device(pipeline, gpu)
    assert device_of(pipeline.unet) == CPU


@each_dtype
def test_diffusers_moving_average(dtype, gpu):
    from diffusers.training_utils import EMAModel

    average = EMAModel(nn.Linear(2, 2).parameters())
    moved = to_device(average, gpu, dtype=dtype).shadow_params
    assert device_of(average.shadow_params) == CPU
    average.to(gpu, dtype)
    assert outputs(moved) == outputs(average.shadow_params)


def lora_model():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes))
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@each_dtype
def test_a_peft_model(dtype, gpu):
    ours, plain = both(lora_model, gpu, dtype)
    tokens = torch.arange(4, device=gpu)[None]
    assert differences(ours, plain) == []
    assert outputs(ours(tokens).logits) == outputs(plain(tokens).logits)


def tensordict_parameters():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictParams

    items = {"weight": nn.Parameter(numbers()), "inner": {"count": numbers()}}
    return TensorDictParams(TensorDict(items, [3], device="cpu"), no_convert=True)


@each_dtype
def test_tensordict_parameters_in_a_model(dtype, gpu):
    ours, plain = both(lambda: nn.Sequential(tensordict_parameters()), gpu, dtype)
    assert differences(ours, plain) == []
    assert ours[0].device == plain[0].device


@each_dtype
def test_tensordict_parameters_alone_report_the_device_that_they_are_on(dtype, gpu):
    ours, plain = both(tensordict_parameters, gpu, dtype)
    assert ours.device == ours["inner"].device == device_of(ours) == gpu
    assert outputs(ours.to_dict()) == outputs(plain.to_dict())


def test_a_tensordict(gpu):
    from tensordict import TensorDict

    ours, plain = both(lambda: TensorDict({"a": numbers(), "b": {"c": numbers()}}, [3]), gpu)
    assert outputs(ours.to_dict()) == outputs(plain.to_dict())


@pytest.mark.parametrize("name", ["Bounded", "Unbounded", "Categorical", "OneHot", "Composite"])
def test_a_torchrl_spec(name, gpu):
    from torchrl import data

    make = {
        "Bounded": lambda: data.Bounded(-1, 1, (2,)),
        "Unbounded": lambda: data.Unbounded((2,)),
        "Categorical": lambda: data.Categorical(3),
        "OneHot": lambda: data.OneHot(3),
        "Composite": lambda: data.Composite(a=data.Bounded(-1, 1, (2,)), b=data.Categorical(3)),
    }[name]
    ours, plain = both(make, gpu)
    assert ours.device == ours.zero().device == gpu
    assert differences(ours, plain) == []


def test_a_torchrl_environment(gpu):
    from torchrl.envs import PendulumEnv, StepCounter, TransformedEnv

    ours, plain = both(
        lambda: TransformedEnv(PendulumEnv(seed=0, device="cpu"), StepCounter()), gpu
    )
    assert differences(ours, plain) == []
    assert ours.device == ours.observation_spec.device == gpu


def q_learning_loss():
    from torchrl.data import OneHot
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss

    actor = QValueActor(nn.Linear(3, 2), spec=OneHot(2))
    return DQNLoss(actor, action_space="one_hot", delay_value=False)


def test_a_torchrl_loss_with_its_template_on_meta(gpu):
    from tensordict import TensorDict

    def loss_of(module):
        done = torch.zeros(4, 1, dtype=torch.bool)
        after = {"observation": numbers(4, 3), "reward": numbers(4, 1), "done": done}
        step = {"observation": numbers(4, 3), "action": torch.eye(2).long().repeat(2, 1)}
        return module(TensorDict({**step, "next": after}, [4]).to(gpu))["loss"]

    ours, plain = both(q_learning_loss, gpu)
    assert outputs(loss_of(ours)) == outputs(loss_of(plain))
    assert device_of(ours) == gpu


@pytest.mark.parametrize("name", ["Linear4bit", "Linear8bitLt"])
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in a model"])
def test_a_bitsandbytes_layer_is_quantised_on_the_cpu(name, inside):
    import bitsandbytes

    def make():
        options = {"has_fp16_weights": False} if name == "Linear8bitLt" else {}
        layer = getattr(bitsandbytes.nn, name)(64, 64, **options)
        return nn.Sequential(layer) if inside else layer

    ours, plain = both(make, CPU)
    assert not next(ours.parameters()).is_floating_point()
    assert differences(ours, plain) == []
    assert outputs(ours(numbers(2, 64))) == outputs(plain(numbers(2, 64)))


def test_a_quantised_bitsandbytes_layer_takes_its_scales_along(gpu):
    from bitsandbytes.nn import Linear4bit

    ours, plain = both(lambda: nn.Sequential(Linear4bit(64, 64)).to(CPU), gpu)
    assert differences(ours, plain) == []
    assert {row.device for row in where(ours)} == {gpu}


def test_a_quantised_bitsandbytes_layer_is_rolled_back(gpu):
    from bitsandbytes.nn import Linear4bit

    def make():
        return nn.Sequential(Linear4bit(64, 64), nn.Linear(256, 256)).to(CPU)

    ours = seeded(make)
    start_simulator(memory=torch.sim.memory_allocated(1) + 20_000)
    with pytest.raises(torch.OutOfMemoryError):
        to_device(ours, gpu)
    assert differences(ours, seeded(make)) == []


@each_dtype
def test_torchmetrics(dtype, gpu):
    import torchmetrics

    def make():
        kinds = torchmetrics.MeanSquaredError(), torchmetrics.SpearmanCorrCoef()
        metrics = torchmetrics.MetricCollection(list(kinds))
        metrics.update(torch.randn(5), torch.randn(5))
        return metrics

    ours, plain = both(make, gpu, dtype)
    assert differences(ours, plain) == []
    assert ours["MeanSquaredError"].device == gpu
    assert outputs(ours.compute()) == outputs(plain.compute())


@each_dtype
def test_an_ema_with_its_online_model(dtype, gpu):
    from ema_pytorch import EMA

    ours, plain = both(lambda: EMA(nn.Linear(3, 2)), gpu, dtype)
    x = numbers().to(gpu, dtype)
    assert differences(ours, plain) == []
    assert outputs(ours(x)) == outputs(plain(x))


def test_an_ema_whose_online_model_is_someone_elses(gpu):
    from ema_pytorch import EMA

    def make():
        return EMA(nn.Linear(3, 2, bias=False), include_online_model=False)

    with warns_once(r"online_model\[0\].*skip_keys"):
        ours, plain = both(make, gpu)
    assert differences(ours, plain) == ["/online_model/0/_parameters/weight"]
    assert differences(to_device(seeded(make), gpu, skip_keys="online_model"), plain) == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("kandinsky:Kandinsky5TimeEmbeddings", (32, 8)),
        ("kandinsky_s2v:KandinskyS2VTimeEmbeddings", (32, 8)),
        ("kandinsky_s2v:KandinskyS2VRoPE1D", (16,)),
        ("kandinsky_s2v:KandinskyS2VRoPE3D", ((8, 8, 8),)),
    ],
)
def test_frequencies_that_diffusers_needs_in_float32(name, arguments, gpu):
    kind = pkgutil.resolve_name(f"diffusers.models.transformers.transformer_{name}")
    ours, plain = both(lambda: kind(*arguments), gpu, HALF)
    assert differences(to_device(ours, "cpu"), plain.to("cpu")) == []
