"""The deployment plan. Every buffer size and every warm-up shape derives from it."""

from dataclasses import dataclass, replace
from pathlib import Path

from ktray.attention.spec import PAGE_SIZE, AttentionLimits, AttentionSpec
from ktray.exchange.link import link_layout
from ktray.exchange.mailbox import PATIENCE, Layout
from ktray.experts.shard import ShardPlan
from ktray.experts.sources import GpuShare
from ktray.models.model import Model
from ktray.models.spec import ModelSpec
from ktray.planner.hardware import Gpu
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings

MAX_CAPTURED_SEQUENCES = 64  # larger decode batches are slow enough to hide the cost of launching from Python
RAY_OBJECT_BYTES = 128 << 20  # in the object store, for arguments and results of calls
_SCORED_ROWS = 32
_COPY_BYTES = 64 << 20  # a copy between tiers moves at most this much, or one page, as both ends are held meanwhile
_PIECE_BYTES = 16 << 20  # and so much of it passes between the stages and the disk in one call


@dataclass(frozen=True)
class StagePlan:
    layers: range
    gpu: Gpu | None
    cpus: tuple[int, ...]  # of its thread pool; with a GPU, of the thread that launches kernels, if that is pinned
    # For its layers whose experts are in host memory.
    cached_experts: int = 0  # of each
    stream_bytes: int = 0
    pinned_layers: int = 0
    # Among the plan's hosts: its own, and the one whose shards serve it.
    host: int = 0
    expert_host: int = 0
    binds: bool = True  # its threads to `cpus`


