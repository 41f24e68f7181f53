"""FSDP's two collectives for CPUs, as plain sends between the buffers that FSDP already has.

Gloo's own all-gather goes through a second buffer, and its reduce-scatter is an all-reduce of a
copy, which sends twice the bytes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter


class _Allocating:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gather(_Allocating, AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        rank, parts = group.rank(), output_tensor.view(group.size(), -1)
        parts[rank].copy_(input_tensor)  # Free where it is that part already, as FSDP's is.
        for distance in range(1, len(parts)):
            _pass_on(input_tensor, parts[rank - distance], distance, group)


class Scatter(_Allocating, ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        """Overwrites this rank's part of `input_tensor`."""
        assert op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
        rank, parts = group.rank(), input_tensor.view(group.size(), -1)
        output_tensor.copy_(parts[rank])
        for distance in range(1, len(parts)):
            _pass_on(parts[(rank + distance) % len(parts)], parts[rank], distance, group)
            output_tensor += parts[rank]
        if op == dist.ReduceOp.AVG:
            output_tensor /= len(parts)


def _pass_on(outgoing: Tensor, incoming: Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Every rank sends to the one `distance` after it."""
    rank, size = group.rank(), group.size()
    receiving = dist.irecv(incoming, group=group, group_src=(rank - distance) % size)
    dist.send(outgoing, group=group, group_dst=(rank + distance) % size)
    assert receiving is not None
    receiving.wait()
