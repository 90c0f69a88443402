import numpy as np
import pytest
import torch

from lowbit.conformance.memory import LAYOUTS, POISON, WRITABLE_LAYOUTS, place


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4, 5)])
def test_a_layout_keeps_the_values_and_poisons_the_rest(layout, shape):
    array = np.broadcast_to(np.arange(np.prod(shape[1:], dtype=int), dtype=np.float32).reshape(shape[1:]), shape)
    placed = place(array, layout, "cpu")
    np.testing.assert_array_equal(placed.tensor, array)
    assert torch.all(placed.bytes_around() == POISON)


def test_no_two_layouts_are_the_same():
    tensors = [place(np.zeros((2, 3, 4, 5), np.float32), layout, "cpu").tensor for layout in LAYOUTS]
    assert len({(tensor.stride(), tensor.storage_offset()) for tensor in tensors}) == len(LAYOUTS)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_a_write_just_past_the_last_element_shows(layout):
    placed = place(np.zeros((3, 4), np.float32), layout, "cpu")
    placed.tensor.as_strided([1], [1], placed.tensor[-1, -1].storage_offset() + 1).fill_(0)
    assert torch.any(placed.bytes_around() != POISON)
