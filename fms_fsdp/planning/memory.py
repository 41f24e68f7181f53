"""An estimate of a rank's memory: the fullest of a few moments in a step."""

from collections.abc import Iterator
from dataclasses import dataclass

from fms_fsdp.config.choices import BackwardPrefetch, OptimizerName
from fms_fsdp.model.adapters import adapters_of
from fms_fsdp.model.shape import Shape
from fms_fsdp.planning.activations import activations
from fms_fsdp.planning.layout import Job, Layout, item_bytes
from fms_fsdp.planning.units import muon_bytes, units_of


@dataclass(frozen=True)
class Memory:
    weights: float
    gradients: float
    optimizer: float
    activations: float
    gathered: float  # whole blocks, their whole gradients, and the collectives' buffers

    @property
    def total(self) -> int:
        return int(sum(vars(self).values()))


@dataclass(frozen=True)
class State:
    """The whole model's lasting state, in bytes."""

    weights: int
    trained: int
    optimizer: int

    @property
    def checkpoint(self) -> int:
        return self.trained + self.optimizer

    @property
    def total(self) -> int:
        return self.weights + self.trained + self.optimizer


def state_of(job: Job, shape: Shape) -> State:
    if adapters := adapters_of(job.config, shape):
        trained = 4 * shape.layers * adapters.parameters_per_block(shape)
        frozen = shape.parameters * item_bytes(job.frozen_precision)
        return State(frozen + trained, trained, 2 * trained)
    weights = 4 * shape.parameters
    one_moment = 4 * shape.layers * shape.block_parameters
    is_muon = job.config.optimizer is OptimizerName.MUON
    return State(weights, weights, 2 * weights - one_moment * is_muon)


def host_bytes(layout: Layout, shape: Shape) -> int:
    """Per node, beside the devices' memory: a checkpoint's copy, offloaded state, a CPU init."""
    job, state = layout.job, state_of(layout.job, shape)
    share = job.ranks_per_node / (layout.shard_ranks * job.config.tensor_parallel_size)
    running = share * (
        state.checkpoint + state.total * (job.config.cpu_offload and job.card.is_gpu)
    )
    return int(max(running, whole_copies(job) * state.weights))


def whole_copies(job: Job) -> int:
    """Unsharded models on one node's CPU during start-up."""
    return int(job.config.sync_module_states) if job.config.low_cpu_fsdp else job.ranks_per_node


def estimate(layout: Layout, shape: Shape) -> Memory:
    return max(_Step(layout, shape).moments(), key=lambda moment: moment.total)


