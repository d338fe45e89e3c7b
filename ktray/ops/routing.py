"""How a router's logits choose experts."""

from dataclasses import dataclass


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
