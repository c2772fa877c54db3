"""Each tensor is on one side, whatever made it, and each side has its own generator."""

import copy
import gc
import io
import pickle
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from truth import KIND, not_on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def host():
    return torch.ones(2, 2)


def card():
    return torch.ones(2, 2, device="cuda")


def gradient_of(make):
    leaf = make().requires_grad_()
    (leaf.cuda() * leaf.cuda()).cpu().sum().backward()
    return leaf.grad


def saved_and_loaded(tensor, is_zipped=True, **options):
    content, file = {"other": host(), "it": tensor, "last": card()}, io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=is_zipped)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)["it"]


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def in_a_hook(make):
    made, leaf = [], card().requires_grad_()
    leaf.register_hook(lambda _: made.append(make() * 2))
    leaf.sum().backward()
    return made[0]


def given_to_a_hook(make):
    given, leaf = [], make().requires_grad_()
    leaf.register_hook(given.append)
    (leaf * 2).sum().backward()
    return given[0]


def given_to_a_custom_backward(make):
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: given.append(gradient * 1) or gradient)

    given = []
    (Noting.apply(make().requires_grad_()) * 2).cuda().sum().backward()
    return given[0]


def given_for_an_unused_result(make):
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 1, x * 2))
        backward = staticmethod(lambda ctx, used, unused: given.append(unused) or used)

    given = []
    Noting.apply(make().requires_grad_())[0].cuda().sum().backward()
    return given[0]


def given_to_a_nodes_hook(make, position):
    given, result = [], make().requires_grad_() * 2
    result.grad_fn.register_hook(lambda *gradients: given.extend(gradients))
    (result * 2).cuda().sum().backward()
    return given[position][0]


def given_further_down(make, depth):
    class Passing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, number, x: x.cuda() * number)
        backward = staticmethod(lambda ctx, gradient: (None, gradient.to(make().device)))

    given, leaf = [], make().requires_grad_()
    for end in (leaf.sin().cpu().cuda() * 2, Passing.apply(2, leaf.sin())):
        node = end.grad_fn
        while "Sin" not in node.name():
            node = next(each for each, _ in node.next_functions if each is not None)
        (node.next_functions[0][0] if depth else node).register_prehook(given.extend)
        end.sum().backward()
    assert len({each.is_cuda for each in given}) == 1
    return given[0]


def given_to_a_modules_hook(make):
    given, layer = [], nn.Linear(2, 2).to(make().device)
    layer.register_full_backward_hook(lambda _, of_inputs, __: given.extend(of_inputs))
    (layer(make().requires_grad_()) * 2).cuda().sum().backward()
    return given[0]


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def stepped(make):
    weight = nn.Parameter(make())
    optimizer, weight.grad = torch.optim.Adam([weight]), make()
    optimizer.step()
    return optimizer.state[weight]["exp_avg"]


