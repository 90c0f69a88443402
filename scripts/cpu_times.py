"""Times what runs without a GPU beside what a user would otherwise run, and writes a report for `figures.py`.

    python scripts/cpu_times.py MODEL LLAMA_CPP TEXT REPORT

MODEL is the folder of a small dense model, LLAMA_CPP that of llama.cpp's programs, and TEXT has 1,024 tokens or more.
Each time is the CPU time of a fresh process on one core, so it includes whatever the first call compiles.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from lowbit.bench.results import OURS, Row, to_json

ROUNDS = 2
PACKAGES = ("torch", "jax", "transformers", "gguf", "bitsandbytes")
IMPORTS = """
import bitsandbytes, gguf, lowbit.nn, torch, transformers.modeling_utils
from lowbit import nn
from transformers import AutoModelForCausalLM as Model, AutoTokenizer, BitsAndBytesConfig
torch.set_grad_enabled(False)
"""
DENSE = "model = Model.from_pretrained('dense', dtype=torch.float32)"
PACKED = "model = nn.from_gguf('packed.gguf')"
MATRICES = f"{DENSE}; matrices = [w for name, w in model.named_parameters() if name.endswith('_proj.weight')]"


class Call(NamedTuple):
    """Python code, of which only `timed` counts."""

    timed: str
    setup: str = ""
    imports: str = IMPORTS

    def us(self) -> float:
        lines = (self.imports, self.setup, "from time import process_time as now", "start = now()", self.timed)
        printed = run([sys.executable, "-c", "\n".join([*lines, "print(now() - start)"])])
        return float(printed.split()[-1]) * 1e6


class Command(NamedTuple):
    """Whole programs, one after the other."""

    lines: list[str]

    def us(self) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        for line in self.lines:
            run(line.split())
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e6


def run(arguments: list[str]) -> str:
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{' '.join(arguments)}\nfailed:\n{done.stderr}")
    return done.stdout


def forward_pass(tokens: int) -> tuple[Call, Call]:
    call = f"model(torch.arange({tokens})[None])"
    return Call(call, f"{PACKED}; {call}"), Call(call, f"{PACKED}; nn.dequantize_model(model); {call}")


PERPLEXITY = "llama-perplexity -t 1 -f text -c 512 --chunks 2 --kl-divergence-base logits -m"
# By what we run and what it stands beside.
TASKS: dict[tuple[str, str], tuple[Call | Command, Call | Command]] = {
    ("`import lowbit`", "`import gguf`"): (Call("import lowbit", imports=""), Call("import gguf", imports="")),
    ("`import lowbit.nn`", "importing a model from transformers"): (
        Call("import lowbit.nn", imports=""),
        Call("from transformers import LlamaForCausalLM", imports=""),
    ),
    ("`lowbit inspect`", "`gguf-dump`"): (Command(["lowbit inspect packed.gguf"]), Command(["gguf-dump packed.gguf"])),
    ("`lowbit compare` on 1,024 tokens", "`llama-perplexity` on each model"): (
        Command(["lowbit compare packed.gguf dense --text text --tokens 1024"]),
        Command([f"{PERPLEXITY} dense.gguf", f"{PERPLEXITY} packed.gguf --kl-divergence"]),
    ),
    ("`load_gguf`", "`gguf.GGUFReader`"): (
        Call("lowbit.load_gguf('packed.gguf')"),
        Call("gguf.GGUFReader('packed.gguf')"),
    ),
    ("`from_gguf`", "transformers"): (Call(PACKED), Call("Model.from_pretrained('.', gguf_file='packed.gguf')")),
    ("`load_tokenizer` from GGUF", "transformers"): (
        Call("nn.load_tokenizer('packed.gguf')"),
        Call("AutoTokenizer.from_pretrained('.', gguf_file='packed.gguf')"),
    ),
    ("`from_pretrained` of a packed model", "transformers on the dense one"): (
        Call("nn.from_pretrained('packed', dtype=torch.float32)"),
        Call(DENSE),
    ),
    ("`from_pretrained` of NF4", "transformers"): (
        Call("nn.from_pretrained('nf4')"),
        Call("Model.from_pretrained('nf4')"),
    ),
    ("`from_pretrained` of bfloat16", "transformers"): (
        Call("nn.from_pretrained('dense', dtype=torch.bfloat16)"),
        Call("Model.from_pretrained('dense', dtype=torch.bfloat16)"),
    ),
    ("`save_pretrained`", "the dense model"): (
        Call("model.save_pretrained('saved')", PACKED),
        Call("model.save_pretrained('saved')", DENSE),
    ),
    ("`to_gguf`", "saving the dense model"): (
        Call("nn.to_gguf(model, 'saved.gguf')", PACKED),
        Call("model.save_pretrained('saved')", DENSE),
    ),
    ("`quantize_model` to `q4_0`", "`gguf.quantize`"): (
        Call("nn.quantize_model(model, 'q4_0')", DENSE),
        Call("[gguf.quantize(w.numpy(), gguf.GGMLQuantizationType.Q4_0) for w in matrices]", MATRICES),
    ),
    ("`quantize_model` to `nf4`", "bitsandbytes"): (
        Call("nn.quantize_model(model, 'nf4')", DENSE),
        Call("[bitsandbytes.functional.quantize_4bit(w, quant_type='nf4') for w in matrices]", MATRICES),
    ),
    **{(f"a later forward pass, of length {n}", "the dense model"): forward_pass(n) for n in (1, 32, 512)},
}


def make_files() -> None:
    Call("""
nn.to_gguf(nn.from_pretrained('dense', dtype=torch.bfloat16), 'dense.gguf')
in_nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')
Model.from_pretrained('dense', quantization_config=in_nf4).save_pretrained('nf4')
""").us()
    run(["llama-quantize", "dense.gguf", "packed.gguf", "Q4_K_M"])
    Call(f"{PACKED}; model.save_pretrained('packed')").us()


def main(model: Path, llama_cpp: Path, text: Path, report: Path) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    path = os.pathsep.join([str(Path(sys.executable).parent), str(llama_cpp), os.environ["PATH"]])
    os.environ.update(PATH=path, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("dense").symlink_to(model)
        Path("text").symlink_to(text)
        make_files()
        for (task, peer), sides in TASKS.items():
            times = {name: min(side.us() for _ in range(ROUNDS)) for name, side in zip((OURS, peer), sides)}
            rows.append(Row("cpu", task, "one core", times))
            print(task, *(f"{name}: {us / 1e6:.2f} s" for name, us in times.items()), sep="; ", flush=True)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    report.write_text(json.dumps(to_json(rows, {"on a CPU": versions})), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
