"""`UpdateRule`: all that the package knows of one optimizer, apart from its config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_sched.optim.batch import Batch, Group

Scalar = float | Tensor  # a compiled formula gets its numbers as tensors, so that they can change
Constants = dict[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """Clipping, dtypes, layouts and sparse gradients are dealt with before any of these is called.

    Attributes:
        formula: `formula(weight, grad, lr, **moments, **constants)` updates one tensor and its moments in place. It
            is plain tensor arithmetic, and may branch on anything but a float.
        moments: The names of the state that a group keeps for a tensor with this many dimensions.
        constants: The formula's other arguments, from a group's settings and the batch's count of updates.
        kernel: A faster way to the formula's result, for a batch of dense tensors.
        takes_a_tensor_rate: Whether the kernel does, for this group.
        is_elementwise: It can then work on any piece or shard of a tensor alone.
        reduced_moments: Those that are means over one axis of the tensor, each with that axis.
        narrow_moments: Those that need no more than 16 bits beside a 16-bit tensor. The others are float32.
        settings_with_state: Each setting that needs a moment's history, and so cannot be switched on at a resume.
        leaves_other_rows: Whether, in this group, a row without a gradient stays as it is.
        sparse_kernel: A faster way for such a group than gathering its rows.
        check_group: Raises `ConfigError` for a group that the rule cannot take.
        check_rate: A warning, if a batch will not get this rate.
    """

    formula: Callable[..., None]
    moments: Callable[[Group, int], Sequence[str]]
    constants: Callable[[Group, Batch], Constants]
    kernel: Callable[[Batch, Group, Any], None] | None = None
    takes_a_tensor_rate: Callable[[Group], bool] = lambda group: False
    is_elementwise: bool = True
    reduced_moments: Mapping[str, int] = field(default_factory=dict)
    narrow_moments: Sequence[str] = ()
    settings_with_state: Mapping[str, str] = field(default_factory=dict)
    leaves_other_rows: Callable[[Group], bool] = lambda group: False
    sparse_kernel: Callable[[Tensor, Tensor, float], None] | None = None
    check_group: Callable[[Group], None] = lambda group: None
    check_rate: Callable[[Batch, Group, float], str | None] | None = None

    def moment_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = list(shape)
        if name in self.reduced_moments:
            sizes[self.reduced_moments[name]] = 1
        return tuple(sizes)


def plus_decay(update: Tensor, weight: Tensor, weight_decay: Scalar) -> Tensor:
    """`update + weight_decay * weight`. Without decay, an infinite weight such as a masked logit is left out of it."""
    if isinstance(weight_decay, Tensor):
        return update.where(weight_decay == 0, update + weight_decay * weight)
    return update + weight_decay * weight if weight_decay else update
