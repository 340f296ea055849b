# The simulator is a libcuda.so.1 that the unchanged library finds through LD_LIBRARY_PATH.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)

# The twins come first on the include path, so they shadow the PTX wrappers.
function(simulate target)
  foreach(source IN LISTS ARGN)
    if(source MATCHES "\\.cu$")
      set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
    endif()
  endforeach()
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PRIVATE twins . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -fno-semantic-interposition -fvisibility-inlines-hidden)
  target_link_libraries(${target} PRIVATE sanitizers ${CMAKE_DL_LIBS})
endfunction()

file(GLOB simulator_sources CONFIGURE_DEPENDS *.cpp)
set_source_files_properties(${simulator_sources} PROPERTIES COMPILE_OPTIONS -O2)
simulate(simulator ${simulator_sources} ${kernel_sources} ${probe_sources})
set_target_properties(simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)

# add_simulated_test(name ENV settings... ARGS arguments... [EXPECT regex])
function(add_simulated_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" EXPECT "ENV;ARGS")
  add_test(NAME sim_${name} COMMAND thinmat-tests-sanitized cuda ${test_ARGS})
  set_tests_properties(sim_${name} PROPERTIES LABELS sim PASS_REGULAR_EXPRESSION "${test_EXPECT}" ENVIRONMENT
                       "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim;ASAN_OPTIONS=detect_stack_use_after_return=0;${test_ENV}")
  if(NOT test_EXPECT)
    set_property(TEST sim_${name} PROPERTY PASS_REGULAR_EXPRESSION)
  endif()
endfunction()

# Few SMs make persistent blocks loop. Many SMs change which kernel is chosen.
add_simulated_test(h100_few_sms ENV THIN_SIM_SMS=8 ARGS --kernel "!(sm80_*)")
add_simulated_test(h100 ENV THIN_SIM_SEED=2 ARGS --skip "*_kernels_*")
add_simulated_test(ada ENV THIN_SIM_CARD=ada THIN_SIM_SMS=4 THIN_SIM_SEED=3)
add_simulated_test(a100 ENV THIN_SIM_CARD=a100 THIN_SIM_SEED=4 ARGS --skip "*_kernels_*")
add_simulated_test(refuses_turing ENV THIN_SIM_CARD=turing EXPECT "T4 is sm_75.*needs sm_80 or later")
add_simulated_test(refuses_old_driver ENV THIN_SIM_DRIVER=11080 EXPECT "too old: it supports CUDA 11.8")
