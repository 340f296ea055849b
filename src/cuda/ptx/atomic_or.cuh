// Setting bits of a word that other threads set too: atom.or.
#pragma once

#include "cuda/ptx/types.cuh"

DEVICE void atomic_or_shared(shared_address word, uint32_t bits) {
  atomicOr((unsigned *)__cvta_shared_to_generic(word), bits);
}
