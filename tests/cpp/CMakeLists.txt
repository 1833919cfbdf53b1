find_package(GTest QUIET)
if(NOT TARGET GTest::gtest_main)
  message(FATAL_ERROR "The C++ tests need GoogleTest; on Debian and Ubuntu install libgtest-dev.")
endif()

function(skiptile_add_tests name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE skiptile skiptile_internal GTest::gtest_main)
  # The tests' own code needs no speed, and optimising it would double their build time.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

file(GLOB host_tests CONFIGURE_DEPENDS support.cpp topk/topk_batch.cpp */*_test.cpp)
list(FILTER host_tests EXCLUDE REGEX cxx17)
skiptile_add_tests(skiptile_tests ${host_tests})

skiptile_add_tests(skiptile_cxx17_tests core/cxx17_test.cpp)
set_target_properties(skiptile_cxx17_tests PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_compile_options(skiptile_cxx17_tests PRIVATE -pedantic-errors)

# The example as it was released. It is never edited.
add_executable(example_421133d released/example_421133d.cpp)
target_link_libraries(example_421133d PRIVATE skiptile)
if(SKIPTILE_SANITIZE)
  target_link_options(example_421133d PRIVATE ${sanitizers})
endif()
add_test(NAME example_421133d COMMAND example_421133d)

file(GLOB gpu_tests CONFIGURE_DEPENDS */*_test.cu)
if(SKIPTILE_WITH_CUDA AND gpu_tests)
  skiptile_add_tests(skiptile_gpu_tests ${gpu_tests})
  target_link_libraries(skiptile_gpu_tests PRIVATE CUDA::cudart_static)
  set_target_properties(skiptile_gpu_tests PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(skiptile_gpu_tests PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
endif()
