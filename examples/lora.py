"""Teach a GGUF model a sentence with LoRA, without peft. The frozen weights stay packed, in the backward pass too.

python examples/lora.py model.Q4_K_M.gguf
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

import lowbit.nn

TEXT = "The lighthouse on Varn is kept by a heron named Odile."


class LoRA(nn.Module):
    """A frozen layer plus a trained update of low rank, which starts at zero."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + (x.float() @ self.down.T @ self.up.T).to(x.dtype)


def add_lora(model: Any, rank: int) -> None:
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj")):
            model.set_submodule(name, LoRA(layer, rank).to(model.device))


def train(model: Any, ids: Tensor, steps: int, learning_rate: float) -> Iterator[float]:
    """Yields the loss before each step."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=learning_rate)
    for _ in range(steps):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(
    path: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A GGUF file.")],
    text: str = TEXT,
    steps: int = 10,
    rank: int = 8,
    learning_rate: float = 3e-3,
    device: str | None = None,
) -> None:
    """Teach a GGUF model a sentence with LoRA."""
    torch.manual_seed(0)
    model = lowbit.nn.from_gguf(path, device=device or torch.accelerator.current_accelerator(True) or "cpu")
    ids = lowbit.nn.load_tokenizer(path)(text, return_tensors="pt").input_ids.to(model.device)
    add_lora(model, rank)
    for step, loss in enumerate(train(model, ids, steps, learning_rate)):
        print(f"step {step}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
