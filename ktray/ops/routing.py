"""How a router's logits choose experts."""

from dataclasses import dataclass

from ktray.errors import PlanError

MAX_GPU_EXPERTS = 512


@dataclass(frozen=True)
class Routing:
    """Scores are the softmax or the sigmoid of the logits. Experts are ranked by score plus bias.

    With several groups (equal runs of consecutive experts), only the `top_groups` best groups take part;
    a group is worth the sum of its `group_terms` best ranks. The weight of a chosen expert is its score
    without the bias, divided by the sum over the chosen if `normalise`, times `scale`. Ties go to the
    lower index.
    """

    experts: int
    top_k: int
    sigmoid: bool = False
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_terms: int = 1  # 1 or 2

    def distinct_experts(self, tokens: float) -> float:
        """How many the tokens choose on average, if each chooses at random."""
        return self.experts * (1 - (1 - self.top_k / self.experts) ** tokens) if self.experts else 0


def check_gpu_routing(routing: Routing) -> None:
    if routing.experts > MAX_GPU_EXPERTS:
        raise PlanError(f"the model has {routing.experts} experts a layer; a GPU routes up to {MAX_GPU_EXPERTS}")
