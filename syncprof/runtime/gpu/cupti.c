/* One unbroken CUPTI session. A thread of its own collects finished buffers, and never touches Python or CUDA. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "../module.h"
#include "cupti_records.h"

enum { FATAL_SIGNAL = 2, SIGNALLED_AT = 3, DEVICE_FLUSHED = 4 };
#define LAST_PATIENCE_NS 3500000000LL /* for pending work, after a fatal signal */
enum { BUFFER_BYTES = 512 << 10, SPARE_BUFFERS = 8, MAX_BUFFERS = 1024, NAP_MS = 20, NAPS_A_FLUSH = 5, MAX_CALL_ID = 1024 };
static const int kinds[] = {KERNEL, MEMCPY, MEMSET, PEER_COPY, RUNTIME, DRIVER, SYNC, EVENT, OVERHEAD};
enum { KIND_COUNT = sizeof kinds / sizeof *kinds, NEEDED_KINDS = 3 };
/* Made several times a launch, and never a wait. */
static const char *const chatty[] = {"cudaGetDevice", "cudaSetDevice", "cudaGetLastError", "cudaPeekAtLastError",
                                     "cudaStreamIsCapturing", "cudaStreamGetCaptureInfo", "cudaDeviceGetAttribute",
                                     "cudaFuncGetAttributes", "cudaFuncSetAttribute", "cudaOccupancy"};

typedef struct { uint8_t *bytes; size_t used; int64_t requested_at; int is_complete; } Buffer;

/* CUPTI calls back under a lock of its own, so `pool_lock` is never held across a call into it. */
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static VECTOR(Buffer) lent;
static VECTOR(uint8_t *) spare;
static int64_t requests, complete_until, is_running;
static Py_buffer views[3]; /* header, rows, names */
static pthread_t reader;
static void *subscriber;
static pid_t owner;

static void lend_buffer(uint8_t **bytes, size_t *size, size_t *most_records) {
    *bytes = NULL, *size = *most_records = 0;
    if (getpid() != owner) return;
    pthread_mutex_lock(&pool_lock);
    if (lent.count < MAX_BUFFERS && HAS_ROOM(lent))
        *bytes = spare.count ? spare.items[--spare.count] : malloc(BUFFER_BYTES);
    if (*bytes) lent.items[lent.count++] = (Buffer){*bytes, 0, monotonic_ns(), 0}, *size = BUFFER_BYTES;
    STORE(requests, requests + 1);
    pthread_mutex_unlock(&pool_lock);
}

/* A buffer that we did not lend is another tool's, and is left alone. */
static void take_buffer(void *context, uint32_t stream, uint8_t *bytes, size_t size, size_t used) {
    if (getpid() != owner) return;
    pthread_mutex_lock(&pool_lock);
    for (size_t at = 0; at < lent.count; at++)
        if (lent.items[at].bytes == bytes) lent.items[at].used = used, lent.items[at].is_complete = 1;
    pthread_mutex_unlock(&pool_lock);
}

/* Returns a complete buffer, or else lowers `oldest` to when the first of the others was lent. */
static Buffer next_complete(int64_t *oldest) {
    Buffer found = {NULL};
    pthread_mutex_lock(&pool_lock);
    for (size_t at = 0; at < lent.count && !found.bytes; at++)
        if (lent.items[at].is_complete) {
            found = lent.items[at];
            memmove(lent.items + at, lent.items + at + 1, (--lent.count - at) * sizeof(Buffer));
        }
    for (size_t at = 0; at < lent.count && !found.bytes; at++)
        if (lent.items[at].requested_at < *oldest) *oldest = lent.items[at].requested_at;
    pthread_mutex_unlock(&pool_lock);
    return found;
}

static void recycle(uint8_t *bytes) {
    pthread_mutex_lock(&pool_lock);
    if (spare.count < SPARE_BUFFERS && HAS_ROOM(spare)) spare.items[spare.count++] = bytes;
    else free(bytes);
    pthread_mutex_unlock(&pool_lock);
}

static void flush(uint32_t how) {
    int64_t until = monotonic_ns();
    size_t dropped = 0;
    cupti.ActivityFlushAll(how);
    cupti.ActivityGetNumDroppedRecords(NULL, 0, &dropped);
    Instant now = read_clocks();
    pthread_mutex_lock(&lock);
    calibrate(now);
    for (Buffer buffer; (buffer = next_complete(&until)).bytes; recycle(buffer.bytes)) add_records(buffer.bytes, buffer.used);
    put_row(COMPLETE_ROW, until, now.ours, 0, (int64_t)dropped, 0, 0, 0);
    if (until > complete_until) STORE(complete_until, until);
    pthread_mutex_unlock(&lock);
}

