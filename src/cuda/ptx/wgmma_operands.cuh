// Operand lists for wgmma, whose sums must each be named in the instruction. For each width N: the names of
// the sums, the sums themselves, and the names of the four operands that follow them.
#pragma once

// clang-format off
#define NAMES_N8 "%0, %1, %2, %3"
#define NAMES_N16 NAMES_N8 ", %4, %5, %6, %7"
#define NAMES_N32 NAMES_N16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_N48 NAMES_N32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_N64 NAMES_N48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_N80 NAMES_N64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_N96 NAMES_N80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_N112 NAMES_N96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_N128 NAMES_N112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_N144 NAMES_N128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_N160 NAMES_N144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_N176 NAMES_N160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_N192 NAMES_N176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_N208 NAMES_N192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_N224 NAMES_N208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_N240 NAMES_N224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_N256 NAMES_N240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[(at) + 1]), "+f"(sums[(at) + 2]), "+f"(sums[(at) + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4((at) + 4)
#define SUMS_N8 SUMS_4(0)
#define SUMS_N16 SUMS_8(0)
#define SUMS_N32 SUMS_N16, SUMS_8(8)
#define SUMS_N48 SUMS_N32, SUMS_8(16)
#define SUMS_N64 SUMS_N48, SUMS_8(24)
#define SUMS_N80 SUMS_N64, SUMS_8(32)
#define SUMS_N96 SUMS_N80, SUMS_8(40)
#define SUMS_N112 SUMS_N96, SUMS_8(48)
#define SUMS_N128 SUMS_N112, SUMS_8(56)
#define SUMS_N144 SUMS_N128, SUMS_8(64)
#define SUMS_N160 SUMS_N144, SUMS_8(72)
#define SUMS_N176 SUMS_N160, SUMS_8(80)
#define SUMS_N192 SUMS_N176, SUMS_8(88)
#define SUMS_N208 SUMS_N192, SUMS_8(96)
#define SUMS_N224 SUMS_N208, SUMS_8(104)
#define SUMS_N240 SUMS_N224, SUMS_8(112)
#define SUMS_N256 SUMS_N240, SUMS_8(120)

#define FOR_EACH_WGMMA_WIDTH(X) \
  X(8, "%4, %5", "%6, %7") \
  X(16, "%8, %9", "%10, %11") \
  X(32, "%16, %17", "%18, %19") \
  X(48, "%24, %25", "%26, %27") \
  X(64, "%32, %33", "%34, %35") \
  X(80, "%40, %41", "%42, %43") \
  X(96, "%48, %49", "%50, %51") \
  X(112, "%56, %57", "%58, %59") \
  X(128, "%64, %65", "%66, %67") \
  X(144, "%72, %73", "%74, %75") \
  X(160, "%80, %81", "%82, %83") \
  X(176, "%88, %89", "%90, %91") \
  X(192, "%96, %97", "%98, %99") \
  X(208, "%104, %105", "%106, %107") \
  X(224, "%112, %113", "%114, %115") \
  X(240, "%120, %121", "%122, %123") \
  X(256, "%128, %129", "%130, %131")
// clang-format on
