import pickle
from collections import Counter

from ktray.cluster.dispatcher import Dispatcher, Ticket
from ktray.messages.generation import Request

REPLICAS = ["a", "b", "c"]


def send(dispatcher, prompt, salt="", replicas=REPLICAS, recovering=()):
    ticket = Ticket(dispatcher, Request(tuple(prompt), 1, cache_salt=salt))
    ticket.rank(replicas, recovering)
    return ticket


def test_a_burst_of_unrelated_requests_is_spread_evenly():
    dispatcher = Dispatcher()
    assert Counter(send(dispatcher, [first] * 200).replica for first in range(9)) == dict.fromkeys(REPLICAS, 3)


def test_a_conversation_returns_to_its_replica_although_that_is_busier():
    dispatcher = Dispatcher()
    first = send(dispatcher, range(200))
    assert send(dispatcher, range(300)).replica == first.replica
    assert send(dispatcher, range(300), salt="other").replica != first.replica
    assert send(dispatcher, range(1, 300)).replica != first.replica


def test_a_common_prefix_spreads_but_a_long_conversation_stays():
    dispatcher = Dispatcher()
    home = send(dispatcher, range(100_000)).replica
    for replica in 8 * [home]:
        send(dispatcher, [1], replicas=[replica])
    assert send(dispatcher, range(100_100)).replica == home
    assert send(dispatcher, [*range(2000), 0]).replica != home


def test_a_finished_request_is_no_load_and_one_that_moved_counts_where_it_went():
    dispatcher = Dispatcher()
    finished, moved = send(dispatcher, [1]), send(dispatcher, [2])
    finished.close()
    finished.accept("c")
    moved.accept("a")
    assert [send(dispatcher, [token]).replica for token in (3, 4)] == ["b", "c"]


def test_a_recovering_replica_comes_last_and_a_failed_one_not_at_all():
    dispatcher = Dispatcher()
    home = send(dispatcher, range(200)).replica
    assert Ticket(dispatcher, Request(tuple(range(200)), 1)).rank(REPLICAS, [home])[-1] == home
    dispatcher.shun(home)
    assert send(dispatcher, range(200), replicas=[home]).replica is None


def test_a_ticket_stays_in_the_router():
    assert pickle.loads(pickle.dumps(send(Dispatcher(), range(200)))) is None
