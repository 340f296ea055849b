/* thinmat-bench: checks and times thinmat's kernels beside the best dense library. */
#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cuda/host/device.h"
#include "linear.h"
#include "report.h"

enum {
  EXIT_WRONG_RESULT = 1,
  EXIT_ERROR = 2,
  DEFAULT_GPU_MILLISECONDS = 300,
  DEFAULT_CPU_MILLISECONDS = 2000
};

static const char usage[] =
    "usage: thinmat-bench [options]\n"
    "Checks and times sparse kernels beside cuBLASLt or OpenBLAS. With no options, it runs the main suites "
    "on the\n"
    "best device. It exits with 1 after a wrong result, and with 2 after any other error.\n\n"
    "  --suite NAME[,NAME]     suites to run; may be repeated\n"
    "  --shape OUTxINxTOKENS   one layer, such as 4096x4096x16; may be repeated\n"
    "  --dtype fp16|bf16|fp32  default: fp16 on a GPU, fp32 on the CPU\n"
    "  --device cpu|cuda[:N]   default: the first GPU, or else the CPU\n"
    "  --kernel PATTERN        force a kernel; with wildcards, time every one that matches\n"
    "  --threads N             CPU threads; default: all\n"
    "  --time-ms N             time spent on each contender; default: 300 on a GPU, 2000 on the CPU\n"
    "  --csv FILE, --json FILE also write the results there; - is standard output\n"
    "  --list                  print the cases as JSON, and run nothing\n"
    "  --help, --version\n\n"
    "A shape or a suite of linear layers takes a suffix for 8-bit weights: -fp8 or -int8 with a 16-bit x,\n"
    "-fp8-dynamic or -int8-dynamic with an x that the call rounds, and -fp8-fp8 or -int8-int8 with an 8-bit "
    "x.\n"
    "-int4 gives it int4 weights in groups of 128.\n\n"
    "suites:";

typedef struct {
  const char *device, *csv_path, *json_path;
  bool list_only, finished;
  case_list cases;
} arguments;

/* Reads a number that is followed by `end`, and moves past both. */
static bool read_number(const char **text, char end, int64_t least, int64_t most, int64_t *value) {
  char *after;
  *value = strtoll(*text, &after, 10);
  bool good = isdigit((unsigned char)**text) && *after == end && *value >= least && *value <= most;
  *text = after + 1;
  return good;
}

static thin_status parse_count(const char *flag, const char *text, int64_t most, int64_t *value) {
  const char *rest = text;
  if (read_number(&rest, '\0', 1, most, value)) return THIN_OK;
  return FAIL(THIN_INVALID, "%s takes a number from 1 to %" PRId64 ", not '%s'", flag, most, text);
}

static thin_status parse_shape(const char *text, case_list *cases) {
  size_t length;
  bench_case one = {.suite = "shape", .operation = split_format_suffix(text, &length), .density = 0.5};
  const char *rest = text;
  if (!read_number(&rest, 'x', 1, THIN_MAX_SIZE, &one.out) ||
      !read_number(&rest, 'x', 1, THIN_MAX_SIZE, &one.in) ||
      !read_number(&rest, text[length], 1, THIN_MAX_SIZE, &one.tokens) || rest != text + length + 1) {
    return FAIL(THIN_INVALID, "--shape takes OUTxINxTOKENS, each from 1 to 2^30, not '%s'", text);
  }
  add_case(cases, one);
  return THIN_OK;
}

static thin_status parse_dtype(const char *text, thin_dtype *dtype) {
  for (*dtype = THIN_F32; *dtype <= THIN_BF16; (*dtype)++) {
    if (strcmp(text, dtype_name(*dtype)) == 0) return THIN_OK;
  }
  return FAIL(THIN_INVALID, "--dtype takes fp16, bf16 or fp32, not '%s'", text);
}

static thin_status parse_option(int option, bench *run, arguments *given) {
  int64_t count = 0;
  switch (option) {
    case 's':
      for (char *name; (name = strsep(&optarg, ","));) TRY(add_suite(&given->cases, name));
      break;
    case 'x': return parse_shape(optarg, &given->cases);
    case 'y': return parse_dtype(optarg, &run->dtype);
    case 'd': given->device = optarg; break;
    case 'k': run->kernel_pattern = optarg; break;
    case 'c': given->csv_path = optarg; break;
    case 'j': given->json_path = optarg; break;
    case 'l': given->list_only = true; break;
    case 'n':
      TRY(parse_count("--threads", optarg, 1024, &count));
      run->threads = (int)count;
      break;
    case 't':
      TRY(parse_count("--time-ms", optarg, 600000, &count));
      run->milliseconds = (double)count;
      break;
    case 'h':
      fputs(usage, stdout);
      for (size_t at = 0; suite_name(at); at++) printf("%s%s", at % 8 ? " " : "\n  ", suite_name(at));
      given->finished = puts("");
      break;
    case 'v': given->finished = printf("thinmat-bench %s\n", thin_version()); break;
    default: return FAIL(THIN_INVALID, "see --help");
  }
  return THIN_OK;
}

