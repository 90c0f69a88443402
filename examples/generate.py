"""Continue a prompt with a model whose weights stay packed.

python examples/generate.py model.Q4_K_M.gguf "The capital of France is"
"""

from typing import Annotated

import torch
import typer
from transformers import TextStreamer

import lowbit.nn


def main(
    path: Annotated[str, typer.Argument(help="A GGUF file, a checkpoint's folder or a Hub id.")],
    prompt: str,
    tokens: int = 32,
    chat: bool = False,
    float32: bool = False,
    device: str | None = None,
) -> None:
    """Continue a prompt. With --chat the prompt is a user's message."""
    target = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    dtype = torch.float32 if float32 or target.type == "cpu" else torch.bfloat16
    model = lowbit.nn.from_pretrained(path, device=target, dtype=dtype)
    tokenizer = lowbit.nn.load_tokenizer(path)
    if chat:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True)
    model.generate(**inputs.to(target), max_new_tokens=tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    typer.run(main)
