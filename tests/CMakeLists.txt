# thinmat-tests runs the same tests on any device. Labels: cpu and sim run anywhere, and gpu needs a real card.
file(GLOB test_sources CONFIGURE_DEPENDS c/*.c ../bench/support/*.c)
file(GLOB probe_sources CONFIGURE_DEPENDS c/*.cu)
thinmat_embed_cuda(probe_images test_images ${probe_sources})
add_library(test_images OBJECT ${probe_images})
target_include_directories(test_images PRIVATE ../include ../src)

add_library(sanitizers INTERFACE)
target_compile_options(sanitizers INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
target_link_options(sanitizers INTERFACE -fsanitize=address,undefined)
thinmat_add_host_code(thinmat_host_sanitized)
target_link_libraries(thinmat_host_sanitized PUBLIC sanitizers)

foreach(suffix "" _sanitized)
  string(REPLACE _ - program thinmat-tests${suffix})
  add_executable(${program} ${test_sources} $<TARGET_OBJECTS:thinmat_images> $<TARGET_OBJECTS:test_images>)
  target_include_directories(${program} PRIVATE ../bench)
  target_link_libraries(${program} PRIVATE thinmat_host${suffix})
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME cpu${suffix} COMMAND ${program} cpu)
  set_tests_properties(cpu${suffix} PROPERTIES LABELS cpu)
endforeach()

add_executable(example-linear ../examples/linear.c)
target_link_libraries(example-linear PRIVATE thinmat m)
add_test(NAME example_linear COMMAND example-linear)
set_tests_properties(example_linear PROPERTIES LABELS cpu)

add_test(NAME gpu COMMAND thinmat-tests cuda)
set_tests_properties(gpu PROPERTIES LABELS gpu)

if(cuda_major AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(sim)
endif()
