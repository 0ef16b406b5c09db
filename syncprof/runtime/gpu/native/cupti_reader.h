/* The thread that collects CUPTI's finished buffers. It never touches Python or CUDA.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Returns false if the thread does not start. */
bool start_reader(int64_t *header);
void stop_reader(void);
bool is_reader_running(void);

/* Sends the finished buffers, or with FORCED, all. Returns the time before which
 * nothing is outstanding. */
int64_t flush_buffers(uint32_t flags);

/* CUPTI calls this on the thread that captures a graph. */
void on_graph_node(void *unused, int domain, uint32_t what, const void *data);
