"""Builds the kernel. It is optional: without a C compiler the install succeeds, and shardio uses the reference."""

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

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
