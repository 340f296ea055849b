#include "core/dtype.h"

static const struct {
  const char *name;
  int bytes;
} traits[] = {
    [0] = {"no known type", 0}, [THIN_F32] = {"fp32", 4}, [THIN_F16] = {"fp16", 2},
    [THIN_BF16] = {"bf16", 2},  [THIN_U8] = {"uint8", 1}, [THIN_I32] = {"int32", 4},
    [THIN_I64] = {"int64", 8},  [THIN_I8] = {"int8", 1},  [THIN_F8_E4M3] = {"fp8", 1},
    [THIN_I4] = {"int4", 0},
};

static size_t row_of(thin_dtype dtype) { return (size_t)dtype < COUNT_OF(traits) ? (size_t)dtype : 0; }

int dtype_bytes(thin_dtype dtype) { return traits[row_of(dtype)].bytes; }

const char *dtype_name(thin_dtype dtype) { return traits[row_of(dtype)].name; }
