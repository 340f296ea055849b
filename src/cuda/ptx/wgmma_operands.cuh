// Operand lists for wgmma, whose inline assembly must name every accumulator. For each width N, NAMES_N are
// their placeholders, and ACC_N(constraint) binds them. FOR_EACH_WGMMA_WIDTH gives the next four
// placeholders.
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

#define ACC_4(as, at) as(acc[at]), as(acc[(at) + 1]), as(acc[(at) + 2]), as(acc[(at) + 3])
#define ACC_8(as, at) ACC_4(as, at), ACC_4(as, (at) + 4)
#define ACC_N8(as) ACC_4(as, 0)
#define ACC_N16(as) ACC_8(as, 0)
#define ACC_N32(as) ACC_N16(as), ACC_8(as, 8)
#define ACC_N48(as) ACC_N32(as), ACC_8(as, 16)
#define ACC_N64(as) ACC_N48(as), ACC_8(as, 24)
#define ACC_N80(as) ACC_N64(as), ACC_8(as, 32)
#define ACC_N96(as) ACC_N80(as), ACC_8(as, 40)
#define ACC_N112(as) ACC_N96(as), ACC_8(as, 48)
#define ACC_N128(as) ACC_N112(as), ACC_8(as, 56)
#define ACC_N144(as) ACC_N128(as), ACC_8(as, 64)
#define ACC_N160(as) ACC_N144(as), ACC_8(as, 72)
#define ACC_N176(as) ACC_N160(as), ACC_8(as, 80)
#define ACC_N192(as) ACC_N176(as), ACC_8(as, 88)
#define ACC_N208(as) ACC_N192(as), ACC_8(as, 96)
#define ACC_N224(as) ACC_N208(as), ACC_8(as, 104)
#define ACC_N240(as) ACC_N224(as), ACC_8(as, 112)
#define ACC_N256(as) ACC_N240(as), ACC_8(as, 120)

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
