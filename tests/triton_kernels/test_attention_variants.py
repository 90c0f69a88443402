"""Which attention kernels get compiled, and whether they fit their cards."""

import importlib
import itertools
import re

import pytest
import torch

pytest.importorskip("triton")
import triton
import triton.language as tl

from lowbit import triton_kernels as tk
from lowbit.arrays import to_torch
from lowbit.caches import clear_caches
from lowbit.conformance.backends import Backend
from lowbit.conformance.case import draw_case, map_arrays
from lowbit.conformance.ops import OPS
from lowbit.triton_kernels.flash import splits
from lowbit.triton_kernels.flash.config import Config, choose_tiles, make_config
from lowbit.triton_kernels.flash.rows import nth_work
from lowbit.triton_kernels.launch import A100, H100, RTX_4090, compile_only, launch

PLANNER = importlib.import_module("lowbit.triton_kernels.attention")
BFLOAT16, FLOAT32 = "bfloat16", "float32"


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("q_shape", "kv_heads", "prompt", "variants"),
    [((1, 1, 4, 64), 2, 0, ["portable"] * 2), ((64, 1, 64, 128), 1, 300, ["portable", "portable", "specialised"])],
    ids=["whole and split", "short, whole and split"],
)
def test_1000_growing_lengths_compile_at_most_three_variants_and_one_merge(q_shape, kv_heads, prompt, variants):
    q, cache = empty(*q_shape), empty(q_shape[0], prompt + 1000, kv_heads, q_shape[3])
    with compile_only(H100) as kernels:
        for length in range(prompt + 1, prompt + 1001):
            tk.attention(q, cache[:, :length], cache[:, :length], first=length - 600)
    names = {kernel.hash: kernel.name for kernel in kernels}.values()
    assert [name.removeprefix("attention_") for name in sorted(names)] == [*variants, "merge_kv_splits"]


@pytest.mark.parametrize("gpu", [H100, A100], ids=["H100", "A100"])
def test_prefill_over_128k_keys_allocates_only_its_result_and_a_counter(gpu):
    q = empty(1, 2**17, 1, 128)
    with compile_only(gpu) as kernels, torch.profiler.profile(profile_memory=True) as profile:
        out = tk.attention(q, q, q)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) - out.nbytes in (0, 256)
    assert [kernel.metadata.global_scratch_size for kernel in kernels] == [0] * len(kernels)


@pytest.fixture
def specialised():
    """The kernel for the widest heads, and its tiles."""
    q = empty(1, 1024, 32, 256)
    with compile_only(H100) as kernels:
        tk.attention(q, q, q)
    return kernels[-1], choose_tiles(H100, False, BFLOAT16, BFLOAT16, 256, 256, True)


def test_the_specialised_kernel_fits_in_shared_memory(specialised):
    kernel, tiles = specialised
    assert kernel.metadata.shared <= tiles.shared_memory(2) <= H100.shared_memory


def test_the_specialised_kernels_softmax_overlaps_a_wgmma(specialised):
    """ptxas serialises the wgmmas or hoists a wait after small changes, without an error."""
    kernel, tiles = specialised
    overlapped = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", kernel.asm["sass"], re.DOTALL)
    assert [code.count("MUFU.EX2") >= tiles.keys // 2 for code in overlapped] == [True, True]


@pytest.mark.parametrize(
    ("batch", "length", "names"),
    [
        (2, 512, ["attention_portable"]),
        (1, 1024, ["attention_specialised"]),
        (16, 512, ["reset_counter", "attention_specialised"]),
    ],
    ids=["short", "a job for each SM", "more jobs"],
)
def test_which_kernels_run_a_prefill(steps, batch, length, names):
    q = empty(batch, length, 16, 128)
    with compile_only(H100):
        tk.attention(q, q, q)
    assert [step.kernel.__name__ for step in steps] == names


@pytest.mark.parametrize("max_splits", [3, 16, 64])
def test_splits_merge_alike_however_many_rows_a_cta_takes(monkeypatch, device, max_splits):
    """21 rows end within a tile, and the last of the three splits is empty for the first queries."""
    q, k, v = (torch.randn(1, length, heads, 72, device=device) for length, heads in ((7, 3), (768, 1), (768, 1)))
    results = []
    monkeypatch.setattr(splits, "MAX_ROWS_MERGED_SINGLY", 0)
    for given in (1, max_splits):
        monkeypatch.setattr(PLANNER, "splits_to_fill_gpu", lambda *_, given=given: given)
        clear_caches()
        results.append(tk.attention_partial(q, k, v, last=torch.arange(7, device=device) * 127 - 1))
    torch.testing.assert_close(*results)


@triton.jit
def write_shares(out, batch, kv_len, splits, CONFIG: tl.constexpr):
    cta = nth_work(tl.program_id(0), tl.num_programs(0), batch, 1, kv_len, splits, CONFIG)
    tl.store(out + 2 * tl.program_id(0), (cta.b * splits + cta.split) * CONFIG.kv_heads + cta.kv_head)
    tl.store(out + 2 * tl.program_id(0) + 1, cta.first_row // CONFIG.rows)


@pytest.mark.parametrize(("kv_len", "l2_group"), [(0, 18), (100, 18), (4096, 4), (3000, 6), (10**6, 1)])
def test_ctas_take_each_tile_once_in_groups_that_fit_l2(kv_len, l2_group):
    config = make_config(Config, 128, 128, 128, 128, 128, 128, 3, 1, "none", False, True, True, True)
    out = torch.empty(18 * 2, 2, dtype=torch.int32)
    launch(write_shares, (len(out),), out.device, out, 3, kv_len, 2, CONFIG=config)
    l2_groups = [range(max(0, stop - l2_group), stop) for stop in reversed(range(18, 0, -l2_group))]
    assert out.tolist() == [[kv_slice, tile] for kv_slices in l2_groups for tile in (1, 0) for kv_slice in kv_slices]


def test_the_cases_reach_every_path_and_every_cards_tiles(steps):
    op, backend = OPS["attention"], Backend("triton", tk, "interpreted", "cpu")
    with compile_only(H100):
        for index in range(4 * op.count):
            with backend.choosing_kernels(case := draw_case(op, "", 0, index)):
                tk.attention(**map_arrays(to_torch, case.arguments))
    launches = [step.constants for step in steps if "CONFIG" in getattr(step, "constants", ())]
    configs = [launch["CONFIG"] for launch in launches]

    assert {config.transform.value for config in configs} == {"none", "scale", "tanh", "fast tanh"}
    for switch in ("float32", "tma", "reads_masked_keys", "split"):
        assert {getattr(config, switch).value for config in configs} == {False, True}, switch
    reached = {
        (launch.get("arch", "sm90"), *(field.value for field in (c.rows, c.keys, c.k_width, c.v_width)))
        for launch, c in zip(launches, configs)
    }
    dtype_pairs = (BFLOAT16, BFLOAT16), (FLOAT32, BFLOAT16), (FLOAT32, FLOAT32)
    for gpu, specialise in ((H100, True), (H100, False), (A100, False), (RTX_4090, False)):
        for few_rows, dtypes, dim in itertools.product((False, True), dtype_pairs, (64, 128, 256, 512)):
            tiles = choose_tiles(gpu, few_rows, *dtypes, dim, dim, specialise)
            assert (f"sm{gpu.capability}", *tiles[:4]) in reached
