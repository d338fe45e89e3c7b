"""A few keys in the cluster's own store, for what a replica tells the routers while it loads, and its successors."""

import json
from dataclasses import dataclass

from ray.experimental import internal_kv

from ktray.cluster.fingerprint import Fingerprint
from ktray.messages.generation import Health
from ktray.messages.progress import Event, Failure, Progress, Waiting

_NAMESPACE = b"ktray"
_STATE, _TASK = "state", "task/"


def note_free_gpu_bytes(uuid: str, count: int) -> None:
    """What a replica found free on a GPU, which is what its successor can count on."""
    internal_kv._internal_kv_put(f"gpu/{uuid}", str(count), namespace=_NAMESPACE)


def free_gpu_bytes_before_load(uuid: str) -> int:
    return int(internal_kv._internal_kv_get(f"gpu/{uuid}", namespace=_NAMESPACE) or 0)


@dataclass(frozen=True)
class Board:
    """The replicas of one deployment share it, and the latest word stands. Its methods block."""

    application: str
    deployment: str
    deploy_id: str = ""  # differs each time that the application is deployed

    def post(self, event: Event) -> None:
        match event:
            case Progress(task, fraction):
                self._put(_TASK + task, fraction)
            case Waiting(cause):
                self._put(_STATE, ["loading", cause])
            case Failure(cause):
                self._put(_STATE, ["failed", cause])

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> Health:
        keys = sorted(internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE))
        found = {key: internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys}
        values = {key.decode().removeprefix(self._prefix): json.loads(value) for key, value in found.items() if value}
        status, cause = values.pop(_STATE, ["loading", None])
        return Health(status, 0, cause, {key.removeprefix(_TASK): value for key, value in values.items()})

    def first_fingerprint(self, own: Fingerprint) -> Fingerprint:
        """The fingerprint that the first replica of this deploy gave. `clear` leaves it."""
        key = f"fingerprint/{self.deploy_id}/{self.deployment}"
        internal_kv._internal_kv_put(key, json.dumps(own), overwrite=False, namespace=_NAMESPACE)
        return json.loads(internal_kv._internal_kv_get(key, namespace=_NAMESPACE))

    @property
    def _prefix(self) -> str:
        return json.dumps([self.application, self.deployment])

    def _put(self, key: str, value: object) -> None:
        internal_kv._internal_kv_put(self._prefix + key, json.dumps(value), namespace=_NAMESPACE)
