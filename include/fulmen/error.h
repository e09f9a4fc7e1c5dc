#pragma once

#include <stdexcept>

namespace fulmen {

/// Bad input or an unmet limit. The message names the value and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fulmen
