"""Teaches `DataLoader` to batch tensors, which it does by stacking them."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

import sparsa as sa


def _stacked(samples: Sequence[sa.Tensor], **_: Any) -> Any:
    return sa.stack(list(samples))


default_collate_fn_map[sa.Tensor] = _stacked
