/* JsonLinesScanner, which cuts JSON lines into columns. _compiled.pyi describes its interface.
 *
 * The scanner checks the structure of each line, and converts lists of strings and lists of 32-bit ints. It does not
 * judge what is inside a string, nor any other value. It hands those back as JSON text, each distinct string only
 * once, and the caller has a real parser read them. If that succeeds, every line was a valid JSON object.
 *
 * The functions that scan take a position in a private copy of the lines, and return the position after what they
 * have read, or NULL if they do not accept it. The copy ends with a line feed and some padding. No function reads
 * past a line feed by more than 8 bytes, and none steps over one, so they need no other check of the text's end.
 * A lack of memory is treated like text that is not accepted: the caller then parses the lines itself.
 */

#include "kernel.h"
#include "string_table.h"

#define MAX_FIELDS 128 /* Each field costs some work for every line, also for those that lack it. */
#define MAX_DEPTH 64   /* Parsers differ in how deep a value may be nested, but all allow this much. */
#define EVERY_BYTE(byte) (UINT64_C(0x0101010101010101) * (byte))

/* The flags of `Chunk.missing`. */
enum { IS_PRESENT = 0, IS_NULL = 1, IS_ABSENT = 2 };

/* What a field holds in the lines of one call, apart from nulls. */
typedef enum { EMPTY_LISTS, INT_LISTS, STRING_LISTS, OTHER_VALUES } FieldKind;

/* One field in one line. */
typedef struct {
    const uint8_t *start; /* The value's text. */
    uint32_t size;
    uint32_t length; /* The number of its items, if it is a list that was converted. */
    uint8_t missing;
} Cell;

typedef struct {
    size_t key_offset; /* Where the field's key is in the text of the table of keys, with its quotes. */
    size_t key_size;
    StringTable strings;
    size_t reported_bytes; /* How much of the text of `strings` earlier calls have returned. */

    /* These hold the lines of one call. */
    FieldKind kind;
    ByteBuffer cells; /* A Cell for each line up to the last that has the field. */
    ByteBuffer items; /* An int32_t for each item of the lists: the int itself, or the number of the string. */
} Field;

typedef struct {
    PyObject_HEAD
    bool is_busy;     /* Whether a call is under way, perhaps without the GIL. */
    ByteBuffer text;  /* The copy of the lines. */
    StringTable keys; /* A key's number is the position of its field in `fields`. */
    Field fields[MAX_FIELDS];

    /* These hold the lines of one call. */
    size_t lines;
    Field *found[MAX_FIELDS]; /* The fields of these lines, in the order of their first appearance. */
    size_t found_count;
} Scanner;

/* Scanning values */

static inline const uint8_t *skip_blanks(const uint8_t *at)
{
    while (*at == ' ' || *at == '\t' || *at == '\r')
        at++;
    return at;
}

/* The position of the first of eight bytes whose top bit is set in `flags`. There must be one. */
static inline size_t first_flagged_byte(uint64_t flags)
{
    return (size_t)__builtin_ctzll(flags) / 8;
}

/* Sets the top bit of the first byte that is below `limit`, which is at most 128. Later bytes may be set wrongly. */
static inline uint64_t flag_bytes_below(uint64_t bytes, uint8_t limit)
{
    return (bytes - EVERY_BYTE(limit)) & ~bytes & EVERY_BYTE(0x80);
}

/* Finds the closing quote of the string whose first character is at `at`, eight bytes at a time. */
static inline const uint8_t *find_closing_quote(const uint8_t *at)
{
    for (;;) {
        uint64_t bytes = load_8_bytes(at);
        uint64_t quotes = flag_bytes_below(bytes ^ EVERY_BYTE('"'), 1);
        uint64_t backslashes = flag_bytes_below(bytes ^ EVERY_BYTE('\\'), 1);
        uint64_t flags = quotes | backslashes | flag_bytes_below(bytes, ' ');
        if (flags == 0) {
            at += 8;
            continue;
        }
        at += first_flagged_byte(flags);
        if (*at == '"')
            return at;
        if (*at != '\\' || at[1] < ' ') /* No string holds a control character, such as the line's end. */
            return NULL;
        at += 2;
    }
}

/* Reads a string, and gives its number in the table. */
static inline const uint8_t *scan_string(const uint8_t *at, StringTable *table, int32_t *number)
{
    const uint8_t *closing = *at == '"' ? find_closing_quote(at + 1) : NULL;
    if (closing == NULL)
        return NULL;
    *number = table_number(table, at + 1, (size_t)(closing - at - 1));
    return *number < 0 ? NULL : closing + 1;
}

