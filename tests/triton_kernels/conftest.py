"""`hopper.py` and `cluster.py` in NumPy, so that the interpreter can run the kernels that stage their weights.

Whatever is asynchronous happens as late as the kernel's waits allow, and a buffer holds NaN while it is being filled.
"""

import ctypes
import itertools
from collections import deque

import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from lowbit.arrays import BFLOAT16
from lowbit.triton_kernels import cluster, hopper, interpreter
from lowbit.triton_kernels.formats import registers, staging

BASE = 2048


@pytest.fixture
def hopper_model(monkeypatch):
    model, as_python = Model(), interpreter._as_python
    monkeypatch.setattr(staging, "is_hopper", lambda _: True)
    names = [name for name in vars(Model) if not name.startswith("_")]
    functions = vars(registers) | vars(hopper) | vars(cluster)
    twins = {functions[name].fn: getattr(model, name) for name in names}

    def lookup(function):
        return (lambda *values: twins[function](*map(_array, values))) if function in twins else as_python(function)

    monkeypatch.setattr(interpreter, "_as_python", lookup)


class Model:
    def __init__(self):
        self.sums = {}

    def own_shared_memory(self, size):
        self.memory, self.gates = np.full(BASE + size, 255, np.uint8), {}
        self.copies, self.groups, self.products = [], deque(), deque()
        return _tensor(np.array([BASE]), tl.int32, ())

    def start_copy(self, target, source, wanted, size, blank=False):
        target, source, wanted, blank = (array.ravel() for array in np.broadcast_arrays(target, source, wanted, blank))
        for i in np.flatnonzero(wanted):
            place, data = self._start(target[i], source[i], size)
            self.copies.append((place, 0 if blank[i] else data))

    def start_copy_or_zeros(self, target, source, wanted, blank):
        self.start_copy(target, source, wanted, 16, blank)

    def end_copy_group(self):
        self.groups.append(self.copies)
        self.copies = []

    def wait_for_copies(self, address, anchor):
        while len(self.groups) > 1:
            for place, data in self.groups.popleft():
                self.memory[place] = data
        return _tensor(np.broadcast_to(address, anchor.shape), tl.int32)

    def wait_for_team(self, address, anchor, team, threads):
        assert (team.ravel() == np.arange(team.size) // threads).all()
        return self.wait_for_copies(address, anchor)

    def sync_warp(self):
        pass

    def open_gate(self, gate):
        self.gates[gate.item()] = []

    def release(self, gate, buffer, source, wanted, size, _):
        if wanted:
            self.gates[gate.item()].append(self._start(buffer.item(), source.item(), size))

    def acquire(self, gate, fill):
        fills = self.gates[gate.item()]
        assert len(fills) == np.asarray(fill).item() + 1, "this wait would never end"
        place, data = fills[-1]
        self.memory[place] = data

    def shared_load(self, address, count):
        assert not (address % (4 * count)).any()
        return _tensor(self.memory.view(np.int32)[address // 4 + np.arange(count)], tl.int32)

    def rounded_pair(self, low, high, dtype):
        return _tensor(np.stack([low, high], -1).astype(_numpy_type(dtype)).view(np.int32)[..., 0], tl.int32)

    def start_product(self, total, a, b, dtype):
        if not self.products:
            self.total = np.stack(total).astype(np.float64)
        self.products.append((_quads_rows(a, dtype), b.item()))
        return tuple(_tensor(np.full(register.shape, np.nan), tl.float32) for register in total)

    def wait_for_products(self, total, pending):
        while len(self.products) > pending:
            self._multiply(*self.products.popleft())
        return tuple(_tensor(register, tl.float32) for register in (total if pending else self.total))

    def small_product(self, total, a, b, dtype):
        a, b = _quads_rows(a, dtype).reshape(-1, 16, 64), _quads_rows(b, dtype).reshape(-1, 8, 64)
        product = a.astype(np.float64) @ b.astype(np.float64).mT
        # (quad, row, lane, token) becomes (row, token) by (quad, lane).
        product = product.reshape(-1, 2, 4, 2).transpose(1, 3, 0, 2).reshape(4, -1, 1, 1)
        return tuple(_tensor(register, tl.float32) for register in np.stack(total) + product)

    def add_over_cluster(self, total, address, parts, wanted, teams, stride):
        """Programs run in turn, so only the last of a cluster can have the sum."""
        program, parts = tl.program_id(0).handle.data.item(), np.asarray(parts).item()
        words = address.reshape(-1, 1) // 4 + np.arange(len(total)) // 4 * 128 + np.arange(len(total)) % 4
        floats, first = self.memory.view(np.float32), program - program % parts
        floats[words] = np.stack(total, -1).reshape(words.shape)
        self.sums[program], sums = floats, np.zeros(words.shape, np.float32)
        if len(readers := np.flatnonzero(wanted)):
            for other, team in itertools.product(range(first, first + parts), range(teams)):
                assert other <= program
                sums[readers] += self.sums[other][words[readers] + team * stride // 4]
        return tuple(_tensor(register.reshape(address.shape), tl.float32) for register in sums.T)

    def leave_cluster(self):
        pass

    def _start(self, target, source, size):
        assert target % min(size, 16) == source % min(size, 16) == 0
        assert BASE <= target <= len(self.memory) - size
        pointers = _tensor(np.array([source, source + size - 1]), tl.pointer_type(tl.uint8))
        tl.load(pointers)  # the interpreter refuses an address outside the launch's tensors
        self.memory[target : target + size] = 255
        return slice(target, target + size), np.frombuffer(ctypes.string_at(int(source), size), np.uint8)

    def _multiply(self, a, tile):
        assert tile % 1024 == 0
        token = np.arange(2 * len(self.total))[:, None]
        pieces = self.memory[tile : tile + 128 * len(token)].view(a.dtype).reshape(-1, 8, 8)
        b = pieces[token, np.arange(8) ^ token % 8].reshape(-1, 64)
        product = a.astype(np.float64) @ b.astype(np.float64).T
        # (quad, row, eight tokens, lane, token) becomes (eight tokens, row, token) by (quad, lane).
        self.total += product.reshape(len(a), 2, -1, 4, 2).transpose(2, 1, 4, 0, 3).reshape(self.total.shape)


def _quads_rows(registers, dtype):
    """(row, pair, quad, lane, 2) as (quad, row) by (pair, lane, 2)."""
    halves = np.array(registers).view(_numpy_type(dtype)).reshape(len(registers) // 8, 8, -1, 4, 2)
    return halves.transpose(2, 0, 1, 3, 4).reshape(-1, len(halves), 64)


def _numpy_type(dtype):
    return BFLOAT16 if dtype == tl.bfloat16 else np.float16


def _array(value):
    if isinstance(value, tuple | tl.tuple):
        return [_array(item) for item in value]
    return value.handle.data if isinstance(value, tl.tensor) else getattr(value, "value", value)


def _tensor(array, dtype, shape=None):
    numpy_type = np.uint64 if dtype.is_ptr() else np.int32 if dtype == tl.int32 else np.float32
    handle = TensorHandle(array.astype(numpy_type), dtype)
    return tl.tensor(handle, dtype if shape == () else tl.block_type(dtype, list(array.shape)))
