cmake_minimum_required(VERSION 3.25)
file(STRINGS include/skiptile/version.h version REGEX "^#define SKIPTILE_VERSION_")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version "." version)
project(skiptile VERSION ${version} LANGUAGES CXX)

set(SKIPTILE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
set(SKIPTILE_CUDA_ARCHITECTURES AUTO CACHE STRING
    "Targets of the kernels that run on any GPU: a list, AUTO or RELEASE")
option(SKIPTILE_ALLOW_SLOW_KERNELS "Accept an nvcc that spills or serialises a tuned kernel" OFF)
option(SKIPTILE_SHARED "Build the C++ library as a shared one" ${BUILD_SHARED_LIBS})
option(SKIPTILE_PYTHON "Build the Python package's library" OFF)
option(SKIPTILE_TESTS "Build the C++ tests" OFF)
option(SKIPTILE_WERROR "Treat warnings as errors" OFF)
option(SKIPTILE_BOUNDED_WAITS "Make GPU barrier waits trap in place of hanging" ${SKIPTILE_TESTS})
option(SKIPTILE_SANITIZE "Build with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(GNUInstallDirs)
include(cmake/CudaArchitectures.cmake)
include(cmake/FindNvcc.cmake)

# What every source of the project compiles with.
add_library(skiptile_internal INTERFACE)
target_include_directories(skiptile_internal INTERFACE include src)
target_compile_definitions(skiptile_internal INTERFACE SKIPTILE_WITH_CUDA=${SKIPTILE_WITH_CUDA}
  "$<$<COMPILE_LANGUAGE:CUDA>:SKIPTILE_BOUNDED_WAITS=$<BOOL:${SKIPTILE_BOUNDED_WAITS}>>")
target_compile_options(skiptile_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SKIPTILE_WERROR}>>:-Werror>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SKIPTILE_WERROR}>>:--Werror=all-warnings>")
target_link_libraries(skiptile_internal INTERFACE OpenMP::OpenMP_CXX)
if(SKIPTILE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(skiptile_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  target_link_options(skiptile_internal INTERFACE ${sanitizers})
endif()

# A source's name says how it is built: *_cpu.cpp once for each instruction set, *_sm90.cu for
# Hopper alone, any other *.cu for every GPU.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS src/*_cpu.cpp)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/*.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS src/*_sm90.cu)
file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
set(no_gpu_source ${PROJECT_SOURCE_DIR}/src/core/no_gpu.cpp)
list(REMOVE_ITEM host_sources ${cpu_sources} ${binding_sources} ${no_gpu_source})
list(REMOVE_ITEM cuda_sources ${hopper_sources})

# The Python package is one file, so it always takes the static library.
if(SKIPTILE_SHARED AND NOT SKIPTILE_PYTHON)
  add_library(skiptile SHARED ${host_sources})
  set_target_properties(skiptile PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  # Hides the static CUDA runtime from the program's own.
  target_link_options(skiptile PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
else()
  add_library(skiptile STATIC ${host_sources})
endif()
add_library(skiptile::skiptile ALIAS skiptile)
# The headers need C++17. A program that names no standard gets C++20.
target_compile_features(skiptile INTERFACE
  "$<IF:$<BOOL:$<TARGET_PROPERTY:CXX_STANDARD>>,cxx_std_17,cxx_std_20>")
target_include_directories(skiptile PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(skiptile PRIVATE $<BUILD_INTERFACE:skiptile_internal> OpenMP::OpenMP_CXX)

function(skiptile_add_objects name)
  add_library(skiptile_${name} OBJECT ${ARGN})
  target_link_libraries(skiptile_${name} PRIVATE skiptile_internal)
  target_sources(skiptile PRIVATE $<TARGET_OBJECTS:skiptile_${name}>)
endfunction()

# Always optimised, so that shared inline functions leave no copy with wide instructions behind.
function(skiptile_add_isa name value)
  skiptile_add_objects(${name} ${cpu_sources})
  target_compile_definitions(skiptile_${name} PRIVATE SKIPTILE_ISA=${name} SKIPTILE_ISA_VALUE=${value})
  target_compile_options(skiptile_${name} PRIVATE
    $<IF:$<BOOL:${SKIPTILE_SANITIZE}>,-O1,-O3> -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

skiptile_add_isa(baseline kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
  skiptile_add_isa(avx2 kAvx2 ${avx2_flags})
  skiptile_add_isa(avx512 kAvx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(SKIPTILE_WITH_CUDA)
  skiptile_cuda_architectures(architectures "${SKIPTILE_CUDA_ARCHITECTURES}")
  skiptile_add_objects(cuda ${cuda_sources})
  set_target_properties(skiptile_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  list(TRANSFORM architectures REPLACE "(.+)-real" "sm_\\1" OUTPUT_VARIABLE targets)
  list(TRANSFORM targets REPLACE "(.+)-virtual" "compute_\\1")
  list(JOIN targets " " targets)
  set_source_files_properties(src/cuda/runtime.cu PROPERTIES
    COMPILE_DEFINITIONS SKIPTILE_CUDA_TARGETS="${targets}")
  skiptile_add_objects(hopper ${hopper_sources})
  set_target_properties(skiptile_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  # ccache takes the short form, -gencode, for a debug flag, and then shares nothing between trees.
  target_compile_options(skiptile_hopper PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
  set(on_slow_kernel fail)
  if(SKIPTILE_ALLOW_SLOW_KERNELS)
    set(on_slow_kernel warn)
  endif()
  foreach(kernels IN ITEMS skiptile_cuda skiptile_hopper)
    target_compile_options(${kernels} PRIVATE -Xfatbin=-compress-all -Xptxas=--verbose)
    set_property(TARGET ${kernels} PROPERTY CUDA_COMPILER_LAUNCHER
      sh ${PROJECT_SOURCE_DIR}/cmake/check-kernels.sh ${on_slow_kernel}
      ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endforeach()
  target_link_libraries(skiptile PRIVATE CUDA::cudart_static)
else()
  target_sources(skiptile PRIVATE ${no_gpu_source})
endif()

include(cmake/Install.cmake)
if(SKIPTILE_PYTHON)
  include(cmake/PythonLibrary.cmake)
endif()
if(SKIPTILE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
