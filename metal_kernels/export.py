"""Writes each shader file whole, with all its instantiations, for Apple's compiler or an Xcode project.

python -m lowbit.metal_kernels.export FOLDER
"""

from pathlib import Path

import typer

from lowbit.metal_kernels.launch import Shader
from lowbit.metal_kernels.sources import with_instances


def export(folder: Path) -> None:
    """Write self-contained .metal files into FOLDER."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in {shader.file for shader in Shader.every}:
        shaders = (shader for shader in Shader.every if shader.file == file)
        instances = ((shader.function, types) for shader in shaders for types in shader.instances())
        (folder / file).write_text(with_instances(file, instances))


if __name__ == "__main__":
    typer.run(export)
