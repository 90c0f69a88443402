"""Tile sizes for the matmul and attention kernels, in one JSON file for each GPU architecture."""

import functools
import json
from pathlib import Path

FOLDER = Path(__file__).parent
DEFAULT_CAPABILITY = 90

Tile = dict[str, int]


@functools.cache
def tiles_for(capability: int) -> dict[str, Tile]:
    """Tiles by name. An architecture without a file of its own gets the H100's."""
    path = path_for(capability) if path_for(capability).exists() else path_for(DEFAULT_CAPABILITY)
    return json.loads(path.read_text(encoding="utf-8"))


def path_for(capability: int) -> Path:
    return FOLDER / f"sm_{capability}.json"
