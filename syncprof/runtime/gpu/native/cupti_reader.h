/* The thread that collects CUPTI's finished buffers. It never touches Python or CUDA.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Returns false if the thread does not start. Without `may_flush`, it only takes the
 * buffers that CUPTI gives back by itself. */
bool start_reader(int64_t *header, bool may_flush);
void stop_reader(void);
bool is_reader_running(void);

/* Sends the finished buffers, or with FORCED, all. Returns the time before which
 * nothing is outstanding. */
int64_t flush_buffers(uint32_t flags);

/* Returns whether CUPTI has ended itself, or refuses to flush. */
bool has_cupti_failed(void);

/* CUPTI calls this when it fails, and on the thread that captures a graph. */
void on_callback(void *unused, int domain, uint32_t what, const void *data);
