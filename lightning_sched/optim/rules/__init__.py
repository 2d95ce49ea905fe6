"""The update rules. Each module is named as its config's type, and has its `UpdateRule` as `RULE`."""

from importlib import import_module
from pkgutil import iter_modules

from lightning_sched.optim.step.rule import UpdateRule

RULES: dict[str, UpdateRule] = {
    module.name: import_module(f"{__name__}.{module.name}").RULE for module in iter_modules(__path__)
}
