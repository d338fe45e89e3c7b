"""What another node costs a token, and what a failure costs a stream. Run it from the checkout, with its tests.

python -m benchmarks.cluster remote MODEL      # all nodes are on this machine, so the network itself is left out
python -m benchmarks.cluster recovery MODEL [OPTIONS OF ktray serve]
"""

import argparse
import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ktray.cli.bench.measure import Workload, measure
from ktray.messages.generation import Request
from ktray.models.model import Model
from tests.support.ray_cluster import application, started_cluster
from tests.support.server import Server, wait_until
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
    """The longest silence on any stream, from the signal on."""
    with Server(model, "--no-log-requests", *options) as server, ThreadPoolExecutor(STREAMS) as pool:
        vocabulary = range(server.wait_until_ready().stats()["vocab_size"])

        def follow(times: list[float]) -> None:
            with stream_of(server.client, Request(tuple(random.choices(vocabulary, k=PROMPT)), tokens)) as chunks:
                for chunk in chunks:
                    times += [time.monotonic()] * bool(getattr(chunk.choices[0], "token_ids", None))

        for title, how in itertools.product(VICTIMS, (signal.SIGKILL, signal.SIGSTOP)):
            victim, streams = server.processes(title)[0], [[] for _ in range(STREAMS)]
            reads = pool.map(follow, streams)
            wait_until(lambda streams=streams: all(streams))
            victim.send_signal(how)
            signalled, _ = time.monotonic(), [*reads]
            silence = max(b - a for times in streams for a, b in itertools.pairwise(times) if b > signalled)
            print(f"{title} {how.name}: {silence:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["remote", "recovery"])
    parser.add_argument("model", type=lambda text: Path(text).absolute())
    parser.add_argument("--tokens", type=int, default=48, help="for each stream")
    known, others = parser.parse_known_args()
    remote(known.model, known.tokens) if known.what == "remote" else recovery(known.model, others, known.tokens)
