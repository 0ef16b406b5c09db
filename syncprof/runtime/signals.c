/* SIGTERM and SIGHUP: ask the collector to save, print its report, and die as the program would have.

   This is in C because Python runs no handler inside a collective or a sync, and because
   signal.getsignal() must go on showing the default. It makes only async-signal-safe calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "module.h"
#include "../ipc/ring.h"
#include "system_clock.h"

enum { COLLECTOR_PID = 0, HEARTBEAT = 1, FATAL_SIGNAL = 2, SIGNALLED_AT = 3, FINAL_REPORT_LENGTH = 5 };
#define PATIENCE_NS 20000000000LL /* Slurm and Kubernetes allow 30 s */
#define SILENCE_NS 3000000000LL   /* of a collector that is dead or stopped */
#define WRITE_MS 500

static const int numbers[] = {SIGTERM, SIGHUP};
static Py_buffer header_view, words_view;
static int64_t *volatile header;
static pid_t owner;

static void print(const char *text, int64_t length) {
    struct pollfd stream = {STDERR_FILENO, POLLOUT, 0};
    if (fcntl(STDERR_FILENO, F_GETFD)) return; /* it is closed, or the program has opened a file in its place */
    while (length > 0 && poll(&stream, 1, WRITE_MS) > 0) {
        ssize_t written = write(STDERR_FILENO, text, length < 512 ? (size_t)length : 512);
        if (written <= 0) return;
        text += written, length -= written;
    }
}

static void wait_for_collector(int64_t *words, int number) {
    int64_t start = monotonic_ns(), unset = 0;
    if (__atomic_compare_exchange_n(&words[SIGNALLED_AT], &unset, start, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        STORE(words[FATAL_SIGNAL], number);
    for (int64_t now = start; now - start < PATIENCE_NS; now = monotonic_ns()) {
        int64_t length = LOAD(words[FINAL_REPORT_LENGTH]), collector = LOAD(words[COLLECTOR_PID]);
        if (length && !unset) print(words_view.buf, length - 1);
        if (length && unset) poll(NULL, 0, WRITE_MS); /* another thread got a signal first, and prints */
        if (length || collector <= 0 || kill((pid_t)collector, 0) || now - LOAD(words[HEARTBEAT]) > SILENCE_NS) return;
        poll(NULL, 0, 2);
    }
}

static void on_signal(int number) {
    /* A later handler in C may pass the signal on to us. It decides whether the program ends. */
    struct sigaction current;
    if (sigaction(number, NULL, &current) || current.sa_handler != on_signal) return;
    int64_t *words = header;
    if (words && getpid() == owner) wait_for_collector(words, number);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    raise(number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

static void replace_handlers(void (*old)(int), void (*new)(int)) {
    for (size_t at = 0; at < sizeof numbers / sizeof *numbers; at++) {
        struct sigaction action;
        if (sigaction(numbers[at], NULL, &action) || action.sa_handler != old) continue;
        action.sa_handler = new;
        action.sa_flags = SA_ONSTACK;
        sigfillset(&action.sa_mask);
        sigaction(numbers[at], &action, NULL);
    }
}

static void restore_defaults(void) {
    header = NULL;
    replace_handlers(on_signal, SIG_DFL);
}

static PyObject *disarm(PyObject *module, PyObject *unused) {
    restore_defaults();
    PyBuffer_Release(&header_view);
    PyBuffer_Release(&words_view);
    Py_RETURN_NONE;
}

static PyObject *arm(PyObject *module, PyObject *arguments) {
    if (!header) {
        Py_DECREF(disarm(module, NULL));
        if (!PyArg_ParseTuple(arguments, "w*w*", &header_view, &words_view)) return NULL;
        owner = getpid();
        header = header_view.buf;
    }
    replace_handlers(SIG_DFL, on_signal);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_VARARGS, "arm(header, final_report): take those of the signals that have their default action"},
    {"disarm", disarm, METH_NOARGS, "Give them back."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_signals", NULL, -1, methods};

PyMODINIT_FUNC PyInit__signals(void) {
    pthread_atfork(NULL, NULL, restore_defaults);
    return create_module(&definition);
}
