#include "cupti_records.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../native/containers.h"
#include "../../native/system_clock.h"
#include "cupti_layout.h"
#include "cupti_library.h"

enum {
    CHECKED_RECORDS =
        200, /* the first calls and kernels tell whether the layout is right */
    MAX_NAME_LENGTH = 2000,
    MAX_DEVICES = 1024,
    MAX_IMPOSSIBLE_IN_A_ROW = 200,
    NO_DEVICE = -1,
};
#define SLACK_NS \
    1000000000LL /* a record further than this outside the recording makes no sense */
#define FNV_PRIME 0x100000001B3ull

static struct {
    Ring rows;
    Ring names;
    int64_t began;
    int64_t buffer_requested_at; /* of the records that are being added */
    bool is_forced;
    int64_t jump_seen_at; /* the latest of CUPTI's clock */
    int64_t last_record_time;
    int64_t last_work_time;
    int64_t impossible;
    int64_t impossible_in_a_row;
    int64_t impossible_since;
    int64_t calls_seen;
    int64_t work_seen;
    const char *problem;
} state;
static Table name_numbers;
/* CUPTI's callbacks put rows too, so this is never held across a call into it. */
static pthread_mutex_t rows_lock = PTHREAD_MUTEX_INITIALIZER;

bool open_records(Ring rows, Ring names, Instant now) {
    memset(&state, 0, sizeof state);
    state.rows = rows;
    state.names = names;
    state.began = now.ours;
    state.last_record_time = now.ours;
    state.last_work_time = now.ours;
    reset_clock(now);
    bool collector_has_names = names.control[RING_HEAD] != 0;
    if (!collector_has_names) {
        free(name_numbers.slots);
        name_numbers = (Table){NULL};
    }
    return name_numbers.slots || table_resize(&name_numbers, 1024);
}

const char *records_problem(void) {
    return LOAD(state.problem);
}

int64_t last_record_time(void) {
    return LOAD(state.last_record_time);
}

int64_t impossible_since(void) {
    return LOAD(state.impossible_since);
}

int64_t take_impossible_count(void) {
    int64_t count = state.impossible;
    state.impossible = 0;
    return count;
}

void calibrate(Instant now) {
    int64_t before = latest_instant().ours;
    int64_t jump = llabs(add_instant(now));
    if (jump) {
        state.jump_seen_at = now.ours;
        put_row((Row){CLOCK_STEP_ROW, before - jump, now.ours + jump});
    }
}

static int64_t read_32(const uint8_t *record, int offset) {
    return FIELD(record, uint32_t, offset);
}

static int64_t read_64(const uint8_t *record, int offset) {
    return FIELD(record, int64_t, offset);
}

/* Returns 0 for a time that is not set. */
static int64_t read_time(const uint8_t *record, int offset) {
    return to_our_time(FIELD(record, uint64_t, offset), state.buffer_requested_at);
}

void put_row(Row row) {
    pthread_mutex_lock(&rows_lock);
    ring_put(&state.rows, &row, sizeof row);
    pthread_mutex_unlock(&rows_lock);
}

static int32_t add_name(uint64_t key, int32_t extra, const char *name) {
    char text[MAX_NAME_LENGTH + 1];
    char *plain = demangle(name);
    snprintf(text, sizeof text, "%s", plain ? plain : name);
    free(plain);
    if (!ring_put(&state.names, text, (int64_t)strlen(text) + 1)) {
        return 0;
    }
    int32_t number = (int32_t)name_numbers.count + 1;
    if (!table_put(&name_numbers, key, extra, number)) {
        STORE(state.problem, "the reader ran out of memory");
    }
    return number;
}

static uint64_t hash_of(const char *text) {
    size_t length = strlen(text);
    uint64_t hash = length;
    size_t at = 0;
    for (; at + 8 <= length; at += 8) {
        uint64_t word;
        memcpy(&word, text + at, 8);
        hash = ((hash ^ word) * GOLDEN_RATIO) ^ (hash >> 29);
    }
    for (; at < length; at++) {
        hash = (hash ^ (uint8_t)text[at]) * FNV_PRIME;
    }
    return hash;
}

/* This goes by the text, since a name's address may be reused once its module is
 * unloaded. */