static void *read_on(void *unused) {
    int64_t *header = views[0].buf;
    for (int naps = 1; LOAD(is_running); naps++) {
        poll(NULL, 0, NAP_MS);
        int is_dying = LOAD(header[FATAL_SIGNAL]) && !LOAD(header[DEVICE_FLUSHED]);
        if (is_dying || naps % NAPS_A_FLUSH == 0) flush(0);
        int64_t signalled_at = LOAD(header[SIGNALLED_AT]);
        if (is_dying && (LOAD(complete_until) >= signalled_at || monotonic_ns() - signalled_at > LAST_PATIENCE_NS))
            flush(FORCED), STORE(header[DEVICE_FLUSHED], 1);
    }
    return NULL;
}

/* On the capturing thread. torch destroys the captured graph later, so the ids are asked for now. */
static void on_resource(void *unused, int domain, uint32_t what, const void *data) {
    if (domain != RESOURCE_DOMAIN || getpid() != owner) return;
    const uint8_t *record = *(const uint8_t *const *)((const uint8_t *)data + RESOURCE_DETAILS);
    uint64_t node = 0, original = 0;
    if (!record || cupti.GetGraphNodeId(FIELD(void *, GRAPH_NODE), &node)) return;
    if (what == NODE_CLONED && cupti.GetGraphNodeId(FIELD(void *, GRAPH_ORIGINAL_NODE), &original)) return;
    int64_t now = monotonic_ns();
    pthread_mutex_lock(&lock);
    if (is_running && what == NODE_CLONED) put_row(CLONE_ROW, now, now, 0, (int64_t)node, (int64_t)original, 0, 0);
    else if (is_running) put_row(NODE_ROW, now, now, 0, (uint32_t)(uintptr_t)pthread_self(), (int64_t)node, 0, 0);
    pthread_mutex_unlock(&lock);
}

static int note_path(struct dl_phdr_info *library, size_t size, void *found) {
    const char *slash = strrchr(library->dlpi_name, '/');
    if (strncmp(slash ? slash + 1 : library->dlpi_name, "libcupti", 8)) return 0;
    return *(const char **)found = library->dlpi_name, 1;
}

static const char *find_cupti(void) {
    const char *path = NULL;
    dl_iterate_phdr(note_path, &path);
    void *library = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return "torch has not loaded CUPTI as a library";
#define FIND(name) (*(void **)&cupti.name = dlsym(library, "cupti" #name))
    FIND(ActivityEnableRuntimeApi), FIND(GetGraphNodeId);
    int has_all = FIND(GetVersion) && FIND(GetTimestamp) && FIND(Subscribe) && FIND(Unsubscribe) && FIND(EnableCallback) &&
                  FIND(GetCallbackName) && FIND(GetThreadIdType) && FIND(ActivityRegisterCallbacks) && FIND(ActivityEnable) &&
                  FIND(ActivityDisable) && FIND(ActivityFlushAll) && FIND(ActivityGetNextRecord) &&
                  FIND(ActivityGetNumDroppedRecords);
    void *cxx = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    *(void **)&demangle = cxx ? dlsym(cxx, "__cxa_demangle") : NULL;
    return !has_all ? "this CUPTI lacks a function that is needed" : cupti.GetVersion(&version) ? "CUPTI gives no version" : NULL;
}

static PyObject *get_version(PyObject *module, PyObject *unused) {
    const char *problem = version ? NULL : find_cupti();
    return problem ? PyErr_Format(PyExc_LookupError, "%s", problem) : PyLong_FromUnsignedLong(version);
}

static void silence_chatty_calls(void) {
    const char *name;
    for (uint32_t id = 1; cupti.ActivityEnableRuntimeApi && id < MAX_CALL_ID; id++)
        for (size_t at = 0; at < sizeof chatty / sizeof *chatty && !cupti.GetCallbackName(RUNTIME_DOMAIN, id, &name) && name; at++)
            if (!strncmp(name, chatty[at], strlen(chatty[at]))) cupti.ActivityEnableRuntimeApi(id, 0);
}

static void release(void) {
    if (subscriber) cupti.Unsubscribe(subscriber);
    subscriber = NULL;
    for (int at = 0; at < 3; at++) PyBuffer_Release(&views[at]);
}

