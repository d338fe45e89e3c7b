"""Lets a request's `Ticket` choose its replica, within Serve's own routing."""

import secrets
from dataclasses import replace
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica


class ReplicaChooser(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve takes the first that answers, and asks again if none does."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if not (ticket := pending_request and pending_request.kwargs.get("ticket")):
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        recovering = [name for name, replica in by_name.items() if replica.routing_stats.get("recovering")]
        return [[by_name[name]] for name in ticket.rank(by_name, recovering)]

    async def _choose_replica_for_request(self, pending_request: PendingRequest, **options: Any) -> RunningReplica:
        """Serve finds a pending call by its HTTP request's id, and would lose all choices of a request but one."""
        pending_request.metadata = replace(pending_request.metadata, internal_request_id=secrets.token_hex(16))
        return await super()._choose_replica_for_request(pending_request, **options)

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if ticket := pending_request.kwargs.get("ticket"):
            ticket.accept(replica_id.unique_id)
