# The simulator is a libcuda.so.1 that the unchanged library finds through LD_LIBRARY_PATH.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)

# The twins come first on the include path, so they shadow the PTX wrappers.
function(simulate target)
  foreach(source IN LISTS ARGN)
    if(source MATCHES "\\.cu$")
      set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
    endif()
    if(source MATCHES "/sm90_[^/]*$") # these spend their time in the simulator, and -Og halves their compilation
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -Og)
    endif()
  endforeach()
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PRIVATE twins . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -fno-semantic-interposition -fvisibility-inlines-hidden)
  target_link_libraries(${target} PRIVATE sanitizers ${CMAKE_DL_LIBS})
endfunction()

file(GLOB simulator_sources CONFIGURE_DEPENDS *.cpp)
set_source_files_properties(${simulator_sources} PROPERTIES COMPILE_OPTIONS -O2)
# It touches only memory that the simulator has checked, and sanitizers would stop its loops from being vectorised.
set_source_files_properties(byte_products.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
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

# Few SMs make persistent blocks loop. Many SMs change which kernel is chosen. Each card draws its own cases.
foreach(share IN LISTS shares)
  add_simulated_test(h100_few_sms_${share} ENV THIN_SIM_SMS=8 THIN_TEST_SEED=1000
                     ARGS ${share_${share}} --kernel "!(sm80_*)")
  add_simulated_test(ada_${share} ENV THIN_SIM_CARD=ada THIN_SIM_SMS=4 THIN_SIM_SEED=3 THIN_TEST_SEED=3000
                     ARGS ${share_${share}})
endforeach()
add_simulated_test(h100 ENV THIN_SIM_SEED=2 THIN_TEST_SEED=2000 ARGS --skip "*_kernels_*")
add_simulated_test(a100 ENV THIN_SIM_CARD=a100 THIN_SIM_SEED=4 THIN_TEST_SEED=4000 ARGS --skip "*_kernels_*")
add_simulated_test(refuses_turing ENV THIN_SIM_CARD=turing EXPECT "T4 is sm_75.*needs sm_80 or later")
add_simulated_test(refuses_old_driver ENV THIN_SIM_DRIVER=11080 EXPECT "too old: it supports CUDA 11.8")

add_custom_target(sim-tests)
add_dependencies(sim-tests simulator thinmat-tests-sanitized)

# Compiles `source` against a copy of a header in which `right` has become `wrong`. The result replaces those kernels
# in the simulator, and the ordinary seam test must then fail with a message that matches `symptom`.
function(plant_fault name source header right wrong symptom)
  set(original ${PROJECT_SOURCE_DIR}/src/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(REPLACE "${right}" "${wrong}" faulty "${text}")
  if(faulty STREQUAL text)
    message(FATAL_ERROR "Cannot plant ${name}: ${header} no longer contains '${right}'")
  endif()
  string(MAKE_C_IDENTIFIER ${header} place) # or a copy of another header, from an earlier build, would shadow it
  set(folder ${PROJECT_BINARY_DIR}/planted/${name}/${place})
  file(CONFIGURE OUTPUT ${folder}/${header} CONTENT "@faulty@" @ONLY)
  simulate(${name} ${source})
  target_include_directories(${name} BEFORE PRIVATE ${folder})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE simulator)
  add_dependencies(sim-tests ${name})
  add_simulated_test(catches_${name} ENV THIN_SIM_KERNELS=$<TARGET_FILE:${name}> EXPECT "${symptom}.*0 passed, 1 failed"
                     ARGS --only linear_kernels_at_their_seams --kernel sm90_wgmma_64x64)
endfunction()

plant_fault(removed_wgmma_wait planted_tile.cu two_four/gpu/hopper/mainloop.cuh "wgmma_wait<1>()" ""
            "(metadata changed under a running wgmma|invalid 2:4 metadata|is -?nan)")
plant_fault(wrong_barrier_phase planted_tile.cu cuda/parts/pipeline.cuh "phase ^ 1" "phase" "deadlock")
plant_fault(swapped_metadata_halves ${PROJECT_SOURCE_DIR}/src/two_four/gpu/sm80_convert.cu two_four/format/convert.h
            "+ r / 8 % 2" "+ 1 - r / 8 % 2" "expected -?[0-9]")
plant_fault(off_by_one_at_a_tail planted_tile.cu two_four/gpu/hopper/epilogue.cuh "first_row + row >= p.y_columns"
            "first_row + row > p.y_columns" "(outside every allocation|no element)")
