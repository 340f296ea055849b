/* The named sets of cases. Shapes are out x in. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "linear.h"
#include "reference/numbers.h"

void add_case(case_list *list, bench_case one) {
  bench_case *grown = realloc(list->cases, (list->count + 1) * sizeof one);
  if (!grown) {
    perror("thinmat-bench");
    exit(2);
  }
  list->cases = grown;
  list->cases[list->count++] = one;
}

static void add(case_list *list, int64_t out, int64_t in, int64_t tokens) {
  add_case(list, (bench_case){NULL, &linear_operation, out, in, tokens, 0.5});
}

#define FOR_EACH(value, ...) \
  for (const int64_t *(value) = (const int64_t[]){__VA_ARGS__, 0}; *(value); (value)++)

/* Llama-3-8B's layers, with q, k and v fused, and gate and up. */
static void add_llama(case_list *list, int64_t tokens) {
  add(list, 6144, 4096, tokens);
  add(list, 4096, 4096, tokens);
  add(list, 28672, 4096, tokens);
  add(list, 4096, 14336, tokens);
}

static void decode(case_list *list) { add_llama(list, 1); }

static void batch(case_list *list) {
  FOR_EACH(tokens, 16, 64, 128, 512) { add_llama(list, *tokens); }
}

static void opt_175b(case_list *list) {
  add(list, 12288, 12288, 2048);
  add(list, 49152, 12288, 2048);
  add(list, 12288, 49152, 2048);
}

static void prefill(case_list *list) {
  add_llama(list, 4096);
  add(list, 3072, 10240, 3072);
  opt_175b(list);
}

/* A model's four layers, as out and in, from one token to a long prompt. */
static void add_model(case_list *list, const int64_t layers[4][2]) {
  FOR_EACH(tokens, 1, 16, 64, 256, 1024, 8192) {
    for (int at = 0; at < 4; at++) add(list, layers[at][0], layers[at][1], *tokens);
  }
}

static const int64_t qwen3_14b_layers[4][2] = {{7168, 5120}, {5120, 5120}, {34816, 5120}, {5120, 17408}};

static void qwen3_14b(case_list *list) { add_model(list, qwen3_14b_layers); }

static void gemma2_9b(case_list *list) {
  add_model(list, (const int64_t[][2]){{8192, 3584}, {3584, 4096}, {28672, 3584}, {3584, 14336}});
}

static void phi3_mini(case_list *list) {
  add_model(list, (const int64_t[][2]){{9216, 3072}, {3072, 3072}, {16384, 3072}, {3072, 8192}});
}

static void neox_20b(case_list *list) {
  add_model(list, (const int64_t[][2]){{18432, 6144}, {6144, 6144}, {24576, 6144}, {6144, 24576}});
}

static void awkward(case_list *list) {
  static const int64_t shapes[][2] = {{1024, 4096}, {14336, 4096}, {4864, 896},
                                      {7392, 8192}, {2048, 10944}, {50257, 768}};
  for (size_t at = 0; at < COUNT_OF(shapes); at++) {
    FOR_EACH(tokens, 1, 7, 33, 200, 1000) { add(list, shapes[at][0], shapes[at][1], *tokens); }
  }
}

static void llama3_activations(case_list *list) {
  static const int64_t shapes[][2] = {{16384, 13312}, {6560, 16384}, {32768, 22528},
                                      {11264, 32768}, {16384, 5632}, {2816, 16384}};
  for (size_t at = 0; at < COUNT_OF(shapes); at++) add(list, 4096, shapes[at][0], shapes[at][1]);
}

static void llama3_weights(case_list *list) {
  FOR_EACH(out, 16, 4096, 8192) {
    add(list, *out, 4096, 11008);
    add(list, *out, 4096, 4096);
    add(list, *out, 11008, 4096);
  }
}

static void bert_large(case_list *list) {
  FOR_EACH(out, 3072, 4096, 1024) { add(list, *out, 1024, 16384); }
  add(list, 1024, 4096, 16384);
}

static void vit_mlp(case_list *list) {
  add(list, 768, 3072, 50432);
  add(list, 3072, 768, 50432);
  add(list, 1280, 5120, 65792);
  add(list, 5120, 1280, 65792);
}

static void nvidia_fixed_k(case_list *list) {
  for (int64_t size = 3072; size <= 20480; size += 1024) add(list, size, 10240, size);
}

static void nvidia_fixed_mn(case_list *list) {
  for (int64_t in = 2560; in <= 20480; in += 1280) add(list, 10240, in, 10240);
}

static int64_t draw_by_logarithm(uint64_t *seed, double least, double most) {
  return (int64_t)(least * pow(most / least, (double)random_below(seed, 1000) / 1000));
}

bench_case random_case(uint64_t *seed, int64_t multiple) {
  for (;;) {
    bench_case one = {NULL, &linear_operation, .density = 0.5};
    one.out = round_up(draw_by_logarithm(seed, 512, 32768), multiple);
    one.in = round_up(draw_by_logarithm(seed, 512, 16384), multiple);
    one.tokens = draw_by_logarithm(seed, 1, 8192);
    if (one.out * one.in <= 1L << 27 && one.out * one.in * one.tokens <= 1L << 37) return one;
  }
}

/* Shapes that nobody chose, which show where a kernel or its estimate falls off a cliff. */
static void random_shapes(case_list *list) {
  uint64_t seed = 5;
  for (int at = 0; at < 200; at++) add_case(list, random_case(&seed, at % 2 ? 8 : 128));
}

