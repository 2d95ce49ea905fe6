"""An app laid out like lightning-hydra-template. Only `configs/train.yaml` knows of lightning_sched.

python examples/hydra_app/train.py schedule=one_cycle schedule.max_lr=0.05 optimizer=rmsprop
"""

import hydra
from hydra.utils import instantiate


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    callbacks = [instantiate(callback) for callback in config.callbacks.values()]
    instantiate(config.trainer, callbacks=callbacks).fit(instantiate(config.model))


if __name__ == "__main__":
    main()
