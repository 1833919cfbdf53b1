# A project outside skiptile's tree, built against the installed library.
cmake_minimum_required(VERSION 3.25)
project(layer LANGUAGES CXX)

find_package(skiptile REQUIRED)
add_executable(layer main.cpp)
target_link_libraries(layer PRIVATE skiptile::skiptile)
