#pragma once

#include <cerrno>
#include <sstream>
#include <string>
#include <system_error>

#include "fulmen/error.h"

namespace fulmen {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);   // or a failed allocation would only cut the text short
  text.imbue(std::locale::classic());  // an embedder's locale could put commas into JSON
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

inline std::string last_error() { return std::generic_category().message(errno); }

}  // namespace fulmen
