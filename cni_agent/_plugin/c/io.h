/* Reads and writes that end at a deadline. Times are milliseconds on the monotonic clock. */
#ifndef IO_H
#define IO_H

#include <stdbool.h>
#include <stdint.h>

#include "text.h"

#define MAX_INPUT_MIB 4

int64_t now_ms(void);
void pause_ms(int64_t duration);

/* Each of these returns 0 or an errno value: ETIMEDOUT at the deadline. */
int wait_for(int fd, short events, int64_t deadline);

/* Reads to the end of the input or, for `one_line`, to a newline. EFBIG past MAX_INPUT_MIB. */
int read_until(int fd, struct text *into, bool one_line, int64_t deadline);

int write_all(int fd, const struct text *text, int64_t deadline);

#endif
