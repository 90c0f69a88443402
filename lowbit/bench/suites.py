"""The suites, and the runs of them that the targets need."""

import importlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lowbit.bench.results import Options, Row
from lowbit.bench.targets import Case, Target

# Each is a module of this package with `run(options)`. Those with much to compile also have `first_calls(options)`, for
# `compile_ahead`. The kind of GPU that one needs stands here, since a Mac cannot import those that need Triton.
SUITES = {
    **dict.fromkeys(("linear", "experts", "dequantize", "router", "rope", "attention", "decode", "jax"), "cuda"),
    **dict.fromkeys(("ops", "models", "peers", "training", "cache", "long_context"), "cuda"),
    "metal": "mps",
}
# These need packages that lowbit does not install, a large card, or minutes of compiling.
ON_REQUEST = ("jax", "peers", "training", "ops", "models")

_SUITE_OF = {"expert_linear": "experts", "softmax_topk": "router", "tail_rope": "rope", "rmsnorm_rope": "rope"}
_SUITE_OF["paged_attention"] = "cache"
_GROUPED = ("attention", "cache", "long_context")  # their kinds are not formats


class Job(NamedTuple):
    suite: str
    options: Options

    def run(self) -> Iterator[Row]:
        return _module(self.suite).run(self.options)

    def cases(self) -> Sequence[str]:
        """What `Options.groups` may name."""
        return getattr(_module(self.suite), "CASES", ())

    def first_calls(self) -> list[Any]:
        return list(getattr(_module(self.suite), "first_calls", lambda _: ())(self.options))


def jobs_for(targets: Sequence[Target], ggml: Path | None, llama_cpp: Path | None = None) -> list[Job]:
    """Each case once, beside the peers that it is held against."""
    wanted: dict[tuple[str, str], list[tuple[Case, Target]]] = defaultdict(list)
    for target in targets:
        for case in target.cases:
            wanted[_SUITE_OF.get(case.op, case.op), case.kind].append((case, target))
    jobs = []
    for (suite, kind), uses in wanted.items():
        rows = sorted({case.rows for case, _ in uses} - {0})
        peers = {peer for _, target in uses for peer in target.peers}
        formats, groups = ([], [kind]) if suite in _GROUPED else ([kind] if kind else [], [])
        if llama_cpp is not None or peers != {"llama.cpp"}:
            jobs.append(Job(suite, Options(formats, rows, ggml=ggml, groups=groups, peers=peers, llama_cpp=llama_cpp)))
    return jobs


def _module(suite: str) -> ModuleType:
    return importlib.import_module(f"lowbit.bench.{suite}")
