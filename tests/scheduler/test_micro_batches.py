import pytest

from ktray.messages.step import StepCost
from ktray.ops.routing import Routing
from ktray.scheduler.micro_batches import MicroBatchAdvisor


@pytest.mark.parametrize(
    ("gpus", "gpu_seconds", "sequences", "parts"),
    [
        (2, 0.003, 8, 1),  # the experts dominate, and two halves would read 13% more of them
        (2, 0.040, 8, 2),
        (1, 0.040, 8, 1),
        (2, 0.040, 1, 1),
    ],
)
def test_a_batch_is_split_only_when_that_is_predicted_to_gain(gpus, gpu_seconds, sequences, parts):
    advisor = MicroBatchAdvisor(Routing(128, 8), 48, gpus)
    for _ in range(50):
        advisor.observe(StepCost(0.070 + gpu_seconds, 0.070, 48 * 52))
    assert advisor.parts(sequences) == parts


def test_experts_that_a_gpu_serves_cost_the_shards_nothing():
    """The shards take 7 ms beside the GPUs' 4, as they read only a tenth of the experts."""
    advisor = MicroBatchAdvisor(Routing(128, 8), 48, 2)
    for _ in range(50):
        advisor.observe(StepCost(0.011, 0.007, experts_read=48 * 5, experts_uploaded=48 * 2, experts_cached=48 * 45))
    assert advisor.parts(8) == 2
