# thinmat-tests runs the same tests on any device. Labels: cpu and sim run anywhere, and gpu needs a real card.
file(GLOB test_sources CONFIGURE_DEPENDS c/*.c fuzz/*.c ../reference/*.c)
file(GLOB probe_sources CONFIGURE_DEPENDS c/*.cu)
thinmat_embed_cuda(probe_images test_images ${probe_sources})
add_library(test_images OBJECT ${probe_images})
target_include_directories(test_images PRIVATE ../include ../src)

function(add_test_program program host)
  add_executable(${program} ${test_sources} $<TARGET_OBJECTS:thinmat_images> $<TARGET_OBJECTS:test_images>)
  target_include_directories(${program} PRIVATE ..)
  target_link_libraries(${program} PRIVATE ${host})
  target_link_options(${program} PRIVATE LINKER:--wrap=calloc,--wrap=realloc,--wrap=pthread_create) # test_stress.c
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

function(add_sanitized_program program options sanitizers)
  add_library(${options} INTERFACE)
  target_compile_options(${options} INTERFACE -fsanitize=${sanitizers} -fno-sanitize-recover=all -g1 -O1)
  # Without forced inlining, the SIMD kernels compile ten times as fast, and their tests take no longer.
  target_compile_definitions(${options} INTERFACE $<$<COMPILE_LANGUAGE:C>:always_inline=>)
  target_link_options(${options} INTERFACE -fsanitize=${sanitizers})
  thinmat_add_host_code(${program}-host)
  target_link_libraries(${program}-host PUBLIC ${options})
  add_test_program(${program} ${program}-host)
endfunction()

function(add_cpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS cpu)
endfunction()

add_test_program(thinmat-tests thinmat_host)
if(CMAKE_CROSSCOMPILING) # an emulator takes minutes over the long ones
  add_cpu_test(cpu thinmat-tests cpu --skip "*@(million|random|2_to_the_31|every_tile)*")
  return()
endif()
add_cpu_test(cpu thinmat-tests cpu)

add_sanitized_program(thinmat-tests-sanitized sanitizers address,undefined)
add_cpu_test(cpu_sanitized thinmat-tests-sanitized cpu)

if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  add_executable(thinmat-fuzz EXCLUDE_FROM_ALL fuzz/validators.c $<TARGET_OBJECTS:thinmat_images>)
  target_link_libraries(thinmat-fuzz PRIVATE thinmat-tests-sanitized-host)
  target_link_options(thinmat-fuzz PRIVATE -fsanitize=fuzzer)
endif()

# TSan cannot place its shadow memory under the address randomisation of newer kernels.
add_sanitized_program(thinmat-tests-threads thread_sanitizer thread)
add_cpu_test(cpu_threads setarch -R $<TARGET_FILE:thinmat-tests-threads> cpu --copies 2 --only "*@(random|at_once)*")

add_cpu_test(install ${CMAKE_CURRENT_SOURCE_DIR}/install/check.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
add_dependencies(thinmat-tests-sanitized thinmat-estimate)
add_cpu_test(fit_costs ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/check_fit_costs.py $<TARGET_FILE:thinmat-estimate>)

# nvcc's wheels have no cuobjdump.
get_filename_component(toolkit "${THINMAT_NVCC}" DIRECTORY)
find_program(THINMAT_CUOBJDUMP cuobjdump PATHS ${toolkit} NO_DEFAULT_PATH)
if(cuda_version AND THINMAT_CUOBJDUMP)
  set(images ${image_sources})
  list(FILTER images INCLUDE REGEX "_sm90_[^/]*$")
  list(TRANSFORM images APPEND .fatbin)
  add_test(NAME wgmma_registers COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/check_wgmma.py ${THINMAT_CUOBJDUMP} ${images})
  set_tests_properties(wgmma_registers PROPERTIES LABELS "cpu;gpu" ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${toolkit})
endif()

add_executable(example-linear ../examples/linear.c)
target_link_libraries(example-linear PRIVATE thinmat m)
add_cpu_test(example_linear example-linear)

# The wheel of OpenBLAS has LAPACKE in it, which a system's copy may lack.
if(EXISTS "$ENV{THINMAT_OPENBLAS}")
  set(OPENBLAS_LIBRARY $ENV{THINMAT_OPENBLAS} CACHE FILEPATH "" FORCE)
endif()
if(OPENBLAS_LIBRARY MATCHES "scipy_openblas")
  add_executable(example-sparsegpt ../examples/sparsegpt.c)
  target_compile_definitions(example-sparsegpt PRIVATE BLAS_PREFIX=scipy_)
  target_link_libraries(example-sparsegpt PRIVATE thinmat ${OPENBLAS_LIBRARY} m)
  add_cpu_test(example_sparsegpt example-sparsegpt)
endif()

# Shares of the tests that take about equally long, so that ctest can run them side by side.
set(shares linear eight_bit gather block attention rest)
set(share_linear --only "linear*")
set(share_eight_bit --only "@(w8|eight_bit)*")
set(share_gather --only "gather*")
set(share_block --only "block*")
set(share_attention --only "attention*")
set(share_rest --only "!(@(linear|w8|eight_bit|gather|block|attention)*)")

foreach(share IN LISTS shares)
  add_test(NAME gpu_${share} COMMAND thinmat-tests cuda ${share_${share}})
  set_tests_properties(gpu_${share} PROPERTIES LABELS gpu)
endforeach()
add_test(NAME gpu_threads COMMAND thinmat-tests cuda --copies 4 --only "*random*")
set_tests_properties(gpu_threads PROPERTIES LABELS gpu)

if(cuda_version AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(sim)
endif()
