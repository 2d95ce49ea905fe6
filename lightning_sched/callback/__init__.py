"""`ScheduleCallback` (in `hooks`) and the parts that its hooks hand over to."""

from importlib import import_module

from lightning_utilities.core import rank_zero


def _import_both_lightnings() -> None:
    """Each of the two packages takes over the logger of Lightning's messages when it is imported.

    The user has configured the logger of the package that they imported, so that one must keep it.
    """
    logger = getattr(rank_zero, "log", None)
    import_module("pytorch_lightning")
    import_module("lightning.pytorch")
    if logger:
        rank_zero.log = logger


_import_both_lightnings()
