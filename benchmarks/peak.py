"""One large matrix product in each precision. The fastest engine gives the machine's peak."""

import numpy as np

from benchmarks.catalogue import Catalogue, Program, normal

WORKLOADS = Catalogue()
SIDE = 2048
FLOPS = 2 * SIDE**3


def _product(dtype):
    return Program(lambda a, b: a @ b, (normal(SIDE, SIDE, dtype=dtype), normal(SIDE, SIDE, dtype=dtype)))


@WORKLOADS.add()
def peak_float32():
    return _product(np.float32)


@WORKLOADS.add(tolerance=1e-10)
def peak_float64():
    return _product(np.float64)
