"""FSDP's two collectives for CPUs, on a thread that does what a GPU's second stream does.

A rank that is ahead then computes on, where it would wait for the slowest at every unit. Gloo's
own all-gather goes through a second buffer, and its reduce-scatter sends twice the bytes.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter

from fms_fsdp.parallel.relay import Relay
from fms_fsdp.runtime import shards


class Stream:
    """Runs the collectives of all units, in the order in which they were started."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._relay = Relay(mesh.get_group(mesh.ndim - 1))
        self._thread = ThreadPoolExecutor(1)
        threads = torch.get_num_threads()
        self._thread.submit(_set_up_thread).result()
        torch.set_num_threads(threads)  # Later threads take the last count that was set.
        self._last_scatter: Future[None] | None = None
        self.has_replicas = mesh.ndim > 1

    def gather(self, whole: Tensor, own: Tensor) -> Future[None]:
        return self._thread.submit(_gather, self._relay, whole, own)

    def scatter(self, own: Tensor, whole: Tensor, averages: bool) -> Future[None]:
        self._last_scatter = self._thread.submit(_scatter, self._relay, own, whole, averages)
        return self._last_scatter

    def wait_for_scatter(self) -> None:
        if self._last_scatter is not None:
            self._last_scatter.result()


class Gather(AllGather):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work:
        return _Work(self._stream.gather(output_tensor, input_tensor))


class Scatter(ReduceScatter):
    """Waits by itself, since FSDP takes no handle from a scatter.

    Where FSDP only takes views of the result as the gradients, that is at the backward pass's end.
    """

    def __init__(self, stream: Stream, unit: nn.Module) -> None:
        self._stream, self._unit = stream, unit

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._stream.wait_for_scatter()  # So that one unit's buffer exists at a time.
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        assert op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
        averages = op == dist.ReduceOp.AVG
        scattering = self._stream.scatter(output_tensor, input_tensor, averages)
        trained = [weight for weight in self._unit.parameters() if weight.requires_grad]
        if (
            not averages  # FSDP divides it,
            or self._stream.has_replicas  # sums it over the replicas,
            or any(weight.dtype != output_tensor.dtype for weight in trained)  # casts it,
            or any(weight.grad is not None for weight in trained)  # or adds it to an earlier one.
        ):
            scattering.result()
        else:
            finish = functools.partial(_finish_late, scattering, output_tensor, trained)
            torch.autograd.Variable._execution_engine.queue_callback(finish)


def _finish_late(scattering: Future[None], result: Tensor, weights: Sequence[Tensor]) -> None:
    scattering.result()
    gradients = (shards.local(weight.grad) for weight in weights if weight.grad is not None)
    if not any(gradient.untyped_storage() is result.untyped_storage() for gradient in gradients):
        raise RuntimeError(
            f"FSDP in torch {torch.__version__} copied gradients before they were summed. "
            "On CPUs, use the torch of requirements.txt."
        )


class _Work(dist.Work):
    def __init__(self, future: Future[None]) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: Any = None) -> bool:
        self._future.result()
        return True


def _set_up_thread() -> None:
    torch.set_grad_enabled(False)
    # A second team of OpenMP threads would spin on the cores that compute.
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def _gather(relay: Relay, whole: Tensor, own: Tensor) -> None:
    parts = whole.view(relay.size, -1)
    parts[relay.rank].copy_(own)  # Free where it is that part already, as FSDP's is.
    for distance in range(1, relay.size):
        theirs = parts[relay.rank - distance]
        for place, piece in relay.pass_on(own, theirs, distance):
            theirs[place].copy_(piece)


def _scatter(relay: Relay, own: Tensor, whole: Tensor, averages: bool) -> None:
    """Overwrites this rank's part of `whole`."""
    parts = whole.view(relay.size, -1)
    so_far, spare = parts[relay.rank], own
    for distance in range(1, relay.size):
        outgoing = parts[(relay.rank + distance) % relay.size]
        for place, piece in relay.pass_on(outgoing, spare, distance):
            if averages:  # A running mean needs no pass of its own to divide.
                torch.lerp(so_far[place], piece, 1 / (distance + 1), out=own[place])
            else:
                torch.add(so_far[place], piece, out=own[place])
        so_far, spare = own, parts[relay.rank]
