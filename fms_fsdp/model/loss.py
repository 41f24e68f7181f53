"""Cross-entropy through the output head, a chunk of tokens at a time.

Each chunk's gradients are taken while its logits exist, so the whole logits tensor is never held
and no logit is computed twice.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor

from fms_fsdp.model.targets import IGNORE, loss_chunk_tokens
from fms_fsdp.runtime import host

_COLUMNS_AT_A_TIME = 384
_BITS_PER_NAT = 1 / math.log(2)


@dataclass(frozen=True)
class VocabularyPart:
    """Under tensor parallelism, this rank's rows of the head start at `first`."""

    first: int
    largest: int
    group: dist.ProcessGroup


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    scale: Tensor,
    compiled: bool = False,
    part: VocabularyPart | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss summed over targets: times `scale` to differentiate, and plain to report."""
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    if hidden.is_cpu and bool((labels == IGNORE).any()):
        # On a GPU, finding the targets would stall the host.
        hidden, labels = hidden[labels != IGNORE], labels[labels != IGNORE]
    softmax = _compiled_softmax() if compiled and hidden.is_cuda else _softmax
    # Every part of a split vocabulary must cut the same chunks.
    length = loss_chunk_tokens(len(weight) if part is None else part.largest, hidden.is_cuda)
    per_chunk = functools.partial(softmax, scale=scale, part=part)
    return _HeadLoss.apply(
        hidden, weight, labels, scale, per_chunk, length, torch.is_grad_enabled()
    )


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: Tensor,
        softmax: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        length: int,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        hidden_grad = torch.empty_like(hidden) if training else None
        weight_grad = None
        if training and weight.requires_grad:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        total = hidden.new_zeros((), dtype=torch.float32)
        scratch = hidden.new_empty(min(length, len(hidden)), len(weight))
        for start in range(0, len(hidden), length):
            chunk = slice(start, start + length)
            logits = _logits(hidden[chunk], weight, scratch[: len(hidden) - start])
            loss, logits_grad = softmax(logits, labels[chunk])
            total += loss
            if hidden_grad is not None:
                torch.mm(logits_grad, weight, out=hidden_grad[chunk])
            if weight_grad is not None and weight.dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[chunk]
            del logits_grad
        ctx.gradients = hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype)
        ctx.mark_non_differentiable(total)
        return total * scale, total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _total: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = (g if g is None else g.mul_(upstream) for g in ctx.gradients)
        del ctx.gradients
        return hidden_grad, weight_grad, None, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    # On AMD's CPUs, MKL is a fifth slower where its result is far wider than the cache.
    # On Intel's, it is as much slower in narrow pieces.
    is_mkl = hidden.is_cpu and hidden.dtype == torch.float32
    columns = _COLUMNS_AT_A_TIME if is_mkl and host.is_amd() else len(weight)
    for rows, part in zip(weight.split(columns), out.split(columns, 1), strict=True):
        torch.mm(hidden, rows.T, out=part)
    return out


def _softmax(
    logits: Tensor, labels: Tensor, scale: Tensor, part: VocabularyPart | None
) -> tuple[Tensor, Tensor]:
    """A chunk's summed loss, and the gradient of `scale` times that by the logits."""
    labels = labels[:, None]
    counted = labels != IGNORE
    columns = labels if part is None else labels - part.first
    here = counted & (columns >= 0) & (columns < logits.shape[1])
    columns = columns * here
    shifted = logits.float()
    largest = _over_parts(shifted.amax(-1, keepdim=True), "max", part)
    # In bits, because a CPU's exp2 can take half the time of its exp.
    torch.add(largest * -_BITS_PER_NAT, shifted, alpha=_BITS_PER_NAT, out=shifted)
    picked = shifted.gather(-1, columns) * here
    exps = shifted.exp2_()
    sums, picked = _over_parts(torch.stack((exps.sum(-1, keepdim=True), picked)), "sum", part)
    gradient = exps.mul_(counted * scale / sums)
    if torch.compiler.is_compiling():
        # A comparison fuses into the same kernel; a scatter would force an fp32 copy.
        is_target = torch.arange(logits.shape[1], device=logits.device) == columns
        gradient = gradient - is_target * (here * scale)
    else:
        gradient.scatter_add_(-1, columns, here * -scale)
    return ((sums.log2() - picked) * counted).sum() / _BITS_PER_NAT, gradient.to(logits.dtype)


def _over_parts(tensor: Tensor, operation: str, part: VocabularyPart | None) -> Tensor:
    if part is None:
        return tensor
    return collectives.wait_tensor(collectives.all_reduce(tensor, operation, part.group))


@functools.cache
def _compiled_softmax() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_softmax, dynamic=False)
