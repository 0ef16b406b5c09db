/* Which calls into CUDA are recorded. A launch makes a dozen others that tell nothing.
 */
#pragma once

/* Call this once the kinds for runtime and driver calls are on. */
void leave_out_unused_calls(void);

/* Undoes what would last into another tool's recording. */
void restore_defaults(void);