static int32_t work_name_number(const char *name) {
    uint64_t hash = hash_of(name);
    int32_t number = table_get(&name_numbers, hash, 0);
    return number ? number : add_name(hash, 0, name);
}

static int32_t call_name_number(int domain, uint32_t id) {
    int32_t number = table_get(&name_numbers, id, domain);
    if (number) {
        return number;
    }
    const char *name = call_name(domain, id);
    return add_name(id, domain, name ? name : "unknown");
}

static bool is_possible(int64_t start, int64_t end) {
    return start <= end && start >= state.began - SLACK_NS &&
           end <= latest_instant().ours + SLACK_NS;
}

static bool is_readable(const char *address) {
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t page = (uintptr_t)address / page_size * page_size;
    unsigned char is_resident;
    return mincore((void *)page, 1, &is_resident) == 0;
}

static void add_call(const uint8_t *record, int domain) {
    int64_t start = read_time(record, CALL_START);
    int64_t end = read_time(record, CALL_END);
    if (!start || !end) {
        return;
    }
    state.calls_seen++;
    if (!is_possible(start, end)) {
        if (state.calls_seen <= CHECKED_RECORDS) {
            STORE(state.problem, "its calls have impossible times");
        }
        state.impossible++;
        return;
    }
    if (end > state.last_record_time) {
        STORE(state.last_record_time, end);
    }
    int64_t correlation = read_32(record, CALL_CORRELATION);
    int64_t thread = read_32(record, CALL_THREAD);
    int32_t name = call_name_number(domain, FIELD(record, uint32_t, CALL_ID));
    put_row((Row){CALL_ROW, start, end, correlation, {thread, name}});
}

/* Where a record of GPU work has its fields. */
typedef struct {
    int start;
    int end;
    int correlation;
    int device;
    int stream;
    int node;
} WorkOffsets;

#define OFFSETS_OF(KIND)                                                            \
    (WorkOffsets) {                                                                 \
        KIND##_START, KIND##_END, KIND##_CORRELATION, KIND##_DEVICE, KIND##_STREAM, \
            KIND##_NODE                                                             \
    }

static void leave_out_work(void) {
    if (state.work_seen <= CHECKED_RECORDS) {
        STORE(state.problem, "its kernels have impossible times");
    }
    state.impossible++;
    state.impossible_in_a_row++;
    if (state.impossible_in_a_row == MAX_IMPOSSIBLE_IN_A_ROW &&
        !state.impossible_since) {
        STORE(state.impossible_since, state.last_work_time);
    }
}

static void add_work(const uint8_t *record, WorkOffsets offsets, const char *name) {
    int64_t start = read_time(record, offsets.start);
    int64_t end = read_time(record, offsets.end);
    int64_t device = read_32(record, offsets.device);
    bool is_unfinished = !start || !end;
    if (is_unfinished && state.is_forced) {
        return;
    }
    state.work_seen++;
    if (is_unfinished || !is_possible(start, end)) {
        leave_out_work();
        return;
    }
    state.impossible_in_a_row = 0;
    state.last_work_time = end;
    bool is_checked = state.work_seen <= CHECKED_RECORDS;
    if (is_checked && (device >= MAX_DEVICES || (name && !is_readable(name)))) {
        STORE(state.problem, "its kernels have impossible fields");
        return;
    }
    int64_t correlation = read_32(record, offsets.correlation);
    int64_t stream = read_32(record, offsets.stream);
    int32_t number = work_name_number(name ? name : "unnamed");
    int64_t node = read_64(record, offsets.node);
    put_row((Row){WORK_ROW, start, end, correlation, {device, stream, number, node}});
}

/* Names a copy as torch.profiler does. */
static const char *copy_name(const uint8_t *record) {
    if (record[COPY_KIND] == HOST_TO_DEVICE) {
        return record[COPY_FROM] == PINNED ? "Memcpy HtoD (Pinned -> Device)"
                                           : "Memcpy HtoD (Pageable -> Device)";
    }
    if (record[COPY_KIND] == DEVICE_TO_HOST) {
        return record[COPY_TO] == PINNED ? "Memcpy DtoH (Device -> Pinned)"
                                         : "Memcpy DtoH (Device -> Pageable)";
    }
    return "Memcpy DtoD (Device -> Device)";
}

