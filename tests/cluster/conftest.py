import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from ktray.cluster.environment import embedded_environment

STORE_BYTES = 150 << 20


@pytest.fixture(scope="package")
def cluster():
    """Two nodes on this machine, each with its own object store. A replica takes the head, unless it needs both."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = embedded_environment(Path(home)) | {"PYTHONPATH": os.pathsep.join(import_paths())}
        with mock.patch.dict(os.environ, environment):
            import ray
            from ray.cluster_utils import Cluster

            common = {"node_ip_address": "127.0.0.1", "object_store_memory": STORE_BYTES}
            cluster = Cluster()
            cluster.add_node(num_cpus=64, num_gpus=torch.cuda.device_count(), include_dashboard=False, **common)
            cluster.add_node(num_cpus=2, num_gpus=0, resources={"elsewhere": 8}, **common)
            ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
            yield cluster
            ray.shutdown()
            cluster.shutdown()


def import_paths():
    """Actors defined in tests are imported by name."""
    return [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
