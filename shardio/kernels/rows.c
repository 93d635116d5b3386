/* Gathers the rows of a list column, and pads and widens them. reference.py says what each function does. */

#include "kernel.h"

/* The rows are scattered over a window that is larger than the cache, so each is requested this many rows early. */
#define PREFETCH_ROWS 24

typedef union {
    int64_t as_int64;
    float as_float32;
    uint8_t as_bool;
} PadValue;

/* Copies `count` items to `out`, converts them to its type, and then pads up to `width` items. */
typedef void RowWriter(const void *items, size_t count, void *out, size_t width, PadValue pad);

#define DEFINE_ROW_WRITER(name, Source, Target, pad_value)                                                      \
    static void name(const void *restrict items, size_t count, void *restrict out, size_t width, PadValue pad) \
    {                                                                                                           \
        const Source *source = items;                                                                           \
        Target *target = out;                                                                                   \
        (void)pad;                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                                    \
            target[i] = (Target)source[i];                                                                      \
        }                                                                                                       \
        for (size_t i = count; i < width; i++) {                                                                \
            target[i] = (pad_value);                                                                            \
        }                                                                                                       \
    }

DEFINE_ROW_WRITER(pad_bool, uint8_t, uint8_t, pad.as_bool)
DEFINE_ROW_WRITER(pad_uint8, uint8_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_int8, int8_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_uint16, uint16_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_int16, int16_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_uint32, uint32_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_int32, int32_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_int64, int64_t, int64_t, pad.as_int64)
DEFINE_ROW_WRITER(pad_float32, float, float, pad.as_float32)
DEFINE_ROW_WRITER(pad_float64, double, float, pad.as_float32)

/* For each stored type, this has the type that it is delivered in, and the function that writes a row of it. */
static const struct {
    ItemType delivered;
    RowWriter *write;
} conversions[] = {
    [BOOL] = {BOOL, pad_bool},          [UINT8] = {INT64, pad_uint8},       [INT8] = {INT64, pad_int8},
    [UINT16] = {INT64, pad_uint16},     [INT16] = {INT64, pad_int16},       [UINT32] = {INT64, pad_uint32},
    [INT32] = {INT64, pad_int32},       [INT64] = {INT64, pad_int64},       [FLOAT32] = {FLOAT32, pad_float32},
    [FLOAT64] = {FLOAT32, pad_float64},
};

typedef struct {
    Array values, starts, lengths, widths, out;
    bool has_starts; /* Without starts, the rows lie end to end in the values. */
} RowCopy;

/* Write every row with `write`, or copy its bytes if that is NULL. Return false at a row that is out of bounds.
 *
 * This runs without the GIL. Another thread could change the arrays, so each number is checked where it is used.
 */
static bool write_rows(const RowCopy *copy, RowWriter *write, PadValue pad)
{
    const int64_t *starts = copy->starts.buffer.buf;
    const int64_t *lengths = copy->lengths.buffer.buf;
    const int64_t *widths = copy->widths.buffer.buf;
    const char *values = copy->values.buffer.buf;
    char *out = copy->out.buffer.buf;
    const size_t entry_items = (size_t)copy->values.entry_items;
    const size_t value_bytes = entry_items * (size_t)copy->values.buffer.itemsize;
    const size_t out_bytes = entry_items * (size_t)copy->out.buffer.itemsize;
    const int64_t rows = copy->lengths.length, value_count = copy->values.length, out_count = copy->out.length;

    int64_t next_start = 0, written = 0;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t start = copy->has_starts ? starts[row] : next_start;
        const int64_t length = lengths[row], width = widths[row];
        if (start < 0 || length < 0 || length > value_count - start || width < length || width > out_count - written) {
            return false;
        }
        if (copy->has_starts && row + PREFETCH_ROWS < rows) {
            const uint64_t later_start = (uint64_t)starts[row + PREFETCH_ROWS];
            const uint64_t later_last = later_start + (uint64_t)lengths[row + PREFETCH_ROWS] - 1;
            if (later_start < (uint64_t)value_count && later_last < (uint64_t)value_count) {
                __builtin_prefetch(values + later_start * value_bytes);
                __builtin_prefetch(values + later_last * value_bytes);
            }
        }
        const char *source = values + (size_t)start * value_bytes;
        char *target = out + (size_t)written * out_bytes;
        if (write != NULL) {
            write(source, (size_t)length * entry_items, target, (size_t)width * entry_items, pad);
        } else {
            memmove(target, source, (size_t)length * value_bytes);
        }
        next_start = start + length;
        written += width;
    }
    return written == out_count;
}

