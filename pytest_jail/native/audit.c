/*
 * Listen for chosen audit events. A hook written in Python would be called for every event, id() included,
 * which nearly doubles the time of copy.deepcopy.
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
/* The list [prefixes, function] of call_on_audit_events, or NULL. */
static PyObject *listener;
/* The hook hears every interpreter of the process, but the objects above belong to this one alone. */
static PyInterpreterState *owner;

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

static int tell_listener(const char *name, PyObject *arguments)
{
    for (const char *prefix = PyBytes_AsString(PyList_GetItem(listener, 0)); *prefix; prefix += strlen(prefix) + 1) {
        if (*name != *prefix || strncmp(name, prefix, strlen(prefix)))
            continue;
        PyObject *result = PyObject_CallFunction(PyList_GetItem(listener, 1), "sO", name, arguments);
        Py_XDECREF(result);
        return result ? 0 : -1;
    }
    return 0;
}

static int on_event(const char *name, PyObject *arguments, void *unused)
{
    if (PyInterpreterState_Get() != owner)
        return 0;
    if (listener && tell_listener(name, arguments))
        return -1;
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

static int start_listening(void)
{
    /* The stable ABI leaves this function out, but every CPython has it. */
    int (*add_hook)(void *, void *) = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
    owner = PyInterpreterState_Get();
    int result = gathering || listener ? 0 : add_hook ? add_hook(on_event, NULL) : -1;
    PyErr_Clear();
    return result;
}

/* From now on, add that argument of the event to the set, until it holds `most`. Returns 0 or -1. */
static int gather_audit_event(const char *name, size_t position, uintptr_t set, size_t most)
{
    if (gathering == MOST_EVENTS || strlen(name) >= sizeof gathered->name)
        return -1;
    PyGILState_STATE lock = PyGILState_Ensure();
    int result = start_listening();
    if (result == 0) {
        strcpy(gathered[gathering].name, name);
        gathered[gathering].position = position;
        gathered[gathering].most = most;
        gathered[gathering++].set = Py_NewRef((PyObject *)set);
    }
    PyGILState_Release(lock);
    return result;
}

/*
 * `list` is [prefixes, function], and its items may be replaced later. From now on, call function(name, arguments)
 * for each event whose name starts with one of the prefixes: bytes, with a zero after each. Returns 0 or -1.
 */
static int call_on_audit_events(uintptr_t list)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    int result = start_listening();
    if (result == 0)
        listener = Py_NewRef((PyObject *)list);
    PyGILState_Release(lock);
    return result;
}
