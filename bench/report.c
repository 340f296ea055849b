#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda/host/device.h"

/* Users' scripts read these by name and by place, so new ones go at the end. */
// clang-format off
#define COLUMNS(TEXT, NUMBER) \
  TEXT(suite) TEXT(operation) NUMBER(out, "%.0f") NUMBER(in, "%.0f") NUMBER(tokens, "%.0f") \
  NUMBER(density, "%.6g") TEXT(dtype) TEXT(kernel) NUMBER(error, "%.3g") NUMBER(sparse_us, "%.3f") \
  NUMBER(sparse_spread, "%.4f") NUMBER(dense_us, "%.3f") NUMBER(dense_spread, "%.4f") NUMBER(speedup, "%.4f") \
  NUMBER(limit_share, "%.4f") TEXT(device) NUMBER(dense_fp8_us, "%.3f")
// clang-format on

#define TEXT_FIELD(name) const char *name;
#define NUMBER_FIELD(name, format) double name;
typedef struct {
  COLUMNS(TEXT_FIELD, NUMBER_FIELD)
} row;

#define TEXT_COLUMN(name) {#name, NULL, offsetof(row, name)},
#define NUMBER_COLUMN(name, format) {#name, format, offsetof(row, name)},
static const struct {
  const char *name, *format;
  size_t offset;
} columns[] = {COLUMNS(TEXT_COLUMN, NUMBER_COLUMN)};

struct report {
  FILE *table;
  const char *csv_path, *json_path;
  bool progress_shown;
  row *rows;
  size_t count, wrong;
};

static bool is_standard_output(const char *path) { return path && strcmp(path, "-") == 0; }

static void write_json_text(FILE *file, const char *text) {
  fputc('"', file);
  for (; *text; text++) {
    bool is_special = *text == '"' || *text == '\\' || (unsigned char)*text < ' ';
    fprintf(file, is_special ? "\\u%04x" : "%c", *text);
  }
  fputc('"', file);
}

static void write_csv_text(FILE *file, const char *text) {
  bool quoted = strpbrk(text, ",\"\r\n") != NULL;
  if (quoted) fputc('"', file);
  if (*text && strchr("=+-@\t\r", *text))
    fputc('\'', file); /* or a spreadsheet would take it for a formula */
  for (; *text; text++) fprintf(file, *text == '"' ? "%c\"" : "%c", *text);
  if (quoted) fputc('"', file);
}

static void write_cell(FILE *file, const row *result, size_t column, bool json) {
  const void *field = (const char *)result + columns[column].offset;
  if (!columns[column].format) {
    (json ? write_json_text : write_csv_text)(file, *(const char *const *)field);
  } else if (isfinite(*(const double *)field)) {
    fprintf(file, columns[column].format, *(const double *)field);
  } else if (json) {
    fputs("null", file);
  }
}

static void write_csv(const bench *run, FILE *file) {
  for (size_t line = 0; line <= run->report->count; line++) {
    for (size_t column = 0; column < COUNT_OF(columns); column++) {
      if (line == 0) fputs(columns[column].name, file);
      if (line > 0) write_cell(file, &run->report->rows[line - 1], column, false);
      fputc(column + 1 < COUNT_OF(columns) ? ',' : '\n', file);
    }
  }
}

static void write_json_settings(const bench *run, FILE *file) {
  fprintf(file, "{\"thinmat\": \"%s\", \"device\": ", thin_version());
  write_json_text(file, thin_context_describe(run->context));
  fprintf(file, ", \"dtype\": \"%s\", \"threads\": %d,\n", dtype_name(run->dtype), run->threads);
  fprintf(file, " \"bytes_per_us\": %.0f, \"multiply_adds_per_us\": %.0f, \"cache_bytes\": %zu,\n",
          run->bytes_per_us, run->multiply_adds_per_us, run->cache_bytes);
  const cuda_device *gpu = run->context->cuda;
  if (!gpu) return;
  fprintf(
      file,
      " \"gpu\": {\"major\": %d, \"minor\": %d, \"shared_bytes\": %d, \"l2_bytes\": %d, \"cluster_slots\": [",
      gpu->major, gpu->minor, gpu->shared_bytes, gpu->l2_bytes);
  for (int size = 1; size <= MAX_CLUSTER; size++)
    fprintf(file, "%d%s", gpu->cluster_slots[size], size < MAX_CLUSTER ? ", " : "]},\n");
}