class _Step:
    """A step's last forward and backward pass, and its update. Sizes are one rank's, in bytes.

    FSDP gathers a unit into one buffer and copies it out into whole weights. After the unit's
    backward pass it copies the whole gradients into one buffer to reduce, which lasts until the
    next unit needs its own.
    """

    def __init__(self, layout: Layout, shape: Shape) -> None:
        job, config = layout.job, layout.job.config
        self.layout, self.shape, self.held = layout, shape, activations(job, shape)
        self.units = units = units_of(layout, shape)
        self.item, self.state = job.item_bytes, state_of(job, shape)
        self.tensor = config.tensor_parallel_size
        self.copied = self.item * layout.is_wrapped
        self.reduced = item_bytes(config.reduce_dtype) * layout.is_wrapped
        self.prefetches = (
            config.backward_prefetch is BackwardPrefetch.BACKWARD_PRE and layout.shard_ranks > 1
        )
        self.tables = 1 if shape.tied else 2
        self.trained = shape.layers * units.trained_block + self.tables * units.trained_table
        self.share = 0 if config.cpu_offload and job.card.is_gpu else 1 / layout.shard_ranks

    def moments(self) -> Iterator[Memory]:
        yield from self._at_head()
        # Memory changes steadily from block to block, so it is greatest near an end.
        layers = self.shape.layers
        recomputing = (n for n in reversed(range(layers)) if self.layout.recomputes(n))
        last = next(recomputing, 0) if self.layout.recomputed else 0
        for block in {0, min(1, layers - 1), last, max(0, layers - 2), layers - 1}:
            yield from self._in_block(block)
        yield self._at_embedding()
        if self.layout.job.config.optimizer is OptimizerName.MUON:
            yield self._memory(self.trained, 0, 0, muon_bytes(self.layout, self.shape))

    def _at_head(self) -> Iterator[Memory]:
        table, trained = self.units.table, self.units.trained_table
        saved = self._saved(self.shape.layers) + self.held.head
        gathered = self._waiting(self.shape.layers) + self.copied * table * (not self.shape.tied)
        if self.layout.shard_ranks > 1:  # The latest gather's buffer.
            gathered += self.item * (self.units.block if self.shape.tied else table)
        # The head's gradient is summed in fp32. In 16 bits each chunk's share is a tensor too.
        yield self._memory(0, saved + self.held.softmax, gathered + 4 * trained)
        if self.item == 2:
            yield self._memory(0, saved + 2 * self.held.logits, gathered + 6 * trained)

    def _in_block(self, block: int) -> Iterator[Memory]:
        units, held, shape = self.units, self.held, self.shape
        later = shape.layers - 1 - block
        done = later * units.trained_block + units.trained_table * (not shape.tied)
        saved, others = self._saved(block), self._waiting(block)
        if self.prefetches and self.layout.reshards and block:
            others += self.item * units.block
        if shape.tied:  # The head's gradient waits for the embedding's.
            others += self.item * units.trained_table
        previous = units.trained_block if later else units.trained_table * (not shape.tied)
        working = others + self.copied * units.block + self.reduced * previous
        gradients = self.item * units.trained_block

        own = held.block + held.stream * self.layout.recomputes(block)
        first = self.item * min(units.trained_block, shape.width * shape.ffn / self.tensor)
        yield self._memory(done, saved + own + held.scratch, working + first)
        yield self._memory(done, saved + 2 * held.stream, working + gradients)
        yield self._memory(done, saved + held.stream, others + self._reducing(units.trained_block))

    def _at_embedding(self) -> Memory:
        units, job = self.units, self.layout.job
        table = units.trained_table
        gradient = self.item * table * (1 + self.shape.tied)
        if self.item == 2 and not job.card.is_gpu:
            gradient += 4 * table  # CPUs look embeddings up in fp32.
        working = self._waiting(0) + self.reduced * units.trained_block + gradient
        stream = self.held.stream * self.tensor
        return self._memory(self.trained - table, stream, max(working, self._reducing(table)))

    def _saved(self, blocks: int) -> float:
        """The activations of the first `blocks` blocks."""
        recomputing = self.layout.recomputing_among(blocks)
        return (blocks - recomputing) * self.held.block + recomputing * self.held.recomputing

    def _waiting(self, blocks: int) -> float:
        """Whole weights, up to that block, that last from the forward to the backward pass."""
        kept = not self.layout.reshards
        tables = self.units.table * (kept or self.shape.tied)
        return self.copied * (tables + kept * blocks * self.units.block)

    def _reducing(self, elements: float) -> float:
        """The buffer, first beside the gradients that fill it, then beside its result."""
        widened = 4 * (self.reduced == 2)
        result = (self.reduced + widened) / self.layout.shard_ranks
        return elements * (self.reduced + max(self.item, result))

    def _memory(self, done: float, saved: float, gathered: float, update: float = 0) -> Memory:
        """A moment at which this pass has finished the gradients of `done` elements."""
        job, state = self.layout.job, self.state
        gradients = 4 * self.share * (done if job.split.passes == 1 else self.trained)
        if job.split.passes > 1 and job.config.defer_gradient_sync and self.layout.is_wrapped:
            # Whole gradients last from the first pass on. The last pass trades them for shards.
            trading = self.reduced * (self.trained - done) + 4 * self.share * done
            is_between = job.split.passes > 2 and not update
            gradients = max(trading, self.reduced * self.trained * is_between)
        elements = self.shape.layers * self.units.block + self.tables * self.units.table
        weights = self.share * (
            item_bytes(job.frozen_precision) * (elements - self.trained) + 4 * self.trained
        )
        moments = self.share * 4 * self.trained * state.optimizer / state.trained
        return Memory(weights, gradients, moments + update, saved, gathered)
