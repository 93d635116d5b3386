/* Cuts an array into views that torch can take over. reference.py says what the function does.
 *
 * A view is a capsule in the DLPack standard, which torch turns into a tensor in less time than a numpy view.
 */

#include "kernel.h"

#include <stdatomic.h>
#include <stdlib.h>

#define CAPSULE_NAME "dltensor" /* Whoever takes a view over renames its capsule, and must then call its deleter. */
enum { DLPACK_CPU = 1 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BOOL = 6 };

static const uint8_t type_codes[] = {
    [BOOL] = DLPACK_BOOL,
    [UINT8] = DLPACK_UINT, [UINT16] = DLPACK_UINT, [UINT32] = DLPACK_UINT,
    [INT8] = DLPACK_INT, [INT16] = DLPACK_INT, [INT32] = DLPACK_INT, [INT64] = DLPACK_INT,
    [FLOAT32] = DLPACK_FLOAT, [FLOAT64] = DLPACK_FLOAT,
};

typedef struct SharedArray SharedArray;

/* This has the layout of DLManagedTensor in the standard's dlpack.h, which fixes the order of the fields. */
typedef struct View {
    void *data;
    int32_t device_type, device_id;
    int32_t axes;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides; /* NULL means contiguous. */
    uint64_t byte_offset;
    SharedArray *owner;
    void (*deleter)(struct View *);
} View;

/* One allocation holds an open array, its views, and after those their shapes. It lasts while any of them is in use. */
struct SharedArray {
    Array array;
    atomic_size_t users;
    View views[];
};

/* A tensor may be freed in any thread, with or without the GIL, and even after Python has shut down. */
static void release(SharedArray *shared)
{
    if (atomic_fetch_sub(&shared->users, 1) > 1) {
        return;
    }
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        close_array(&shared->array);
        PyGILState_Release(state);
    }
    free(shared);
}

static void delete_view(View *view)
{
    release(view->owner);
}

static void delete_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, CAPSULE_NAME)) {
        delete_view(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
    }
}

/* Describe the views. Return false unless their shapes take exactly the items of the array. */
static bool describe_views(SharedArray *shared, const Array *shapes)
{
    const Py_buffer *buffer = &shared->array.buffer;
    const int64_t item_count = buffer->len / buffer->itemsize;
    int64_t *shape = (int64_t *)(shared->views + shapes->length);
    memcpy(shape, shapes->buffer.buf, (size_t)shapes->buffer.len);

    int64_t used = 0;
    for (Py_ssize_t number = 0; number < shapes->length; number++, shape += shapes->entry_items) {
        int64_t items = 1;
        for (Py_ssize_t axis = 0; axis < shapes->entry_items; axis++) {
            if (shape[axis] < 0 || __builtin_mul_overflow(items, shape[axis], &items)) {
                return false;
            }
        }
        if (items > item_count - used) {
            return false;
        }
        shared->views[number] = (View){
            .data = (char *)buffer->buf + used * buffer->itemsize,
            .device_type = DLPACK_CPU,
            .axes = (int32_t)shapes->entry_items,
            .type_code = type_codes[shared->array.type],
            .type_bits = (uint8_t)(8 * buffer->itemsize),
            .type_lanes = 1,
            .shape = shape,
            .owner = shared,
            .deleter = delete_view,
        };
        used += items;
    }
    return used == item_count;
}

static PyObject *list_capsules(SharedArray *shared, const Array *shapes)
{
    if (!describe_views(shared, shapes)) {
        return PyErr_Format(PyExc_ValueError, "the shapes do not take exactly the items of the array");
    }
    PyObject *list = PyList_New(shapes->length);
    for (Py_ssize_t number = 0; list != NULL && number < shapes->length; number++) {
        PyObject *capsule = PyCapsule_New(&shared->views[number], CAPSULE_NAME, delete_capsule);
        if (capsule == NULL) {
            Py_CLEAR(list);
        } else {
            shared->users++;
            PyList_SetItem(list, number, capsule);
        }
    }
    return list;
}

static PyObject *cut_array(PyObject *array_object, const Array *shapes)
{
    if (shapes->type != INT64 || shapes->buffer.ndim != 2 || shapes->entry_items < 1
        || shapes->entry_items > PyBUF_MAX_NDIM) {
        return PyErr_Format(PyExc_TypeError, "the shapes must be a table of int64, with a column for each axis");
    }
    const size_t bytes = sizeof(SharedArray) + (size_t)shapes->length * sizeof(View) + (size_t)shapes->buffer.len;
    SharedArray *shared = malloc(bytes);
    if (shared == NULL) {
        return PyErr_NoMemory();
    }
    shared->array = (Array){0};
    atomic_init(&shared->users, 1); /* This function is the first user. */
    PyObject *capsules = open_output(array_object, &shared->array) ? list_capsules(shared, shapes) : NULL;
    release(shared);
    return capsules;
}

static PyObject *cut_into_views(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *array_object, *shapes_object, *capsules = NULL;
    Array shapes = {0};
    if (PyArg_UnpackTuple(args, "cut_into_views", 2, 2, &array_object, &shapes_object)
        && open_array(shapes_object, &shapes)) {
        capsules = cut_array(array_object, &shapes);
    }
    close_array(&shapes);
    return capsules;
}

int add_view_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"cut_into_views", cut_into_views, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
