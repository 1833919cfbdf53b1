# A project outside skiptile's tree, built against the installed library.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(skiptile REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE skiptile::skiptile)
