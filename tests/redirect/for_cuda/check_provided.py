"""The stand-ins for flash_attn and xformers, as a program for CUDA calls them."""

import pickle

import flash_attn
import pytest
import torch
from flash_attn.layers.rotary import RotaryEmbedding
from truth import not_on, only_simulated
from xformers import ops


def halves(*shape):
    return torch.randn(shape).cuda().bfloat16()


def numbers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)


@not_on("xla", "it refuses graphs")
def test_a_replay_of_a_decoding_step_reads_the_current_lengths():
    q, new, lengths = halves(2, 1, 4, 8), halves(2, 2, 1, 2, 8), numbers(0, 0)
    caches = halves(2, 2, 6, 2, 8)
    others = caches.clone()
    with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = flash_attn.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths)
    for step in ((2, 4), (3, 5)):
        lengths.copy_(numbers(*step)), graph.replay()
        assert_close(
            found, flash_attn.flash_attn_with_kvcache(q, *others, *new, None, None, lengths)
        )
        assert caches.equal(others)


@not_on("xla", "it refuses graphs")
def test_a_replay_of_packed_sequences_and_their_gradients_reads_the_current_bounds():
    def step():
        output = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, bounds, 6, causal=True)
        return output, *torch.autograd.grad(output.square().sum(), qkv)

    qkv, bounds = halves(7, 3, 2, 8).requires_grad_(), numbers(0, 1, 7)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    bounds.copy_(numbers(0, 4, 7)), graph.replay()
    assert_close(found, step())


@not_on("xla", "its compiler is another")
def test_they_are_compiled_with_no_graph_break():
    def attend(q, bounds):
        whole = flash_attn.flash_attn_func(q, q, q, causal=True, window_size=(2, 0))
        packed = flash_attn.flash_attn_varlen_func(*[q[0]] * 3, bounds, bounds, 3, 3)
        return whole, packed, ops.memory_efficient_attention(q, q, q, ops.LowerTriangularMask())

    def with_the_gradient(attend):
        results = attend(q, numbers(0, 2, 5))
        return *results, *torch.autograd.grad(results[1].square().sum(), q)

    q, compiled = halves(1, 5, 2, 8), torch.compile(attend, backend="aot_eager", fullgraph=True)
    q.requires_grad_()
    assert_close(with_the_gradient(compiled), with_the_gradient(attend))


def test_autocast_changes_no_dtype_and_all_is_on_the_device():
    q, mask = halves(1, 5, 2, 8), ops.fmha.BlockDiagonalMask.from_seqlens([2, 3])
    rotary = RotaryEmbedding(8, device="cuda")
    with torch.autocast("cuda", torch.float16):
        results = flash_attn.flash_attn_func(q, q, q), ops.memory_efficient_attention(q, q, q, mask)
    assert {(each.dtype, each.is_cuda) for each in results} == {(torch.bfloat16, True)}
    assert mask.q_seqinfo.seqstart.is_cuda and rotary.inv_freq.is_cuda


def test_a_pickle_names_the_real_package():
    assert b"placement" not in pickle.dumps([RotaryEmbedding(8), ops.LowerTriangularMask()])


@only_simulated
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q, bounds: (q.float(), bounds, 3), "fp16 and bf16"),
        (lambda q, bounds: (q.cpu(), bounds, 3), "on the device"),
        (lambda q, bounds: (q, bounds.long(), 3), "int32"),
        (lambda q, bounds: (q, bounds.cpu(), 3), "on the device"),
        (lambda q, bounds: (q, bounds, 2), "max_seqlen_q is too small"),
    ],
)
def test_the_simulator_refuses_what_the_real_kernels_do(change, words):
    with pytest.raises(RuntimeError, match=words):
        flash_attn.flash_attn_varlen_qkvpacked_func(*change(halves(5, 3, 2, 8), numbers(0, 2, 5)))
