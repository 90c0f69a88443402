"""From logits to the next tokens, through transformers' logits processors."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lowbit.nn.decoding.graphs import CAPTURE_LOCK

# Top-k keeps every token that ties with the k-th, which in bfloat16 is common. No more than these are drawn from.
MAX_TIES = 192

# Their result for a token depends only on the finite scores of its row, wherever those lie.
_BY_RANK = (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper, TemperatureLogitsWarper)


def choose_tokens(
    ids: Tensor, logits: Tensor, processors: list[Any], do_sample: bool, keep_scores: bool
) -> tuple[Tensor, Tensor | None]:
    """The tokens, and the processed scores if they are to be kept."""
    first = len(processors) if keep_scores or not do_sample else _first_on_candidates(processors)
    scores = type(processors)(processors[:first])(ids, logits)  # type: ignore[operator]
    if not do_sample:
        return _argmax(scores), scores
    with CAPTURE_LOCK:
        if first == len(processors):
            return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
        noise = torch.empty_like(scores).exponential_()  # what `multinomial` draws, so a seed gives the same tokens
    # Top-p would otherwise sort the whole vocabulary. In the order of their ids, ties fall as they would there.
    count = min(processors[first].top_k + MAX_TIES, scores.shape[-1])
    candidates = scores.topk(count, sorted=False).indices.sort().values
    shares = type(processors)(processors[first:])(ids, scores.gather(1, candidates)).softmax(-1)  # type: ignore[operator]
    torch._assert_async(shares.sum() > 0, "generate: the logits hold a NaN or an Inf.")
    return candidates.gather(1, (shares / noise.gather(1, candidates)).argmax(-1, keepdim=True))[:, 0], None


def _argmax(scores: Tensor) -> Tensor:
    """In two stages, since torch would give a whole row to one CTA."""
    width = math.gcd(scores.shape[1], 256)
    best, within = scores.unflatten(1, (-1, width)).max(-1)
    group = best.argmax(-1, keepdim=True)
    return within.gather(1, group).add_(group, alpha=width)[:, 0]


def _first_on_candidates(processors: list[Any]) -> int:
    """The index of a top-k after which only the tokens that it keeps matter, or the length if there is none."""
    for index, processor in enumerate(processors):
        rest = processors[index:]
        is_by_rank = all(
            type(each) in _BY_RANK and getattr(each, "filter_value", -torch.inf) == -torch.inf for each in rest
        )
        if type(processor) is TopKLogitsWarper and is_by_rank:
            return index
    return len(processors)
