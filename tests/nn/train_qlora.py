"""A few steps of QLoRA under Trainer, for test_peft.py to call or to start with torchrun."""

import os
import sys
from pathlib import Path

import peft
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import lowbit.nn  # noqa: F401


def train(folder, batch_size, **options):
    """Gives the losses and the adapters. Every step sees the same four rows, however they are shared out."""
    AcceleratorState._reset_state(reset_partial_state=True)  # an earlier call has fixed the device
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(AutoModelForCausalLM.from_pretrained(folder))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 96, (4, 8))]
    options |= {"max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "logging_steps": 1, "disable_tqdm": True}
    arguments = TrainingArguments(str(folder / "run"), per_device_train_batch_size=batch_size, **options)
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    return losses, peft.get_peft_model_state_dict(model)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    _, adapters = train(folder, batch_size=2, use_cpu=True, ddp_backend="gloo")
    torch.save(adapters, folder / f"rank{os.environ['RANK']}.pt")
