"""What differs between the versions of torch that we support."""

from collections.abc import Sequence

import torch
from torch import Tensor

IS_BEFORE_2_5 = torch.__version__ < "2.5"
RECOMPILE_LIMIT = "cache_size_limit" if torch.__version__ < "2.7" else "recompile_limit"  # in torch._dynamo.config


def increment_versions(tensors: Sequence[Tensor]) -> None:
    if IS_BEFORE_2_5:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
    else:
        torch.autograd.graph.increment_version(tensors)
