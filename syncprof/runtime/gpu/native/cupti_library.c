#define _GNU_SOURCE
#include "cupti_library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>

Cupti cupti;
static char *(*cxa_demangle)(const char *, char *, size_t *, int *);

/* A result other than 0 ends the search. */
static int note_path_of_cupti(struct dl_phdr_info *library, size_t size, void *path) {
    const char *slash = strrchr(library->dlpi_name, '/');
    const char *file = slash ? slash + 1 : library->dlpi_name;
    if (strncmp(file, "libcupti", strlen("libcupti")) != 0) {
        return 0;
    }
    *(const char **)path = library->dlpi_name;
    return 1;
}

static bool find_function(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static bool find_functions(void *library) {
#define FIND(name) find_function(library, "cupti" #name, &cupti.name)
    FIND(ActivityEnableRuntimeApi);
    FIND(ActivityEnableDriverApi);
    FIND(ActivityEnableAllSyncRecords);
    FIND(GetResultString);
    FIND(GetGraphNodeId);
    return FIND(GetVersion) && FIND(GetTimestamp) && FIND(Subscribe) &&
           FIND(Unsubscribe) && FIND(EnableCallback) && FIND(GetCallbackName) &&
           FIND(GetThreadIdType) && FIND(ActivityRegisterCallbacks) &&
           FIND(ActivityEnable) && FIND(ActivityDisable) && FIND(ActivityFlushAll) &&
           FIND(ActivityGetNextRecord) && FIND(ActivityGetNumDroppedRecords);
#undef FIND
}

const char *find_cupti(void) {
    const char *path = NULL;
    dl_iterate_phdr(note_path_of_cupti, &path);
    void *library = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) {
        return "torch has not loaded CUPTI as a library";
    }
    if (!find_functions(library)) {
        return "this CUPTI lacks a function that is needed";
    }
    if (cupti.GetVersion(&cupti.version) != 0) {
        return "CUPTI gives no version";
    }
    void *cxx = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (cxx) {
        find_function(cxx, "__cxa_demangle", &cxa_demangle);
    }
    return NULL;
}

const char *result_name(Result result) {
    const char *name = NULL;
    if (cupti.GetResultString) {
        cupti.GetResultString(result, &name);
    }
    return name ? name : "an unknown error";
}

const char *call_name(int domain, uint32_t id) {
    const char *name = NULL;
    return cupti.GetCallbackName(domain, id, &name) == 0 ? name : NULL;
}

char *demangle(const char *name) {
    if (!cxa_demangle || strncmp(name, "_Z", 2) != 0) {
        return NULL;
    }
    int status;
    return cxa_demangle(name, NULL, NULL, &status);
}
