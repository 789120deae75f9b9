// Files under /proc and /sys, which a container may lack or hide.
#pragma once

#include <cerrno>
#include <filesystem>
#include <fstream>

#include "base/checks.hpp"

namespace tokenferry {

/// Throws if `number` is a want of descriptors. A rank that took it for a missing file would see another
/// machine than its peers do.
inline void require_descriptor(const std::filesystem::path& path, int number) {
  if (number == EMFILE || number == ENFILE) throw_errno(text("read ", path.string()).c_str(), number);
}

/// Reads from the result fail if the system has no such file.
inline std::ifstream open_system_file(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) require_descriptor(path, errno);
  return file;
}

}  // namespace tokenferry
