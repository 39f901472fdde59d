/* What Python itself does not offer for its collector and its reference counts. */

/* Put each object of the list back among those that the collector looks at. */
static void thaw_objects(uintptr_t list)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    for (Py_ssize_t i = 0; i < PyList_Size((PyObject *)list); i++) {
        PyObject *object = PyList_GetItem((PyObject *)list, i);
        if (PyObject_GC_IsTracked(object)) {
            PyObject_GC_UnTrack(object);
            PyObject_GC_Track(object);
        }
    }
    PyGILState_Release(lock);
}

/* Make each object of the list immortal. Python stops counting references at 2**31, and never frees it. */
static void pin_objects(uintptr_t list)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    for (Py_ssize_t i = 0; i < PyList_Size((PyObject *)list); i++)
        Py_SET_REFCNT(PyList_GetItem((PyObject *)list, i), 3LL << 30);
    PyGILState_Release(lock);
}
