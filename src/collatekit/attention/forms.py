"""The inputs that keep packed examples apart."""

from typing import Any

import numpy as np

from ..columns.layout import PackedLayout
from ..columns.segments import Segments


def boundaries(segments: Segments) -> dict[str, Any]:
    """Where the examples of one flat row begin and end, as FlashAttention takes it."""
    edges = np.concatenate([[0], segments.ends]).astype(np.int32)
    longest = int(segments.lengths.max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}


def packed_inputs(layout: PackedLayout, flat: bool) -> dict[str, Any]:
    return {"position_ids": layout.positions()} | (boundaries(layout.segments) if flat else {})
