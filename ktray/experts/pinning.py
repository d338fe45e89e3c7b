"""Asks the CUDA driver whether it can pin a mapped model file. Imports no torch, so the shards need not wait for that.

The file is mapped read-only, and the driver pins such memory only on some GPUs, systems and file systems.
"""

import mmap

from ktray.weights.weight import Weight


def refuses_read_only(weight: Weight) -> bool:
    """Tries it on the first page of `weight`. A GPU that does not work at all is left for the stage to report."""
    try:
        from cuda.bindings import driver

        driver.cuInit(0)
    except (ImportError, RuntimeError):
        return False
    status, context = driver.cuDevicePrimaryCtxRetain(driver.CUdevice(0))
    if status or not weight.usable_in_place:
        return False
    driver.cuCtxSetCurrent(context)
    page = weight.data.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP | driver.CU_MEMHOSTREGISTER_READ_ONLY
    (refusal,) = driver.cuMemHostRegister(page, mmap.PAGESIZE, flags)
    if not refusal:
        driver.cuMemHostUnregister(page)
    return bool(refusal)
