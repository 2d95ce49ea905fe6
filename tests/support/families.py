"""The Trainer's arguments for each family of strategies, adapted so that it runs without a GPU."""

from contextlib import contextmanager
from functools import partial

from support import offline  # noqa: F401

# isort: split
import torch
from lightning.pytorch import strategies

ON_TWO = {"accelerator": "cpu", "devices": 2}


class FsdpOnTheCpu(strategies.FSDPStrategy):
    """Lightning asks for a GPU only of the exact type."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def fsdp(**arguments):
    from torch.distributed import fsdp

    @contextmanager
    def without_offloading(module, world_size, rank0_only=True):
        configs = fsdp.FullStateDictConfig(False, False), fsdp.FullOptimStateDictConfig(False, False)
        with fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, *configs):
            yield

    import lightning.fabric.strategies.fsdp
    import lightning.pytorch.strategies.fsdp

    for module in (lightning.fabric.strategies.fsdp, lightning.pytorch.strategies.fsdp):
        module._get_full_state_dict_context = without_offloading
    return ON_TWO | {"strategy": FsdpOnTheCpu(**arguments)}


class DeepSpeedOnTheCpu(strategies.DeepSpeedStrategy):
    setup_environment = strategies.DDPStrategy.setup_environment

    def __init__(self, stage, **arguments):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        small = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
        super().__init__(stage=stage, process_group_backend="gloo", overlap_comm=False, **small, **arguments)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        trained = [each for each in model.parameters() if each.requires_grad]
        parts = {"model": model, "model_parameters": trained, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        return deepspeed.initialize(config=self.config, dist_init_required=False, **parts)[:2]


def deepspeed(stage, **arguments):
    return ON_TWO | {"strategy": DeepSpeedOnTheCpu(stage, **arguments)}


def xla():
    from lightning.pytorch.accelerators import XLAAccelerator

    class OneDevice(XLAAccelerator):
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        parse_devices = staticmethod(lambda devices: 1)
        get_parallel_devices = staticmethod(lambda devices: [torch.device("xla", 0)])

    strategy = strategies.SingleDeviceXLAStrategy(torch.device("xla", 0), accelerator=OneDevice())
    return {"strategy": strategy, "accelerator": "auto", "devices": 1}


FAMILIES = {
    "one_process": lambda: {"accelerator": "cpu", "devices": 1},
    "ddp": lambda: ON_TWO | {"strategy": "ddp"},
    "two_nodes": lambda: {"accelerator": "cpu", "devices": 1, "num_nodes": 2, "strategy": "ddp"},
    "fsdp2": lambda: ON_TWO | {"strategy": strategies.ModelParallelStrategy(2, 1)},
    "fsdp": fsdp,
    **{f"deepspeed_{stage}": partial(deepspeed, stage) for stage in range(4)},
    "xla": xla,
}
