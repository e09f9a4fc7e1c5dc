#pragma once

// The headers in this folder hold each kernel's tiling, written once over a path's vector layer (its vector.h).
// A path's source file names its namespace in FULMEN_PATH, includes this file, opens a target region, and then
// includes its layer and the tilings. Everything shared is included here, ahead of the region, so that no inline
// function that other files also use is compiled with wide instructions.

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "base/sanitizer.h"
#include "formats/key_row.h"
#include "formats/numbers.h"
#include "kernels/paths.h"
#include "kernels/simd/tables.h"

#define FULMEN_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FULMEN_BEGIN_TARGET(features) \
  FULMEN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FULMEN_END_TARGET FULMEN_PRAGMA(clang attribute pop)
#else
#define FULMEN_BEGIN_TARGET(features) FULMEN_PRAGMA(GCC push_options) FULMEN_PRAGMA(GCC target(features))
#define FULMEN_END_TARGET FULMEN_PRAGMA(GCC pop_options)
#endif

#define FULMEN_INLINE [[gnu::always_inline]] inline
#if FULMEN_ASAN
#define FULMEN_UNROLL  // instrumenting every copy would take minutes
#else
/// A tile lives in registers only if the loops over it are unrolled.
#define FULMEN_UNROLL FULMEN_PRAGMA(GCC unroll 32)
#endif
