#pragma once

// The selection contract, written down as plainly as it reads. Each call returns the row's count of NaN scores.

#include "base/sizes.h"
#include "fulmen/select.h"

namespace fulmen::reference {

int64_t select_row(const SelectParams& params, int64_t row);
int64_t top_k_row(const TopKParams& params, int64_t row);

}  // namespace fulmen::reference
