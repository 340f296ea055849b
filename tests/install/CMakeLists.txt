# A project outside thinmat, which knows it only as an installed package.
cmake_minimum_required(VERSION 3.22)
project(outsider C)
find_package(thinmat 0.1 REQUIRED)

add_executable(shared ../../examples/linear.c)
target_link_libraries(shared PRIVATE thinmat::thinmat m)

add_executable(static ../../examples/linear.c)
target_link_libraries(static PRIVATE thinmat::thinmat_static)
