/* The extension module shardio.kernels._compiled. */

#include "kernel.h"

static int add_contents(PyObject *module)
{
    bool has_failed = prepare_arrays() < 0
                      || add_example_functions(module) < 0
                      || add_frame_functions(module) < 0
                      || add_json_lines(module) < 0
                      || add_order_functions(module) < 0
                      || add_row_functions(module) < 0
                      || add_seed_functions(module) < 0
                      || add_view_functions(module) < 0;
    return has_failed ? -1 : 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_contents}, {0, NULL}};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "shardio.kernels._compiled",
    .m_doc = "The compiled versions of the functions in shardio.kernels.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__compiled(void)
{
    return PyModuleDef_Init(&definition);
}
