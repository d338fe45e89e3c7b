"""The devices that a test can be run on."""

import pytest

# "cuda-fa2" is the GPU with its Hopper paths off, as on an RTX 3090.
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cuda-fa2", marks=pytest.mark.gpu)]
