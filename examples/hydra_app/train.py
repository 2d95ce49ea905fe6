"""An app laid out like lightning-hydra-template. Its Python knows nothing of lightning_sched.

python examples/hydra_app/train.py model.optimizer.lr=0.05 warmup=10% groups=no_decay
"""

import hydra
from hydra.utils import instantiate


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    callbacks = [instantiate(callback) for callback in (config.callbacks or {}).values()]
    trainer = instantiate(config.trainer, callbacks=callbacks)
    trainer.fit(instantiate(config.model), ckpt_path=config.get("ckpt_path"))


if __name__ == "__main__":
    main()
