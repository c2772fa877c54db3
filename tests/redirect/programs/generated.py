"""Makes CUDA programs at random, runs them, and prints a line for each. It knows nothing of us.

A draw's values differ from device to device, so the line says only which draws repeat.
"""

import copy
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch

NAMES = "abcd"
NEW = [
    "torch.arange(4.0)",
    "torch.ones(4, device='cuda')",
    "torch.full((4,), 3.0, device={t}.device)",
    "torch.from_numpy(numpy.arange(4, dtype='float32'))",
    "torch.FloatTensor([1, 2, 3, 4])",
    "torch.zeros_like({t})",
    "{t}.new_ones(4)",
    "{t} * 2",
    "copy.deepcopy({t})",
]
VIEWS = ["{t}[:]", "{t}.view(2, 2).view(4)", "{t}.detach()", "{t}.data", "{t}.contiguous()"]
MOVES = [
    "{t}.cuda()",
    "{t}.cpu()",
    "{t}.to('cuda:0')",
    "{t}.to('cpu', torch.float32)",
    "{t}.to({u}.device)",
    "{t}.to(str({u}.device))",
    "{t}.to({u})",
    "{t}.type_as({u})",
    "{t}.type({u}.type())",
    "torch.as_tensor({t}, device={u}.device)",
    "{t} if {t}.device == {u}.device else {t}.to({u}.device)",
    "{t}.cpu() if {t}.is_cuda else {t}.cuda()",
]
WRITES = [
    "{t}.add_(1)",
    "{t}[1] = 5",
    "{t}.copy_({u})",
    "{t}.to({u}.device).sub_({u}.clone())",
    "{t}.cpu().numpy()[0] = 7",
    "elsewhere(lambda: {t}.cuda().neg_())",
]
SEEDS = [
    "torch.manual_seed(1)",
    "torch.cuda.manual_seed(2)",
    "torch.default_generator.manual_seed(3)",
    "of_host = torch.get_rng_state()",
    "torch.set_rng_state(of_host)",
    "of_card = torch.cuda.get_rng_state()",
    "torch.cuda.set_rng_state(of_card)",
]
DRAWS = [
    "drawn(torch.rand(4, device={t}.device))",
    "drawn(torch.rand_like({t}))",
    "drawn({t}.clone().uniform_())",
    "with torch.random.fork_rng(devices=[]): drawn(torch.rand_like({t}))",
    "with torch.random.fork_rng(devices=[0]): drawn(torch.rand_like({t}))",
]
CASTS = [
    f"with torch.autocast({kind!r}, torch.bfloat16): seen.append(str({work}.dtype))"
    for kind in ("cuda", "cpu")
    for work in ("({t}[None] @ {t})", "({t}[None] @ {t}).sum()", "{t}.bfloat16().softmax(0)")
]
START = """\
a, b, c, d = torch.ones(4), torch.ones(4).cuda(), torch.zeros(4), torch.zeros(4, device="cuda")
torch.manual_seed(0)
of_host, of_card = torch.get_rng_state(), torch.cuda.get_rng_state()
"""


def program(chance):
    lines = []
    for _ in range(24):
        kind = chance.choice([NEW, VIEWS, MOVES, MOVES, WRITES, WRITES, SEEDS, DRAWS, DRAWS, CASTS])
        first, second = chance.sample(NAMES, 2)
        line = chance.choice(kind).format(t=first, u=second)
        lines.append(f"{chance.choice(NAMES)} = {line}" if kind in (NEW, VIEWS, MOVES) else line)
    return START + "\n".join(lines)


def outcome(source):

    seen, draws = [], []

    def drawn(tensor):
        draws.append((tensor.is_cuda, tensor.tolist()))
        seen.append(draws.index(draws[-1]))

    with ThreadPoolExecutor(1) as pool:
        names = {"torch": torch, "numpy": numpy, "copy": copy, "seen": seen, "drawn": drawn}
        names["elsewhere"] = lambda work: pool.submit(work).result()
        exec(source, names)
    return [seen, [(names[name].is_cuda, names[name].tolist()) for name in NAMES]]


for seed in range(int(sys.argv[1])):
    text = program(random.Random(seed))
    print(json.dumps({"program": text, "outcome": outcome(text)}))
