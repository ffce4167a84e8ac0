/* Finds the running context's latest span, and lets it be replaced at a fraction of the usual cost.
 *
 * A new task or thread gets a copy of its creator's context, and must go on seeing the span that was open at
 * that moment. Setting the variable for each span would give that, but allocates three objects. So the
 * variable holds a cell, which is changed in place whenever no other context can see it, and replaced otherwise.
 *
 * A context keeps its variables in a persistent tree, whose nodes its copies share. If every object on the way
 * from the context to the cell has one reference, nothing else reaches the cell. The way is found through
 * `tp_traverse`, so no private layout is assumed; were it not found, the cell would just always be replaced.
 */
#include "kernel.h"

static PyObject *variable;

static int leads_only_here(PyObject *object, void *cell)
{
    if (object == cell)
        return 1;
    const char *type = Py_TYPE(object)->tp_name;
    bool is_node = Py_REFCNT(object) == 1 && type[0] == 'h' && type[1] == 'a' && type[2] == 'm' &&
                   type[3] == 't' && !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE);
    return is_node && Py_TYPE(object)->tp_traverse && Py_TYPE(object)->tp_traverse(object, leads_only_here, cell);
}

static Cell *replace_cell(PyThreadState *state, Cell *inherited)
{
    PyObject *task = call_back(current_task, NULL, 0);
    Cell *cell = task ? PyObject_New(Cell, &CellType) : NULL;
    if (!cell) {
        Py_XDECREF(task);
        return NULL;
    }
    cell->latest = inherited ? (Span *)Py_XNewRef(inherited->latest) : NULL;
    cell->task = task == Py_None ? 0 : (uintptr_t)PyLong_AsVoidPtr(task);
    cell->thread_state = state->id;
    cell->context = NULL;
    Py_DECREF(task);
    PyObject *token = PyContextVar_Set(variable, (PyObject *)cell);
    if (!token) {
        Py_DECREF(cell);
        return NULL;
    }
    Py_DECREF(token);
    cell->context = state->context;
    return cell;
}

/* A new reference to a cell that only the running context holds. */
Cell *own_cell(PyThreadState *state)
{
    PyObject *value, *context = state->context;
    if (PyContextVar_Get(variable, NULL, &value) < 0)
        return NULL;
    Cell *cell = value && Py_IS_TYPE(value, &CellType) ? (Cell *)value : NULL;
    /* One reference is the tree's, and one is `value`. */
    if (cell && cell->context == context && cell->thread_state == state->id && Py_REFCNT(cell) == 2 &&
        Py_TYPE(context)->tp_traverse(context, leads_only_here, cell))
        return cell;
    cell = replace_cell(state, cell);
    Py_XDECREF(value);
    return cell;
}

static void cell_dealloc(PyObject *self)
{
    Py_XDECREF(((Cell *)self)->latest);
    PyObject_Free(self);
}

PyTypeObject CellType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "layerscope._span_kernel.Cell",
    .tp_basicsize = sizeof(Cell),
    .tp_dealloc = cell_dealloc,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

int context_init(void)
{
    variable = PyContextVar_New("layerscope span", NULL);
    return variable ? PyType_Ready(&CellType) : -1;
}
