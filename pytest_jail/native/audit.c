/*
 * Gather one argument of chosen audit events. A hook written in Python would be called for every event, id()
 * included, which nearly doubles the time of copy.deepcopy.
 */
#include <dlfcn.h>
#include <string.h>

enum { MOST_EVENTS = 16 };

static struct {
    char name[32];
    Py_ssize_t position, most;
    PyObject *set;
} gathered[MOST_EVENTS];
static int gathering;

/* Only values whose hash runs no Python, and which keep nothing else alive. */
static int is_simple(PyObject *value)
{
    if (!PyTuple_CheckExact(value))
        return PyUnicode_CheckExact(value) || PyBytes_CheckExact(value) || PyLong_CheckExact(value);
    for (Py_ssize_t i = 0; i < PyTuple_Size(value); i++)
        if (PyTuple_CheckExact(PyTuple_GetItem(value, i)) || !is_simple(PyTuple_GetItem(value, i)))
            return 0;
    return 1;
}

static int on_event(const char *name, PyObject *arguments, void *unused)
{
    for (int i = 0; i < gathering; i++) {
        if (*name != *gathered[i].name || strcmp(name, gathered[i].name))
            continue;
        if (gathered[i].position >= PyTuple_Size(arguments) || PySet_Size(gathered[i].set) >= gathered[i].most)
            return 0;
        PyObject *value = PyTuple_GetItem(arguments, gathered[i].position);
        return is_simple(value) ? PySet_Add(gathered[i].set, value) : 0;
    }
    return 0;
}

/* From now on, add that argument of the event to the set, until it holds `most`. Returns 0 or -1. */
static int gather_audit_event(const char *name, size_t position, uintptr_t set, size_t most)
{
    /* The stable ABI leaves this function out, but every CPython has it. */
    int (*add_hook)(void *, void *) = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
    if (!add_hook || gathering == MOST_EVENTS || strlen(name) >= sizeof gathered->name)
        return -1;
    PyGILState_STATE lock = PyGILState_Ensure();
    int result = gathering ? 0 : add_hook(on_event, NULL);
    if (result == 0) {
        strcpy(gathered[gathering].name, name);
        gathered[gathering].position = position;
        gathered[gathering].most = most;
        gathered[gathering++].set = Py_NewRef((PyObject *)set);
    }
    PyErr_Clear();
    PyGILState_Release(lock);
    return result;
}
