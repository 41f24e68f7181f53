"""Passing tensors between CPU ranks: through shared memory on one host, else by gloo's sends.

Gloo sends through TCP even on one host, which costs the cores more than two copies do.
"""

import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist
from torch import Tensor

from fms_fsdp.runtime.world import Team

_SLOT_BYTES = 2**23


class Relay:
    """All ranks of `group` make it together, and use it in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self._slots = self._shared_slots()

    def pass_on(
        self, outgoing: Tensor, spare: Tensor, distance: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Sends to the rank `distance` ahead, and yields what the one as far behind sends.

        Each piece comes with its place, and lasts until the next. It may lie in `spare`.
        """
        if not self._slots:
            self._exchange(outgoing, spare, distance)
            yield slice(None), spare
            return
        own, theirs = (self._slots[self.rank - d].view(outgoing.dtype) for d in (0, distance))
        signals = torch.zeros(2, 1)
        for start in range(0, len(outgoing), len(own)):
            place = slice(start, start + len(own))
            length = len(outgoing[place])
            own[:length] = outgoing[place]
            self._exchange(signals[0], signals[1], distance)  # Written.
            yield place, theirs[:length]
            self._exchange(signals[0], signals[1], -distance)  # Read.

    def _exchange(self, outgoing: Tensor, incoming: Tensor, distance: int) -> None:
        behind, ahead = (self.rank - distance) % self.size, (self.rank + distance) % self.size
        receiving = dist.irecv(incoming, group=self._group, group_src=behind)
        dist.send(outgoing, group=self._group, group_dst=ahead)
        assert receiving is not None
        receiving.wait()

    def _shared_slots(self) -> list[Tensor]:
        """Every rank's slot, or none unless all ranks can open them all."""
        name, path = f"fms-fsdp-{uuid.uuid4()}", ""
        team = Team(self.rank, self.size, self._group)
        slots: list[Tensor] = []
        with ExitStack() as closing:
            with suppress(OSError, AttributeError):  # Not every Python has memfd_create.
                # Unlike a file in /dev/shm, this is freed even if the rank is killed.
                own = os.memfd_create(name)
                closing.callback(os.close, own)
                os.posix_fallocate(own, 0, _SLOT_BYTES)
                path = f"/proc/{os.getpid()}/fd/{own}"
            with suppress(OSError):
                slots = [_mapped(*each) for each in team.gather((path, name))]
            return slots if all(team.gather(bool(slots))) else []


def _mapped(path: str, name: str) -> Tensor:
    if name not in os.readlink(path):  # On another host, the path can be any process's file.
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
