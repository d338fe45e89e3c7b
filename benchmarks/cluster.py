"""What another node costs a token, and what a failure costs a stream. Run it from the checkout, with its tests.

python -m benchmarks.cluster remote MODEL      # all nodes are on this machine, so the network itself is left out
python -m benchmarks.cluster recovery MODEL [OPTIONS OF ktray serve]
python -m benchmarks.cluster node MODEL
"""

import argparse
import itertools
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ktray.cli.bench.measure import Workload, measure
from ktray.messages.generation import Request
from ktray.models.model import Model
from tests.support.ray_cluster import application, started_cluster
from tests.support.server import Endpoint, Server, is_gone, wait_until
from tests.support.streams import stream_of

# The roles of the nodes, and the stages.
LAYOUTS = {
    "one node, one stage": (["any"], 1),
    "remote shard": (["stages", "experts"], 1),
    "one node, two stages": (["any"], 2),
    "remote stage": (["any", "any"], 2),
}
VICTIMS = ["ShardActor", "StageActor", "KVCacheManager", "NodeActor", "ServeReplica:ktray:Engine"]
STREAMS, PROMPT = 8, 64


def remote(model: Path, tokens: int) -> None:
    """With one thread a node, so that each layout computes as fast."""
    print(f"{len(Model(model).spec.moe_layers())} MoE layers")
    for name, (roles, stages) in LAYOUTS.items():
        with started_cluster([{"num_cpus": 1, "labels": {"ktray.role": role}} for role in roles]) as cluster:
            url = cluster.deploy(application(model=str(model), nodes=len(roles), stages=stages, kv_tokens=4096))
            report = measure(url, Workload([512], [1, 8], tokens, 5))
            alone, batched = (1000 * row.concurrency / row.tokens_per_second for row in report.decode)
            prefill = report.prefill[0].tokens_per_second
            print(f"{name}: {alone:.1f} ms a token, {batched:.1f} with 8 streams; prefill {prefill:.0f} tok/s")


def recovery(model: Path, options: list[str], tokens: int) -> None:
    with Server(model, "--no-log-requests", *options) as server:
        server.wait_until_ready()
        for title, how in itertools.product(VICTIMS, (signal.SIGKILL, signal.SIGSTOP)):
            victim = server.processes(title)[0]
            seconds = silence(server, tokens, partial(victim.send_signal, how))
            print(f"{title} {how.name}: {seconds:.1f} s", flush=True)
            wait_until(partial(is_gone, victim))  # the streams may have ended before it was missed
            wait_until(lambda: server.health().get("status") == "ok")


def node(model: Path, tokens: int) -> None:
    """Also shows how much each actor has read."""
    stages, experts = ({"num_cpus": 1, "labels": {"ktray.role": role}} for role in ("stages", "experts"))
    with started_cluster([stages, stages, experts]) as cluster:
        cluster.deploy(application(model=str(model), nodes=3, kv_tokens=4096))
        for actor in cluster.processes("StageActor") + cluster.processes("ShardActor"):
            print(f"{actor.name()} on node {cluster.node_of(actor)} read {actor.io_counters().read_chars / 1e9:.2f} GB")
        cluster.add_node(**experts)
        print(f"the experts' node: {silence(cluster, tokens, partial(cluster.lose_node, 2)):.1f} s")


def silence(server: Endpoint, tokens: int, disturb: Callable[[], None]) -> float:
    """The longest on any stream, from the disturbance on."""
    vocabulary = range(server.stats()["vocab_size"])

    def follow(times: list[float]) -> None:
        with stream_of(server.client, Request(tuple(random.choices(vocabulary, k=PROMPT)), tokens)) as chunks:
            for chunk in chunks:
                times += [time.monotonic()] * bool(getattr(chunk.choices[0], "token_ids", None))

    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as pool:
        reads = pool.map(follow, streams)
        wait_until(lambda: all(streams))
        disturb()
        start, _ = time.monotonic(), [*reads]
    return max(later - earlier for times in streams for earlier, later in itertools.pairwise(times) if later > start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["remote", "recovery", "node"])
    parser.add_argument("model", type=lambda text: Path(text).absolute())
    parser.add_argument("--tokens", type=int, default=48, help="for each stream")
    known, others = parser.parse_known_args()
    run = {"remote": remote, "node": node, "recovery": partial(recovery, options=others)}[known.what]
    run(known.model, tokens=known.tokens)
