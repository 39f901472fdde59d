/* Python can freeze all the objects that its collector knows, but has no call that thaws only some. */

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
