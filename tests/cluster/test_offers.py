import secrets

import pytest

from ktray.cluster.core_claims import CoreClaims
from ktray.cluster.offers import make_offers
from ktray.errors import PlanError
from ktray.planner.cores import plan_cores
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.planner import LacksHardware
from ktray.settings import Settings

GIB = 1 << 30


def node(name, cpus=32, gpus=0, role=None, alive=True):
    resources = {"CPU": cpus, "GPU": gpus, "memory": 180 * GIB, "object_store_memory": 8 * GIB}
    labels = {"ktray.role": role} if role else {}
    return {"NodeID": name, "NodeManagerHostname": name, "Alive": alive, "Resources": resources, "Labels": labels}


def offers_of(nodes, replicas=1, free=None, **options):
    left = {each["NodeID"]: each["Resources"] | (free or {}).get(each["NodeID"], {}) for each in nodes}
    return make_offers(Settings(model="m", **options), replicas, nodes, left)


def shares(offers):
    return {offer.node: (offer.cpus, offer.gpus) for offer in offers[0]}


def test_a_lone_replica_is_offered_all_of_every_node_that_may_be_used():
    nodes = [node("head", 0), node("a", gpus=2), node("b"), node("dead", alive=False), node("off", role="none")]
    assert shares(offers_of(nodes)) == {"a": (32, 2), "b": (32, 0)}
    assert shares(offers_of(nodes, device="cpu")) == {"a": (32, 0), "b": (32, 0)}


def test_replicas_divide_a_node_only_if_they_outnumber_those_with_gpus():
    nodes = [node("a", gpus=4), node("b", gpus=4)]
    assert shares(offers_of(nodes, 2))["a"] == (32, 4)
    assert shares(offers_of(nodes, 4))["a"] == (16, 2)
    assert shares(offers_of([nodes[0], node("c")], 2))["a"] == (16, 2)


def test_a_node_with_many_gpus_takes_the_replicas_that_one_with_few_cannot():
    nodes = [node("a", 30, gpus=4), node("b", gpus=1)]
    assert shares(offers_of(nodes, 2))["a"] == (30, 4)
    assert shares(offers_of(nodes, 4))["a"] == (10, 1)


def test_hardware_is_cut_down_to_the_offer():
    cards = tuple(Gpu(f"GPU-{i}", "card", free * GIB) for i, free in enumerate([2, 23, 24, 1]))
    whole = Hardware((tuple(range(32)),), 256 * GIB, cards)
    (offer,), _ = offers_of([node("a", gpus=4)], 2, {"a": {"CPU": 16, "GPU": 2, "memory": 45 * GIB}})
    part = offer.cut(whole)
    assert (part.cpu_quota, part.gpus, part.memory_bytes) == (16, cards[1:3], 64 * GIB)
    assert offer.bundle(Settings(model="m", stages=1), True, 1 / 3) == {"CPU": 16, "GPU": 1, "memory": 15 * GIB}


def test_an_unusable_card_takes_no_usable_ones_place_and_stays_to_be_named():
    cards = (Gpu("GPU-0", "P40", 24 * GIB, problem="it is old"), Gpu("GPU-1", "RTX 3060", 12 * GIB))
    (offer,), _ = offers_of([node("a", gpus=2)], 2)
    assert offer.cut(Hardware((tuple(range(32)),), 256 * GIB, cards)).gpus == cards


def test_a_card_that_ray_does_not_count_is_named():
    (offer,), _ = offers_of([node("a")])
    part = offer.cut(Hardware((tuple(range(32)),), 256 * GIB, (Gpu("GPU-0", "RTX 3090", 24 * GIB),)))
    assert not part.gpus
    assert part.gpu_notes[0].startswith("RTX 3090 cannot be used: Ray counts no GPU")


def test_replicas_on_one_node_get_equal_numbers_of_physical_cores():
    card = Gpu("GPU-0", "card", 24 * GIB)
    whole = Hardware((tuple(range(32)),), 256 * GIB, (card,), second_threads=frozenset(range(16, 32)))
    (offer,), _ = offers_of([node("a", gpus=2)], 2)
    assert plan_cores(Settings(model="m"), offer.cut(whole), [card]).threads == 8


@pytest.mark.parametrize(
    ("free", "cause"), [({"CPU": 2}, "a has 2 of its 32 CPUs free"), ({"GPU": 0}, "a has 0 of its 1 GPUs free")]
)
def test_a_busy_gpu_node_is_waited_for_although_a_cpu_node_is_free(free, cause):
    with pytest.raises(LacksHardware, match=cause):
        offers_of([node("a", gpus=1), node("b")], free={"a": free})


def test_replicas_divide_the_node_that_holds_their_experts():
    assert shares(offers_of([node("a", gpus=1), node("b", gpus=1), node("c")], 2)) == {
        "a": (32, 1),
        "b": (32, 1),
        "c": (16, 0),
    }


def test_a_replica_takes_fewer_gpus_than_its_share_only_if_it_asks_for_fewer():
    nodes, free = [node("a", gpus=4)], {"a": {"GPU": 1}}
    assert shares(offers_of(nodes, free=free, stages=1)) == {"a": (32, 1)}
    with pytest.raises(LacksHardware, match="has 1 of its 4 GPUs free"):
        offers_of(nodes, free=free, stages=2)


def test_a_misspelt_role_is_refused():
    with pytest.raises(PlanError, match=r"a has ktray\.role='expert'; it must be"):
        offers_of([node("a", role="expert")])


def test_cores_are_claimed_all_or_none_until_released():
    scope = secrets.token_hex()
    first, second = CoreClaims(scope), CoreClaims(scope)
    assert first.claim({1, 2})
    assert not second.claim({0, 2})
    assert second.taken(range(4)) == {1, 2}
    first.release()
    assert second.claim({0, 2})
    second.release()
