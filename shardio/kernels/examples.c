/* Turns columns into examples, and examples back into columns. reference.py says what each function does.
 *
 * All of this touches Python objects, so it holds the GIL.
 */

#include "kernel.h"

/* Ids below this limit share one int object each, which is made when it is first needed. That covers the vocabularies
 * of most tokenizers, and takes at most 10 MB.
 */
#define SHARED_INTS (1 << 18)
static PyObject *shared_ints[SHARED_INTS];

/* An example's origin is a tuple that begins with this many ints. */
#define ORIGIN_NUMBERS 3
static PyObject *origin_name;

static inline PyObject *int_object(int64_t value)
{
    if (value < 0 || value >= SHARED_INTS) {
        return PyLong_FromLongLong(value);
    }
    if (shared_ints[value] == NULL) {
        shared_ints[value] = PyLong_FromLongLong(value);
    }
    Py_XINCREF(shared_ints[value]);
    return shared_ints[value];
}

static inline PyObject *item_object(const void *items, ItemType type, int64_t index)
{
    switch (type) {
    case BOOL:
        return PyBool_FromLong(((const uint8_t *)items)[index]);
    case UINT8:
        return int_object(((const uint8_t *)items)[index]);
    case INT8:
        return int_object(((const int8_t *)items)[index]);
    case UINT16:
        return int_object(((const uint16_t *)items)[index]);
    case INT16:
        return int_object(((const int16_t *)items)[index]);
    case UINT32:
        return int_object(((const uint32_t *)items)[index]);
    case INT32:
        return int_object(((const int32_t *)items)[index]);
    case INT64:
        return int_object(((const int64_t *)items)[index]);
    case FLOAT32:
        return PyFloat_FromDouble(((const float *)items)[index]);
    default:
        return PyFloat_FromDouble(((const double *)items)[index]);
    }
}

