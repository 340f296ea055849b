#pragma once

#include "core/common.h"
#include "thinmat.h"

/* Whether the library took the weight or layout that the bytes describe. Aborts if it then misbehaves. One
 * thread at a time may call it. */
bool validators_accept(const thin_context *context, const uint8_t *bytes, size_t count);
