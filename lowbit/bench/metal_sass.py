"""A Metal kernel as NVIDIA machine code (SASS), which stands in for Apple's, since only a Mac can make that."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from lowbit.metal_kernels.emulator.dispatch import Launch


class MachineCode(NamedTuple):
    """`loop` is the instructions of the loop with the most float multiplications, or empty if it holds another loop."""

    stack_bytes: int
    registers: int
    loop: list[str]


def machine_code(launch: Launch, fast_math: bool = False) -> MachineCode:
    tools = _tools()
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        # clang names a later version of PTX than it uses. And one pass of a loop must be one pass of the source's.
        text = re.sub(r"(?m)^\.version.*", ".version 8.7", launch.program.ptx(launch.kernel, fast_math).read_text())
        ptx.write_text(re.sub(r"(?m)^\.address_size.*", r'\g<0>\n.pragma "nounroll";', text))
        log = _run(tools / "ptxas", "-v", "-arch=sm_90", ptx, "-o", cubin)
        listing = _run(tools / "cuobjdump", "-sass", cubin)
    stack, registers = (
        max(map(int, re.findall(pattern, log))) for pattern in (r"(\d+) bytes stack", r"(\d+) registers")
    )
    return MachineCode(stack, registers, _hot_loop(listing))


def _hot_loop(listing: str) -> list[str]:
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    jumps = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), end) for end, text in code.items())
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]

    def body(loop: tuple[int, int]) -> list[str]:
        return [text for address, text in code.items() if loop[0] <= address <= loop[1]]

    # A jump back from a slow path that lies after the kernel's end is not a loop.
    loops = [loop for loop in loops if "EXIT " not in body(loop)]
    if not loops:
        return []
    hot = max(loops, key=lambda loop: sum(bool(re.search(r"\b(FFMA|FMUL)\b", text)) for text in body(loop)))
    return [] if any(hot[0] < start and end < hot[1] for start, end in loops) else body(hot)


def _tools() -> Path:
    if not (triton := importlib.util.find_spec("triton")) or not triton.origin:
        raise ValueError("Counting instructions needs ptxas and cuobjdump from Triton's wheel, which is for Linux.")
    return Path(triton.origin).parent / "backends/nvidia/bin"


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed with status {done.returncode}:\n{done.stdout}")
    return done.stdout
