/* The functions of the CUPTI that torch has loaded. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int Result; /* 0 for success */
typedef void (*OnCallback)(void *user, int domain, uint32_t id, const void *data);
typedef void (*OnBufferRequested)(uint8_t **bytes, size_t *size, size_t *max_records);
typedef void (*OnBufferCompleted)(void *context, uint32_t stream, uint8_t *bytes,
                                  size_t size, size_t used);

typedef struct {
    uint32_t version; /* 0 until it is found */
    Result (*GetVersion)(uint32_t *);
    Result (*GetTimestamp)(uint64_t *);
    Result (*Subscribe)(void **, OnCallback, void *);
    Result (*Unsubscribe)(void *);
    Result (*EnableCallback)(uint32_t, void *, int, uint32_t);
    Result (*GetCallbackName)(int, uint32_t, const char **);
    Result (*GetThreadIdType)(int *);
    Result (*ActivityRegisterCallbacks)(OnBufferRequested, OnBufferCompleted);
    Result (*ActivityEnable)(int);
    Result (*ActivityDisable)(int);
    Result (*ActivityFlushAll)(uint32_t);
    Result (*ActivityGetNextRecord)(uint8_t *, size_t, uint8_t **);
    Result (*ActivityGetNumDroppedRecords)(void *, uint32_t, size_t *);

    /* These may be NULL. */
    Result (*ActivityEnableRuntimeApi)(uint32_t, uint8_t);
    Result (*ActivityEnableDriverApi)(uint32_t, uint8_t);
    Result (*ActivityEnableAllSyncRecords)(uint8_t);
    Result (*GetResultString)(Result, const char **);
    Result (*GetGraphNodeId)(void *, uint64_t *);
} Cupti;

extern Cupti cupti;

/* Fills in `cupti`. Returns NULL, or why it cannot. */
const char *find_cupti(void);

/* Returns CUPTI's own name for an error. */
const char *result_name(Result result);

/* Returns NULL for an id that has no name. */
const char *call_name(int domain, uint32_t id);

/* Returns the plain form of a C++ name, for the caller to free, or NULL. */
char *demangle(const char *name);
