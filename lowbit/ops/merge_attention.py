"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

from lowbit.arrays import describe
from lowbit.ops.attention import partial_specs
from lowbit.ops.checks import check_array
from lowbit.ops.definition import Array, Spec, op


@op
def merge_attention(partials: Sequence[Sequence[Array]]) -> tuple[Spec, Spec, Spec]:
    """The `(out, max_logit, exp_sum)` over all the keys of `partials`, which are such triples too."""
    op = "merge_attention"
    if not isinstance(partials, Sequence):
        raise TypeError(f"{op}: partials is {describe(partials)}, but must be a list or a tuple.")
    if not partials:
        raise ValueError(f"{op}: partials is empty, but must hold at least one (out, max_logit, exp_sum).")
    for i, partial in enumerate(partials):
        if not isinstance(partial, Sequence) or len(partial) != 3:
            raise TypeError(f"{op}: partials[{i}] must be the (out, max_logit, exp_sum) that attention_partial gives.")
        check_array(op, f"out of partials[{i}]", partial[0], ("float32",), "batch q_len heads v_dim")
        shape = tuple(partials[0][0].shape)
        for name, array, expected in zip(("out", "max_logit", "exp_sum"), partial, (shape, shape[:3], shape[:3])):
            check_array(op, f"{name} of partials[{i}]", array, ("float32",))
            if tuple(array.shape) != expected:
                raise ValueError(f"{op}: {name} of partials[{i}] is {describe(array)}, but must be {list(expected)}.")
    return partial_specs(shape)
