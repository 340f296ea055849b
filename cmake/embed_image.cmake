# Compiles one .cu file, fails on what makes a kernel quietly slow, and writes its cuda_image as C source.
# Run with -P. Takes NVCC, FLAGS, SOURCE, TARGET, SYMBOL, OUTPUT and STRICT.
execute_process(
  COMMAND ${NVCC} ${FLAGS} -Xptxas=-v -fatbin -MD -MT ${OUTPUT} -MF ${OUTPUT}.d -o ${OUTPUT}.fatbin ${SOURCE}
  RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${OUTPUT}.ptxas.txt "${report}")
if(failed)
  message(FATAL_ERROR "${report}")
endif()

string(REGEX MATCHALL "[^\n]*\n[^\n]* [1-9][0-9]* bytes spill stores[^\n]*|[^\n]*C75(08|1[0-9])[^\n]*" slow "${report}")
if(slow)
  list(JOIN slow "\n" slow)
  if(STRICT)
    message(FATAL_ERROR "${SOURCE} spills registers or serialises wgmmas:\n${slow}")
  endif()
  message(WARNING "${SOURCE} spills registers or serialises wgmmas, and will be slow:\n${slow}")
endif()

string(REGEX MATCHALL "Compiling entry function '[a-z0-9_]+" entries "${report}")
list(REMOVE_DUPLICATES entries)
list(TRANSFORM entries REPLACE ".*'(.*)" "\"\\1\"")
list(JOIN entries ",\n    " entries)
file(SHA1 ${OUTPUT}.fatbin digest)
file(WRITE ${OUTPUT} "/* Generated from ${SOURCE}; the fatbin's SHA-1 is ${digest}. */
#include \"cuda/host/images.h\"

__asm__(\".pushsection .rodata\\n.balign 16\\n${SYMBOL}_fatbin: .incbin \\\"${OUTPUT}.fatbin\\\"\\n.popsection\");
extern const char ${SYMBOL}_fatbin[] __attribute__((visibility(\"hidden\")));

static const char *const entries[] = {
    ${entries},
    0};

const cuda_image ${SYMBOL} = {${TARGET}, ${SYMBOL}_fatbin, entries};
")
