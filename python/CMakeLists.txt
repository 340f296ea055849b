find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
                OUTPUT_VARIABLE python_headers COMMAND_ERROR_IS_FATAL ANY)
if(NOT EXISTS ${python_headers}/Python.h)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no C headers. On Debian and Ubuntu, install python3-dev.")
endif()

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(thinmat_python MODULE ${native_sources})
target_include_directories(thinmat_python SYSTEM PRIVATE ${python_headers})
target_compile_definitions(thinmat_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(thinmat_python PRIVATE thinmat_internal)
target_link_options(thinmat_python PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(thinmat_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)

if(SKBUILD)
  install(TARGETS thinmat_python DESTINATION thinmat/_backend)
else()
  # Completes the package where it lies, for use through PYTHONPATH.
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/thinmat)
  set_target_properties(thinmat_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}/_backend)
  add_custom_target(python ALL ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:thinmat-bench> ${package})
  add_dependencies(python thinmat_python thinmat-bench)
endif()
