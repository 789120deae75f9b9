// Files under /proc and /sys, which a container may lack or hide.
#pragma once

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/checks.hpp"

namespace tokenferry {

/// Throws if `error` is a want of descriptors. A rank that took it for a missing file would see another
/// machine than its peers do.
inline void require_descriptor(const std::filesystem::path& path, const std::error_code& error) {
  if (error == std::errc::too_many_files_open || error == std::errc::too_many_files_open_in_system)
    throw Error(ErrorCode::kSystem, text("could not read ", path.string(), ": ", error.message()));
}

/// Reads from the result fail if the system has no such file.
inline std::ifstream open_system_file(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) require_descriptor(path, {errno, std::generic_category()});
  return file;
}

}  // namespace tokenferry
