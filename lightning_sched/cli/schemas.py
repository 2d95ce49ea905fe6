"""Pickled Hydra configs, such as a launcher's, look up their schemas in this module."""

from lightning_sched.cli.hydra_glue import schemas


def __getattr__(name: str) -> type:
    if name.endswith("Schema") and name not in schemas.SCHEMAS:
        schemas.register()  # a process that unpickles a config has not done so yet
    if name not in schemas.SCHEMAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return schemas.SCHEMAS[name]
