"""Code that `placement run` has rewritten, beside the same code ported by hand.

Run it under the command, with PLACEMENT_BACKEND=cpu or sim.
"""

from __future__ import annotations

import builtins
from pathlib import Path
from typing import Any

import torch
from timing import microseconds, print_table, race, ratio

from placement import device_manager, get_device

TRAINING = """
import torch
from torch import nn

layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
inputs, labels = torch.randn(32, 64), torch.randint(10, (32,))

def work():
    x, y = inputs.cuda(), labels.to("cuda")
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""
# It is full of the names that the rewrite marks.
TOKENIZER = """
import re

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
OPERATION = "import torch\nx = torch.ones(4).cuda()\ndef work():\n    return (x + x).sum().item()"


def loaded(source: str, compile_with: Any) -> Any:
    variables = {"TEXT": Path(__file__).read_text(), "DEVICE": get_device()}
    exec(compile_with(source, "<benchmark>", "exec"), variables)
    return variables["work"]


def main() -> None:
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        raise SystemExit("Run this under `placement run`.")
    plain = vars(builtins).get  # the rewrite does not reach a `compile` that is found like this
    rows = []
    for name, source in {
        "A small MLP's training step": TRAINING,
        "A tokenizer in Python": TOKENIZER,
        "Operations that name no device": OPERATION,
    }.items():
        port = source.replace(".cuda()", ".to(DEVICE)").replace('"cuda"', "DEVICE")
        works = {
            "ported": loaded(port, plain("compile")),
            "redirected": loaded(source, lambda *arguments: compile(*arguments)),
        }
        times = race({way: f"{way}()" for way in works}, works)
        slowdown = str(ratio(times["redirected"], times["ported"]))
        rows.append(
            [name, f"`{device_manager.backend}`", *map(microseconds, times.values()), slowdown]
        )
    print_table(["Work", "Device", "Ported (µs)", "Redirected (µs)", "Ratio"], rows)


if __name__ == "__main__":
    main()