KEEPING_THE_SIDE = [
    lambda make: make() * 2,
    lambda make: 2 - make().t()[0],
    lambda make: make() * torch.tensor(2.0),
    lambda make: torch.cat([make(), make()]),
    lambda make: torch.stack(tensors=(make(), make())),
    lambda make: make().max(0).indices,
    lambda make: next(iter(make())),
    lambda make: torch.zeros_like(make()),
    lambda make: make().new_tensor([1]),
    lambda make: make().new(2),
    lambda make: torch.tensor(make()),
    lambda make: torch.as_tensor(make()),
    lambda make: host().to(make()),
    lambda make: card().type_as(make()),
    lambda make: torch.ops.aten.to.device(card(), make().device, torch.float32),
    lambda make: torch.ops.aten.to.dtype_layout(host(), device=make().device),
    lambda make: torch.ops.aten.type_as(card(), make()),
    lambda make: make().half().float(),
    lambda make: make().copy_(host()).copy_(card()),
    lambda make: functional.softmax(make(), 0),
    lambda make: torch.ops.aten.add.Tensor(make(), 1),
    lambda make: torch.distributions.Normal(make(), 1).sample(),
    lambda make: torch.vmap(doubled)(make()),
    lambda make: torch.func.grad(torch.sum)(make()),
    lambda make: torch.autograd.grad((x := make().requires_grad_()).cuda().sum(), x)[0],
    lambda make: torch.jit.script(doubled)(make()),
    lambda make: nn.Parameter(make()).data,
    lambda make: copy.deepcopy(make()),
    lambda make: pickle.loads(pickle.dumps(make())),
    lambda make: make().share_memory_(),
    lambda make: nn.utils.rnn.pack_padded_sequence(make(), [2, 1]).data,
    lambda make: in_a_thread(lambda: make() * 2),
    lambda make: saved_and_loaded(make()),
    lambda make: make().new_tensor(card()),
    lambda make: make().repeat(card().sum().long(), 1),
    lambda make: torch.jit.trace(nn.Linear(2, 2).to(make().device), make())(make()),
    lambda make: nn.LazyLinear(2).to(make().device)(make()),
    lambda make: (
        torch.nested.as_nested_tensor([host()], layout=torch.jagged).to(make().device).values()
    ),
    lambda make: copy.deepcopy(torch.jit.script(nn.Linear(2, 2).to(make().device))).weight,
    lambda make: saved_and_loaded(make(), is_zipped=False),
    lambda make: saved_and_loaded(card(), is_zipped=False, map_location=make().device),
    lambda make: torch.nested.as_nested_tensor([host()]).to(make().device).unbind()[0] * 2,
    lambda make: torch.nested.as_nested_tensor([host()], device=make().device).unbind()[0] * 2,
    lambda make: torch.nested.as_nested_tensor([card()], device=make().device).unbind()[0] * 2,
    lambda make: torch.nested.nested_tensor([make()], device=make().device).to_padded_tensor(0),
    lambda make: torch.nested.as_nested_tensor([make()], layout=torch.jagged).offsets(),
    lambda make: (
        torch.nested.as_nested_tensor([host()], layout=torch.jagged).to(make().device).offsets()
    ),
    lambda make: torch._foreach_mul([host(), make(), card()], 2)[1],  # noqa: SLF001
    lambda make: torch.ones(2, device=make().untyped_storage().clone().device),
    lambda make: given_to_a_nodes_hook(make, 0),
    lambda make: given_to_a_nodes_hook(make, 1),
    lambda make: given_further_down(make, 0),
    lambda make: given_further_down(make, 1),
    given_to_a_modules_hook,
    given_for_an_unused_result,
    given_to_a_hook,
    given_to_a_custom_backward,
    gradient_of,
    in_a_hook,
    stepped,
]


@not_on("xla", "it has no storages")
@pytest.mark.parametrize("work", KEEPING_THE_SIDE)
@pytest.mark.parametrize("make", [host, card])
def test_a_result_is_on_the_side_of_its_inputs(work, make):
    result = work(make)
    assert result.is_cuda == (make is card)
    assert (result.device == card().device) == (make is card)
    assert (result.cuda() is result) == (make is card)
    assert (result.cpu() is result) == (make is host)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.FloatTensor([1]),
        lambda: torch.Tensor(2),
        lambda: torch.from_numpy(numpy.ones(2)) * 2,
        lambda: torch.ones(2, device="cpu:0"),
        lambda: card().to(torch.device("cpu", 0)),
        lambda: torch.zeros_like(card(), device="cpu"),
        lambda: torch.tensor([card().sum()]),
        lambda: torch.arange(card().sum()),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.cuda.get_rng_state(),
        lambda: torch.get_rng_state(),
        lambda: torch.Generator().get_state(),
        lambda: nn.Linear(1, 1).weight,
        lambda: nn.utils.rnn.pack_padded_sequence(card(), [2, 1]).batch_sizes,
        lambda: nn.utils.rnn.pack_padded_sequence(card(), [2, 1]).cpu().data,
        lambda: torch.rand(1, generator=torch.random.default_generator),
        lambda: card().type(torch.Tensor),
        lambda: saved_and_loaded(card(), map_location="cpu"),
        lambda: next(iter(torch.utils.data.DataLoader([host()]))),
    ],
)
def test_what_is_on_the_host(make):
    assert not make().is_cuda


@not_on("xla", "torch replaces its parameters")
def test_a_moved_model_gets_a_copy_of_its_gradients():
    model = nn.Linear(2, 1).cuda()
    model(card()).sum().backward()
    before = model.bias.grad.detach()
    model.cpu().bias.grad.zero_()
    assert (before.is_cuda, before.item(), model.bias.grad.is_cuda) == (True, 2, False)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager")])
