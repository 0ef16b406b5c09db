/* Handles SIGTERM and SIGHUP: asks the collector to save, prints its report, and dies
   as the program would have.

   This is in C because Python runs no handler inside a collective or a sync, and
   because signal.getsignal() must go on showing the default. It makes only
   async-signal-safe calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "../../ipc/ring.h"
#include "containers.h"
#include "extension.h"
#include "system_clock.h"

#define SAVE_TIMEOUT_NS 20000000000LL /* Slurm and Kubernetes allow 30 s */
#define HEARTBEAT_TIMEOUT_NS 3000000000LL
enum { WRITE_TIMEOUT_MS = 500, WRITE_BYTES = 512, POLL_MS = 2 };

static const int handled_signals[] = {SIGTERM, SIGHUP};
static Py_buffer header_view;
static Py_buffer report_view;
static int64_t *volatile armed_header;
static pid_t armed_process;

static void print(const char *text, int64_t length) {
    if (fcntl(STDERR_FILENO, F_GETFD) != 0) {
        return; /* it is closed, or the program has opened a file in its place */
    }
    struct pollfd stream = {.fd = STDERR_FILENO, .events = POLLOUT};
    while (length > 0 && poll(&stream, 1, WRITE_TIMEOUT_MS) > 0) {
        size_t piece = length < WRITE_BYTES ? (size_t)length : WRITE_BYTES;
        ssize_t written = write(STDERR_FILENO, text, piece);
        if (written <= 0) {
            return;
        }
        text += written;
        length -= written;
    }
}

static bool is_collector_alive(int64_t *header) {
    pid_t collector = (pid_t)LOAD(header[COLLECTOR_PID]);
    if (collector <= 0 || kill(collector, 0) != 0) {
        return false;
    }
    return monotonic_ns() - LOAD(header[HEARTBEAT]) <= HEARTBEAT_TIMEOUT_NS;
}

/* Returns the length of the report, or -1 if none comes. */
static int64_t wait_for_report(int64_t *header) {
    int64_t deadline = monotonic_ns() + SAVE_TIMEOUT_NS;
    while (!LOAD(header[FINAL_REPORT_LENGTH]) && is_collector_alive(header) &&
           monotonic_ns() < deadline) {
        poll(NULL, 0, POLL_MS);
    }
    return LOAD(header[FINAL_REPORT_LENGTH]) - 1;
}

static void save_and_report(int64_t *header, int number) {
    int64_t unset = 0;
    bool is_first =
        __atomic_compare_exchange_n(&header[SIGNALLED_AT], &unset, monotonic_ns(),
                                    false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    if (is_first) {
        STORE(header[FATAL_SIGNAL], number);
    }
    int64_t length = wait_for_report(header);
    if (length < 0) {
        return;
    }
    if (is_first) {
        print(report_view.buf, length);
    } else {
        poll(NULL, 0, WRITE_TIMEOUT_MS); /* another thread prints */
    }
}

static void die_of(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    raise(number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

static void on_signal(int number) {
    /* A later handler in C may pass the signal on to us. It decides whether the program
     * ends. */
    struct sigaction current;
    if (sigaction(number, NULL, &current) != 0 || current.sa_handler != on_signal) {
        return;
    }
    int64_t *header = armed_header;
    if (header && getpid() == armed_process) {
        save_and_report(header, number);
    }
    die_of(number);
}

static void replace_handlers(void (*old)(int), void (*new)(int)) {
    for (size_t at = 0; at < LENGTH(handled_signals); at++) {
        int number = handled_signals[at];
        struct sigaction action;
        if (sigaction(number, NULL, &action) != 0 || action.sa_handler != old) {
            continue;
        }
        action.sa_handler = new;
        action.sa_flags = SA_ONSTACK;
        sigfillset(&action.sa_mask);
        sigaction(number, &action, NULL);
    }
}

static void restore_defaults(void) {
    armed_header = NULL;
    replace_handlers(on_signal, SIG_DFL);
}

static void release_views(void) {
    PyBuffer_Release(&header_view);
    PyBuffer_Release(&report_view);
}

static PyObject *disarm(PyObject *module, PyObject *unused) {
    restore_defaults();
    release_views();
    Py_RETURN_NONE;
}

static PyObject *arm(PyObject *module, PyObject *arguments) {
    if (!armed_header) {
        release_views(); /* a forked child still has its parent's */
        if (!PyArg_ParseTuple(arguments, "w*w*", &header_view, &report_view)) {
            return NULL;
        }
        armed_process = getpid();
        armed_header = header_view.buf;
    }
    replace_handlers(SIG_DFL, on_signal);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_VARARGS,
     "arm(header, final_report): handle the signals that have their default action."},
    {"disarm", disarm, METH_NOARGS, "Give them their default action back."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_signals",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__signals(void) {
    pthread_atfork(NULL, NULL, restore_defaults);
    return create_module(&definition);
}
