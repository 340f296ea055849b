/* The cost model of grouped products. The experts that get tokens take about as long as one weight with all
 * their rows, on one expert's tokens. How many those are varies, so this averages over their spread. */
#include "two_four/gpu/grouped/launch.h"

/* The means of a normal distribution's quarters. */
enum { QUARTERS = 4 };
static const double deviations[QUARTERS] = {-1.3, -0.3, 0.3, 1.3};

double grouped_cost(const kernel_job *job, int tile_rows, double (*plain_cost)(const kernel_job *)) {
  linear_problem p = *(const linear_problem *)job->problem;
  const double experts = (double)p.experts, tokens = (double)p.tokens;
  const int64_t busy = larger(1, llround(experts * (1 - pow(1 - 1 / experts, tokens))));
  const double mean = tokens / (double)busy;
  p.experts = 0;
  p.rows = busy * round_up(p.rows, tile_rows);
  p.y.shape[1] *= busy;
  const kernel_job plain = {job->context, &p, .config = job->config};
  double total = 0;
  for (int at = 0; at < QUARTERS; at++) {
    p.tokens = larger(1, llround(mean + deviations[at] * sqrt(mean - mean / (double)busy)));
    total += plain_cost(&plain) / QUARTERS;
  }
  return total;
}