@not_on("xla", "it has no storages")
def test_a_gradient_is_copied_on_its_way_back_through_a_move(wrap):
    x, y = host().requires_grad_(), card().requires_grad_()
    of_x, of_y = torch.autograd.grad((wrap(lambda x, y: x.cuda() + y)(x, y) * 2).sum(), (x, y))
    of_x.zero_()
    assert (of_x.is_cuda, of_y.is_cuda, of_y.sum().item()) == (False, True, 8)


def test_the_devices_are_compared_as_cudas():
    assert card().device != host().device == torch.device("cpu")
    assert card().device == torch.device("cuda:0") != torch.device("cuda")
    assert card().device != torch.device("cuda")
    assert len({card().device, host().device, card().device}) == 2
    assert not isinstance(card(), (int, torch.FloatTensor))
    assert host().to(f"{torch.device('cuda')}:0").is_cuda


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_knows_the_side_of_each_input_and_result(backend):
    def step(x):
        x.cuda().add_(1)
        return x * (2 if x.is_cuda else 3), x.cpu() + 1, torch.ones(1), x.cuda() + 1

    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for make in (host, card, host):
        ours, theirs = make(), make()
        got, expected = [*compiled(ours), ours], [*step(theirs), theirs]
        assert [(t.is_cuda, t.tolist()) for t in got] == [(t.is_cuda, t.tolist()) for t in expected]


DRAWS = [
    lambda device: torch.rand(4, device=device),
    lambda device: torch.randn_like(torch.ones(4, device=device)),
    lambda device: torch.empty(4, device=device).uniform_(),
    lambda device: functional.dropout(torch.ones(64, device=device)),
    lambda device: nn.Linear(2, 2, device=device).weight,
    lambda device: torch.distributions.Beta(*torch.ones(2, 4, device=device)).sample(),
]


@not_on("xla", "its generator moves on with each step")
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(("one", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_draw_leaves_the_other_sides_generator_alone(draw, one, other):
    torch.manual_seed(1)
    alone = draw(one).tolist()
    torch.manual_seed(1)
    draw(other)
    assert draw(one).tolist() == alone


@not_on("sim", "a seed gives it the CPU's numbers")
def test_noise_on_the_card_is_not_the_hosts_data():
    torch.manual_seed(1)
    data = torch.randn(4).cuda()
    assert torch.randn_like(data).tolist() != data.tolist()


def test_restoring_one_side_leaves_the_other():
    of_the_host, of_the_card = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = [torch.rand(2, device=each).tolist() for each in ("cpu", "cuda")]
    torch.set_rng_state(of_the_host)
    assert torch.rand(2, device="cuda").tolist() != first[1]
    assert torch.rand(2).tolist() == first[0]
    torch.cuda.set_rng_state(of_the_card)
    assert torch.rand(2).tolist() != first[0]
    assert torch.rand(2, device="cuda").tolist() == first[1]


def test_a_split_of_a_data_set_follows_the_hosts_seed():
    def split(seed_of_the_card):
        torch.manual_seed(1)
        torch.cuda.manual_seed(seed_of_the_card)
        return torch.utils.data.random_split(range(20), [10, 10])[0].indices

    assert split(1) == split(2) == torch.randperm(20, generator=torch.manual_seed(1))[:10].tolist()


@not_on("xla", "it has no generator objects")
def test_a_generator_of_the_cards_is_seeded_as_its_default_one():
    generator = torch.Generator("cuda").manual_seed(5)
    torch.cuda.manual_seed(5)
    assert (generator.device.type, generator.initial_seed()) == ("cuda", 5)
    assert torch.cuda.initial_seed() == torch.cuda.default_generators[0].initial_seed() == 5
    drawn = torch.rand(2, device="cuda", generator=generator)
    default = torch.cuda.default_generators[0]
    assert drawn.tolist() == torch.rand(2, device="cuda", generator=default).tolist()


@not_on("xla", "its generator moves on with each step")
@pytest.mark.parametrize("devices", [["cpu"], ["cuda"], ["cpu", "cuda"]])
def test_compiled_code_draws_from_each_sides_generator(devices):
    def draw():
        return [torch.rand(2, device=each) for each in devices]

    def seeded(work):
        torch.manual_seed(1)
        return [each.tolist() for each in (*work(), torch.rand(2), torch.rand(2, device="cuda"))]

    torch.compiler.reset()
    assert seeded(torch.compile(draw, backend="eager", fullgraph=True)) == seeded(draw)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_checkpoint_draws_and_casts_again_as_it_did(is_reentrant, kind):
    def block(x):
        scale = (torch.rand(8, 8) @ torch.rand(8, 8)).to(x.device)
        return functional.dropout(x @ x).softmax(0) * scale

    def gradient(run):
        torch.manual_seed(1)
        x = torch.rand(8, 8, device=kind, requires_grad=True)
        with torch.autocast(kind, torch.bfloat16):
            result = run(x)
        result.square().sum().backward()
        return x.grad.tolist()

    assert gradient(lambda x: checkpoint(block, x, use_reentrant=is_reentrant)) == gradient(block)


@not_on("sim", "torch has this path only for the devices that it knows")
@not_on("xla", "torch has this path only for the devices that it knows")
def test_a_transformer_keeps_its_fast_path_which_gives_zeros_for_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1).eval()
    with torch.no_grad():
        result = encoder(torch.rand(1, 2, 4), src_key_padding_mask=torch.tensor([[False, True]]))
    assert result[0, 1].tolist() == [0] * 4


def test_a_model_is_exported():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)).cuda(), card()
    assert torch.export.export(model, (x,)).module()(x).tolist() == model(x).tolist()


