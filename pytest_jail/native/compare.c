/*
 * Look through many containers for a change. This runs before each message to or from an untrusted module, and
 * in Python it would take ten times as long.
 */

enum form { FORM_OTHER, FORM_LIST, FORM_DICT, FORM_ITERABLE };

/* Whether the container holds, by identity, the objects at the end of the snapshot. */
static int is_same(PyObject *container, PyObject *snapshot, long form, Py_ssize_t start)
{
    if (form == FORM_OTHER)
        return 0;
    Py_ssize_t size = PyList_Size(snapshot) - start, i = 0;
    PyObject *key, *item;
    if (form == FORM_LIST) {
        if (PyList_Size(container) != size)
            return 0;
        while (i < size && PyList_GetItem(container, i) == PyList_GetItem(snapshot, start + i))
            i++;
        return i == size;
    }
    if (form == FORM_DICT) { /* the snapshot has all the keys, then all the values */
        if (2 * PyDict_Size(container) != size)
            return 0;
        for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &item); i++)
            if (key != PyList_GetItem(snapshot, start + i) || item != PyList_GetItem(snapshot, start + size / 2 + i))
                return 0;
        return 1;
    }
    if (PyObject_Size(container) != size)
        return 0;
    PyObject *iterator = PyObject_GetIter(container);
    for (; iterator && i < size && (item = PyIter_Next(iterator)); i++) {
        Py_DECREF(item); /* which the container still holds */
        if (item != PyList_GetItem(snapshot, start + i))
            break;
    }
    Py_XDECREF(iterator);
    return i == size;
}

/*
 * Each value of the dict `table` is a tuple that starts (container, snapshot, form, start). Append to the list
 * `changed` the key of each whose container may have changed, and to `unused` the key of each whose container is
 * held by that tuple alone. Returns 0 or -1.
 */
static int find_changed(uintptr_t table, uintptr_t changed, uintptr_t unused)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *key, *entry;
    int result = 0;
    for (Py_ssize_t position = 0; !result && PyDict_Next((PyObject *)table, &position, &key, &entry);) {
        PyObject *container = PyTuple_GetItem(entry, 0);
        long form = PyLong_AsLong(PyTuple_GetItem(entry, 2)), start = PyLong_AsLong(PyTuple_GetItem(entry, 3));
        if (Py_REFCNT(container) == 1)
            result = PyList_Append((PyObject *)unused, key);
        if (!result && !is_same(container, PyTuple_GetItem(entry, 1), form, start))
            result = PyList_Append((PyObject *)changed, key);
    }
    PyErr_Clear();
    PyGILState_Release(lock);
    return result;
}
