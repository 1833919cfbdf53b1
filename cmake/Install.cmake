# The C++ library, for find_package(skiptile).
include(CMakePackageConfigHelpers)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/skiptile)
get_target_property(library_type skiptile TYPE)
configure_package_config_file(cmake/skiptileConfig.cmake.in skiptileConfig.cmake
  INSTALL_DESTINATION ${config_folder})
write_basic_package_version_file(skiptileConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS skiptile EXPORT skiptileTargets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT skiptileTargets NAMESPACE skiptile:: DESTINATION ${config_folder})
install(FILES ${PROJECT_BINARY_DIR}/skiptileConfig.cmake
              ${PROJECT_BINARY_DIR}/skiptileConfigVersion.cmake
        DESTINATION ${config_folder})