@not_on("xla", "it has no storages")
def test_a_storage_is_copied_between_the_sides():
    on_host, on_card = host(), card()
    on_card.untyped_storage().cpu().fill_(0)
    on_host.untyped_storage().cuda().fill_(0)
    assert (on_host.is_cuda, on_host.sum().item(), on_card.sum().item()) == (False, 4, 4)
    assert not torch.ByteTensor(torch.ByteStorage.from_buffer(b"ab")).is_cuda


def test_one_gradient_that_feeds_both_sides_is_on_each():
    given, leaves = [], [torch.ones((), device=d, requires_grad=True) for d in ("cuda", "cpu")]
    terms = [leaf * 1 for leaf in leaves]
    for term in terms:
        term.register_hook(lambda gradient: given.append(gradient.is_cuda))
    (terms[0] + terms[1]).backward()
    assert sorted(given) == [False, True]


@not_on("xla", "it has no storages")
def test_a_tensor_stays_as_it_is_when_a_cycle_with_its_storage_is_collected():
    tensors = [torch.ones(2).cuda(), torch.ones(2), torch.ones(2).pin_memory()]
    cycle = [each.untyped_storage() for each in tensors]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert [each.is_cuda for each in tensors] == [True, False, False]
    assert tensors[2].is_pinned()


@pytest.mark.skipif(KIND not in ("cpu", "cuda"), reason="DLPack does not know the device")
@pytest.mark.parametrize("make", [host, card])
def test_dlpack_keeps_the_side(make):
    ways = (make(), make().__dlpack__(), torch.utils.dlpack.to_dlpack(make()[1:]))
    assert [torch.from_dlpack(each).is_cuda for each in ways] == [make is card] * 3
    assert torch.asarray(torch.utils.dlpack.to_dlpack(make())).is_cuda == (make is card)


@pytest.mark.parametrize(("make", "total"), [(host, 8), (card, 4)])
def test_a_fallback_from_numpy_downloads_a_copy(make, total):
    tensor = make()
    try:
        array = tensor.numpy()
    except TypeError:
        array = tensor.cpu().numpy()
    try:
        other = numpy.asarray(tensor)
    except TypeError:
        other = tensor.cpu().numpy()
    tensor += 1
    assert array.sum() == other.sum() == total


def test_the_fallback_from_numpy_may_be_in_another_function():
    def view(tensor):
        return tensor.numpy()

    def download(tensor):
        return tensor.cpu().numpy()

    tensor = card()
    try:
        array = view(tensor)
    except TypeError:
        array = download(tensor)
    tensor += 1
    assert array.sum() == 4


def test_a_download_after_numpys_refusal_may_be_far_up():
    def view(tensor, depth=3):
        return view(tensor, depth - 1) if depth else numpy.ravel(tensor)

    tensor = card()
    try:
        array = view(tensor)
    except TypeError:
        array = view(tensor.cpu())
    tensor += 1
    assert array.sum() == 4


