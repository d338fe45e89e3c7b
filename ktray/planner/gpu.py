"""A GPU, and what makes one unusable."""

from dataclasses import dataclass

OLDEST_CAPABILITY = 8.0
OLDEST_DRIVER = 580  # the first for CUDA 13, with which ktray's kernels are compiled

NEEDS_NVIDIA = "ktray runs only on NVIDIA GPUs"
NEEDS_AMPERE = f"ktray needs Ampere (compute capability {OLDEST_CAPABILITY}: RTX 30 series, A100) or later"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    free_bytes: int
    bandwidth: float | None = None  # bytes per second
    capability: float | None = None
    total_bytes: int = 0
    numa_node: int | None = None  # Linux's number for the node that its PCIe slot belongs to
    has_unified_memory: bool = False  # it has no memory of its own, and uses the host's RAM
    problem: str | None = None  # why ktray cannot use it, as a clause that can follow "cannot be used:"

    @property
    def is_supported(self) -> bool:
        return self.problem is None


def capability_problem(capability: float | None) -> str | None:
    if capability is None or capability >= OLDEST_CAPABILITY:
        return None
    return f"it has compute capability {capability}, and {NEEDS_AMPERE}"


def driver_problem(version: str | None) -> str | None:
    """`version` is as nvidia-smi prints it, such as 570.86.15."""
    if version is None or int(version.partition(".")[0]) >= OLDEST_DRIVER:
        return None
    return f"the NVIDIA driver is version {version}, and ktray needs {OLDEST_DRIVER} or later"
