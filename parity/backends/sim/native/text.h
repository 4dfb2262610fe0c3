// Reading the lists that configure the device.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace sim {

using Names = std::vector<std::string>;

[[noreturn]] inline void Fail(const std::string& message) { throw std::invalid_argument("sim: " + message); }

inline std::string Setting(const char* name, const char* otherwise = "") {
  const char* value = getenv(name);
  return value && *value ? value : otherwise;
}

// The parts between separators, without surrounding spaces and without the empty ones.
inline Names Split(const std::string& text, char separator) {
  Names parts;
  for (size_t start = 0, end; start <= text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    const size_t first = text.find_first_not_of(' ', start);
    if (first < end) parts.push_back(text.substr(first, text.find_last_not_of(' ', end - 1) + 1 - first));
  }
  return parts;
}

inline std::string Join(const Names& names) {
  std::string text;
  for (const auto& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

inline int IndexOf(const Names& names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? -1 : found - names.begin();
}

// Whether `word` is among the space-separated `words`.
inline bool OneOf(const std::string& word, const std::string& words) {
  return (" " + words + " ").find(" " + word + " ") != std::string::npos;
}

inline double ParseNumber(const std::string& text, const std::string& what) {
  char* end;
  const double value = strtod(text.c_str(), &end);
  if (text.empty() || *end) Fail(what + " must be a number, not '" + text + "'");
  return value;
}

}  // namespace sim
