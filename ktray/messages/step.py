"""What passes between the engine and the stages."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens sit. All arrays are int32; a sequence's new tokens are consecutive rows."""

    query_offsets: np.ndarray  # [sequences + 1], into the step's tokens
    lengths: np.ndarray  # [sequences], the new tokens included
    page_offsets: np.ndarray  # [sequences + 1], into `pages`
    pages: np.ndarray  # for each sequence, exactly the pages that its length needs
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens], page * PAGE_SIZE + place in the page
