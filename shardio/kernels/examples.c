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
    if (!PyArg_ParseTuple(args, "O!OO!O:make_examples", &PyType_Type, &type, &origins, &PyDict_Type, &columns, &absent)) {
        return NULL;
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

/* Return the number of items in all rows, or -1 if some row is not a plain list. */
static Py_ssize_t count_items(PyObject *rows)
{
    Py_ssize_t total = 0;
    for (Py_ssize_t row = 0; row < PyTuple_Size(rows); row++) {
        PyObject *list = PyTuple_GetItem(rows, row);
        if (!PyList_CheckExact(list) || PyList_Size(list) > PY_SSIZE_T_MAX - total) {
            return -1;
        }
        total += PyList_Size(list);
    }
    return total;
}

/* Copy the items of plain lists into `values`. Return false unless they are plain ints within int64, and fill it.
 *
 * The lists may have changed since they were counted, because allocating an array can run the garbage collector.
 */
static bool copy_ints(PyObject *rows, const Array *values, const Array *lengths)
{
    int64_t *out = values->buffer.buf;
    Py_ssize_t copied = 0;
    for (Py_ssize_t row = 0; row < lengths->length; row++) {
        PyObject *list = PyTuple_GetItem(rows, row);
        const Py_ssize_t length = PyList_Size(list);
        if (length > values->length - copied) {
            return false;
        }
        ((int64_t *)lengths->buffer.buf)[row] = length;
        for (Py_ssize_t i = 0; i < length; i++) {
            PyObject *item = PyList_GetItem(list, i);
            if (!PyLong_CheckExact(item)) {
                return false;
            }
            int has_overflowed;
            out[copied++] = PyLong_AsLongLongAndOverflow(item, &has_overflowed);
            if (has_overflowed) {
                return false;
            }
        }
    }
    return copied == values->length;
}

static PyObject *flatten_ints(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *rows = PySequence_Tuple(given);
    if (rows == NULL) {
        return NULL;
    }
    const Py_ssize_t total = count_items(rows);
    if (total < 0) {
        Py_DECREF(rows);
        Py_RETURN_NONE;
    }
    Array values = {0}, lengths = {0};
    PyObject *values_object = new_int64_array(total, &values);
    PyObject *lengths_object = values_object == NULL ? NULL : new_int64_array(PyTuple_Size(rows), &lengths);
    PyObject *result = NULL;
    if (lengths_object != NULL) {
        result = copy_ints(rows, &values, &lengths) ? PyTuple_Pack(2, values_object, lengths_object)
                                                    : Py_NewRef(Py_None);
    }
    close_array(&values);
    close_array(&lengths);
    Py_XDECREF(values_object);
    Py_XDECREF(lengths_object);
    Py_DECREF(rows);
    return result;
}

int add_example_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"flatten_ints", flatten_ints, METH_O, NULL},
        {"make_examples", make_examples, METH_VARARGS, NULL},
        {"make_lists", make_lists, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    origin_name = PyUnicode_InternFromString("origin");
    return origin_name == NULL ? -1 : PyModule_AddFunctions(module, functions);
}
