"""The example `serve deploy` files, planned at full size for the hardware that each names."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from ktray.planner.cluster import Cluster
from ktray.planner.hardware_file import read_hardware
from ktray.settings import parse_models
from tests.planner.hosts import assert_placed_soundly

ROOT = Path(__file__).parents[2]
DOWNLOADS = {
    "unsloth/DeepSeek-R1-GGUF:UD-Q2_K_XL": "R1-UD-Q2_K_XL",
    "unsloth/Qwen3-235B-A22B-GGUF:Q4_K_M": "Qwen3-235B-A22B-Q4_K_M",
}
# For each replica: hosts, GPUs and context length.
EXPECTED = {
    "deepseek-r1-1gpu-128k": [(1, 1, 131072)],
    "deepseek-r1-3gpu": [(1, 3, 131072)],
    "deepseek-r1-2nodes": [(2, 2, 65536)],
    "qwen3-235b-4gpu": [(1, 4, 32768)],
    "two-models": [(1, 1, 32768)] * 4,
}


def what_is_left(cluster, plan, host_bytes):
    left = {host.name: host for host in cluster}
    for index, (host, used) in enumerate(zip(cluster.named(plan.hosts), host_bytes, strict=True)):
        left[host.name] = replace(
            host,
            gpus=tuple(gpu for gpu in host.gpus if all(gpu != stage.gpu for stage in plan.stages)),
            memory_bytes=host.memory_bytes - used,
            taken_cpus=host.taken_cpus | plan.bound_cpus(index),
        )
    return Cluster(left.values())


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("configs/*.yaml")} - {"granite-cpu"}))
def test_every_replica_fits_beside_the_others_with_its_experts_at_hand(name, planner_of):
    text = (ROOT / f"configs/{name}.yaml").read_text()
    cluster, plans = read_hardware(ROOT / re.search(r"configs/hardware/\S+", text)[0]), []
    (application,) = yaml.safe_load(text)["applications"]
    for settings in parse_models(application["args"]):
        planner = planner_of(DOWNLOADS[settings.model])
        for _ in range(settings.most_replicas):
            planner.cluster = cluster
            plans.append(plan := planner.plan(settings))
            assert_placed_soundly(plan, planner)
            assert all(stage.stream_bytes for stage in plan.stages)
            assert not plan.shares_cores
            assert [note for note in plan.notes if "the stages are on" not in note] == []
            cluster = what_is_left(cluster, plan, planner.host_bytes(plan))
    assert [(len(plan.hosts), plan.distinct_gpus, plan.context_length) for plan in plans] == EXPECTED[name]
