/* Pruning on the CPU. The dense algebra around these kernels takes far longer, so plain C serves. */
#include "cpu/cpu.h"
#include "prune/format/steps.h"
#include "prune/ranking.h"

enum { WIDTH = THIN_MAX_SWEEP_COLUMNS };

static double values_in(const ranking *ranks) {
  return (double)ranks->weight.shape[0] * (double)ranks->weight.shape[1];
}

static void count_digits(int64_t begin, int64_t end, void *argument) {
  const ranking ranks = *(const ranking *)argument;
  for (int64_t item = begin; item < end; item++) {
    int64_t segment = item / ranks.chunks, chunk = item % ranks.chunks, stop = chunk_start(&ranks, chunk + 1);
    cutoff found = cutoff_so_far(&ranks, segment);
    if (found.left == 0) continue;
    uint32_t *counts = memset(ranks.counts + item * DIGITS, 0, DIGITS * sizeof *counts);
    for (int64_t index = chunk_start(&ranks, chunk); index < stop; index++) {
      uint64_t digit = digit_at(&ranks, found, segment, index);
      if (digit < DIGITS) counts[digit]++;
    }
  }
}

static ranking with_cutoffs(const kernel_job *job) {
  ranking ranks = ranking_in_workspace(job);
  for (; !ranks.group && ranks.pass < PASSES; ranks.pass++) {
    cpu_parallel_for(job->context, ranks.segments * ranks.chunks, values_in(&ranks), count_digits, &ranks);
    for (int64_t segment = 0; segment < ranks.segments; segment++) {
      cutoff found = cutoff_so_far(&ranks, segment);
      for (int digit = 0; found.left > 0 && digit < DIGITS; digit++) total_digit(&ranks, segment, digit);
      ranks.cutoffs[segment] = narrowed(&ranks, found, segment);
    }
  }
  return ranks;
}

static void mask_rows(int64_t begin, int64_t end, void *argument) {
  const mask_problem p = *(const mask_problem *)argument;
  for (int64_t row = begin, pieces = pieces_in_row(&p.ranks); row < end; row++) {
    for (int64_t piece = 0; piece < pieces; piece++) mask_piece(&p, row, piece);
  }
}

static thin_status launch_mask(const kernel_job *job) {
  mask_problem p = *(const mask_problem *)job->problem;
  p.ranks = with_cutoffs(job);
  cpu_parallel_for(job->context, p.pruned.shape[0], values_in(&p.ranks), mask_rows, &p);
  return THIN_OK;
}

static void sweep_row(const sweep_problem *p, int64_t row) {
  const ranking *ranks = &p->ranks;
  int columns = (int)ranks->weight.shape[1];
  float values[WIDTH];
  for (int column = 0; column < columns; column++) values[column] = *float_in(&ranks->weight, row, column);
  for (int first = 0; first < columns; first += piece_length(ranks)) {
    int length = (int)smaller(piece_length(ranks), columns - first);
    uint64_t keys[MAX_GROUP];
    for (int at = 0; ranks->group && at < length; at++)
      keys[at] = key_of(ranks, values[first + at], first + at, at);
    uint64_t chosen =
        ranks->group ? highest_keys(keys, length, ranks->kept) : passes_cutoff(ranks, row, first);
    for (int column = first; column < first + length; column++, chosen >>= 1) {
      float value = settled(p, row, values[column], chosen & 1);
      float error = (values[column] - value) / *float_in(&p->factor, column, column);
      *float_in(&ranks->weight, row, column) = value;
      *float_in(&p->errors, row, column) = error;
      if (error == 0) continue;
      for (int later = column + 1; later < columns; later++)
        values[later] -= error * *float_in(&p->factor, column, later);
    }
  }
}

static void sweep_rows(int64_t begin, int64_t end, void *argument) {
  const sweep_problem p = *(const sweep_problem *)argument;
  for (int64_t row = begin; row < end; row++) sweep_row(&p, row);
}

static thin_status launch_sweep(const kernel_job *job) {
  sweep_problem p = *(const sweep_problem *)job->problem;
  p.ranks = with_cutoffs(job);
  cpu_parallel_for(job->context, p.errors.shape[0], values_in(&p.ranks) * WIDTH, sweep_rows, &p);
  return THIN_OK;
}

const kernel prune_plain_masks[] = {
    {.name = "plain_mask",
     .target = TARGET_PLAIN,
     .dtypes = DTYPES_FLOAT,
     .workspace = ranking_bytes,
     .launch = launch_mask},
    {0},
};

const kernel prune_plain_sweeps[] = {
    {.name = "plain_sweep",
     .target = TARGET_PLAIN,
     .dtypes = DTYPE_BIT(THIN_F32),
     .workspace = ranking_bytes,
     .launch = launch_sweep},
    {0},
};
