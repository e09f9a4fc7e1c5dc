#pragma once

// The hard inputs that a user's function is given. docs/kernels.md says what each is for.

#include "check/case.h"

namespace fulmen::check {

std::vector<Case> top_k_suite(const FixedSizes& fixed, uint64_t seed);
std::vector<Case> select_suite(KeyDtype dtype, const FixedSizes& fixed, uint64_t seed);

}  // namespace fulmen::check