/* Reads the sign and digits of a 32-bit int. If a fraction or an exponent follows, the caller will find no comma. */
static inline const uint8_t *scan_int(const uint8_t *at, int32_t *number)
{
    bool is_negative = *at == '-';
    if (is_negative)
        at++;

    /* The first seven digits are converted together, since a loop over them would often be mispredicted. After the
     * exclusive or, a digit is a byte from 0 to 9, and adding 0x76 sets the top bit of any that is larger.
     */
    uint64_t digits = load_8_bytes(at) ^ EVERY_BYTE('0');
    uint64_t others = (digits | (digits + EVERY_BYTE(0x76))) & EVERY_BYTE(0x80);
    size_t count = first_flagged_byte(others | UINT64_C(0x80) << 56);
    if (count == 0 || ((*at == '0') & (count > 1))) /* JSON allows no leading zero. */
        return NULL;
    digits <<= 8 * (8 - count); /* This drops what follows the digits, and puts zeros before them. */
    uint64_t pairs = (digits * 10 + (digits >> 8)) & UINT64_C(0x00FF00FF00FF00FF);
    uint64_t fours = (pairs * 100 + (pairs >> 16)) & UINT64_C(0x0000FFFF0000FFFF);
    int64_t value = (int64_t)((fours * 10000 + (fours >> 32)) & UINT32_MAX);

    for (at += count; *at >= '0' && *at <= '9'; at++) {
        value = 10 * value + (*at - '0');
        if (value > (int64_t)INT32_MAX + is_negative)
            return NULL;
    }
    *number = (int32_t)(is_negative ? -value : value);
    return at;
}

/* Reads the items of a list that is not empty, and its closing bracket. They must all be of this kind. */
static inline const uint8_t *scan_items(const uint8_t *at, Field *field, FieldKind kind)
{
    for (;;) {
        int32_t number;
        at = kind == STRING_LISTS ? scan_string(at, &field->strings, &number) : scan_int(at, &number);
        if (at == NULL || !buffer_append(&field->items, &number, sizeof number))
            return NULL;
        if (*at != ',') {
            at = skip_blanks(at);
            if (*at != ',')
                return *at == ']' ? at + 1 : NULL;
        }
        at++;
        if (*at <= ' ')
            at = skip_blanks(at);
    }
}

/* Reads a list whose items are of the same kind as those of the field's earlier lists. */
static const uint8_t *scan_list(const uint8_t *at, Field *field)
{
    if (*at != '[')
        return NULL;
    at = skip_blanks(at + 1);
    if (*at == ']')
        return at + 1;
    if (field->kind == EMPTY_LISTS)
        field->kind = *at == '"' ? STRING_LISTS : INT_LISTS;
    /* With a constant kind in each call, the compiler makes a loop of its own for each. */
    return field->kind == STRING_LISTS ? scan_items(at, field, STRING_LISTS) : scan_items(at, field, INT_LISTS);
}

/* Finds the comma or brace after a value of any type. It follows only strings and brackets, and checks nothing else. */
static const uint8_t *skip_value(const uint8_t *at)
{
    int depth = 0;
    for (;; at++) {
        switch (*at) {
        case '"':
            at = find_closing_quote(at + 1);
            if (at == NULL)
                return NULL;
            break;
        case '[':
        case '{':
            if (++depth > MAX_DEPTH)
                return NULL;
            break;
        case ']':
        case '}':
            if (depth-- == 0)
                return at;
            break;
        case ',':
            if (depth == 0)
                return at;
            break;
        case '\n':
            return NULL;
        }
    }
}

/* Reads one value of a field, and describes it in `cell`. */
static const uint8_t *scan_value(const uint8_t *start, Field *field, Cell *cell)
{
    if (memcmp(start, "null", 4) == 0) {
        *cell = (Cell){.missing = IS_NULL};
        return start + 4;
    }
    size_t earlier_bytes = field->items.size;
    const uint8_t *end = field->kind == OTHER_VALUES ? NULL : scan_list(start, field);
    if (end == NULL) {
        field->kind = OTHER_VALUES;
        end = skip_value(start);
        if (end == NULL || end == start)
            return NULL;
    }
    size_t length = (field->items.size - earlier_bytes) / sizeof(int32_t);
    *cell = (Cell){.start = start, .size = (uint32_t)(end - start), .length = (uint32_t)length, .missing = IS_PRESENT};
    return end;
}

/* Scanning lines */

static inline size_t count_cells(const Field *field)
{
    return field->cells.size / sizeof(Cell);
}

/* Marks the field as absent from those of the first `lines` lines that have no cell yet. */
static bool fill_absent_cells(Field *field, size_t lines)
{
    const Cell absent = {.missing = IS_ABSENT};
    while (count_cells(field) < lines) {
        if (!buffer_append(&field->cells, &absent, sizeof absent))
            return false;
    }
    return true;
}

