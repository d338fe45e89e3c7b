"""What attention on a GPU can do, and the memory that it needs besides its pages.

Imports no torch, so the planner can ask.
"""

from ktray.attention.spec import PAGE_SIZE, AttentionLimits, AttentionSpec, GqaSpec, MlaSpec
from ktray.errors import PlanError

GQA_HEAD_DIMS = (64, 128, 256)
MLA_RANK = 512
MLA_ROPE_DIM = 64
EXPANDED_HEAD_SIZES = (128, 128)  # latent attention with others keeps to the absorbed form
EXPANDED_BLOCK_ROWS = 128  # see kernels/gpu/mla_expanded.cu

# The planner does not know the GPU's size, so it assumes the largest.
MOST_MULTIPROCESSORS = 192

_MOVED_BYTES = 4 << 20  # at a time; a step's own small copies may queue behind them
_PIECE_TOKENS = 2048

# These follow `MLAPlan` in FlashInfer's scheduler.cuh.
_FLASHINFER_WORK_ITEMS = 16384  # its fixed capacity
_FLASHINFER_TILE = 128  # the most (token, head) pairs in one work item
_FLASHINFER_PADDING = 1024  # it aligns each of its arrays


def check_supported(spec: AttentionSpec) -> None:
    way_out = "use --device cpu"
    if isinstance(spec, GqaSpec):
        if spec.head_dim not in GQA_HEAD_DIMS:
            raise PlanError(f"attention heads have size {spec.head_dim}; a GPU takes {GQA_HEAD_DIMS}; {way_out}")
    elif (spec.rank, spec.rope_dim) != (MLA_RANK, MLA_ROPE_DIM):
        raise PlanError(
            f"latent attention has size {spec.rank} + {spec.rope_dim}; a GPU takes "
            f"{MLA_RANK} + {MLA_ROPE_DIM}; {way_out}"
        )


def suits_flashinfer(spec: AttentionSpec, limits: AttentionLimits) -> bool:
    """Whether a Hopper GPU can run it with FlashInfer's kernel for latent attention."""
    # That kernel can lose the last key of a token whose heads straddle two of its tiles.
    if isinstance(spec, GqaSpec) or spec.fp8 or _FLASHINFER_TILE % spec.heads:
        return False
    tiles = limits.max_tokens * spec.heads // _FLASHINFER_TILE + 2 * limits.max_sequences
    return tiles + 2 * MOST_MULTIPROCESSORS <= _FLASHINFER_WORK_ITEMS


def gpu_workspace_bytes(spec: AttentionSpec, limits: AttentionLimits) -> int:
    """The fixed buffers, and one layer's float16 queries and results."""
    width = 2 * spec.head_dim if isinstance(spec, GqaSpec) else 2 * spec.rank + spec.rope_dim
    return (
        partial_result_bytes(spec, MOST_MULTIPROCESSORS)
        + step_description_bytes(spec, limits)
        + mover_bytes(spec, limits)
        + expansion_bytes(spec, limits)
        + 4 * limits.max_sequences * spec.heads  # counts the blocks that have finished a context
        + 2 * limits.max_tokens * spec.heads * width
    )


def step_description_bytes(spec: AttentionSpec, limits: AttentionLimits) -> int:
    """On the GPU, and as much again in pinned memory."""
    return 4 * sum(index_counts(spec, limits).values())


def moved_pages(page_bytes: int) -> int:
    """How many are exported or imported at a time, given the size of one with all its layers."""
    return max(1, _MOVED_BYTES // page_bytes)


def mover_bytes(spec: AttentionSpec, limits: AttentionLimits) -> int:
    """For those pages and their indices. On the GPU, and as much again in pinned memory."""
    layer = PAGE_SIZE * spec.cache_bytes_per_token
    return max(_MOVED_BYTES, limits.layers * layer) * (layer + 16) // layer


def can_expand(spec: MlaSpec) -> bool:
    return spec.head_sizes == EXPANDED_HEAD_SIZES


def piece_tokens(limits: AttentionLimits) -> int:
    """How much of a context is expanded at a time."""
    return min(_PIECE_TOKENS, -(-limits.context_length // EXPANDED_BLOCK_ROWS) * EXPANDED_BLOCK_ROWS)


def expansion_bytes(spec: AttentionSpec, limits: AttentionLimits) -> int:
    """For a piece, and one layer's weights. For each new token, the expanded form needs less than the absorbed one."""
    if isinstance(spec, GqaSpec) or not can_expand(spec):
        return 0
    width = sum(EXPANDED_HEAD_SIZES)
    piece = 2 * piece_tokens(limits) * (spec.heads * width + spec.rank + spec.rope_dim)
    # In float16, the larger of the two matrices in float32 on its way there, and the numbers of its rows.
    return piece + spec.heads * spec.rank * (2 * width + 4 * max(EXPANDED_HEAD_SIZES) + 4)


def value_size(spec: AttentionSpec) -> int:
    return spec.head_dim if isinstance(spec, GqaSpec) else spec.rank


def block_rows(spec: AttentionSpec) -> int:
    """The (token, head) pairs of one block in kernels/gpu/paged_attention.cu."""
    return 128 if isinstance(spec, GqaSpec) and not spec.fp8 and spec.head_dim <= 128 else 64


def sharing_blocks(spec: AttentionSpec, multiprocessors: int) -> int:
    """Contexts are shared out among at most this many blocks, which is twice what runs at once."""
    if isinstance(spec, MlaSpec):
        return 2 * multiprocessors
    return (6 if spec.fp8 else 4) * multiprocessors


def partial_result_bytes(spec: AttentionSpec, multiprocessors: int) -> int:
    """A float16 mean and a float32 weight for each row of those blocks. FlashInfer needs the same, and its padding."""
    rows = sharing_blocks(spec, multiprocessors) * block_rows(spec)
    return rows * (2 * value_size(spec) + 4) + _FLASHINFER_PADDING


def index_counts(spec: AttentionSpec, limits: AttentionLimits) -> dict[str, int]:
    """The int32 arrays that describe a step. `pages` is last, so an upload can leave out its unused end."""
    flashinfer_plan = 9 * _FLASHINFER_WORK_ITEMS + 5 * MOST_MULTIPROCESSORS + _FLASHINFER_PADDING // 4
    return {
        "flashinfer_plan": flashinfer_plan * suits_flashinfer(spec, limits),
        "totals": 3 * (limits.max_sequences + 1),  # see `Work` in kernels/gpu/paged_attention.cu
        "query_offsets": limits.max_sequences + 1,
        "page_offsets": limits.max_sequences + 1,
        "lengths": limits.max_sequences,
        "positions": limits.max_tokens,
        "slots": limits.max_tokens,
        # Sequences may share pages, so the size of the pool is no bound.
        "pages": limits.max_sequences * -(-limits.context_length // PAGE_SIZE),
    }
