# The shared and static libraries, and the files through which CMake and pkg-config find them.
include(CMakePackageConfigHelpers)

add_library(thinmat SHARED $<TARGET_OBJECTS:thinmat_images>)
target_link_libraries(thinmat PRIVATE thinmat_host)
set_target_properties(thinmat PROPERTIES PUBLIC_HEADER include/thinmat.h)
set(libraries thinmat)

# A wheel holds no symbolic links, which a versioned name needs, and is spared a second copy of the kernels.
if(NOT SKBUILD)
  set_target_properties(thinmat PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  list(APPEND libraries thinmat_static)

  # One object with its internal names made local, so that they cannot collide with a program's.
  set(objects $<TARGET_OBJECTS:thinmat_host> $<TARGET_OBJECTS:thinmat_images>)
  add_custom_command(
    OUTPUT thinmat.o
    COMMAND ${CMAKE_LINKER} -r -o thinmat.o ${objects}
    COMMAND ${CMAKE_OBJCOPY} --localize-hidden thinmat.o
    DEPENDS thinmat_host thinmat_images ${objects}
    COMMAND_EXPAND_LISTS VERBATIM)
  add_library(thinmat_static STATIC thinmat.o)
  target_link_libraries(thinmat_static INTERFACE pthread dl m)
  set_target_properties(thinmat_static PROPERTIES OUTPUT_NAME thinmat LINKER_LANGUAGE C)
endif()

foreach(library IN LISTS libraries)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/thinmat)
install(TARGETS ${libraries} EXPORT thinmat INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT thinmat NAMESPACE thinmat:: FILE thinmat-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(thinmat-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/thinmat-config-version.cmake DESTINATION ${package_folder})

# Its paths are relative to the file, so that they hold under `cmake --install --prefix`.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT thinmat.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@headers@

Name: thinmat
Description: Sparse neural-network kernels that are faster than dense
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lthinmat
Libs.private: -lpthread -ldl -lm
]])
install(FILES ${PROJECT_BINARY_DIR}/thinmat.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
