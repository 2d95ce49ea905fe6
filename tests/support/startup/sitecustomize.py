"""Shortens the start of each Python process of the tests by a third. Most of their time is spent on imports."""

import atexit
import gc
import importlib.util

from lightning_utilities.core.imports import RequirementCache

# Imports make millions of objects and no garbage, and at the exit there is no need to look for any.
gc.set_threshold(100_000)
if not importlib.util.find_spec("triton"):  # which would report its frozen objects as leaks
    atexit.register(gc.freeze)

# torchmetrics imports these whenever they are installed, for metrics that no test uses.
UNUSED = ("matplotlib", "scipy", "transformers")
is_installed = RequirementCache.__bool__
RequirementCache.__bool__ = lambda self: not (self.requirement or "").startswith(UNUSED) and is_installed(self)
