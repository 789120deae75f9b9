# Installs the C++ library for find_package(tokenferry).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tokenferry)
install(TARGETS tokenferry EXPORT tokenferry-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT tokenferry-targets NAMESPACE tokenferry:: DESTINATION ${package_dir})

get_target_property(library_type tokenferry TYPE)
configure_package_config_file(cmake/tokenferry-config.cmake.in tokenferry-config.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(tokenferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tokenferry-config.cmake ${PROJECT_BINARY_DIR}/tokenferry-config-version.cmake
  DESTINATION ${package_dir})
