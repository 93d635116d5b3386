/* Checked access to numpy arrays. It goes through the buffer protocol, so the build needs no numpy headers. */

#include "kernel.h"

static PyObject *numpy_empty;
static PyObject *int64_dtype;

int prepare_arrays(void)
{
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (numpy == NULL) {
        return -1;
    }
    numpy_empty = PyObject_GetAttrString(numpy, "empty");
    int64_dtype = numpy_empty == NULL ? NULL : PyObject_CallMethod(numpy, "dtype", "s", "int64");
    Py_DECREF(numpy);
    return int64_dtype == NULL ? -1 : 0;
}

/* Find the item type from a format of the struct module. Only the machine's own byte order is known. */
static bool find_item_type(const Py_buffer *buffer, ItemType *type)
{
    static const struct {
        char code;
        Py_ssize_t size;
        ItemType type;
    } known[] = {
        {'l', 8, INT64},  {'q', 8, INT64}, {'B', 1, UINT8}, {'H', 2, UINT16},  {'I', 4, UINT32},  {'b', 1, INT8},
        {'h', 2, INT16},  {'i', 4, INT32}, {'?', 1, BOOL},  {'f', 4, FLOAT32}, {'d', 8, FLOAT64},
    };
    const char *format = buffer->format == NULL ? "B" : buffer->format;
    if (format[0] == '@' || format[0] == '=' || format[0] == (PY_LITTLE_ENDIAN ? '<' : '>')) {
        format++;
    }
    for (size_t i = 0; i < sizeof known / sizeof known[0]; i++) {
        if (format[0] == known[i].code && format[1] == '\0' && buffer->itemsize == known[i].size) {
            *type = known[i].type;
            return true;
        }
    }
    return false;
}

static bool open_with_flags(PyObject *object, Array *array, int flags)
{
    Py_buffer *buffer = &array->buffer;
    if (PyObject_GetBuffer(object, buffer, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        return false;
    }
    if (buffer->ndim < 1 || !find_item_type(buffer, &array->type)) {
        PyErr_SetString(PyExc_TypeError, "the kernel takes only arrays of the types that a dataset stores");
        return false;
    }
    if (buffer->len > 0 && (uintptr_t)buffer->buf % (size_t)buffer->itemsize != 0) {
        PyErr_SetString(PyExc_ValueError, "the kernel takes only aligned arrays");
        return false;
    }
    array->length = buffer->shape[0];
    array->entry_items = 1;
    for (int axis = 1; axis < buffer->ndim; axis++) {
        array->entry_items *= buffer->shape[axis];
    }
    return true;
}

bool open_array(PyObject *object, Array *array)
{
    return open_with_flags(object, array, 0);
}

bool open_output(PyObject *object, Array *array)
{
    return open_with_flags(object, array, PyBUF_WRITABLE);
}

bool open_counts(PyObject *object, Array *array)
{
    if (!open_array(object, array)) {
        return false;
    }
    if (array->type != INT64 || array->buffer.ndim != 1) {
        PyErr_SetString(PyExc_TypeError, "starts, lengths and widths must be flat arrays of int64");
        return false;
    }
    return true;
}

void close_array(Array *array)
{
    PyBuffer_Release(&array->buffer);
}

/* Make and open an array of this shape. The shape's reference is taken over, and may be NULL after an error. */
static PyObject *new_array(PyObject *shape, Array *array)
{
    PyObject *object = shape == NULL ? NULL : PyObject_CallFunctionObjArgs(numpy_empty, shape, int64_dtype, NULL);
    Py_XDECREF(shape);
    if (object != NULL && !open_output(object, array)) {
        Py_CLEAR(object);
    }
    return object;
}

PyObject *new_int64_array(Py_ssize_t length, Array *array)
{
    return new_array(PyLong_FromSsize_t(length), array);
}

PyObject *new_int64_table(Py_ssize_t rows, Py_ssize_t columns, Array *array)
{
    return new_array(Py_BuildValue("nn", rows, columns), array);
}