static void write_json(const bench *run, FILE *file) {
  write_json_settings(run, file);
  fputs(" \"dense\": ", file);
  write_json_text(file, run->dense ? run->dense->name : "");
  fputs(",\n \"rows\": [", file);
  for (size_t at = 0; at < run->report->count; at++) {
    fputs(at ? ",\n  {" : "\n  {", file);
    for (size_t column = 0; column < COUNT_OF(columns); column++) {
      fprintf(file, "%s\"%s\": ", column ? ", " : "", columns[column].name);
      write_cell(file, &run->report->rows[at], column, true);
    }
    fputc('}', file);
  }
  fputs("]}\n", file);
}

/* Writes beside the path and renames. With no writer, it only finds out whether that would work. */
static thin_status write_file(const bench *run, const char *path, void (*writer)(const bench *, FILE *)) {
  if (!path) return THIN_OK;
  if (is_standard_output(path)) {
    if (writer) writer(run, stdout);
    return fflush(stdout) == 0 ? THIN_OK : FAIL(THIN_INVALID, "cannot write the output: %s", strerror(errno));
  }
  struct stat existing;
  if (!*path || (stat(path, &existing) == 0 && !S_ISREG(existing.st_mode))) {
    return FAIL(THIN_INVALID, "cannot write '%s': it is not a regular file (use - for standard output)",
                path);
  }
  char temporary[4200];
  snprintf(temporary, sizeof temporary, "%s.%d.tmp", path, (int)getpid());
  FILE *file = fopen(temporary, "wx");
  if (!file) return FAIL(THIN_INVALID, "cannot write '%s': %s", path, strerror(errno));
  if (writer) writer(run, file);
  bool written = !ferror(file);
  written = fclose(file) == 0 && written && (!writer || rename(temporary, path) == 0);
  thin_status status = written ? THIN_OK : FAIL(THIN_INVALID, "cannot write '%s': %s", path, strerror(errno));
  remove(temporary);
  return status;
}

thin_status report_open(bench *run, const char *csv_path, const char *json_path) {
  if (csv_path && json_path && strcmp(csv_path, json_path) == 0)
    return FAIL(THIN_INVALID, "--csv and --json name the same file");
  report *made = run->report = calloc(1, sizeof *made);
  if (!made) return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  made->table = is_standard_output(csv_path) || is_standard_output(json_path) ? stderr : stdout;
  made->csv_path = csv_path;
  made->json_path = json_path;
  TRY(write_file(run, csv_path, NULL));
  return write_file(run, json_path, NULL);
}

static void clear_progress(report *out) {
  if (out->progress_shown) fputs("\r\033[K", stderr);
  out->progress_shown = false;
}

void report_close(bench *run) {
  if (!run->report) return;
  clear_progress(run->report);
  free(run->report->rows);
  free(run->report);
}

void report_header(bench *run, const char *why_no_dense) {
  FILE *table = run->report->table;
  fprintf(table, "thinmat %s, %s\ndevice: %s", thin_version(), dtype_name(run->dtype),
          thin_context_describe(run->context));
  if (!run->context->cuda) fprintf(table, ", %d threads", run->threads);
  fprintf(table, "\nlimits: %.0f GB/s and %.4g TFLOP/s, %s\n", run->bytes_per_us * 1e-3,
          run->multiply_adds_per_us * 2e-6,
          run->context->cuda ? "at the specified peak clocks" : "as measured just now");
  fprintf(table, "dense:  %s%s\n", run->dense ? run->dense->name : "none: ", run->dense ? "" : why_no_dense);
  fputs("error is a share of the allowed bound; +- is the interquartile range\n\n", table);
  fprintf(table, "%-15s %6s %6s %6s %7s %6s %17s %17s %8s %6s  %-21s %s\n", "suite", "out", "in", "tokens",
          "density", "error", "sparse us", "dense us", "speed-up", "limit", "kernel", "operation");
  fflush(table);
}

void report_progress(const bench *run, const case_list *list, size_t index) {
  if (!isatty(STDERR_FILENO)) return;
  const bench_case *next = &list->cases[index];
  clear_progress(run->report);
  fprintf(stderr, "[%zu/%zu] %s %" PRId64 " x %" PRId64 ", %" PRId64 " tokens", index + 1, list->count,
          next->suite, next->out, next->in, next->tokens);
  run->report->progress_shown = true;
}

