"""Builds the kernel. It is optional: without a C compiler the install succeeds, and shardio uses the reference."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "shardio.kernels._compiled",
    sources=sorted(glob("shardio/kernels/*.c")),
    depends=glob("shardio/kernels/*.h"),
    extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-Wall", "-Wextra"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # A free-threaded Python has no stable ABI.
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
