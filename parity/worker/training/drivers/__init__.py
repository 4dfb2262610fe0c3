"""A driver for each way of running Paddle."""

from __future__ import annotations

from parity.errors import Unsupported
from parity.worker import device
from parity.worker.code import load
from parity.worker.training.drivers.base import Driver
from parity.worker.training.job import Job

# The module and class for each mode. They are imported on use, since some patch Paddle.
DRIVERS = {
    "eager": ("eager", "Eager"),
    "to_static": ("to_static", "ToStatic"),
    "sot": ("sot", "Sot"),
    "static": ("static.driver", "Static"),
}
IPU_DRIVERS = {"to_static": ("ipu_dynamic", "IpuDynamic"), "static": ("ipu_static", "IpuStatic")}


def build(job: Job) -> Driver:
    drivers = IPU_DRIVERS if device.current().is_ipu else DRIVERS
    if job.mode not in drivers:
        raise Unsupported(f"this backend cannot train in {job.mode} mode")
    if "parallel" in job.options:
        module, name = "model_parallel", "ModelParallel"
    elif job.options.get("ranks", 1) > 1:
        module, name = "data_parallel", "DataParallel"
    else:
        module, name = job.options.get("driver", drivers[job.mode])
    return load({"module": f"{__name__}.{module}", "name": name})(job)
