"""With this folder on PYTHONPATH, the CUDA driver refuses to pin read-only memory, as it does on some systems."""

from cuda.bindings import driver

_register = driver.cuMemHostRegister


def _register_if_writable(address, size, flags):
    if flags & driver.CU_MEMHOSTREGISTER_READ_ONLY:
        return (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
    return _register(address, size, flags)


driver.cuMemHostRegister = _register_if_writable
