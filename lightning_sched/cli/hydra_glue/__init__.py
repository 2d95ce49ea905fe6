"""All that talks to Hydra: schemas, overrides, `instantiate`, and the running job."""
