/* Sends steps to the collector. Very short ones go several to a row. */
#pragma once

#include "state.h"

void add_step(Recorder *self, size_t key, int64_t start, int64_t end, int32_t owner);

void send_pending_steps(Recorder *self);
