"""A call whose signature has been seen twice skips its launcher, and must give what the launcher would."""

import pytest
import torch

from lowbit import metal_kernels as mk
from lowbit.metal_kernels.launch import Shader


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weights(seed, *shape):
    return mk.quantize(normal(seed, *shape), "q8_0")


def arguments_of(name, seed):
    return {
        "linear": lambda: (normal(seed, 2, 1, 64), weights(seed, 5, 64), normal(seed, 5)),
        "expert_linear": lambda: (normal(seed, 40, 64), weights(seed, 2, 5, 64), normal(seed, 40, 1).gt(0).int()),
        "attention": lambda: (normal(seed, 1, 1, 2, 8), normal(seed, 1, 512, 1, 8), normal(-seed, 1, 512, 1, 8)),
        "softmax_topk": lambda: (normal(seed, 3, 7), 2),
    }[name]()


@pytest.mark.parametrize("name", ["linear", "expert_linear", "attention", "softmax_topk"])
def test_a_replay_works_on_the_new_tensors(name, monkeypatch):
    op, first, second = getattr(mk, name), arguments_of(name, 1), arguments_of(name, 2)
    expected, other = op(*first), op(*second)
    monkeypatch.delattr(Shader, "_launch")
    torch.testing.assert_close(op(*first), expected, rtol=0, atol=0)
    assert not other[0].equal(expected[0])


def test_arguments_that_were_one_tensor_may_later_be_two():
    q, k, v = normal(0, 1, 1, 1, 12), normal(1, 1, 1, 1, 12), normal(2, 1, 1, 1, 12)
    for _ in range(2):
        assert mk.attention(q, k, k).equal(k)
    assert mk.attention(q, k, v).equal(v)


def test_a_flag_given_as_a_tensor_is_read_each_time():
    for flag, weight in 2 * ((False, 0.25), (True, 1)):
        assert mk.softmax_topk(torch.zeros(4), 1, renormalize=torch.tensor(flag))[0] == weight


def test_a_copy_of_an_argument_or_a_result_is_made_again():
    w = weights(0, 3, 32)
    for seed in range(3):
        x, out = normal(seed, 2, 2, 64)[..., ::2], torch.zeros(2, 3, 3)[:, :2]
        expected = mk.linear(x.contiguous(), w)
        assert mk.linear(x, w).equal(expected) and mk.linear(x.contiguous(), w, out=out).equal(expected)


def test_a_replay_still_refuses_a_cache_that_overlaps_another():
    q, k, v, place = normal(0, 1, 1, 1, 4), normal(1, 1, 1, 1, 4), normal(2, 1, 1, 1, 4), torch.tensor([0])
    caches, rest = torch.zeros(1, 4, 1, 4), (place, place.clone(), torch.ones(2))
    for _ in range(3):
        mk.rope_into_cache(q, k, v, caches[:, :2], caches[:, 2:], *rest)
    with pytest.raises(ValueError, match="overlaps"):
        mk.rope_into_cache(q, k, v, caches[:, :2], caches[:, 1:3], *rest)


def test_a_replay_still_refuses_an_out_that_overlaps_an_input():
    w, buffer = weights(0, 32, 32), normal(1, 64)
    for _ in range(2):
        mk.linear(buffer[:32], w, out=buffer[32:])
    with pytest.raises(ValueError, match="overlaps"):
        mk.linear(buffer[:32], w, out=buffer[16:48])