/* Reads a key, its colon and its value. */
static const uint8_t *scan_member(const uint8_t *at, Scanner *scanner)
{
    size_t known_bytes = scanner->keys.text.size;
    int32_t number;
    const uint8_t *key_end = scan_string(at, &scanner->keys, &number);
    if (key_end == NULL || number >= MAX_FIELDS)
        return NULL;
    Field *field = &scanner->fields[number];
    if (field->key_size == 0) {
        field->key_offset = known_bytes;
        field->key_size = (size_t)(key_end - at);
    }
    if (count_cells(field) > scanner->lines) /* The line has this key twice. */
        return NULL;
    if (count_cells(field) == 0)
        scanner->found[scanner->found_count++] = field;

    at = skip_blanks(key_end);
    if (*at != ':')
        return NULL;
    Cell cell;
    at = scan_value(skip_blanks(at + 1), field, &cell);
    if (at == NULL || !fill_absent_cells(field, scanner->lines) || !buffer_append(&field->cells, &cell, sizeof cell))
        return NULL;
    return at;
}

/* Reads a line that holds one object, and its line feed. */
static const uint8_t *scan_line(const uint8_t *at, Scanner *scanner)
{
    at = skip_blanks(at);
    if (*at != '{')
        return NULL;
    at = skip_blanks(at + 1);
    for (bool is_first = true; *at != '}'; is_first = false) {
        if (!is_first) {
            if (*at != ',')
                return NULL;
            at = skip_blanks(at + 1);
        }
        at = scan_member(at, scanner);
        if (at == NULL)
            return NULL;
        at = skip_blanks(at);
    }
    at = skip_blanks(at + 1);
    return *at == '\n' ? at + 1 : NULL;
}

/* Fills the fields from these lines, and returns whether all were accepted. */
static bool scan_lines(Scanner *scanner, const void *lines, size_t size)
{
    for (size_t index = 0; index < scanner->found_count; index++) {
        Field *field = scanner->found[index];
        field->kind = EMPTY_LISTS;
        field->cells.size = field->items.size = 0;
    }
    scanner->lines = scanner->found_count = scanner->text.size = 0;
    if (size == 0)
        return true;

    static const uint8_t ending[16] = {'\n'};
    if (!buffer_append(&scanner->text, lines, size) || !buffer_append(&scanner->text, ending, sizeof ending))
        return false;
    const uint8_t *end = scanner->text.data + size;
    for (const uint8_t *at = scanner->text.data; at < end; scanner->lines++) {
        at = scan_line(at, scanner);
        if (at == NULL)
            return false;
    }
    for (size_t index = 0; index < scanner->found_count; index++) {
        if (!fill_absent_cells(scanner->found[index], scanner->lines))
            return false;
    }
    return true;
}

/* Returns the scanner to its first state, and frees its memory. */
static void clear_scanner(Scanner *scanner)
{
    for (size_t index = 0; index < MAX_FIELDS; index++) {
        Field *field = &scanner->fields[index];
        table_clear(&field->strings);
        buffer_free(&field->cells);
        buffer_free(&field->items);
        *field = (Field){0};
    }
    table_clear(&scanner->keys);
    buffer_free(&scanner->text);
    scanner->lines = scanner->found_count = 0;
}

/* Making the results. These functions return NULL with an exception set if they fail. */

/* A new bytes object of this size, whose content the caller must write to `*content`. */
static PyObject *new_bytes(size_t size, char **content)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    *content = bytes == NULL ? NULL : PyBytes_AsString(bytes);
    return bytes;
}

static PyObject *missing_flags(const Cell *cells, size_t lines)
{
    char *flags;
    PyObject *result = new_bytes(lines, &flags);
    for (size_t line = 0; result != NULL && line < lines; line++)
        flags[line] = (char)cells[line].missing;
    return result;
}

static PyObject *list_lengths(const Cell *cells, size_t lines)
{
    char *lengths;
    PyObject *result = new_bytes(lines * sizeof(int64_t), &lengths);
    for (size_t line = 0; result != NULL && line < lines; line++) {
        int64_t length = cells[line].length;
        memcpy(lengths + line * sizeof length, &length, sizeof length);
    }
    return result;
}

/* A JSON array of the cells' values, with null for those that are missing. There is at least one cell. */
static PyObject *array_of_values(const Cell *cells, size_t lines)
{
    size_t size = 1;
    for (size_t line = 0; line < lines; line++)
        size += 1 + (cells[line].missing ? 4 : cells[line].size);
    char *at;
    PyObject *result = new_bytes(size, &at);
    if (result == NULL)
        return NULL;
    for (size_t line = 0; line < lines; line++) {
        const Cell *cell = &cells[line];
        size_t value_size = cell->missing ? 4 : cell->size;
        *at++ = line == 0 ? '[' : ',';
        memcpy(at, cell->missing ? (const uint8_t *)"null" : cell->start, value_size);
        at += value_size;
    }
    *at = ']';
    return result;
}

