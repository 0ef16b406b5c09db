/* The extension module, which starts and stops one unbroken CUPTI session. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../../native/containers.h"
#include "../../native/extension.h"
#include "cupti_buffers.h"
#include "cupti_calls.h"
#include "cupti_layout.h"
#include "cupti_library.h"
#include "cupti_reader.h"
#include "cupti_records.h"

/* runtime/gpu/cupti_versions.py gives the reason for each. */
typedef struct {
    int records_syncs;
    int records_events;
    int may_refuse_buffers;
    int flushes_in_background;
} Policy;

static const struct {
    int kind;
    bool is_needed;
} activities[] = {
    {KERNEL, true},     {MEMCPY, true},  {MEMSET, true},
    {PEER_COPY, false}, {RUNTIME, true}, {DRIVER, false},
    {SYNC, false},      {EVENT, false},  {OVERHEAD, false},
};

static Py_buffer header_view;
static Py_buffer rows_view;
static Py_buffer names_view;
static void *subscriber;

static void disable_activities(void) {
    for (size_t at = 0; at < LENGTH(activities); at++) {
        cupti.ActivityDisable(activities[at].kind);
    }
    restore_defaults();
}

static Result enable_activities(Policy policy) {
    Result result = cupti.ActivityRegisterCallbacks(lend_buffer, complete_buffer);
    if (result != 0) {
        return result;
    }
    for (size_t at = 0; at < LENGTH(activities); at++) {
        int kind = activities[at].kind;
        if ((kind == SYNC && !policy.records_syncs) ||
            (kind == EVENT && !policy.records_events)) {
            continue;
        }
        result = cupti.ActivityEnable(kind);
        if (result != 0 && activities[at].is_needed) {
            disable_activities();
            return result;
        }
    }
    leave_out_unused_calls();
    return 0;
}

static void listen_to_callbacks(void) {
    if (subscriber && cupti.version >= CUDA_12_2) {
        cupti.EnableCallback(1, subscriber, STATE_DOMAIN, FATAL_ERROR);
    }
    if (subscriber && cupti.GetGraphNodeId) {
        cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CREATED);
        cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CLONED);
    }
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
    const char *hint =
        result == HAS_A_SUBSCRIBER ? "; another tool, such as nsys, may hold it" : "";
    return PyErr_Format(PyExc_PermissionError, "CUPTI refused with %s (%d)%s",
                        result_name(result), result, hint);
}

static PyObject *start(PyObject *module, PyObject *arguments, PyObject *keywords) {
    if (!cupti.version || is_reader_running()) {
        return PyErr_Format(PyExc_RuntimeError,
                            "the reader cannot start twice, or unchecked");
    }
    static char *names[] = {"", "", "", "", "may_share", NULL};
    Policy policy;
    int may_share;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "w*w*w*(pppp)p", names, &header_view, &rows_view,
            &names_view, &policy.records_syncs, &policy.records_events,
            &policy.may_refuse_buffers, &policy.flushes_in_background, &may_share)) {
        return NULL;
    }
    open_buffers(policy.may_refuse_buffers);

    /* torch.profiler keeps the subscription once it has run, but the records still
     * come. */
    Result result = cupti.Subscribe(&subscriber, on_callback, NULL);
    if (result != 0) {
        subscriber = NULL;
    }
    if (uses_system_thread_ids()) {
        return fail_to_start("CUPTI is set to other thread ids");
    }
    if (result != 0 && !(result == HAS_A_SUBSCRIBER && may_share)) {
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
    result = enable_activities(policy);
    if (result != 0) {
        return fail_as_refused(result);
    }
    if (!start_reader(header_view.buf, policy.flushes_in_background)) {
        disable_activities();
        return fail_to_start("the reader's thread did not start");
    }
    listen_to_callbacks();
    Py_RETURN_NONE;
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
    return Py_BuildValue("LziLLL", (long long)buffer_requests(), records_problem(),
                         has_cupti_failed(), (long long)oldest_loan(),
                         (long long)last_record_time(), (long long)impossible_since());
}

/* This never calls cuptiFinalize: starting again after that crashes with CUDA graphs.
 */
static PyObject *stop(PyObject *module, PyObject *unused) {
    if (!is_reader_running() || !is_recording_process()) {
        return PyLong_FromLong(0);
    }
    PyThreadState *state = PyEval_SaveThread();
    stop_reader();
    disable_activities();
    flush_buffers(FORCED);
    int64_t never_returned = oldest_loan();
    close_buffers();
    PyEval_RestoreThread(state);
    release();
    return PyLong_FromLongLong(never_returned);
}

static PyMethodDef methods[] = {
    {"version", version, METH_NOARGS,
     "Return the version of the CUPTI that is loaded. Raises LookupError."},
    {"start", AS_CFUNCTION(start), METH_VARARGS | METH_KEYWORDS,
     "start(header, rows, names, policy, may_share): begin to record."},
    {"flush", flush, METH_NOARGS,
     "Send finished buffers. Return the time before which nothing is outstanding."},
    {"status", status, METH_NOARGS, "Return the fields of Status in cupti.py."},
    {"stop", stop, METH_NOARGS,
     "Send all there is, finished or not, and let go of CUPTI. Return when the oldest "
     "buffer that it has kept was lent, or 0."},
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
