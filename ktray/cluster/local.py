"""Starts the embedded Ray, or joins a cluster. Import it only once `environment` has been applied."""

import logging
import os
from pathlib import Path
from typing import Any

import ray
from ray._private.ray_constants import OBJECT_STORE_MINIMUM_MEMORY_BYTES

from ktray.errors import KtrayError
from ktray.planner.hardware import free_shm_bytes

# Ray would keep an idle Python process for each hardware thread. ktray's few actors each start a process anyway.
_NO_IDLE_WORKERS = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


def start_ray(home: Path, object_store_bytes: int, verbose: bool = False, **resources: Any) -> None:
    """The store is sized by the plan, since Ray's default of 30% of RAM is memory that the experts need."""
    if os.environ.get("HOME") != str(home):
        raise RuntimeError("Ray would call cloud-metadata addresses: apply embedded_environment() first")
    ray.init(
        "local",
        # Ray cuts a store down to the room in its folder, so one that is below Ray's minimum still fits /dev/shm.
        object_store_memory=max(object_store_bytes, OBJECT_STORE_MINIMUM_MEMORY_BYTES),
        _plasma_directory="/dev/shm" if object_store_bytes <= free_shm_bytes() else str(home),
        _system_config=_NO_IDLE_WORKERS,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        **_logging(verbose),
        **resources,
    )


def join_ray(address: str, verbose: bool) -> None:
    try:
        ray.init(address, **_logging(verbose))
    except Exception as error:  # Ray has many kinds, for the address, the version and the token
        raise KtrayError(f"cannot join the Ray cluster at {address}: {error}") from None


def _logging(verbose: bool) -> dict[str, Any]:
    if not verbose:  # Ray has no switch for its paragraph on each worker's death, which the replica reports in a line
        vars(ray._private.worker)["print_to_stdstream"] = lambda *_, **__: None
    return {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}
