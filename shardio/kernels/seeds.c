/* The hash of numpy's SeedSequence, for four words of entropy. numpy promises never to change its results. */

#include "kernel.h"

#define POOL_WORDS 4
#define STATE_WORDS 8

/* A hash whose multiplier changes with each word that it takes. */
typedef struct {
    uint32_t multiplier;
    uint32_t step;
} WordHash;

static uint32_t hash_word(WordHash *hash, uint32_t word)
{
    word ^= hash->multiplier;
    hash->multiplier *= hash->step;
    word *= hash->multiplier;
    return word ^ (word >> 16);
}

static uint32_t mix_words(uint32_t left, uint32_t right)
{
    const uint32_t word = 0xCA01F9DDu * left - 0x4973F715u * right;
    return word ^ (word >> 16);
}

static PyObject *seed_state(PyObject *Py_UNUSED(module), PyObject *entropy)
{
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(entropy, &data, &size) < 0) {
        return NULL;
    }
    if (size != 4 * POOL_WORDS) {
        PyErr_SetString(PyExc_ValueError, "the entropy must be 16 bytes");
        return NULL;
    }

    uint32_t pool[POOL_WORDS];
    WordHash into_pool = {0x43B0D7E5u, 0x931E8875u};
    for (int i = 0; i < POOL_WORDS; i++) {
        const uint8_t *bytes = (const uint8_t *)data + 4 * i;
        pool[i] = hash_word(&into_pool, bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24);
    }
    for (int source = 0; source < POOL_WORDS; source++) {
        for (int target = 0; target < POOL_WORDS; target++) {
            if (source != target) {
                pool[target] = mix_words(pool[target], hash_word(&into_pool, pool[source]));
            }
        }
    }

    uint64_t state[STATE_WORDS / 2] = {0};
    WordHash out_of_pool = {0x8B51F9DDu, 0x58F38DEDu};
    for (int i = 0; i < STATE_WORDS; i++) {
        state[i / 2] |= (uint64_t)hash_word(&out_of_pool, pool[i % POOL_WORDS]) << 32 * (i % 2);
    }
    return PyBytes_FromStringAndSize((const char *)state, sizeof state);
}

int add_seed_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"seed_state", seed_state, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
