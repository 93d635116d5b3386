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
int prepare_arrays(void);
int add_example_functions(PyObject *module);
int add_frame_functions(PyObject *module);
int add_json_lines(PyObject *module);
int add_order_functions(PyObject *module);
int add_row_functions(PyObject *module);
int add_seed_functions(PyObject *module);
int add_view_functions(PyObject *module);

/* The item types that a dataset can store. */
typedef enum { BOOL, UINT8, INT8, UINT16, INT16, UINT32, INT32, INT64, FLOAT32, FLOAT64 } ItemType;

/* An open view of a contiguous, aligned numpy array. A zeroed one is closed, and may be closed again. */
typedef struct {
    Py_buffer buffer;
    ItemType type;
    Py_ssize_t length;       /* The size of the first axis. */
    Py_ssize_t entry_items;  /* The items in one entry along that axis, which is 1 unless the entries are vectors. */
} Array;

/* These return false with an exception set if the object is not such an array. The caller must close it either way. */
bool open_array(PyObject *object, Array *array);
bool open_output(PyObject *object, Array *array);
bool open_counts(PyObject *object, Array *array); /* It must be a flat array of int64. */
void close_array(Array *array);

/* These make an uninitialised numpy array of int64, and open it for writing. They return NULL if that fails. */
PyObject *new_int64_array(Py_ssize_t length, Array *array);
PyObject *new_int64_table(Py_ssize_t rows, Py_ssize_t columns, Array *array);

#endif
