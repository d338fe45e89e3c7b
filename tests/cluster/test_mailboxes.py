"""What the mailbox needs of Ray's object store. Ray promises none of it, so each point is tested."""

import numpy as np
import pytest
import ray

from ktray.cluster.mailboxes import MailboxHolder
from ktray.exchange.link import link_layout
from tests.cluster.conftest import STORE_BYTES

pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.01})
class Peer(MailboxHolder):
    def swap(self, value):
        rows = self.accepted["box"].arrays["rows"]
        before = set(rows.tolist())
        rows[:] = value
        return before

    def offer_to(self, peer, size):
        self.accepted["box"], shared = self.offer(peer[0], "box", link_layout("peer", "int32", (size,)))
        return shared


def swap(peer, value):
    return ray.get(peer.swap.remote(value))


def churn():
    """Fills the store twice over, so that Ray spills whatever it can and reuses the room."""
    kept = [ray.put(np.full(16 << 20, 9, np.uint8)) for _ in range(2 * STORE_BYTES >> 24)]
    assert all((ray.get(reference) == 9).all() for reference in kept)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_holders_on_one_node_share_memory_through_spilling(size):
    owner, other = Peer.remote(), Peer.remote()
    assert ray.get(owner.offer_to.remote([other], size))
    swap(owner, 1)
    churn()
    assert swap(other, 2) == {1}
    assert swap(owner, 3) == {2}


@pytest.mark.parametrize("victim", [0, 1], ids=["owner", "other"])
def test_the_memory_stays_in_place_when_one_side_dies(victim):
    peers = [Peer.remote(), Peer.remote()]
    assert ray.get(peers[0].offer_to.remote(peers[1:], 1 << 20))
    ray.kill(peers.pop(victim))
    swap(peers[0], 5)
    churn()
    assert swap(peers[0], 6) == {5}


def test_the_handshake_finds_a_holder_on_another_node():
    owner, other = Peer.remote(), Peer.options(num_cpus=0, resources={"elsewhere": 1}).remote()
    assert not ray.get(owner.offer_to.remote([other], 1 << 20))
