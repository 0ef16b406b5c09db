/* Turns CUPTI's records into rows on our clock. All of it runs under `lock`. ipc/layout.py explains the rows. */
#include "../../ipc/ring.h"
#include "../containers.h"
#include "../system_clock.h"
#include "cupti_layout.h"

enum { CALL_ROW = 1, WORK_ROW = 2, SYNC_ROW = 3, EVENT_ROW = 4, STALL_ROW = 5, LOADING_ROW = 6 };
enum { COMPLETE_ROW = 7, NODE_ROW = 8, CLONE_ROW = 9 };
enum { CHECKED_RECORDS = 200, MAX_NAME = 2000, MAX_DEVICES = 1024 };
#define SLACK_NS 1000000000LL /* a record further than this outside the recording makes no sense */

typedef int Result;
static struct {
    Result (*GetVersion)(uint32_t *);
    Result (*GetTimestamp)(uint64_t *);
    Result (*Subscribe)(void **, void (*)(void *, int, uint32_t, const void *), void *);
    Result (*Unsubscribe)(void *);
    Result (*EnableCallback)(uint32_t, void *, int, uint32_t);
    Result (*GetCallbackName)(int, uint32_t, const char **);
    Result (*GetThreadIdType)(int *);
    Result (*ActivityRegisterCallbacks)(void (*)(uint8_t **, size_t *, size_t *),
                                        void (*)(void *, uint32_t, uint8_t *, size_t, size_t));
    Result (*ActivityEnable)(int);
    Result (*ActivityDisable)(int);
    Result (*ActivityFlushAll)(uint32_t);
    Result (*ActivityGetNextRecord)(uint8_t *, size_t, uint8_t **);
    Result (*ActivityGetNumDroppedRecords)(void *, uint32_t, size_t *);
    Result (*ActivityEnableRuntimeApi)(uint32_t, uint8_t); /* this and the next may be missing */
    Result (*GetGraphNodeId)(void *, uint64_t *);
} cupti;
static uint32_t version;
static char *(*demangle)(const char *, char *, size_t *, int *);

typedef struct { int64_t ours; uint64_t theirs; } Instant;
static struct {
    Ring rows, names;
    Table name_numbers;
    Instant first, latest;
    double rate;
    int64_t checked_calls, checked_work;
    const char *nonsense; /* what was wrong with the first records */
} out;

/* CUPTI's clock is whatever the last tool registered, and registering ours would harm the next. So it is measured. */
static Instant read_clocks(void) {
    Instant best = {0};
    int64_t narrowest = INT64_MAX;
    for (int attempt = 0; attempt < 5; attempt++) {
        uint64_t theirs = 0;
        int64_t before = monotonic_ns();
        cupti.GetTimestamp(&theirs);
        int64_t width = monotonic_ns() - before;
        if (width < narrowest) narrowest = width, best = (Instant){before + width / 2, theirs};
    }
    return best;
}

static void calibrate(Instant now) {
    double rate = (double)(now.ours - out.first.ours) / (double)(int64_t)(now.theirs - out.first.theirs);
    /* Once it is known to count nanoseconds, a step of the wall clock must not pass for a rate. */
    if (out.rate != 1) out.rate = rate > 0.999 && rate < 1.001 ? 1 : rate;
    out.latest = now;
}

#define FIELD(type, offset) (*(type const *)(record + (offset)))
#define U32(offset) ((int64_t)FIELD(uint32_t, offset))
#define U64(offset) ((int64_t)FIELD(uint64_t, offset))
#define TIME(offset) our_time(FIELD(uint64_t, offset))

static int64_t our_time(uint64_t theirs) {
    double since = (double)(int64_t)(theirs - out.latest.theirs) * out.rate;
    return theirs && since > -4e18 && since < 4e18 ? out.latest.ours + (int64_t)since : 0;
}

static void put_row(int64_t kind, int64_t start, int64_t end, int64_t correlation, int64_t a, int64_t b, int64_t c, int64_t d) {
    int64_t row[] = {kind, start, end, correlation, a, b, c, d};
    ring_put(&out.rows, row, sizeof row);
}

static int32_t add_name(uint64_t key, int32_t extra, const char *name) {
    char text[MAX_NAME + 1];
    int status;
    char *plain = demangle && !strncmp(name, "_Z", 2) ? demangle(name, NULL, NULL, &status) : NULL;
    snprintf(text, sizeof text, "%s", plain ? plain : name);
    free(plain);
    int32_t number = (int32_t)out.name_numbers.count + 1;
    if (!ring_put(&out.names, text, (int64_t)strlen(text) + 1)) return 0;
    if (!table_put(&out.name_numbers, key, extra, number)) out.nonsense = "the reader ran out of memory";
    return number;
}

/* By its text, since a name's address may be reused once its module is unloaded. */
static int32_t name_number(const char *name) {
    size_t length = strlen(name), at = 0;
    uint64_t hash = length, word;
    for (; at + 8 <= length; at += 8) memcpy(&word, name + at, 8), hash = ((hash ^ word) * 0x9E3779B97F4A7C15ull) ^ hash >> 29;
    for (; at < length; at++) hash = (hash ^ (uint8_t)name[at]) * 0x100000001B3ull;
    int32_t number = table_slot(&out.name_numbers, hash, 0)->index;
    return number ? number : add_name(hash, 0, name);
}

