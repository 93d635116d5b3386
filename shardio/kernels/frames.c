/* Reads and checks many frames in one call. reference.py says what each function does.
 *
 * os.pread and zlib.crc32 are as fast, but they give up the GIL for each frame. Taking it back from a busy training
 * loop costs more than the frame does.
 */

#include "kernel.h"

#include <errno.h>
#include <unistd.h>

/* The bytes of one frame. The list or tuple that holds its object keeps them alive. */
typedef struct {
    char *data;
    Py_ssize_t size;
    long long offset;
    uint32_t checksum;
} Piece;

/* Fill the pieces from a file, and shorten those that pass its end. Return 0, or the number of the system's error. */
static int read_pieces(int descriptor, Piece *pieces, Py_ssize_t count)
{
    for (Piece *piece = pieces; piece < pieces + count; piece++) {
        Py_ssize_t done = 0;
        while (done < piece->size) {
            ssize_t got = pread(descriptor, piece->data + done, (size_t)(piece->size - done), piece->offset + done);
            if (got > 0) {
                done += got;
            } else if (got == 0) {
                piece->size = done;
            } else if (errno != EINTR) {
                return errno;
            }
        }
    }
    return 0;
}

/* Make an unfilled bytes object in `found` for each (offset, size) of `ranges`, and point a piece at it. */
static bool allocate_pieces(PyObject *ranges, PyObject *found, Piece *pieces)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(ranges); i++) {
        Piece *piece = &pieces[i];
        if (!PyArg_Parse(PyTuple_GetItem(ranges, i), "(Ln)", &piece->offset, &piece->size)) {
            return false;
        }
        if (piece->offset < 0 || piece->size < 0 || piece->size > LLONG_MAX - piece->offset) {
            PyErr_SetString(PyExc_ValueError, "a range is not within any file");
            return false;
        }
        PyObject *bytes = PyBytes_FromStringAndSize(NULL, piece->size);
        if (bytes == NULL) {
            return false;
        }
        piece->data = PyBytes_AsString(bytes);
        PyTuple_SetItem(found, i, bytes);
    }
    return true;
}

/* Return a list of the bytes objects in `found`, each cut to what was read of it. */
static PyObject *list_pieces(PyObject *found, const Piece *pieces)
{
    PyObject *list = PyList_New(PyTuple_Size(found));
    for (Py_ssize_t i = 0; list != NULL && i < PyTuple_Size(found); i++) {
        PyObject *whole = PyTuple_GetItem(found, i);
        bool is_whole = pieces[i].size == PyBytes_Size(whole);
        PyObject *bytes = is_whole ? Py_NewRef(whole) : PyBytes_FromStringAndSize(pieces[i].data, pieces[i].size);
        if (bytes == NULL || PyList_SetItem(list, i, bytes) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *read_ranges(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor, error;
    PyObject *given, *ranges, *result = NULL;
    if (!PyArg_ParseTuple(args, "iO:read_ranges", &descriptor, &given) || (ranges = PySequence_Tuple(given)) == NULL) {
        return NULL;
    }
    const Py_ssize_t count = PyTuple_Size(ranges);
    Piece *pieces = PyMem_Calloc((size_t)count, sizeof(Piece));
    PyObject *found = pieces == NULL ? PyErr_NoMemory() : PyTuple_New(count);
    if (found != NULL && allocate_pieces(ranges, found, pieces)) {
        Py_BEGIN_ALLOW_THREADS
        error = read_pieces(descriptor, pieces, count);
        Py_END_ALLOW_THREADS
        errno = error;
        result = error != 0 ? PyErr_SetFromErrno(PyExc_OSError) : list_pieces(found, pieces);
    }
    PyMem_Free(pieces);
    Py_XDECREF(found);
    Py_DECREF(ranges);
    return result;
}

/* The CRC-32 of zlib, by the method known as "slicing by 16". Row n of the table has the effect of a byte that is
 * followed by n more bytes, so the bytes of one step can be looked up independently.
 */
#define CRC_POLYNOMIAL 0xEDB88320u
#define CRC_STEP 16
static uint32_t crc_table[CRC_STEP][256];

static void fill_crc_table(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int row = 0; row < CRC_STEP; row++) {
            for (int bit = 0; bit < 8; bit++) {
                crc = (crc >> 1) ^ (crc & 1 ? CRC_POLYNOMIAL : 0);
            }
            crc_table[row][byte] = crc;
        }
    }
}

static uint32_t crc32_of(const uint8_t *data, size_t size)
{
    uint32_t crc = 0xFFFFFFFFu;
    for (; size >= CRC_STEP; data += CRC_STEP, size -= CRC_STEP) {
        uint32_t next = 0;
        for (int i = 4; i < CRC_STEP; i++) {
            next ^= crc_table[CRC_STEP - 1 - i][data[i]];
        }
        for (int i = 0; i < 4; i++) {
            next ^= crc_table[CRC_STEP - 1 - i][data[i] ^ (uint8_t)(crc >> 8 * i)];
        }
        crc = next;
    }
    for (size_t i = 0; i < size; i++) {
        crc = (crc >> 8) ^ crc_table[0][data[i] ^ (uint8_t)crc];
    }
    return ~crc;
}

static PyObject *list_checksums(PyObject *frames, Piece *pieces)
{
    const Py_ssize_t count = PyTuple_Size(frames);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(frames, i), &pieces[i].data, &pieces[i].size) < 0) {
            return NULL;
        }
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) {
        pieces[i].checksum = crc32_of((const uint8_t *)pieces[i].data, (size_t)pieces[i].size);
    }
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list != NULL && i < count; i++) {
        PyObject *checksum = PyLong_FromUnsignedLong(pieces[i].checksum);
        if (checksum == NULL || PyList_SetItem(list, i, checksum) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *checksums(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *frames = PySequence_Tuple(given);
    if (frames == NULL) {
        return NULL;
    }
    Piece *pieces = PyMem_Calloc((size_t)PyTuple_Size(frames), sizeof(Piece));
    PyObject *result = pieces == NULL ? PyErr_NoMemory() : list_checksums(frames, pieces);
    PyMem_Free(pieces);
    Py_DECREF(frames);
    return result;
}

int add_frame_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"checksums", checksums, METH_O, NULL},
        {"read_ranges", read_ranges, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    fill_crc_table();
    return PyModule_AddFunctions(module, functions);
}
