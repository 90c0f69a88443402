"""Writes each shader file whole, with all its instantiations, for Apple's compiler or an Xcode project.

python -m lowbit.metal_kernels.export FOLDER
"""

from pathlib import Path

import typer

from lowbit.metal_kernels.launch import Shader
from lowbit.metal_kernels.sources import instantiation, shader_source


def export(folder: Path) -> None:
    """Write self-contained .metal files into FOLDER."""
    sources = {shader.file: shader_source(shader.file) for shader in Shader.every}
    for shader in Shader.every:
        sources[shader.file] += "".join(instantiation(shader.function, types) for types in shader.instances())
    folder.mkdir(parents=True, exist_ok=True)
    for file, source in sources.items():
        (folder / file).write_text(source)


if __name__ == "__main__":
    typer.run(export)
