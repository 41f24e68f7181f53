"""The collectives for CPUs: right on each of their routes, and however late they run."""

import functools
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fms_fsdp.model import elementwise
from fms_fsdp.parallel import gloo, relay
from tests.support.ranks import Job, as_flags, command
from tests.support.runs import FLAGS, assert_same_curve, column, train


def exchange(words):
    """Whole numbers, whose sums and means are exact in any order."""
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    relay._SLOT_BYTES = 64
    if words[rank] == "elsewhere":  # Its path leads to a file that is not its slot.
        os.memfd_create = lambda _name, create=os.memfd_create: create("other")
    stream = gloo.Stream(init_device_mesh("cpu", (size,)))
    for dtype in (torch.float32, torch.bfloat16):
        for length in (1, 16, 37):
            chance = torch.Generator().manual_seed(length)
            held = (6 * torch.randint(10, (size, size, length), generator=chance)).to(dtype)
            whole, own = torch.empty(size * length, dtype=dtype), torch.empty(length, dtype=dtype)
            stream.gather(whole, held[rank, 0]).result()
            assert whole.equal(held[:, 0].flatten())
            for averages in (False, True):
                stream.scatter(own, held[rank].flatten().clone(), averages).result()
                assert own.equal(held[:, rank].sum(0) / (size if averages else 1))
    print("shared" if "memfd:fms-fsdp" in Path("/proc/self/maps").read_text() else "sent")
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("hosts", "route"),
    [("here here", "shared"), ("here here here", "shared"), ("here elsewhere here", "sent")],
)
def test_gathers_sums_and_means_are_exact(hosts, route):
    output = command(*hosts.split(), ranks=len(hosts.split()), entry=exchange).out
    assert output.split() == [route] * len(hosts.split())


def counting_threads(_words):
    dist.init_process_group("gloo")
    torch.set_num_threads(3)
    gloo._gather = lambda *_arguments: torch.get_num_threads()
    in_stream = gloo.Stream(init_device_mesh("cpu", (2,))).gather(None, None).result()
    later = ThreadPoolExecutor().submit(torch.get_num_threads).result()
    print(in_stream, torch.get_num_threads(), later)
    dist.destroy_process_group()


def test_only_the_collectives_are_kept_to_one_thread():
    assert command(ranks=2, entry=counting_threads).out.splitlines() == ["1 3 3"] * 2


class Idler:
    """In place of the thread: does nothing until a result is asked for."""

    def __init__(self, *_arguments):
        self.waiting = deque()

    def submit(self, work, *arguments):
        job = functools.partial(work, *arguments)
        self.waiting.append(job)
        return SimpleNamespace(result=lambda: self.run_through(job))

    @torch.no_grad()
    def run_through(self, job):
        while job in self.waiting:
            self.waiting.popleft()()


def idling(_rank):
    idler, backward = Idler(), elementwise._SwiGLU.backward
    gloo.ThreadPoolExecutor = lambda *_arguments: idler

    def telling(*arguments):
        for job in idler.waiting:
            print(f"computing during {job.func.__name__}")
        return backward(*arguments)

    elementwise._SwiGLU.backward = staticmethod(telling)


@pytest.mark.parametrize(
    ("ranks", "flags", "scatters_overlap"),
    [
        (2, {}, True),
        (2, {"batch_size": 2, "forward_prefetch": True}, True),
        (4, {"shard_group_size": 2}, False),
    ],
    ids=str,
)
def test_collectives_may_run_as_late_as_allowed(
    tmp_path, oracle, odd, ranks, flags, scatters_overlap
):
    output = train(tmp_path, ranks=ranks, model_variant=odd, before=idling, **flags).out
    assert_same_curve(tmp_path, oracle(model_variant=odd))
    assert "computing during _gather" in output
    assert ("computing during _scatter" in output) == scatters_overlap


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_gradients_are_whole_before_they_are_widened(tmp_path, oracle, odd, precision):
    flags = {"model_variant": odd, "num_steps": 1}
    narrow = {"mixed_precision": precision, "reduce_dtype": precision}
    train(tmp_path, ranks=2, before=idling, **flags, **narrow)
    expected = pytest.approx(column(oracle(**flags), "grad_norm"), rel=0.02)
    assert column(tmp_path, "grad_norm") == expected


def copying_gradients(_rank):
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    _fsdp_collectives._to_dtype_if_needed = lambda tensor, _dtype: tensor.clone()


def test_an_fsdp_that_copies_unfinished_gradients_stops_the_run(tmp_path, odd):
    flags = FLAGS | {"model_variant": odd, "ckpt_save_path": tmp_path}
    result = Job(["train", *as_flags(flags)], 2, copying_gradients).finish()
    assert all(result.codes)
    assert "copied gradients before they were summed" in result.err
