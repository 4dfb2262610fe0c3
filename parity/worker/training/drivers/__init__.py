"""A driver for each way of running Paddle."""

from __future__ import annotations

from parity.errors import Unsupported
from parity.worker import device
from parity.worker.training.code import load
from parity.worker.training.drivers.base import Driver
from parity.worker.training.job import Job

# (the backend's driver, mode) -> module and class; imported on use, since some patch Paddle
DRIVERS = {
    ("paddle", "eager"): ("eager", "Eager"),
    ("paddle", "to_static"): ("to_static", "ToStatic"),
    ("paddle", "static"): ("static.driver", "Static"),
    ("ipu", "to_static"): ("ipu_dynamic", "IpuDynamic"),
    ("ipu", "static"): ("ipu_static", "IpuStatic"),
}


def build(job: Job) -> Driver:
    key = (device.current().driver, job.mode)
    if key not in DRIVERS:
        raise Unsupported(f"this backend cannot train in {job.mode} mode")
    module, name = (
        ("data_parallel", "DataParallel") if "rank" in job.options else job.options.get("driver", DRIVERS[key])
    )
    return load({"module": f"{__name__}.{module}", "name": name})(job)