static PyObject *make_list(const Array *values, int64_t start, int64_t length)
{
    if (length < 0 || length > values->length - start) {
        PyErr_SetString(PyExc_ValueError, "the rows are not within the values");
        return NULL;
    }
    const void *items = values->buffer.buf;
    const ItemType type = values->type;
    PyObject *list = PyList_New(length);
    for (int64_t i = 0; list != NULL && i < length; i++) {
        PyObject *item = item_object(items, type, start + i);
        if (item == NULL || PyList_SetItem(list, i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *make_lists(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *values_object, *lengths_object, *lists = NULL;
    Array values = {0}, lengths = {0};
    if (PyArg_UnpackTuple(args, "make_lists", 2, 2, &values_object, &lengths_object)
        && open_array(values_object, &values) && open_counts(lengths_object, &lengths)) {
        lists = values.buffer.ndim == 1 ? PyList_New(lengths.length)
                                        : PyErr_Format(PyExc_TypeError, "the values must be a flat array");
    }
    int64_t start = 0;
    for (Py_ssize_t row = 0; lists != NULL && row < lengths.length; row++) {
        const int64_t length = ((const int64_t *)lengths.buffer.buf)[row];
        PyObject *list = make_list(&values, start, length);
        if (list == NULL || PyList_SetItem(lists, row, list) < 0) {
            Py_CLEAR(lists);
        } else {
            start += length;
        }
    }
    close_array(&values);
    close_array(&lengths);
    return lists;
}

/* Set one field of each example, given a (name, list of values) pair. */
static bool set_field(PyObject *examples, PyObject *column, PyObject *absent)
{
    PyObject *name, *values;
    if (!PyArg_Parse(column, "(UO!)", &name, &PyList_Type, &values)) {
        return false;
    }
    const Py_ssize_t count = PyList_Size(examples);
    if (PyList_Size(values) != count) {
        PyErr_SetString(PyExc_ValueError, "a column does not have one value for each example");
        return false;
    }
    for (Py_ssize_t row = 0; row < count; row++) {
        PyObject *example = PyList_GetItem(examples, row), *value = PyList_GetItem(values, row);
        if (example == NULL || value == NULL || (value != absent && PyDict_SetItem(example, name, value) < 0)) {
            return false;
        }
    }
    return true;
}

static PyObject *make_examples(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *type, *origins, *columns, *absent;
    if (!PyArg_ParseTuple(args, "O!OO!O", &PyType_Type, &type, &origins, &PyDict_Type, &columns, &absent)) {
        return NULL;
    }
    if (!PyType_IsSubtype((PyTypeObject *)type, &PyDict_Type)) {
        return PyErr_Format(PyExc_TypeError, "examples must be dicts");
    }
    PyObject *examples = PySequence_List(origins); /* Each origin is replaced by its example. */
    for (Py_ssize_t row = 0; examples != NULL && row < PyList_Size(examples); row++) {
        PyObject *example = PyObject_CallNoArgs(type);
        if (example == NULL || PyObject_SetAttr(example, origin_name, PyList_GetItem(examples, row)) < 0) {
            Py_XDECREF(example);
            Py_CLEAR(examples);
        } else {
            PyList_SetItem(examples, row, example);
        }
    }
    PyObject *pairs = examples == NULL ? NULL : PyDict_Items(columns);
    bool is_done = pairs != NULL;
    for (Py_ssize_t i = 0; is_done && i < PyList_Size(pairs); i++) {
        is_done = set_field(examples, PyList_GetItem(pairs, i), absent);
    }
    Py_XDECREF(pairs);
    if (!is_done) {
        Py_CLEAR(examples);
    }
    return examples;
}

/* Return the greatest length among the rows, and their sum in `total`. Return -1 if some row is not a plain list. */
static Py_ssize_t measure_rows(PyObject *rows, Py_ssize_t *total)
{
    const Py_ssize_t count = PyTuple_Size(rows);
    Py_ssize_t longest = 0;
    *total = 0;
    for (Py_ssize_t row = 0; row < count; row++) {
        PyObject *list = PyTuple_GetItem(rows, row);
        const Py_ssize_t length = PyList_CheckExact(list) ? PyList_Size(list) : -1;
        if (length < 0 || length > PY_SSIZE_T_MAX / count) {
            return -1;
        }
        *total += length;
        longest = length > longest ? length : longest;
    }
    return longest;
}

/* Copy the items of a list. Return false unless all are plain ints within int64. */
static bool copy_ints(PyObject *list, Py_ssize_t length, int64_t *out)
{
    for (Py_ssize_t i = 0; i < length; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!PyLong_CheckExact(item)) {
            return false;
        }
        int has_overflowed;
        out[i] = PyLong_AsLongLongAndOverflow(item, &has_overflowed);
        if (has_overflowed) {
            return false;
        }
    }
    return true;
}

/* Copy rows into `values`, end to end if that is flat, and otherwise each padded into a row of its own.
 *
 * The lists may have changed since they were measured, because allocating an array can run the garbage collector.
 */
static bool copy_rows(PyObject *rows, int64_t pad, const Array *values, const Array *lengths)
{
    int64_t *out = values->buffer.buf;
    Py_ssize_t room = values->length * values->entry_items;
    for (Py_ssize_t row = 0; row < lengths->length; row++) {
        PyObject *list = PyTuple_GetItem(rows, row);
        const Py_ssize_t length = PyList_Size(list);
        const Py_ssize_t width = values->buffer.ndim == 1 ? length : values->entry_items;
        if (length > width || width > room || !copy_ints(list, length, out)) {
            return false;
        }
        for (Py_ssize_t i = length; i < width; i++) {
            out[i] = pad;
        }
        ((int64_t *)lengths->buffer.buf)[row] = length;
        out += width;
        room -= width;
    }
    return room == 0;
}

/* Return (values, lengths) for some lists of ints, or None for anything else. Without `pad`, the values are flat. */
static PyObject *read_int_lists(PyObject *given, const int64_t *pad)
{
    PyObject *rows = PySequence_Tuple(given);
    if (rows == NULL) {
        return NULL;
    }
    Py_ssize_t total;
    const Py_ssize_t count = PyTuple_Size(rows), longest = measure_rows(rows, &total);
    if (longest < 0) {
        Py_DECREF(rows);
        return Py_NewRef(Py_None); /* In newer headers, Py_RETURN_NONE takes no reference, which 3.11 needs. */
    }
    Array values = {0}, lengths = {0};
    PyObject *values_object = pad == NULL ? new_int64_array(total, &values) : new_int64_table(count, longest, &values);
    PyObject *lengths_object = values_object == NULL ? NULL : new_int64_array(count, &lengths);
    PyObject *result = NULL;
    if (lengths_object != NULL) {
        bool are_ints = copy_rows(rows, pad == NULL ? 0 : *pad, &values, &lengths);
        result = are_ints ? PyTuple_Pack(2, values_object, lengths_object) : Py_NewRef(Py_None);
    }
    close_array(&values);
    close_array(&lengths);
    Py_XDECREF(values_object);
    Py_XDECREF(lengths_object);
    Py_DECREF(rows);
    return result;
}

static PyObject *flatten_ints(PyObject *Py_UNUSED(module), PyObject *rows)
{
    return read_int_lists(rows, NULL);
}

static PyObject *pad_ints(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *rows;
    long long given_pad;
    if (!PyArg_ParseTuple(args, "OL:pad_ints", &rows, &given_pad)) {
        return NULL;
    }
    const int64_t pad = given_pad;
    return read_int_lists(rows, &pad);
}

/* Copy the first items of a tuple, which must be ints, into one column of a table. */
static bool copy_origin(PyObject *origin, const Array *table, Py_ssize_t column)
{
    if (!PyTuple_CheckExact(origin)) {
        PyErr_SetString(PyExc_TypeError, "an origin must be a tuple");
        return false;
    }
    for (Py_ssize_t row = 0; row < table->length; row++) {
        PyObject *item = PyTuple_GetItem(origin, row);
        const int64_t value = item == NULL ? -1 : PyLong_AsLongLong(item);
        if (value == -1 && PyErr_Occurred()) {
            return false;
        }
        ((int64_t *)table->buffer.buf)[row * table->entry_items + column] = value;
    }
    return true;
}

static PyObject *read_origins(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *examples = PySequence_Tuple(given);
    if (examples == NULL) {
        return NULL;
    }
    Array table = {0};
    PyObject *result = new_int64_table(ORIGIN_NUMBERS, PyTuple_Size(examples), &table);
    for (Py_ssize_t i = 0; result != NULL && i < table.entry_items; i++) {
        PyObject *origin = PyObject_GetAttr(PyTuple_GetItem(examples, i), origin_name);
        if (origin == NULL || !copy_origin(origin, &table, i)) {
            Py_CLEAR(result);
        }
        Py_XDECREF(origin);
    }
    close_array(&table);
    Py_DECREF(examples);
    return result;
}

int add_example_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"flatten_ints", flatten_ints, METH_O, NULL},
        {"make_examples", make_examples, METH_VARARGS, NULL},
        {"make_lists", make_lists, METH_VARARGS, NULL},
        {"pad_ints", pad_ints, METH_VARARGS, NULL},
        {"read_origins", read_origins, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    origin_name = PyUnicode_InternFromString("origin");
    return origin_name == NULL ? -1 : PyModule_AddFunctions(module, functions);
}
