/* The extension module, which starts and stops one unbroken CUPTI session. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../../native/containers.h"
#include "../../native/extension.h"
#include "cupti_buffers.h"
#include "cupti_layout.h"
#include "cupti_library.h"
#include "cupti_reader.h"
#include "cupti_records.h"

enum { MAX_CALL_ID = 1024 };

static const struct {
    int kind;
    bool is_needed;
} activities[] = {
    {KERNEL, true},     {MEMCPY, true},  {MEMSET, true},
    {PEER_COPY, false}, {RUNTIME, true}, {DRIVER, false},
    {SYNC, false},      {EVENT, false},  {OVERHEAD, false},
};

/* Calls with these prefixes are made several times a launch, and never wait. */
static const char *const frequent_calls[] = {
    "cudaGetDevice",          "cudaSetDevice",         "cudaGetLastError",
    "cudaPeekAtLastError",    "cudaStreamIsCapturing", "cudaStreamGetCaptureInfo",
    "cudaDeviceGetAttribute", "cudaFuncGetAttributes", "cudaFuncSetAttribute",
    "cudaOccupancy",
};

static Py_buffer header_view;
static Py_buffer rows_view;
static Py_buffer names_view;
static void *subscriber;

static bool is_frequent(const char *name) {
    for (size_t at = 0; at < LENGTH(frequent_calls); at++) {
        if (strncmp(name, frequent_calls[at], strlen(frequent_calls[at])) == 0) {
            return true;
        }
    }
    return false;
}

static void leave_out_frequent_calls(void) {
    if (!cupti.ActivityEnableRuntimeApi) {
        return;
    }
    for (uint32_t id = 1; id < MAX_CALL_ID; id++) {
        const char *name = call_name(RUNTIME_DOMAIN, id);
        if (name && is_frequent(name)) {
            cupti.ActivityEnableRuntimeApi(id, 0);
        }
    }
}

static void disable_activities(void) {
    for (size_t at = 0; at < LENGTH(activities); at++) {
        cupti.ActivityDisable(activities[at].kind);
    }
}

static Result enable_activities(void) {
    Result result = cupti.ActivityRegisterCallbacks(lend_buffer, complete_buffer);
    if (result != 0) {
        return result;
    }
    for (size_t at = 0; at < LENGTH(activities); at++) {
        result = cupti.ActivityEnable(activities[at].kind);
        if (result != 0 && activities[at].is_needed) {
            disable_activities();
            return result;
        }
    }
    leave_out_frequent_calls();
    return 0;
}

/* Returns whether it can. */
static bool watch_graph_nodes(void) {
    if (!subscriber || !cupti.GetGraphNodeId) {
        return false;
    }
    cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CREATED);
    cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CLONED);
    return true;
}

static bool uses_system_thread_ids(void) {
    int type = 0;
    return cupti.GetThreadIdType(&type) == 0 && type == SYSTEM_THREAD_IDS;
}

static void release(void) {
    if (subscriber) {
        cupti.Unsubscribe(subscriber);
    }
    subscriber = NULL;
    PyBuffer_Release(&header_view);
    PyBuffer_Release(&rows_view);
    PyBuffer_Release(&names_view);
}

static PyObject *fail_to_start(const char *reason) {
    release();
    PyErr_SetString(PyExc_LookupError, reason);
    return NULL;
}

static PyObject *fail_as_refused(Result result) {
    release();
    return PyErr_Format(
        PyExc_PermissionError,
        "CUPTI refused (error %d); another tool, such as nsys, may hold it", result);
}

static PyObject *start(PyObject *module, PyObject *arguments, PyObject *keywords) {
    if (!cupti.version || is_reader_running()) {
        return PyErr_Format(PyExc_RuntimeError,
                            "the reader cannot start twice, or unchecked");
    }
    static char *names[] = {"", "", "", "needs_subscription", NULL};
    int needs_subscription;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "w*w*w*p", names,
                                     &header_view, &rows_view, &names_view,
                                     &needs_subscription)) {
        return NULL;
    }
    open_buffers();

    /* torch.profiler keeps the subscription once it has run, but the records still
     * come. */
    Result result = cupti.Subscribe(&subscriber, on_graph_node, NULL);
    if (result != 0) {
        subscriber = NULL;
    }
    if (uses_system_thread_ids()) {
        return fail_to_start("CUPTI is set to other thread ids");
    }
    if (result != 0 && needs_subscription) {
        return fail_as_refused(result);
    }

    Instant now = read_clocks();
    if (!now.theirs) {
        return fail_to_start("CUPTI's clock gives no time");
    }
    Ring rows_ring = ring_at(rows_view.buf, rows_view.len);
    Ring names_ring = ring_at(names_view.buf, names_view.len);
    if (!open_records(rows_ring, names_ring, now)) {
        return fail_to_start("the reader ran out of memory");
    }
    result = enable_activities();
    if (result != 0) {
        return fail_as_refused(result);
    }
    if (!start_reader(header_view.buf)) {
        disable_activities();
        return fail_to_start("the reader's thread did not start");
    }
    return PyBool_FromLong(watch_graph_nodes());
}

static PyObject *version(PyObject *module, PyObject *unused) {
    const char *problem = cupti.version ? NULL : find_cupti();
    if (problem) {
        return PyErr_Format(PyExc_LookupError, "%s", problem);
    }
    return PyLong_FromUnsignedLong(cupti.version);
}

static PyObject *flush(PyObject *module, PyObject *unused) {
    int64_t complete_until = 0;
    if (is_reader_running() && is_recording_process()) {
        PyThreadState *state = PyEval_SaveThread();
        complete_until = flush_buffers(0);
        PyEval_RestoreThread(state);
    }
    return PyLong_FromLongLong(complete_until);
}

static PyObject *status(PyObject *module, PyObject *unused) {
    return Py_BuildValue("Lz", (long long)buffer_requests(), records_problem());
}

/* This never calls cuptiFinalize: starting again after that crashes with CUDA graphs.
 */
static PyObject *stop(PyObject *module, PyObject *unused) {
    if (!is_reader_running() || !is_recording_process()) {
        Py_RETURN_NONE;
    }
    PyThreadState *state = PyEval_SaveThread();
    stop_reader();
    disable_activities();
    flush_buffers(FORCED);
    close_buffers();
    PyEval_RestoreThread(state);
    release();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"version", version, METH_NOARGS,
     "Return the version of the CUPTI that is loaded. Raises LookupError."},
    {"start", AS_CFUNCTION(start), METH_VARARGS | METH_KEYWORDS,
     "start(header, rows, names, needs_subscription): return whether graph nodes are "
     "seen."},
    {"flush", flush, METH_NOARGS,
     "Send finished buffers. Return the time before which nothing is outstanding."},
    {"status", status, METH_NOARGS,
     "Return the number of buffers asked for, and what made no sense, if anything."},
    {"stop", stop, METH_NOARGS,
     "Send all there is, finished or not, and let go of CUPTI."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_cupti",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__cupti(void) {
    return create_module(&definition);
}
