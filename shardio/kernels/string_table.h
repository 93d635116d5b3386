/* A growing byte buffer, and a hash table that numbers strings. Neither touches a Python object, so they need no GIL.
 *
 * These are inline functions in a header because the scanner calls them for every token.
 */

#ifndef SHARDIO_STRING_TABLE_H
#define SHARDIO_STRING_TABLE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A buffer that is all zeros is empty. No buffer grows past this size, so every offset fits 32 bits. */
#define MAX_BUFFER_BYTES ((size_t)INT32_MAX)

typedef struct {
    uint8_t *data;
    size_t size;
    size_t capacity;
} ByteBuffer;

/* Makes room for `extra` more bytes. Returns false if there is no memory, or if the buffer would be too large. */
static inline bool buffer_reserve(ByteBuffer *buffer, size_t extra)
{
    if (extra <= buffer->capacity - buffer->size)
        return true;
    if (extra > MAX_BUFFER_BYTES - buffer->size)
        return false;
    size_t needed = buffer->size + extra;
    size_t capacity = needed > MAX_BUFFER_BYTES / 2 ? MAX_BUFFER_BYTES : 2 * needed;
    uint8_t *data = realloc(buffer->data, capacity);
    if (data == NULL)
        return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

/* Appends `size` bytes, which must be at least one. Fails as `buffer_reserve` does. */
static inline bool buffer_append(ByteBuffer *buffer, const void *bytes, size_t size)
{
    if (!buffer_reserve(buffer, size))
        return false;
    memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    return true;
}

static inline void buffer_free(ByteBuffer *buffer)
{
    free(buffer->data);
    *buffer = (ByteBuffer){0};
}

/* Eight bytes as one number, with the first byte lowest on every machine. Compilers turn this into a single load. */
static inline uint64_t load_8_bytes(const uint8_t *bytes)
{
    return (uint64_t)bytes[0] | (uint64_t)bytes[1] << 8 | (uint64_t)bytes[2] << 16 | (uint64_t)bytes[3] << 24 |
           (uint64_t)bytes[4] << 32 | (uint64_t)bytes[5] << 40 | (uint64_t)bytes[6] << 48 | (uint64_t)bytes[7] << 56;
}

/* The first `count` bytes as one number. `count` is at most 7, and eight bytes must be readable. */
static inline uint64_t load_first_bytes(const uint8_t *bytes, size_t count)
{
    return load_8_bytes(bytes) & ((UINT64_C(1) << 8 * count) - 1);
}

/* The table holds JSON strings as they are written, with their escapes, and numbers them from 0 as they are added.
 *
 * It is only a cache. A search gives up after MAX_PROBES slots, and the string then gets a further number as if it
 * were new. So colliding hashes cost a bounded time for each string, and never give a wrong result.
 */
#define MAX_PROBES 64
#define FIRST_SLOT_BITS 8
#define HASH_FACTOR UINT64_C(0x9E3779B97F4A7C15)

typedef struct {
    uint64_t key;    /* See `string_key`. It is 0 in an empty slot. */
    uint32_t offset; /* Where the string's first character is in the table's text. */
    int32_t number;
} StringSlot;

/* A table that is all zeros is empty. */
typedef struct {
    StringSlot *slots; /* Open addressing with linear probing. At most half are in use. */
    unsigned slot_bits;
    int32_t count;
    ByteBuffer text; /* All strings by number, each in quotes and followed by a comma. */
} StringTable;

/* The key of a string of up to 7 bytes is those bytes and its size, so equal keys mean equal strings. The key of a
 * longer one is a hash. The top byte tells the two kinds apart, and is never 0.
 */
static inline uint64_t string_key(const uint8_t *string, size_t size)
{
    if (size < 8)
        return load_first_bytes(string, size) | (uint64_t)(size + 1) << 56;
    uint64_t hash = size;
    for (size_t at = 0; at + 8 < size; at += 8) {
        hash = (hash ^ load_8_bytes(string + at)) * HASH_FACTOR;
        hash ^= hash >> 32;
    }
    hash = (hash ^ load_8_bytes(string + size - 8)) * HASH_FACTOR;
    return hash >> 8 | UINT64_C(0xFF) << 56;
}

/* The slot that a search for this key tries after so many others. */
static inline StringSlot *table_probe(const StringTable *table, uint64_t key, size_t probes)
{
    size_t first = (size_t)(key * HASH_FACTOR >> (64 - table->slot_bits));
    return &table->slots[(first + probes) & (((size_t)1 << table->slot_bits) - 1)];
}

/* Puts an entry in the first empty slot that a search would try, if there is one. */
static inline void table_place(StringTable *table, StringSlot entry)
{
    for (size_t probes = 0; probes < MAX_PROBES; probes++) {
        StringSlot *slot = table_probe(table, entry.key, probes);
        if (slot->key == 0) {
            *slot = entry;
            return;
        }
    }
}

/* Doubles the slots, or makes the first ones. Returns false if there is no memory. */
static inline bool table_grow(StringTable *table)
{
    StringSlot *old_slots = table->slots;
    size_t old_count = old_slots == NULL ? 0 : (size_t)1 << table->slot_bits;
    unsigned slot_bits = old_slots == NULL ? FIRST_SLOT_BITS : table->slot_bits + 1;
    StringSlot *slots = calloc((size_t)1 << slot_bits, sizeof *slots);
    if (slots == NULL)
        return false;
    table->slots = slots;
    table->slot_bits = slot_bits;
    for (size_t index = 0; index < old_count; index++) {
        if (old_slots[index].key != 0)
            table_place(table, old_slots[index]);
    }
    free(old_slots);
    return true;
}

/* Gives a string the next number, and returns that, or -1 if there is no memory. */
static inline int32_t table_add(StringTable *table, uint64_t key, const uint8_t *string, size_t size)
{
    bool is_full = table->slots == NULL || (size_t)table->count >= (size_t)1 << (table->slot_bits - 1);
    if (is_full && !table_grow(table))
        return -1;
    StringSlot entry = {.key = key, .offset = (uint32_t)table->text.size + 1, .number = table->count};
    if (!buffer_append(&table->text, string - 1, size + 2) || !buffer_append(&table->text, ",", 1))
        return -1;
    table_place(table, entry);
    return table->count++;
}

/* Whether the slot holds this string. The closing quotes are compared too, so a longer string does not match. */
static inline bool slot_holds(const StringTable *table, const StringSlot *slot, const uint8_t *string, size_t size)
{
    return size < table->text.size - slot->offset && memcmp(table->text.data + slot->offset, string, size + 1) == 0;
}

/* The number of a string, which is added if it is not found, or -1 if there is no memory.
 *
 * The string must stand between its quotes, and eight bytes must be readable from its start.
 */
static inline int32_t table_number(StringTable *table, const uint8_t *string, size_t size)
{
    uint64_t key = string_key(string, size);
    for (size_t probes = 0; table->slots != NULL && probes < MAX_PROBES; probes++) {
        const StringSlot *slot = table_probe(table, key, probes);
        if (slot->key == key && (size < 8 || slot_holds(table, slot, string, size)))
            return slot->number;
        if (slot->key == 0)
            break;
    }
    return table_add(table, key, string, size);
}

/* Forgets all strings, and frees their memory. */
static inline void table_clear(StringTable *table)
{
    free(table->slots);
    buffer_free(&table->text);
    *table = (StringTable){0};
}

#endif
