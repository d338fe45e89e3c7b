import pickle
from collections import Counter

from ktray.cluster.balancer import Balancer, Ticket
from ktray.messages.generation import Request

REPLICAS = ["a", "b", "c"]


def send(balancer, prompt, salt="", replicas=REPLICAS, recovering=(), key_name=""):
    ticket = Ticket(balancer, Request(tuple(prompt), 1, cache_salt=salt, key_name=key_name))
    ticket.rank(replicas, recovering)
    return ticket


def test_a_burst_of_unrelated_requests_is_spread_evenly():
    balancer = Balancer()
    assert Counter(send(balancer, [first] * 200).replica for first in range(9)) == dict.fromkeys(REPLICAS, 3)


def test_a_conversation_returns_to_its_replica_although_that_is_busier():
    balancer = Balancer()
    first = send(balancer, range(200))
    assert send(balancer, range(300)).replica == first.replica
    assert send(balancer, range(300), salt="other").replica != first.replica
    assert send(balancer, range(300), key_name="other").replica != first.replica
    assert send(balancer, range(1, 300)).replica != first.replica


def test_a_common_prefix_spreads_but_a_long_conversation_stays():
    balancer = Balancer()
    home = send(balancer, range(100_000)).replica
    for replica in 8 * [home]:
        send(balancer, [1], replicas=[replica])
    assert send(balancer, range(100_100)).replica == home
    assert send(balancer, [*range(2000), 0]).replica != home


def test_a_finished_request_is_no_load_and_one_that_moved_counts_where_it_went():
    balancer = Balancer()
    finished, moved = send(balancer, [1]), send(balancer, [2])
    finished.close()
    finished.accept("c")
    moved.accept("a")
    assert [send(balancer, [token]).replica for token in (3, 4)] == ["b", "c"]


def test_a_recovering_replica_comes_last_and_a_failed_one_not_at_all():
    balancer = Balancer()
    home = send(balancer, range(200)).replica
    assert Ticket(balancer, Request(tuple(range(200)), 1)).rank(REPLICAS, [home])[-1] == home
    balancer.shun(home)
    assert send(balancer, range(200), replicas=[home]).replica is None


def test_a_ticket_stays_in_the_router():
    assert pickle.loads(pickle.dumps(send(Balancer(), range(200)))) is None
