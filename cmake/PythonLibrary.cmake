# The shared library that the Python package loads. It uses TVM-FFI's C ABI alone, whose symbols are
# in the process once tvm_ffi is imported, so it links to neither Python nor PyTorch.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(skiptile_ffi MODULE ${binding_sources})
target_include_directories(skiptile_ffi SYSTEM PRIVATE ${tvm_ffi_folder}/include)
target_link_libraries(skiptile_ffi PRIVATE skiptile skiptile_internal)
# Hides the static CUDA runtime from PyTorch's own.
target_link_options(skiptile_ffi PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/bindings/exports.map)
install(TARGETS skiptile_ffi LIBRARY DESTINATION skiptile COMPONENT python)
