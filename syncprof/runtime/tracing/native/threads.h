/* Which line each thread is on, and the time that it spends there. */
#pragma once

#include "state.h"

enum {
    SHORT_NS =
        1000, /* nothing can be launched in less, so the log may merge such lines */
    MERGE_NS = 20000, /* the longest stretch that one row of the log may cover */
    CPU_SAMPLE_NS =
        200000, /* the CPU clock is slow to read: at most once in this time */
};

Thread *find_thread(Recorder *self, unsigned long ident);

/* Gives the process's CPU time to a line that ran long enough, and returns the present.
 */
int64_t sample_cpu(Recorder *self, Thread *thread);

/* Returns NULL if there is no room for another thread. */
static inline Thread *this_thread(Recorder *self) {
    unsigned long ident = PyThread_get_thread_ident();
    if (self->recent_thread && self->recent_thread->ident == ident) {
        return self->recent_thread;
    }
    self->recent_thread = find_thread(self, ident);
    return self->recent_thread;
}

/* Returns NULL for a thread that is not the latest to have run recorded code. */
static inline Thread *known_thread(const Recorder *self) {
    Thread *thread = self->recent_thread;
    return thread && thread->ident == PyThread_get_thread_ident() ? thread : NULL;
}

static inline Frame *innermost_frame(const Thread *thread) {
    return thread->frames.count ? &thread->frames.items[thread->frames.count - 1]
                                : NULL;
}

/* Gives the time so far to the thread's line, and returns the present. */
static inline int64_t charge(Recorder *self, Thread *thread, int64_t now) {
    if (self->failed_at) {
        return now;
    }
    if (now - thread->cpu_read_at >= CPU_SAMPLE_NS) {
        now = sample_cpu(self, thread);
    }
    Position *at = thread->at;
    if (!at->in_callback) {
        self->nodes[at->node].wall_ns += now - at->charged_until;
    }
    at->charged_until = now;
    return now;
}

/* Logs the line that the thread is leaving. */
static inline void log_line(Recorder *self, Thread *thread, int64_t now) {
    const Position *at = thread->at;
    bool is_short = now - at->line_start < SHORT_NS;
    bool is_merged = is_short && thread->last_was_short &&
                     at->line_start - thread->logged_at < MERGE_NS;
    if (!is_merged) {
        uint64_t thread_and_node = ((uint64_t)at->ident << 32) | (uint64_t)at->node;
        int64_t row[LINE_WORDS] = {at->line_start, (int64_t)thread_and_node,
                                   (int64_t)thread->tracing_ns};
        thread->tracing_ns = 0;
        ring_put(&self->lines, row, sizeof row);
        thread->logged_at = at->line_start;
    }
    thread->last_was_short = is_short;
}

static inline void mark(Recorder *self, int64_t time, int64_t activity, int64_t value) {
    int64_t row[] = {time, (uint32_t)PyThread_get_thread_ident(), activity, value};
    ring_put(&self->marks, row, sizeof row);
}
