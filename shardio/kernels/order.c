/* The arithmetic that orders a window's examples. reference.py says what each function does.
 *
 * numpy takes many passes for each of these, and a background thread must win the GIL back after every one.
 */

#include "kernel.h"

#define BUCKET_BITS 11
#define MIDDLE_BUCKET ((1 << (BUCKET_BITS - 1)) - 1) /* The keys of higher buckets are negative. */

static inline uint64_t splitmix(uint64_t position, uint64_t seed)
{
    uint64_t state = position * 0x9E3779B97F4A7C15u + seed;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9u;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBu;
    return state ^ (state >> 31);
}

static void fill_shuffle_keys(const int64_t *buckets, uint64_t count, uint64_t seed, uint64_t *keys)
{
    uint64_t position_bits = 0;
    while (position_bits < count) {
        position_bits = 2 * position_bits + 1;
    }
    for (uint64_t position = 0; position < count; position++) {
        const uint64_t random_bits = (splitmix(position, seed) >> BUCKET_BITS) & ~position_bits;
        const uint64_t bucket_bits = (MIDDLE_BUCKET - (uint64_t)buckets[position]) << (64 - BUCKET_BITS);
        keys[position] = bucket_bits | random_bits | position;
    }
}

static PyObject *shuffle_keys(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *buckets_object, *keys_object = NULL;
    unsigned long long seed;
    Array buckets = {0}, keys = {0};
    if (PyArg_ParseTuple(args, "OK:shuffle_keys", &buckets_object, &seed) && open_counts(buckets_object, &buckets)) {
        keys_object = new_int64_array(buckets.length, &keys);
    }
    if (keys_object != NULL) {
        Py_BEGIN_ALLOW_THREADS
        fill_shuffle_keys(buckets.buffer.buf, (uint64_t)buckets.length, seed, keys.buffer.buf);
        Py_END_ALLOW_THREADS
    }
    close_array(&buckets);
    close_array(&keys);
    return keys_object;
}

/* Return the sum of some lengths, or -1 if one is negative or the sum overflows. */
static int64_t sum_lengths(const Array *lengths)
{
    const int64_t *items = lengths->buffer.buf;
    int64_t total = 0;
    for (Py_ssize_t i = 0; i < lengths->length; i++) {
        if (items[i] < 0 || __builtin_add_overflow(total, items[i], &total)) {
            return -1;
        }
    }
    return total;
}

/* This runs without the GIL. Another thread could change the lengths, so the room that is left is checked too. */
static void fill_ranges(const Array *starts, const Array *lengths, const Array *out)
{
    uint64_t *next = out->buffer.buf;
    uint64_t room = (uint64_t)out->length;
    for (Py_ssize_t row = 0; row < lengths->length; row++) {
        const uint64_t start = ((const uint64_t *)starts->buffer.buf)[row];
        const uint64_t length = ((const uint64_t *)lengths->buffer.buf)[row];
        if (length > room) {
            return;
        }
        for (uint64_t i = 0; i < length; i++) {
            next[i] = start + i;
        }
        next += length;
        room -= length;
    }
}

static PyObject *make_ranges(const Array *starts, const Array *lengths)
{
    const int64_t total = sum_lengths(lengths);
    if (starts->length != lengths->length || total < 0) {
        return PyErr_Format(PyExc_ValueError, "each start needs a length, which may not be negative");
    }
    Array out = {0};
    PyObject *result = new_int64_array(total, &out);
    if (result != NULL) {
        Py_BEGIN_ALLOW_THREADS
        fill_ranges(starts, lengths, &out);
        Py_END_ALLOW_THREADS
    }
    close_array(&out);
    return result;
}

static PyObject *ranges(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *starts_object, *lengths_object, *result = NULL;
    Array starts = {0}, lengths = {0};
    if (PyArg_UnpackTuple(args, "ranges", 2, 2, &starts_object, &lengths_object) && open_counts(starts_object, &starts)
        && open_counts(lengths_object, &lengths)) {
        result = make_ranges(&starts, &lengths);
    }
    close_array(&starts);
    close_array(&lengths);
    return result;
}

int add_order_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"ranges", ranges, METH_VARARGS, NULL},
        {"shuffle_keys", shuffle_keys, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
