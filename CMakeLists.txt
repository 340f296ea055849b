cmake_minimum_required(VERSION 3.22...3.31)

file(STRINGS include/thinmat.h version_line REGEX "define THIN_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(thinmat VERSION ${version} LANGUAGES C)

option(THINMAT_TESTS "Build the tests, the simulator and the examples" OFF)
option(THINMAT_PYTHON "Build the Python module" OFF)
option(THINMAT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
add_compile_options(-Wall -Wextra $<$<COMPILE_LANGUAGE:C>:-Wshadow> $<$<BOOL:${THINMAT_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
if(SKBUILD) # in a wheel, the package's folder is the prefix
  set(CMAKE_INSTALL_INCLUDEDIR thinmat/include)
  set(CMAKE_INSTALL_LIBDIR thinmat/lib)
endif()
include(GNUInstallDirs)
include(cmake/cuda.cmake)
include(cmake/vector.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/*.cu)

thinmat_embed_cuda(image_sources cuda_images ${kernel_sources})
add_library(thinmat_images OBJECT ${image_sources})
target_include_directories(thinmat_images PRIVATE include src)

# The library's host code. The tests build it again, with sanitizers.
function(thinmat_add_host_code name)
  add_library(${name} OBJECT)
  thinmat_add_sources(${name} ${library_sources})
  target_compile_definitions(${name} PRIVATE CUDA_BUILD_VERSION=${cuda_version})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
endfunction()
thinmat_add_host_code(thinmat_host)

# For programs of this project, which may use internal headers.
add_library(thinmat_internal STATIC $<TARGET_OBJECTS:thinmat_images>)
target_link_libraries(thinmat_internal PUBLIC thinmat_host)

include(cmake/libraries.cmake)

if(NOT SKBUILD)
  # For scripts/fit_costs.py: the host code once more, with its cost terms as variables.
  thinmat_add_host_code(thinmat_fitting)
  set_target_properties(thinmat_fitting PROPERTIES EXCLUDE_FROM_ALL ON)
  target_compile_definitions(thinmat_fitting PRIVATE THINMAT_FITTING)
  target_compile_options(thinmat_fitting PRIVATE -O0)
  add_library(thinmat-estimate MODULE EXCLUDE_FROM_ALL scripts/estimate.c $<TARGET_OBJECTS:thinmat_images>)
  target_link_libraries(thinmat-estimate PRIVATE thinmat_fitting)
endif()

add_subdirectory(bench)
if(THINMAT_PYTHON)
  add_subdirectory(python)
endif()
if(THINMAT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
