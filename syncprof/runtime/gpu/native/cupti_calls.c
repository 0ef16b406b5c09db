#include "cupti_calls.h"

#include <stdbool.h>
#include <string.h>

#include "../../native/containers.h"
#include "cupti_layout.h"
#include "cupti_library.h"

enum { MAX_CALL_ID = 2048 };

/* The analysis looks only at calls with one of these in their names. */
static const char *const used_words[] = {
    "Launch",      "Memcpy",     "Memset",      "Synchronize",    "StreamWaitEvent",
    "EventRecord", "EventQuery", "StreamQuery", "BeginCapture",   "EndCapture",
    "Malloc",      "Alloc",      "Free",        "HostUnregister",
};

static bool is_used(const char *name) {
    for (size_t at = 0; at < LENGTH(used_words); at++) {
        if (strstr(name, used_words[at])) {
            return true;
        }
    }
    return false;
}

static void leave_out(int domain, Result (*enable)(uint32_t, uint8_t)) {
    for (uint32_t id = 1; enable && id < MAX_CALL_ID; id++) {
        const char *name = call_name(domain, id);
        if (name && !is_used(name)) {
            enable(id, 0);
        }
    }
}

void leave_out_unused_calls(void) {
    leave_out(RUNTIME_DOMAIN, cupti.ActivityEnableRuntimeApi);
    leave_out(DRIVER_DOMAIN, cupti.ActivityEnableDriverApi);
    /* A query of unfinished work would otherwise add a record of a sync. */
    if (cupti.ActivityEnableAllSyncRecords) {
        cupti.ActivityEnableAllSyncRecords(0);
    }
}

void restore_defaults(void) {
    if (cupti.ActivityEnableAllSyncRecords) {
        cupti.ActivityEnableAllSyncRecords(1);
    }
}