/* A step is a forward and a backward pass. */
static void add_llama_steps(case_list *list, const bench_operation *step) {
  size_t first = list->count;
  add_llama(list, 8192);
  while (first < list->count) list->cases[first++].operation = step;
}

static void training(case_list *list) {
  add_case(list, (bench_case){NULL, &prune_and_pack_operation, 3072, 10240, 0, 0.5});
  add_case(list, (bench_case){NULL, &training_forward_operation, 3072, 10240, 3072, 0.5});
  add_llama_steps(list, &training_step_operation);
}

static void training_sizes(case_list *list) {
  FOR_EACH(width, 1024, 2048, 4096, 8192) {
    FOR_EACH(tokens, 512, 2048, 8192, 32768) {
      add_case(list, (bench_case){NULL, &training_step_operation, *width, *width, *tokens, 0.5});
    }
  }
}

static void training_inputs(case_list *list) { add_llama_steps(list, &activation_step_operation); }

static void add_prompts(case_list *list, const bench_operation *operation) {
  FOR_EACH(tokens, 512, 2048, 8192) {
    for (int at = 0; at < 4; at++)
      add_case(list,
               (bench_case){NULL, operation, qwen3_14b_layers[at][0], qwen3_14b_layers[at][1], *tokens, 0.5});
  }
}

static void inputs(case_list *list) { add_prompts(list, &inputs_operation); }
static void inputs_fp8(case_list *list) { add_prompts(list, &inputs_fp8_operation); }
static void inputs_fp8_promoted(case_list *list) { add_prompts(list, &inputs_fp8_promoted_operation); }

static void inputs_cpu(case_list *list) {
  FOR_EACH(tokens, 256, 1024) {
    add_case(list, (bench_case){NULL, &inputs_operation, 4096, 4096, *tokens, 0.5});
  }
}

static void cpu(case_list *list) {
  FOR_EACH(tokens, 1, 16, 256) {
    add(list, 4096, 4096, *tokens);
    add(list, 4096, 14336, *tokens);
  }
}

static const struct {
  const char *name;
  void (*add)(case_list *);
} suites[] = {
    {"decode", decode},
    {"batch", batch},
    {"prefill", prefill},
    {"qwen3-14b", qwen3_14b},
    {"gemma2-9b", gemma2_9b},
    {"phi3-mini", phi3_mini},
    {"neox-20b", neox_20b},
    {"awkward", awkward},
    {"random", random_shapes},
    {"llama3-8b-a", llama3_activations},
    {"llama3-8b-w", llama3_weights},
    {"opt-175b", opt_175b},
    {"bert-large", bert_large},
    {"vit-mlp", vit_mlp},
    {"nvidia-fixed-k", nvidia_fixed_k},
    {"nvidia-fixed-mn", nvidia_fixed_mn},
    {"training", training},
    {"training-sizes", training_sizes},
    {"training-inputs", training_inputs},
    {"inputs", inputs},
    {"inputs-fp8", inputs_fp8},
    {"inputs-fp8-promoted", inputs_fp8_promoted},
    {"inputs-cpu", inputs_cpu},
    {"experts", add_experts_suite},
    {"experts-fp8", add_experts_fp8_suite},
    {"experts-fp8-fp8", add_experts_fp8_fp8_suite},
    {"experts-int4", add_experts_int4_suite},
    {"experts-cpu", add_experts_cpu_suite},
    {"gather", gather_suite},
    {"threshold", threshold_suite},
    {"gather-cpu", gather_cpu_suite},
    {"block", add_block_suite},
    {"block-80", add_block_80_suite},
    {"block-random", add_block_random_suite},
    {"block-tensors", add_block_tensor_suite},
    {"block-cpu", add_block_cpu_suite},
    {"attention", add_attention_suite},
    {"attention-models", add_attention_models_suite},
    {"attention-cpu", add_attention_cpu_suite},
    {"cpu", cpu},
};

/* Names that stand for several suites. */
static const struct {
  const char *name, *members[4];
} groups[] = {
    {"default-gpu", {"decode", "batch", "prefill"}},
};

const char *suite_name(size_t index) {
  if (index < COUNT_OF(suites)) return suites[index].name;
  return index - COUNT_OF(suites) < COUNT_OF(groups) ? groups[index - COUNT_OF(suites)].name : NULL;
}

thin_status add_suite(case_list *list, const char *name) {
  size_t first = list->count, stem = 0;
  const bench_operation *linear = split_format_suffix(name, &stem);
  for (size_t at = 0; at < COUNT_OF(suites); at++) { /* a suite may name its own format */
    if (strcmp(name, suites[at].name) != 0) continue;
    stem = strlen(name);
    linear = &linear_operation;
  }
  for (size_t at = 0; at < COUNT_OF(groups); at++) {
    if (strcmp(name, groups[at].name) != 0) continue;
    for (const char *const *member = groups[at].members; *member; member++) TRY(add_suite(list, *member));
    return THIN_OK;
  }
  for (size_t at = 0; at < COUNT_OF(suites); at++) {
    if (strncmp(name, suites[at].name, stem) != 0 || suites[at].name[stem]) continue;
    suites[at].add(list);
    for (bench_case *one = list->cases + first; one < list->cases + list->count; one++) {
      one->suite = name;
      if (linear == &linear_operation) continue;
      if (one->operation != &linear_operation)
        return FAIL(THIN_INVALID, "suite '%s' has no quantised form", suites[at].name);
      one->operation = linear;
    }
    return THIN_OK;
  }
  return FAIL(THIN_INVALID, "there is no suite '%s'; --help lists them", name);
}
