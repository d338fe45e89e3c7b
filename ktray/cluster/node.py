"""A replica's agent on each of its nodes. It does what must be done there, and keeps what must outlive other actors."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from ktray.cluster.core_claims import CoreClaims
from ktray.cluster.fingerprint import Fingerprint, fingerprint
from ktray.cluster.member import TICK_SECONDS, WATCH_THREAD, ProcessId, Watched
from ktray.cluster.temp_folder import keep_folder
from ktray.errors import UnavailableError
from ktray.experts.slices import SliceFile
from ktray.kvcache.disk.weights import WeightFiles
from ktray.models.model import Model
from ktray.planner.hardware import Hardware, probe_hardware
from ktray.planner.plan import DeploymentPlan
from ktray.planner.planner import Planner
from ktray.settings import Settings
from ktray.weights.locate import is_hub_id, locate_headers, locate_model
from ktray.weights.watch import ModelFiles, WeightWatch

NODE_OPTIONS: dict[str, Any] = {"max_concurrency": 4, "concurrency_groups": {WATCH_THREAD: 1}}
_EXIT_SECONDS = 300  # unpinning and unmapping hundreds of gigabytes is slow
_SETTLING_SECONDS = 120  # for an earlier replica's memory to come free, since a plan is for life
_PF_EXITING = 4


class NodeActor(Watched):
    def __init__(self) -> None:
        self._claims = CoreClaims()
        self._kept: dict[str, SliceFile] = {}
        self._silent_ticks = 0
        self._probed_files: ModelFiles | None = None
        keep_folder(Path(ray.get_runtime_context().worker.node.get_session_dir_path()))

    @ray.method(concurrency_group=WATCH_THREAD)
    def ping(self) -> None:
        self._silent_ticks = 0

    def probe(self, model: str) -> Hardware:
        """Raises `ModelError` if the model is a path that this node lacks."""
        if not is_hub_id(model):
            self._probed_files = ModelFiles.of(locate_model(model))
        deadline = time.monotonic() + _SETTLING_SECONDS
        while any(map(_is_exiting, psutil.process_iter())) and time.monotonic() < deadline:
            time.sleep(0.2)
        hardware = probe_hardware()
        return replace(hardware, taken_cpus=self.taken(hardware.cpus))

    def plan(self, settings: Settings, hosts: Sequence[Hardware]) -> tuple[DeploymentPlan, list[int]]:
        """With the memory that it needs of each of its hosts. It reads only headers, and downloads no weights."""
        with locate_headers(settings.model) as headers:
            planner = Planner(Model(headers, settings.rope_scaling), *hosts)
            plan = planner.plan(settings)
            return plan, planner.host_bytes(plan)

    def locate(self, model: str) -> Path:
        return locate_model(model)

    def weight_files(self, model: Path) -> WeightFiles:
        return WeightFiles(model)

    def identify(self, model: Path) -> tuple[ModelFiles, Fingerprint]:
        """The stamps are from before the plan was made, so that a plan for an earlier file is not run on a new one."""
        return self._probed_files or ModelFiles.of(model), fingerprint(model)

    def replaced(self, files: ModelFiles) -> Path | None:
        return files.replaced()

    def watch(self, files: ModelFiles) -> None:
        self._watch = WeightWatch(files)

    def overwritten(self) -> Path | None:
        return self._watch.overwritten()

    def taken(self, cpus: Iterable[int]) -> frozenset[int]:
        return self._claims.taken(cpus)

    def claim(self, cpus: set[int]) -> bool:
        return self._claims.claim(cpus)

    def keep(self, file: SliceFile) -> SliceFile:
        """Holds a shard's copies open, for its successor to inherit."""
        if file.name not in self._kept:
            self._kept[file.name] = file.through(file.open())
        return self._kept[file.name]

    def end(self, process: ProcessId) -> None:
        """Returns once it is gone, and with it its memory and any write to a mailbox."""
        deadline = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(process.pid)
            if abs(found.create_time() - process.started) < 1:
                found.kill()
                while not _has_exited(found):
                    if time.monotonic() > deadline:
                        raise UnavailableError(f"process {process.pid} on {os.uname().nodename} does not end")
                    time.sleep(0.01)

    def guard(self, engine: Any, seconds: float) -> None:
        """Kills the engine's actor if its pings cease. Serve would wait for it to drain, and its streams with it."""

        def count() -> None:
            while self._silent_ticks * TICK_SECONDS < seconds:
                time.sleep(TICK_SECONDS)
                self._silent_ticks += 1
            self._claims.release()  # the next replica may come before this process has gone
            ray.kill(engine)

        threading.Thread(target=count, name="guard", daemon=True).start()


def _has_exited(process: psutil.Process) -> bool:
    """Its last thread gives the memory back."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1


def _is_exiting(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if process.name().startswith("ray::") and not _has_exited(process):
            flags = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[6]
            return bool(int(flags) & _PF_EXITING)
    return False
