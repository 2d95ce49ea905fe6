"""Keeps the libraries under test on this machine. Import it before any of them."""

import importlib.util
import os
import sys

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    # With torch_xla installed, every Trainer would ask a cloud's metadata host for TPUs.
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v4-8",
    PJRT_DEVICE="CPU",
    DS_ACCELERATOR="cpu",
)

if importlib.util.find_spec("torch_xla"):
    import lightning.fabric.accelerators
    import lightning.pytorch.accelerators

    for package in (lightning.fabric, lightning.pytorch):
        package.accelerators.XLAAccelerator.auto_device_count = staticmethod(lambda: 0)