@dataclass(frozen=True)
class DeploymentPlan:
    settings: Settings
    model_path: Path
    model: ModelSpec
    sizes: WeightSizes
    stages: tuple[StagePlan, ...]
    shards: tuple[ShardPlan, ...]  # host by host, for those that have experts to run
    shares_cores: bool  # no core is left for the router, the engine and Ray
    gpu_expert_layers: tuple[int, ...]  # whose routed experts are on their stage's GPU
    experts_per_read: int  # while loading; these are held twice, in the file's pages and in the shards' copies
    context_length: int
    pages: int
    max_tokens: int  # in a step
    max_sequences: int  # in a step
    notes: tuple[str, ...]  # for the user
    ram_pages: int = 0  # that the prefix cache keeps in host memory
    hosts: tuple[str, ...] = ("",)  # the names of those in use; the first has the first stage
    object_store_limit: int | None = None  # what /dev/shm holds, if ktray is to start Ray with its store there

    @property
    def attention(self) -> AttentionSpec:
        return replace(self.model.attention, fp8=self.settings.kv_dtype == "fp8")

    @property
    def page_bytes(self) -> int:
        """Of one layer."""
        return PAGE_SIZE * self.attention.cache_bytes_per_token

    @property
    def whole_page_bytes(self) -> int:
        return self.model.layers * self.page_bytes

    @property
    def pages_per_copy(self) -> int:
        return min(self.pages, max(1, _COPY_BYTES // self.whole_page_bytes))

    @property
    def pages_per_piece(self) -> int:
        return min(self.pages, max(1, _PIECE_BYTES // self.whole_page_bytes))

    @property
    def has_disk_tier(self) -> bool:
        return self.settings.cache_disk_bytes > 0

    @property
    def host_slots(self) -> int:
        """Pages go to the disk through host memory, even if none is to stay there."""
        return self.ram_pages or 2 * self.pages_per_copy * self.has_disk_tier

    @property
    def kv_tokens(self) -> int:
        return self.pages * PAGE_SIZE

    @property
    def host_expert_layers(self) -> list[int]:
        return [layer for layer in self.model.moe_layers() if layer not in self.gpu_expert_layers]

    @property
    def remote_layers(self) -> list[int]:
        """Whose experts are on another host than their stage."""
        remote = (index for index, stage in enumerate(self.stages) if stage.host != stage.expert_host)
        return [layer for index in remote for layer in self.host_layers_of(index)]

    @property
    def resident_expert_bytes(self) -> dict[int, int]:
        """The RAM that each of `host_expert_layers` must have."""
        resident = not self.settings.experts_from_disk
        return {layer: self.sizes.experts[layer] * resident for layer in self.host_expert_layers}

    @property
    def kv_bytes_per_layer(self) -> int:
        return self.pages * self.page_bytes

    @property
    def steps_in_flight(self) -> int:
        """One on each stage and one behind them. A lone stage prepares that one early, so another is on its way."""
        return max(3, len(self.stages) + 1)

    @property
    def captured_sequences(self) -> int:
        """Decode batches of every size up to this are captured, so none is padded."""
        if self.distinct_gpus and not self.settings.cuda_graphs:
            return 0
        return min(self.max_sequences, MAX_CAPTURED_SEQUENCES)

    @property
    def scored_rows(self) -> int:
        """Log-probabilities over the whole vocabulary exist for so many tokens at a time."""
        return min(self.max_tokens, _SCORED_ROWS)

    @property
    def max_guides(self) -> int:
        """Steered requests that the last stage keeps state for: those that run, and as many that are next."""
        return 2 * self.max_sequences

    @property
    def patience(self) -> float:
        """Of a wait on a mailbox."""
        return max(PATIENCE, self.settings.hang_timeout)

    @property
    def distinct_gpus(self) -> int:
        return len({stage.gpu for stage in self.stages if stage.gpu})

    def host_layers_of(self, stage: int) -> list[int]:
        return [layer for layer in self.host_expert_layers if layer in self.stages[stage].layers]

    def shards_of(self, stage: int) -> list[int]:
        """Those that it calls, by their places in `shards`."""
        return [number for number, shard in enumerate(self.shards) if shard.host == self.stages[stage].expert_host]

    def layers_on(self, host: int) -> list[int]:
        """Whose experts its shards hold."""
        served = (index for index, stage in enumerate(self.stages) if stage.expert_host == host)
        return [layer for index in served for layer in self.host_layers_of(index)]

    def stage_layers_on(self, host: int) -> list[int]:
        return [layer for stage in self.stages if stage.host == host for layer in stage.layers]

    def has_local_experts(self, stage: int) -> bool:
        """In the memory of its own host, where a GPU can read them."""
        return self.stages[stage].host == self.stages[stage].expert_host and bool(self.host_layers_of(stage))

    def bound_cpus(self, host: int) -> set[int]:
        parts: list[StagePlan | ShardPlan] = [*self.stages, *self.shards]
        return {cpu for part in parts if part.host == host and part.binds for cpu in part.cpus}

    def slot_bytes(self, stage: int) -> int:
        """What its cache needs for one expert of each layer."""
        return sum(self.sizes.experts[layer] // self.model.routing.experts for layer in self.host_layers_of(stage))

    def gpu_share(self, stage: int) -> GpuShare:
        own, pieces = self.stages[stage], 1 if self.settings.experts_from_disk else len(self.shards_of(stage))
        return GpuShare(
            self.model.routing, pieces, own.cached_experts, own.stream_bytes, own.pinned_layers, self.captured_sequences
        )

    def open_model(self) -> Model:
        return Model(self.model_path, self.settings.rope_scaling)

    def attention_limits(self, stage: int) -> AttentionLimits:
        layers = len(self.stages[stage].layers)
        return AttentionLimits(layers, self.pages, self.max_tokens, self.max_sequences, self.context_length)

    def link_layout(self, sender: int) -> Layout:
        """From each stage to the next, and from the last to the first."""
        name = f"stage {sender}"
        if sender == len(self.stages) - 1:
            layout = link_layout(name, "int32", (self.max_sequences,))
        else:
            layout = link_layout(name, "float32", (self.max_sequences, self.model.hidden))
        return replace(layout, patience=self.patience)

    def mailbox_bytes(self, stage: int) -> int:
        return sum(self.shards[number].layout.size for number in self.shards_of(stage))

    def exchange_bytes(self, host: int) -> int:
        """Mailboxes, and activations and the disk's pages in flight. What passes between hosts is on both."""
        total, count = 0, len(self.stages)
        for index, stage in enumerate(self.stages):
            if host in (stage.host, stage.expert_host):
                total += self.mailbox_bytes(index)
            if host in (stage.host, self.stages[(index + 1) % count].host):
                activations = self.max_tokens * self.model.hidden * 4 * (index < count - 1)
                total += self.steps_in_flight * (self.link_layout(index).size + activations)
        if self.has_disk_tier and self.stage_layers_on(host):
            total += (self.pages_per_copy + self.pages_per_piece) * self.whole_page_bytes
        return total

    def object_store_bytes_on(self, host: int) -> int:
        """Twice over for fragmentation and relayed calls, and room for Ray's own objects."""
        return 2 * self.exchange_bytes(host) + RAY_OBJECT_BYTES

    @property
    def object_store_bytes(self) -> int:
        """Enough for any of its hosts."""
        wanted = max(map(self.object_store_bytes_on, range(len(self.hosts))))
        return min(wanted, self.object_store_limit or wanted)

    def summary(self) -> str:
        devices = ", ".join(dict.fromkeys(stage.gpu.name if stage.gpu else "the CPU" for stage in self.stages))
        parts = [f"{counted(len(self.stages), 'stage')} on {devices}"]
        if len(self.hosts) > 1:
            parts.insert(0, counted(len(self.hosts), "node"))
        if threads := sum(len(shard.cpus) for shard in self.shards):
            parts.append(f"{counted(len(self.shards), 'expert shard')} with {counted(threads, 'thread')}")
        elif self.gpu_expert_layers:
            parts.append("all experts on the GPU")
        experts = sum(self.sizes.experts[layer] for layer in self.host_expert_layers)
        if cached := sum(stage.cached_experts * self.slot_bytes(i) for i, stage in enumerate(self.stages)):
            parts.append(f"a GPU cache for {cached / experts:.1%} of their experts")
        parts.append(f"context {self.context_length}, KV pool {self.kv_tokens} tokens{' in FP8' * self.attention.fp8}")
        disk = self.settings.cache_disk_bytes // self.whole_page_bytes
        tiers = {"in RAM": self.ram_pages, "on disk": disk}
        if sizes := [f"{pages * PAGE_SIZE} tokens {where}" for where, pages in tiers.items() if pages]:
            parts.append(f"prefixes cached for {' and '.join(sizes)}")
        return "; ".join(parts)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
