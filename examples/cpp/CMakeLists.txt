# A project outside skiptile's tree, built against the installed library.
cmake_minimum_required(VERSION 3.25)
project(layer LANGUAGES CXX)

find_package(skiptile REQUIRED)
add_executable(layer main.cpp)
target_link_libraries(layer PRIVATE skiptile::skiptile)

if(skiptile_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(gpu_attention gpu_attention.cpp)
  set_target_properties(gpu_attention PROPERTIES CXX_STANDARD 17)
  target_link_libraries(gpu_attention PRIVATE skiptile::skiptile CUDA::cudart_static)
endif()