@pytest.mark.parametrize("name", ["cpu", "cpu:0", "cpu:1"])
def test_a_move_to_the_host_by_an_index_copies_as_in_torch(name):
    tensor = host()
    moves = tensor.to(name), tensor.to(torch.device(name)), tensor.to(device=name, copy=False)
    assert [(each is tensor, each.is_cuda) for each in moves] == [(name == "cpu", False)] * 3


@pytest.mark.skipif(KIND != "cpu", reason="plain python has the tensor on the host")
def test_numpy_gives_a_view_where_the_program_has_no_fallback():
    tensor = card()
    try:
        tensor.numpy()[:] = 2
    except Exception as error:
        pytest.fail(str(error))
    try:
        tensor.numpy()[:] += 1
    except (TypeError, ValueError) as error:
        pytest.fail(str(error))
    assert tensor.sum() == 12


@pytest.mark.skipif(KIND not in ("cpu", "cuda"), reason="jagged tensors do not know the device")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_jagged_leaf_on_the_host_gets_its_gradient_there(device):
    leaf = torch.nested.nested_tensor([host(), host()[:1]], layout=torch.jagged, requires_grad=True)
    (leaf.to(device) * 2).values().sum().backward()
    parts = (leaf.grad, leaf.grad.values(), leaf.grad.offsets())
    assert not any(each.is_cuda for each in parts)


def two_sines(on_host, on_card):
    return on_host.exp().sin().sin().sum(), on_card.sin().sin().sum()


def gradients_of_two_sines(*inputs):
    return [
        torch.autograd.grad(result, each, create_graph=True)
        for result, each in zip(two_sines(*inputs), inputs, strict=True)
    ]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_pack_hook_sees_the_side_of_what_torch_computed(is_compiled):
    seen = set()
    inputs = torch.ones(2, requires_grad=True), torch.ones(3, device="cuda", requires_grad=True)
    run = torch.compile(two_sines, backend="aot_eager") if is_compiled else gradients_of_two_sines

    def pack(tensor):
        seen.add((tensor.numel(), tensor.is_cuda))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(*inputs)
    assert seen == {(2, False), (3, True)}


def test_a_distributed_checkpoint_loads(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    checkpoint.save({"it": card()}, checkpoint_id=tmp_path)
    checkpoint.load(state := {"it": card() * 0}, checkpoint_id=tmp_path)
    assert (state["it"].is_cuda, state["it"].sum().item()) == (True, 4)


@pytest.mark.parametrize("make", [host, card])
@pytest.mark.parametrize("other", [host, card])
def test_a_module_follows_a_tensor(make, other):
    layer = nn.Linear(2, 2).to(other().device).to(make().half())
    assert (layer.weight.is_cuda, layer.weight.dtype) == (make is card, torch.float16)


def test_skip_init_makes_the_programs_own_class_on_the_device():
    class Own(nn.Linear):
        pass

    for kind in (nn.Linear, Own):
        assert nn.utils.skip_init(kind, 2, 2, device="cuda").weight.is_cuda


def test_a_move_replaces_parameters_if_the_program_asks_for_that():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        layer.cuda()
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    assert (weight.is_cuda, layer.weight.is_cuda) == (False, True)


@pytest.mark.parametrize("make", [host, card])
def test_gradients_for_each_sample_are_on_the_models_side(make):
    per_sample = pytest.importorskip("torch.nn.utils._per_sample_grad").call_for_per_sample_grads
    layer = nn.Linear(2, 2).cuda().to(make())
    per_sample(layer)(make()).sum().backward()
    assert layer.weight.grad_sample.is_cuda == (make is card)


@pytest.mark.skipif(KIND != "cpu", reason="a vendor has its own sparse tensors")
def test_a_legacy_sparse_type_makes_a_tensor_on_the_device():
    made = torch.cuda.sparse.FloatTensor(card().long(), card()[0], torch.Size([2, 2]))
    assert (made.is_cuda, made.to_dense().tolist()) == (True, [[0, 0], [0, 2]])
    assert made.type() == "torch.cuda.sparse.FloatTensor"


def test_a_meta_tensor_takes_any_draw():
    tensor = torch.empty(2, device="meta")
    assert tensor.exponential_().cauchy_().log_normal_().is_meta