void report_row(bench *run, const measurement *result) {
  report *out = run->report;
  const bench_case *shape = result->shape;
  double us = result->sparse->median_us, dense_us = result->dense ? result->dense->median_us : NAN;
  double limit_us =
      fmax(result->bytes / run->bytes_per_us, result->multiply_adds / run->multiply_adds_per_us);
  row made = {shape->suite,
              shape->operation->name,
              (double)shape->out,
              (double)shape->in,
              (double)shape->tokens,
              shape->density,
              dtype_name(run->dtype),
              result->kernel,
              result->error,
              us,
              result->sparse->spread,
              dense_us,
              result->dense ? result->dense->spread : NAN,
              dense_us / us,
              limit_us / us,
              thin_context_describe(run->context),
              result->dense_fp8 ? result->dense_fp8->median_us : NAN};
  bool is_right = made.error <= 1;
  out->wrong += !is_right;
  row *grown = realloc(out->rows, (out->count + 1) * sizeof made);
  if (!grown) {
    perror("thinmat-bench");
    exit(2);
  }
  out->rows = grown;
  out->rows[out->count++] = made;

  clear_progress(out);
  fprintf(out->table, "%-15s %6.0f %6.0f %6.0f %7.3g %6.2f %10.1f +-%3.0f%% ", made.suite, made.out, made.in,
          made.tokens, made.density, made.error, us, 100 * made.sparse_spread);
  if (result->dense) {
    fprintf(out->table, "%10.1f +-%3.0f%% %7.2fx", dense_us, 100 * made.dense_spread, made.speedup);
  } else {
    fprintf(out->table, "%17s %8s", "-", "-");
  }
  fprintf(out->table, " %5.0f%%  %-21s %s", 100 * made.limit_share, made.kernel, made.operation);
  if (result->dense_fp8)
    fprintf(out->table, "  (dense fp8: %.1f us, %.2fx)", made.dense_fp8_us, made.dense_fp8_us / us);
  fputs(is_right ? "\n" : "  WRONG\n", out->table);
  fflush(out->table);
}

size_t report_wrong_count(const bench *run) { return run->report->wrong; }

static void print_summaries(const report *out) {
  fputc('\n', out->table);
  for (size_t first = 0, end; first < out->count; first = end) {
    double logs = 0, fp8_logs = 0, worst = INFINITY;
    for (end = first; end < out->count && out->rows[end].suite == out->rows[first].suite; end++) {
      logs += log(out->rows[end].speedup);
      fp8_logs += log(out->rows[end].dense_fp8_us / out->rows[end].sparse_us);
      worst = fmin(worst, out->rows[end].speedup);
    }
    if (!isfinite(logs)) continue;
    fprintf(out->table, "%s: geometric mean %.2fx dense, worst %.2fx", out->rows[first].suite,
            exp(logs / (double)(end - first)), worst);
    if (isfinite(fp8_logs)) fprintf(out->table, "; %.2fx dense fp8", exp(fp8_logs / (double)(end - first)));
    fputc('\n', out->table);
  }
}

thin_status report_finish(bench *run) {
  clear_progress(run->report);
  if (run->report->count == 0) return THIN_OK;
  print_summaries(run->report);
  TRY(write_file(run, run->report->csv_path, write_csv));
  return write_file(run, run->report->json_path, write_json);
}

void report_listing(const bench *run, const case_list *list) {
  write_json_settings(run, stdout);
  fputs(" \"columns\": [", stdout);
  for (size_t at = 0; at < COUNT_OF(columns); at++) printf("%s\"%s\"", at ? ", " : "", columns[at].name);
  fputs("],\n \"cases\": [", stdout);
  for (size_t at = 0; at < list->count; at++) {
    const bench_case *one = &list->cases[at];
    printf("%s\n  {\"suite\": \"%s\", \"operation\": \"%s\", \"out\": %" PRId64 ", \"in\": %" PRId64
           ", \"tokens\": %" PRId64 ", \"density\": %.6g}",
           at ? "," : "", one->suite, one->operation->name, one->out, one->in, one->tokens, one->density);
  }
  puts("]}");
}