/* A JSON array of the field's strings that no earlier call has returned. */
static PyObject *array_of_new_strings(Field *field)
{
    const ByteBuffer *text = &field->strings.text;
    size_t size = text->size - field->reported_bytes;
    if (size == 0)
        return PyBytes_FromString("[]");
    char *array;
    PyObject *result = new_bytes(1 + size, &array);
    if (result == NULL)
        return NULL;
    array[0] = '[';
    memcpy(array + 1, text->data + field->reported_bytes, size);
    array[size] = ']'; /* This replaces the last comma. */
    field->reported_bytes = text->size;
    return result;
}

/* The tuple for one field. If a call for an "N" argument fails, Py_BuildValue releases the others and fails too.
 * Its "y#" is avoided, since a build with the headers of Python 3.13 could not use that on 3.11.
 */
static PyObject *field_result(const Scanner *scanner, Field *field)
{
    const Cell *cells = (const Cell *)field->cells.data;
    const char *key_text = (const char *)scanner->keys.text.data + field->key_offset;
    PyObject *key = PyBytes_FromStringAndSize(key_text, (Py_ssize_t)field->key_size);
    size_t lines = scanner->lines;
    if (field->kind == INT_LISTS || field->kind == STRING_LISTS) {
        return Py_BuildValue("(NsNNNN)", key, field->kind == INT_LISTS ? "ints" : "strings",
                             missing_flags(cells, lines), array_of_new_strings(field), list_lengths(cells, lines),
                             PyBytes_FromStringAndSize((char *)field->items.data, (Py_ssize_t)field->items.size));
    }
    /* The table may have gained strings that will never be returned, so the numbering must start again. */
    table_clear(&field->strings);
    field->reported_bytes = 0;
    return Py_BuildValue("(NsNNyy)", key, "other", missing_flags(cells, lines), array_of_values(cells, lines), "", "");
}

static PyObject *all_results(Scanner *scanner)
{
    PyObject *results = PyList_New((Py_ssize_t)scanner->found_count);
    for (size_t index = 0; results != NULL && index < scanner->found_count; index++) {
        PyObject *result = field_result(scanner, scanner->found[index]);
        if (result == NULL || PyList_SetItem(results, (Py_ssize_t)index, result) < 0)
            Py_CLEAR(results);
    }
    return results;
}

/* The Python type */

static PyObject *scanner_scan(PyObject *self, PyObject *argument)
{
    Scanner *scanner = (Scanner *)self;
    Py_buffer lines;
    if (PyObject_GetBuffer(argument, &lines, PyBUF_SIMPLE) < 0)
        return NULL;
    if (scanner->is_busy) {
        PyBuffer_Release(&lines);
        PyErr_SetString(PyExc_RuntimeError, "a JsonLinesScanner must not be used by two threads at once");
        return NULL;
    }
    scanner->is_busy = true;
    bool is_accepted;
    Py_BEGIN_ALLOW_THREADS
    is_accepted = scan_lines(scanner, lines.buf, (size_t)lines.len);
    Py_END_ALLOW_THREADS
    PyObject *results = is_accepted ? all_results(scanner) : Py_NewRef(Py_None);
    if (results == NULL || !is_accepted)
        clear_scanner(scanner);
    scanner->is_busy = false;
    PyBuffer_Release(&lines);
    return results;
}

static void scanner_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    clear_scanner((Scanner *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef scanner_methods[] = {
    {"scan", scanner_scan, METH_O, "Cut whole lines into columns, or return None if any line is not accepted."},
    {NULL, NULL, 0, NULL},
};

/* A new object is filled with zeros, which is the state of a scanner that has seen no lines. */
static PyType_Slot scanner_slots[] = {
    {Py_tp_doc, "Cuts JSON lines into columns, and remembers the strings that it has seen."},
    {Py_tp_methods, scanner_methods},
    {Py_tp_dealloc, scanner_dealloc},
    {0, NULL},
};

static PyType_Spec scanner_spec = {
    .name = "shardio.kernels._compiled.JsonLinesScanner",
    .basicsize = sizeof(Scanner),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = scanner_slots,
};

int add_json_lines(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&scanner_spec);
    if (type == NULL)
        return -1;
    int status = PyModule_AddType(module, (PyTypeObject *)type);
    Py_DECREF(type);
    return status;
}