static int is_possible(int64_t start, int64_t end) {
    return start <= end && start >= out.first.ours - SLACK_NS && end <= out.latest.ours + SLACK_NS;
}

static int makes_sense(int64_t start, int64_t end, const char *otherwise) {
    if (!is_possible(start, end)) STORE(out.nonsense, otherwise);
    return !out.nonsense;
}

static int is_readable(const char *address) {
    unsigned char resident;
    return address && !mincore((void *)((uintptr_t)address & -(uintptr_t)sysconf(_SC_PAGESIZE)), 1, &resident);
}

static void add_call(const uint8_t *record, int domain) {
    int64_t start = TIME(CALL_START), end = TIME(CALL_END);
    uint32_t id = FIELD(uint32_t, CALL_ID);
    if (!start || !end) return;
    if (out.checked_calls++ < CHECKED_RECORDS && !makes_sense(start, end, "its calls have impossible times")) return;
    int32_t name = table_slot(&out.name_numbers, id, domain)->index;
    const char *text = NULL;
    if (!name) name = add_name(id, domain, !cupti.GetCallbackName(domain, id, &text) && text ? text : "unknown");
    put_row(CALL_ROW, start, end, U32(CALL_CORRELATION), U32(CALL_THREAD), name, 0, 0);
}

static void add_work(int64_t start, int64_t end, int64_t correlation, int64_t device, int64_t stream, const char *name, int64_t node) {
    if (!start || !end) return; /* a forced flush found it unfinished */
    if (out.checked_work++ < CHECKED_RECORDS) {
        if (device >= MAX_DEVICES || (name && !is_readable(name))) STORE(out.nonsense, "its kernels have impossible fields");
        if (!makes_sense(start, end, "its kernels have impossible times")) return;
    }
    put_row(WORK_ROW, start, end, correlation, device, stream, name_number(name ? name : "unnamed"), node);
}
#define ADD_WORK(KIND, name) \
    add_work(TIME(KIND##_START), TIME(KIND##_END), U32(KIND##_CORRELATION), U32(KIND##_DEVICE), U32(KIND##_STREAM), name, U64(KIND##_NODE))

/* As torch.profiler names them. */
static const char *copy_name(const uint8_t *record) {
    if (record[COPY_KIND] == HOST_TO_DEVICE)
        return record[COPY_FROM] == PINNED ? "Memcpy HtoD (Pinned -> Device)" : "Memcpy HtoD (Pageable -> Device)";
    if (record[COPY_KIND] == DEVICE_TO_HOST)
        return record[COPY_TO] == PINNED ? "Memcpy DtoH (Device -> Pinned)" : "Memcpy DtoH (Device -> Pageable)";
    return "Memcpy DtoD (Device -> Device)";
}

static void add_overhead(const uint8_t *record) {
    int64_t kind = U32(OVERHEAD_KIND), start = TIME(OVERHEAD_START), end = TIME(OVERHEAD_END);
    if (kind == COMPILING || (version >= CUDA_12_4 && (kind == MODULE_LOADING || kind == FUNCTION_LOADING)))
        put_row(LOADING_ROW, start, end, 0, 0, 0, 0, 0);
    /* One odd stall is left out, with its data unfreed. The first calls and kernels tell if the layout is wrong. */
    if (kind == QUEUE_FULL && version >= CUDA_12_4 && is_possible(start, end)) {
        put_row(STALL_ROW, start, end, U32(OVERHEAD_CORRELATION), 0, 0, 0, 0);
        free(FIELD(void *, OVERHEAD_DATA));
    }
}

static void add_record(const uint8_t *record) {
    int has_recordings = version >= CUDA_12_8; /* an event's id is reused, but the number of its recording is not */
    switch (FIELD(uint32_t, 0)) {
        case RUNTIME: return add_call(record, RUNTIME_DOMAIN);
        case DRIVER: return add_call(record, DRIVER_DOMAIN);
        case KERNEL: return ADD_WORK(KERNEL, FIELD(char *, KERNEL_NAME));
        case MEMCPY: return ADD_WORK(COPY, copy_name(record));
        case MEMSET: return ADD_WORK(MEMSET, "Memset (Device)");
        case PEER_COPY: return ADD_WORK(PEER, "Memcpy PtoP (Device -> Device)");
        case OVERHEAD: return add_overhead(record);
        case SYNC:
            return put_row(SYNC_ROW, TIME(SYNC_START), TIME(SYNC_END), U32(SYNC_CORRELATION), -1, U32(SYNC_STREAM),
                           has_recordings ? U64(SYNC_RECORDING) : U32(SYNC_EVENT), 0);
        case EVENT:
            return put_row(EVENT_ROW, out.latest.ours, out.latest.ours, U32(EVENT_CORRELATION), -1, U32(EVENT_STREAM),
                           has_recordings ? U64(EVENT_RECORDING) : U32(EVENT_ID), 0);
    }
}

static void add_records(uint8_t *buffer, size_t used) {
    uint8_t *record = NULL;
    Result result = 0;
    while (used && !out.nonsense && !(result = cupti.ActivityGetNextRecord(buffer, used, &record))) add_record(record);
    if (result && result != NO_MORE_RECORDS && !out.checked_calls) STORE(out.nonsense, "its records cannot be read");
}
