#include "prune/ranking.h"

#include <inttypes.h>
#include <math.h>

#include "core/status.h"
#include "core/weights.h"

enum { CHUNK_LENGTH = 8192, MAX_CHUNKS = 512 };

static thin_status describe_unstructured(const thin_prune_options *settings, ranking *ranks) {
  TRY(check_sparsity(settings->sparsity));
  int64_t rows = ranks->weight.shape[0], columns = ranks->weight.shape[1];
  ranks->segments = settings->is_per_row ? rows : 1;
  ranks->segment_length = settings->is_per_row ? columns : rows * columns;
  if (ranks->segment_length > UINT32_MAX) {
    return FAIL(THIN_UNSUPPORTED, "weight has %" PRId64 " values, and fewer than 2^32 can be ranked together",
                ranks->segment_length);
  }
  ranks->removed = llround(settings->sparsity * (double)ranks->segment_length);
  ranks->chunks = smaller(divide_up(ranks->segment_length, CHUNK_LENGTH), MAX_CHUNKS);
  return THIN_OK;
}

thin_status describe_ranking(const thin_tensor *weight, const thin_prune_options *settings, ranking *ranks) {
  thin_pattern pattern = settings->pattern ? settings->pattern : THIN_2_4;
  if (pattern != THIN_2_4 && pattern != THIN_N_M && pattern != THIN_UNSTRUCTURED) {
    return FAIL(THIN_INVALID, "pattern is %d; these options are for 2:4, n:m and unstructured sparsity",
                (int)pattern);
  }
  if (pattern != THIN_N_M && (settings->kept || settings->group))
    return FAIL(THIN_INVALID, "kept and group are only for THIN_N_M");
  *ranks = (ranking){.weight = *weight};
  if (pattern == THIN_UNSTRUCTURED) return describe_unstructured(settings, ranks);
  if (settings->sparsity != 0 || settings->is_per_row)
    return FAIL(THIN_INVALID, "n:m takes neither sparsity nor is_per_row, since its groups decide");
  ranks->kept = pattern == THIN_2_4 ? 2 : settings->kept;
  ranks->group = pattern == THIN_2_4 ? 4 : settings->group;
  if (ranks->kept >= 1 && ranks->kept <= ranks->group && ranks->group <= MAX_GROUP) return THIN_OK;
  return FAIL(THIN_INVALID, "the pattern is %d:%d; expected 1 <= kept <= group <= %d", ranks->kept,
              ranks->group, MAX_GROUP);
}

size_t ranking_bytes(const kernel_job *job) {
  const ranking *ranks = job->problem;
  return (size_t)ranks->segments * (sizeof(cutoff) + (size_t)ranks->chunks * DIGITS * sizeof(uint32_t));
}

ranking ranking_in_workspace(const kernel_job *job) {
  ranking ranks = *(const ranking *)job->problem;
  if (ranks.group) return ranks;
  ranks.cutoffs = job->workspace;
  ranks.counts = (uint32_t *)(ranks.cutoffs + ranks.segments);
  return ranks;
}
