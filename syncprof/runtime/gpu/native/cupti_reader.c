#include "cupti_reader.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include "../../native/system_clock.h"
#include "cupti_buffers.h"
#include "cupti_layout.h"
#include "cupti_library.h"
#include "cupti_records.h"

#define PENDING_WORK_TIMEOUT_NS 3500000000LL /* after a fatal signal */
enum { POLL_MS = 20, POLLS_PER_FLUSH = 5 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The reader calls CUPTI under `lock`, so a callback from CUPTI must not wait for that.
 */
static pthread_mutex_t graph_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static bool is_running;
static bool flushes_by_itself;
static bool has_failed;
static int64_t complete_until;

bool is_reader_running(void) {
    return LOAD(is_running);
}

bool has_cupti_failed(void) {
    return LOAD(has_failed);
}

/* Returns the time before which nothing is outstanding, which is at most `until`. */
static int64_t send_complete_buffers(int64_t until, bool is_forced) {
    size_t dropped = 0;
    cupti.ActivityGetNumDroppedRecords(NULL, 0, &dropped);
    Instant now = read_clocks();

    pthread_mutex_lock(&lock);
    calibrate(now);
    Buffer buffer;
    while (take_complete_buffer(&buffer, &until)) {
        add_records(buffer, is_forced);
        recycle_buffer(buffer.bytes);
    }
    put_row((Row){
        COMPLETE_ROW, until, now.ours, 0, {(int64_t)dropped, take_impossible_count()}});
    if (until > complete_until) {
        complete_until = until;
    }
    int64_t result = complete_until;
    pthread_mutex_unlock(&lock);
    return result;
}

int64_t flush_buffers(uint32_t flags) {
    int64_t until = monotonic_ns();
    if (cupti.ActivityFlushAll(flags) != 0) {
        STORE(has_failed, true);
    }
    return send_complete_buffers(until, flags == FORCED);
}

/* Tells the collector once the work that was queued before the signal has been sent. */
static void answer_fatal_signal(int64_t *header) {
    int64_t signalled_at = LOAD(header[SIGNALLED_AT]);
    bool is_complete = flush_buffers(0) >= signalled_at;
    if (is_complete || monotonic_ns() - signalled_at > PENDING_WORK_TIMEOUT_NS) {
        flush_buffers(FORCED);
        STORE(header[DEVICE_FLUSHED], 1);
    }
}

static void *read_until_stopped(void *argument) {
    int64_t *header = argument;
    for (uint64_t polls = 1; is_reader_running(); polls++) {
        poll(NULL, 0, POLL_MS);
        if (LOAD(header[FATAL_SIGNAL]) && !LOAD(header[DEVICE_FLUSHED])) {
            answer_fatal_signal(header);
        } else if (polls % POLLS_PER_FLUSH == 0 && flushes_by_itself) {
            flush_buffers(0);
        } else if (polls % POLLS_PER_FLUSH == 0) {
            send_complete_buffers(monotonic_ns(), false);
        }
    }
    return NULL;
}

bool start_reader(int64_t *header, bool may_flush) {
    flushes_by_itself = may_flush;
    STORE(has_failed, false);
    complete_until = 0;
    STORE(is_running, true);

    /* The program's signals are not for this thread. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, read_until_stopped, header) != 0) {
        STORE(is_running, false);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_reader_running();
}

void stop_reader(void) {
    pthread_mutex_lock(&graph_lock);
    STORE(is_running, false);
    pthread_mutex_unlock(&graph_lock);
    pthread_join(thread, NULL);
}

static bool read_node_id(const uint8_t *details, int offset, int64_t *id) {
    return cupti.GetGraphNodeId(FIELD(details, void *, offset), (uint64_t *)id) == 0;
}

/* torch destroys the captured graph later, so the ids are asked for now. */
static void on_graph_node(uint32_t what, const void *data) {
    const uint8_t *details = FIELD((const uint8_t *)data, uint8_t *, RESOURCE_DETAILS);
    int64_t node = 0;
    if (!details || !read_node_id(details, GRAPH_NODE, &node)) {
        return;
    }
    int64_t now = monotonic_ns();
    Row row;
    if (what == NODE_CLONED) {
        int64_t original = 0;
        if (!read_node_id(details, GRAPH_ORIGINAL_NODE, &original)) {
            return;
        }
        row = (Row){CLONE_ROW, now, now, 0, {node, original}};
    } else {
        uint32_t ident = (uint32_t)(uintptr_t)pthread_self();
        row = (Row){NODE_ROW, now, now, 0, {ident, node}};
    }
    pthread_mutex_lock(&graph_lock);
    if (is_reader_running()) {
        put_row(row);
    }
    pthread_mutex_unlock(&graph_lock);
}

void on_callback(void *unused, int domain, uint32_t what, const void *data) {
    if (domain == STATE_DOMAIN && what == FATAL_ERROR) {
        STORE(has_failed, true);
    } else if (domain == RESOURCE_DOMAIN && is_recording_process()) {
        on_graph_node(what, data);
    }
}