static void disable(void) {
    for (int at = 0; at < KIND_COUNT; at++) cupti.ActivityDisable(kinds[at]);
}

static PyObject *start(PyObject *module, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"", "", "", "needs_subscription", NULL};
    int needs_subscription, thread_ids = 0;
    if (!version || is_running) return PyErr_Format(PyExc_RuntimeError, "the reader cannot start twice, or unchecked");
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "w*w*w*p", names, views, views + 1, views + 2, &needs_subscription)) return NULL;
    Table known = out.name_numbers;
    memset(&out, 0, sizeof out);
    out.rows = ring_at(views[1].buf, views[1].len), out.names = ring_at(views[2].buf, views[2].len);
    if (out.names.control[RING_HEAD]) out.name_numbers = known; /* this collector has them already */
    else free(known.slots);
    owner = getpid(), requests = complete_until = 0;
    Result refusal = cupti.Subscribe(&subscriber, on_resource, NULL);
    if (refusal) subscriber = NULL;
    if (!needs_subscription) refusal = 0; /* torch.profiler keeps it once it has run, but the records still come */
    out.first = out.latest = read_clocks();
    const char *problem = !out.name_numbers.slots && !table_resize(&out.name_numbers, 1024) ? "the reader ran out of memory"
                          : !cupti.GetThreadIdType(&thread_ids) && thread_ids == SYSTEM_THREAD_IDS ? "CUPTI is set to other thread ids"
                          : !refusal && !out.first.theirs ? "CUPTI's clock gives no time" : NULL;
    if (problem) return release(), PyErr_Format(PyExc_LookupError, "%s", problem);
    if (!refusal) refusal = cupti.ActivityRegisterCallbacks(lend_buffer, take_buffer);
    int was_enabled = !refusal;
    for (int at = 0; !refusal && at < KIND_COUNT; at++) {
        Result result = cupti.ActivityEnable(kinds[at]);
        if (at < NEEDED_KINDS || kinds[at] == RUNTIME) refusal = result;
    }
    if (refusal) {
        if (was_enabled) disable();
        return release(), PyErr_Format(PyExc_PermissionError, "CUPTI refused (error %d); another tool, such as nsys, may hold it", refusal);
    }
    silence_chatty_calls();
    is_running = 1;
    if (subscriber && cupti.GetGraphNodeId) {
        cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CREATED);
        cupti.EnableCallback(1, subscriber, RESOURCE_DOMAIN, NODE_CLONED);
    }
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* the program's signals are not for this thread */
    if (pthread_create(&reader, NULL, read_on, NULL)) {
        STORE(is_running, 0);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!is_running) return disable(), release(), PyErr_Format(PyExc_LookupError, "the reader's thread did not start");
    return PyBool_FromLong(subscriber && cupti.GetGraphNodeId);
}

static PyObject *flush_finished(PyObject *module, PyObject *unused) {
    if (!is_running || getpid() != owner) return PyLong_FromLong(0);
    Py_BEGIN_ALLOW_THREADS
    flush(0);
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(LOAD(complete_until));
}

static PyObject *status(PyObject *module, PyObject *unused) {
    return Py_BuildValue("Lz", (long long)LOAD(requests), LOAD(out.nonsense));
}

/* Never cuptiFinalize: starting again after it crashes with CUDA graphs. */
static PyObject *stop(PyObject *module, PyObject *unused) {
    if (!is_running || getpid() != owner) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&lock);
    STORE(is_running, 0);
    pthread_mutex_unlock(&lock);
    pthread_join(reader, NULL);
    disable();
    flush(FORCED);
    pthread_mutex_lock(&pool_lock);
    while (spare.count) free(spare.items[--spare.count]);
    lent.count = 0; /* whatever a forced flush did not return, CUPTI may still write to */
    pthread_mutex_unlock(&pool_lock);
    Py_END_ALLOW_THREADS
    release();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"version", get_version, METH_NOARGS, "Of the CUPTI that is loaded. Raises LookupError."},
    {"start", (PyCFunction)(void (*)(void))start, METH_VARARGS | METH_KEYWORDS, "start(header, rows, names, needs_subscription): whether graph nodes are seen"},
    {"flush", flush_finished, METH_NOARGS, "Send finished buffers. Returns the time before which nothing is outstanding."},
    {"status", status, METH_NOARGS, "The number of buffers asked for, and what made no sense, if anything."},
    {"stop", stop, METH_NOARGS, "Send all there is, finished or not, and let go of CUPTI."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cupti", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cupti(void) { return create_module(&definition); }