static void add_overhead(const uint8_t *record) {
    int64_t kind = read_32(record, OVERHEAD_KIND);
    int64_t start = read_time(record, OVERHEAD_START);
    int64_t end = read_time(record, OVERHEAD_END);
    bool has_more_kinds = cupti.version >= CUDA_12_4;
    bool is_loading =
        has_more_kinds && (kind == MODULE_LOADING || kind == FUNCTION_LOADING);
    if (kind == COMPILING || is_loading) {
        put_row((Row){LOADING_ROW, start, end});
    }
    if (kind == BUFFER_REQUEST && is_possible(start, end)) {
        put_row((Row){BUFFER_ROW, start, end, 0, {read_32(record, OVERHEAD_THREAD)}});
    }
    /* An odd stall is left out, with its data unfreed. */
    if (has_more_kinds && kind == QUEUE_FULL && is_possible(start, end)) {
        put_row((Row){STALL_ROW, start, end, read_32(record, OVERHEAD_CORRELATION)});
        free(FIELD(record, void *, OVERHEAD_DATA));
    }
}

/* An event's id is reused, but the number of its recording is not. */
static int64_t read_event(const uint8_t *record, int id_offset, int recording_offset) {
    if (cupti.version >= CUDA_12_8) {
        return read_64(record, recording_offset);
    }
    return read_32(record, id_offset);
}

static void add_sync(const uint8_t *record) {
    int64_t start = read_time(record, SYNC_START);
    int64_t end = read_time(record, SYNC_END);
    int64_t correlation = read_32(record, SYNC_CORRELATION);
    int64_t stream = read_32(record, SYNC_STREAM);
    int64_t event = read_event(record, SYNC_EVENT, SYNC_RECORDING);
    put_row((Row){SYNC_ROW, start, end, correlation, {NO_DEVICE, stream, event}});
}

static void add_event(const uint8_t *record) {
    int64_t now = latest_instant().ours;
    int64_t correlation = read_32(record, EVENT_CORRELATION);
    int64_t stream = read_32(record, EVENT_STREAM);
    int64_t event = read_event(record, EVENT_ID, EVENT_RECORDING);
    put_row((Row){EVENT_ROW, now, now, correlation, {NO_DEVICE, stream, event}});
}

static void add_record(const uint8_t *record) {
    uint32_t kind = FIELD(record, uint32_t, 0);
    switch (kind) {
    case RUNTIME:
        add_call(record, RUNTIME_DOMAIN);
        break;
    case DRIVER:
        add_call(record, DRIVER_DOMAIN);
        break;
    case KERNEL:
        add_work(record, OFFSETS_OF(KERNEL), FIELD(record, char *, KERNEL_NAME));
        break;
    case MEMCPY:
        add_work(record, OFFSETS_OF(COPY), copy_name(record));
        break;
    case MEMSET:
        add_work(record, OFFSETS_OF(MEMSET), "Memset (Device)");
        break;
    case PEER_COPY:
        add_work(record, OFFSETS_OF(PEER), "Memcpy PtoP (Device -> Device)");
        break;
    case OVERHEAD:
        add_overhead(record);
        break;
    case SYNC:
        add_sync(record);
        break;
    case EVENT:
        add_event(record);
        break;
    }
}

void add_records(Buffer buffer, bool is_forced) {
    state.buffer_requested_at = buffer.requested_at;
    state.is_forced = is_forced;
    /* CUPTI interpolates device times, so a jump can spoil all of a buffer's. */
    if (buffer.requested_at < state.jump_seen_at) {
        put_row((Row){CLOCK_STEP_ROW, buffer.requested_at, latest_instant().ours});
    }
    uint8_t *record = NULL;
    while (buffer.used && !state.problem) {
        Result result = cupti.ActivityGetNextRecord(buffer.bytes, buffer.used, &record);
        if (result != 0) {
            if (result != NO_MORE_RECORDS && !state.calls_seen) {
                STORE(state.problem, "its records cannot be read");
            }
            return;
        }
        add_record(record);
    }
}