static thin_status parse(int count, char **words, bench *run, arguments *given) {
  static const struct option options[] = {
      {"suite", 1, NULL, 's'},
      {"shape", 1, NULL, 'x'},
      {"dtype", 1, NULL, 'y'},
      {"device", 1, NULL, 'd'},
      {"kernel", 1, NULL, 'k'},
      {"threads", 1, NULL, 'n'},
      {"time-ms", 1, NULL, 't'},
      {"csv", 1, NULL, 'c'},
      {"json", 1, NULL, 'j'},
      {"list", 0, NULL, 'l'},
      {"help", 0, NULL, 'h'},
      {"version", 0, NULL, 'v'},
      {0},
  };
  for (int option; (option = getopt_long(count, words, "h", options, NULL)) != -1;)
    TRY(parse_option(option, run, given));
  return optind < count ? FAIL(THIN_INVALID, "unexpected argument '%s'; see --help", words[optind]) : THIN_OK;
}

/* Leaves `gpu` null if the CPU is the device. */
static thin_status open_gpu(const char *device, thin_dtype dtype, thin_context **gpu) {
  if (device ? strcmp(device, "cpu") == 0 : dtype == THIN_F32) return THIN_OK;
  int64_t index = 0;
  if (device && strcmp(device, "cuda") != 0) {
    const char *rest = strncmp(device, "cuda:", 5) == 0 ? device + 5 : "";
    if (!read_number(&rest, '\0', 0, INT32_MAX, &index)) {
      return FAIL(THIN_INVALID, "--device takes cpu, cuda or cuda:N, not '%s'", device);
    }
  }
  thin_context_options options = {.size = sizeof options, .device = THIN_CUDA, .index = (int32_t)index};
  thin_status status = thin_context_create(&options, gpu);
  if (device || status != THIN_UNSUPPORTED) return status;
  fprintf(stderr, "Using the CPU: %s.\n", thin_last_error());
  return THIN_OK;
}

static thin_status run_cases(bench *run, const case_list *cases) {
  for (size_t at = 0; at < cases->count; at++) {
    report_progress(run, cases, at);
    thin_status status = cases->cases[at].operation->run(run, &cases->cases[at]);
    case_release(run);
    TRY(status);
  }
  return THIN_OK;
}

static thin_status benchmark(bench *run, arguments *given) {
  bool on_gpu = run->context->cuda != NULL, switched;
  if (!run->dtype) run->dtype = on_gpu ? THIN_F16 : THIN_F32;
  if (run->milliseconds == 0)
    run->milliseconds = on_gpu ? DEFAULT_GPU_MILLISECONDS : DEFAULT_CPU_MILLISECONDS;
  if (given->cases.count == 0) TRY(add_suite(&given->cases, on_gpu ? "default-gpu" : "cpu"));
  TRY(report_open(run, given->csv_path, given->json_path));
  TRY(find_limits(run));
  if (given->list_only) {
    report_listing(run, &given->cases);
    return THIN_OK;
  }
  if (on_gpu) TRY(cuda_enter(run->context->cuda, &switched));
  TRY(timing_open(run));
  (on_gpu ? cublas_open : openblas_open)(run);
  report_header(run, thin_last_error());
  thin_status status = run_cases(run, &given->cases);
  TRY(report_finish(run)); /* what was measured before a failure is kept */
  return status;
}

static thin_status start(int count, char **words, bench *run, arguments *given, thin_context *contexts[2]) {
  TRY(parse(count, words, run, given));
  if (given->finished) return THIN_OK;
  thin_context_options options = {.size = sizeof options, .threads = run->threads};
  TRY(thin_context_create(&options, &contexts[0]));
  TRY(open_gpu(given->device, run->dtype, &contexts[1]));
  run->host = contexts[0];
  run->context = contexts[contexts[1] != NULL];
  return benchmark(run, given);
}

int main(int count, char **words) {
  bench run = {.threads = cpu_usable_cores()};
  arguments given = {0};
  thin_context *contexts[2] = {NULL, NULL};
  thin_status status = start(count, words, &run, &given, contexts);
  size_t wrong = run.report ? report_wrong_count(&run) : 0;
  report_close(&run);
  if (status != THIN_OK) fprintf(stderr, "thinmat-bench: %s\n", thin_last_error());
  if (wrong) fprintf(stderr, "thinmat-bench: %zu results are wrong\n", wrong);
  thin_context_destroy(contexts[0]);
  thin_context_destroy(contexts[1]);
  free(given.cases.cases);
  free(run.owned);
  if (wrong) return EXIT_WRONG_RESULT;
  return status == THIN_OK ? EXIT_SUCCESS : EXIT_ERROR;
}
