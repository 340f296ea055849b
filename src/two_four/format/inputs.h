/* What the CPU and the GPU share in pruning a layer's inputs, so that both keep the same values. */
#pragma once

#include <math.h>

#include "core/dtype.h"

/* Scores compare as unsigned numbers, which puts NaN on top. The order is that of thin_prune. */
HOST_DEVICE uint32_t score_of(float value, float importance) {
  return float_to_bits(fabsf(value) * fabsf(importance));
}

/* The places of a group's two kept values. */
typedef struct {
  uint32_t first, second;
} kept_places;

/* Each half of the group keeps its better value, unless both of one half beat both of the other. Ties go to
 * the earlier value. */
HOST_DEVICE kept_places places_of_best_two(const uint32_t *scores) {
  const uint32_t a = scores[0], b = scores[1], c = scores[2], d = scores[3];
  const bool is_all_low = (a < b ? a : b) >= (c > d ? c : d), is_all_high = (c < d ? c : d) > (a > b ? a : b);
  const uint32_t first_of_low = (is_all_low | (a >= b)) ? 0 : 1;
  const uint32_t last_of_high = (is_all_high | (d > c)) ? 3 : 2;
  const kept_places places = {is_all_high ? 2 : first_of_low, is_all_low ? 1 : last_of_high};
  return places;
}

HOST_DEVICE uint32_t nibble_of_places(kept_places places) { return places.first + 4 * places.second; }
