"""What `placement run` costs: the same work in two processes, one of them plain Python.

Each has its own process, since with the CPU as the device the command changes the whole of one.
They work in turn, and each reports its own CPU time.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import ROUNDS, microseconds, print_table, ratio

MLP = """
layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
model = nn.Sequential(*layers).to(DEVICE)
optimizer = torch.optim.OPTIMIZER(model.parameters(), lr=1e-4)
inputs, labels = torch.randn(32, 64), torch.randint(10, (32,))

def work():
    x, y = inputs.to(DEVICE), labels.to(DEVICE)
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""
# Plain Python stays in float32, as a program does that finds no GPU.
TRANSFORMER = """
layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = nn.TransformerEncoder(layer, 2).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
inputs = torch.randn(8, 64, 256)

def work():
    with torch.autocast(DEVICE, torch.float16, enabled=IN_HALF and DEVICE == "cuda"):
        loss = model(inputs.to(DEVICE)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""
# It is full of the names that the rewrite marks.
TOKENIZER = """
import inspect, re, textwrap

TEXT = inspect.getsource(textwrap)
WORD, NUMBER, SIGN = range(3)
PIECE = re.compile(r"(\\w*[^\\W\\d]\\w*)|(\\d+)|(\\S)")

class Token:
    def __init__(self, type, text, index, to):
        self.type, self.text, self.index, self.to = type, text, index, to

def work():
    tokens, vocabulary, ids = [], {}, []
    for found in PIECE.finditer(TEXT):
        tokens.append(Token(found.lastindex - 1, found[0], len(tokens), found.end()))
    for token in tokens:
        text = token.text.lower() if token.type == WORD else token.text
        if token.type == NUMBER:
            text = str(len(text))
        elif token.type == SIGN and token.index and tokens[token.index - 1].type == SIGN:
            text = "#" + text
        ids.append((vocabulary.setdefault(text, len(vocabulary)), token.to))
    return ids
"""
WORK = {
    "A transformer's step, 256 wide": TRANSFORMER.replace("IN_HALF", "False"),
    "The same under autocast in float16": TRANSFORMER.replace("IN_HALF", "True"),
    "A small MLP's step, with SGD": MLP.replace("OPTIMIZER", "SGD"),
    "A small MLP's step, with Adam": MLP.replace("OPTIMIZER", "Adam"),
    "A tokenizer in Python": TOKENIZER,
}
# For each line that it reads, it prints the seconds that one call takes.
SERVER = """
import sys, time, torch, placement
from torch import nn
DEVICE = "cuda" if torch.cuda.is_available() else placement.get_device().type
{work}
for _ in sys.stdin:
    start, calls = time.process_time(), 0
    while time.process_time() - start < 0.1:
        work()
        calls += 1
    print((time.process_time() - start) / calls, flush=True)
"""
IMPORT = """
import time
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer
print(time.process_time())
"""
WAYS = ([sys.executable], [sys.executable, "-m", "placement", "run"])


def environment(backend: str) -> dict[str, str]:
    return os.environ | {"PLACEMENT_BACKEND": backend, "OMP_NUM_THREADS": "1"}


def steps(script: Path, backend: str) -> list[list[float]]:
    """Return the seconds of each round, for plain Python and for the command."""
    pipe = subprocess.PIPE
    servers = [
        subprocess.Popen(
            [*way, script], stdin=pipe, stdout=pipe, stderr=pipe, env=environment(backend)
        )
        for way in WAYS
    ]
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS + 1):
        for server, found in zip(servers, times, strict=True):
            assert server.stdin and server.stdout
            os.write(server.stdin.fileno(), b"\n")
            found.append(float(server.stdout.readline()))
    for server in servers:
        server.communicate()
    return [found[1:] for found in times]


def imports(script: Path) -> list[list[float]]:
    """The first round fills the caches."""
    quiet = subprocess.DEVNULL
    rounds = [
        [
            float(subprocess.check_output([*way, script], env=environment("cpu"), stderr=quiet))
            for way in WAYS
        ]
        for _ in range(6)
    ]
    return [list(each) for each in zip(*rounds[1:], strict=True)]


def main() -> None:
    rows = []

    def add(name: str, backend: str, times: list[list[float]]) -> None:
        rows.append(
            [name, f"`{backend}`", *map(microseconds, times), str(ratio(times[1], times[0]))]
        )

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "work.py")
        for backend in ("cpu", "sim"):
            for name, work in WORK.items():
                if backend == "cpu" or "MLP" in name:
                    script.write_text(SERVER.format(work=work))
                    add(name, backend, steps(script, backend))
        script.write_text(IMPORT)
        add("A warm import of transformers", "cpu", imports(script))
    print_table(["Work", "Device", "Plain (µs)", "Redirected (µs)", "Ratio"], rows)


if __name__ == "__main__":
    main()
