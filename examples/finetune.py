"""Fine-tune a pretrained language model on a text file, and generate from it.

pip install transformers
python examples/finetune.py [--text FILE] [--device ID] [--steps N]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from placement import device_manager, place, prefetch, set_device, to_device

MODEL = "distilbert/distilgpt2"


@place
class LanguageModel(GPT2LMHeadModel):
    """`from_pretrained` on a placed class ends on the device."""


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Fine-tune {MODEL}, and generate from it.")
    default_text = Path(__file__).with_name("us-constitution.txt")
    parser.add_argument("--text", type=Path, default=default_text)
    parser.add_argument("--device", help="a device id, such as 1, cpu or auto")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    print(f"device {set_device(arguments.device)}")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [" ".join(p.split()) for p in arguments.text.read_text("utf-8").split("\n\n")]
    paragraphs = [paragraph for paragraph in paragraphs if len(paragraph) > 80]
    if not paragraphs:
        parser.error(f"{arguments.text} has no paragraph of more than 80 characters")
    batches = (
        tokenizer(
            [paragraphs[(2 * step + offset) % len(paragraphs)] for offset in range(2)],
            max_length=32,
            truncation=True,
            padding="max_length",  # one shape, so that XLA compiles once
            return_tensors="pt",
        )
        for step in range(arguments.steps)
    )

    device_manager.manual_seed(0)
    # Without dropout, whose random numbers differ from one vendor to the next.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    # transformers' downloadable kernels refuse any device type that is not on their list.
    model = LanguageModel.from_pretrained(MODEL, use_kernels=False, **no_dropout).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step, batch in enumerate(prefetch(batches), start=1):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = model(**batch, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:4}  loss {loss.item():.6f}")

    prompt = to_device(tokenizer("The Congress shall", return_tensors="pt"))
    tokens = model.eval().generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
    print("generated:", repr(tokenizer.decode(to_device(tokens, "cpu")[0])))


if __name__ == "__main__":
    main()