static bool open_row_copy(
    RowCopy *copy, PyObject *values, PyObject *starts, PyObject *lengths, PyObject *widths, PyObject *out)
{
    copy->has_starts = starts != Py_None;
    if (!open_array(values, &copy->values) || (copy->has_starts && !open_counts(starts, &copy->starts))
        || !open_counts(lengths, &copy->lengths) || !open_counts(widths, &copy->widths)
        || !open_output(out, &copy->out)) {
        return false;
    }
    const Py_ssize_t rows = copy->lengths.length;
    if ((copy->has_starts && copy->starts.length != rows) || copy->widths.length != rows
        || copy->values.entry_items != copy->out.entry_items) {
        PyErr_SetString(PyExc_ValueError, "the shapes of the arrays do not match");
        return false;
    }
    return true;
}

static void close_row_copy(RowCopy *copy)
{
    close_array(&copy->values);
    close_array(&copy->starts);
    close_array(&copy->lengths);
    close_array(&copy->widths);
    close_array(&copy->out);
}

static bool run_row_copy(const RowCopy *copy, ItemType out_type, RowWriter *write, PadValue pad)
{
    if (copy->out.type != out_type) {
        PyErr_SetString(PyExc_TypeError, "the output does not have the type that the values need");
        return false;
    }
    bool fits;
    Py_BEGIN_ALLOW_THREADS
    fits = write_rows(copy, write, pad);
    Py_END_ALLOW_THREADS
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "the rows are not within the values, or do not fill the output");
    }
    return fits;
}

static bool read_pad_value(PyObject *number, ItemType type, PadValue *pad)
{
    if (type == BOOL) {
        pad->as_bool = PyObject_IsTrue(number) == 1;
    } else if (type == FLOAT32) {
        pad->as_float32 = (float)PyFloat_AsDouble(number);
    } else {
        PyObject *whole = PyNumber_Long(number);
        pad->as_int64 = whole == NULL ? 0 : PyLong_AsLongLong(whole);
        Py_XDECREF(whole);
    }
    return !PyErr_Occurred();
}

static PyObject *pad_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *values, *starts, *lengths, *widths, *pad_number, *out;
    if (!PyArg_UnpackTuple(args, "pad_rows", 6, 6, &values, &starts, &lengths, &widths, &pad_number, &out)) {
        return NULL;
    }
    RowCopy copy = {0};
    PadValue pad = {0};
    bool is_done = open_row_copy(&copy, values, starts, lengths, widths, out)
                   && read_pad_value(pad_number, copy.out.type, &pad)
                   && run_row_copy(
                       &copy, conversions[copy.values.type].delivered, conversions[copy.values.type].write, pad);
    close_row_copy(&copy);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *gather_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *values, *starts, *lengths, *out;
    if (!PyArg_UnpackTuple(args, "gather_rows", 4, 4, &values, &starts, &lengths, &out)) {
        return NULL;
    }
    RowCopy copy = {0};
    bool is_done = open_row_copy(&copy, values, starts, lengths, lengths, out)
                   && run_row_copy(&copy, copy.values.type, NULL, (PadValue){0});
    close_row_copy(&copy);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

int add_row_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"gather_rows", gather_rows, METH_VARARGS, NULL},
        {"pad_rows", pad_rows, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
