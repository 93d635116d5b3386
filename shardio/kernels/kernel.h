/* What the C files of the kernel share. They use only Python's stable ABI, so one build serves every later Python. */

#ifndef SHARDIO_KERNEL_H
#define SHARDIO_KERNEL_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Each file adds its own functions and types to the module. These return -1 with an exception set if they fail. */

#endif
