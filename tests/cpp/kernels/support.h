#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "check/hard_data.h"
#include "fulmen/context.h"
#include "fulmen/dtype.h"
#include "kernels/table.h"

namespace fulmen::emulated {
const KernelSet& kernel_set();
/// Winograd's, which the set does not use; null for a dtype that has none.
const Screen* other_screen(KeyDtype dtype);
/// Likewise, those with a bf16 dot product.
const BestScreen* other_best_screen(KeyDtype dtype);
}  // namespace fulmen::emulated

namespace fulmen::test {

using check::Data;
using check::Floats;
using check::Ints;
using check::Queries;
using check::Random;
using Bytes = std::vector<uint8_t>;

/// Of the keys, where a test does not vary it.
inline constexpr int64_t kDim = 32;
inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr KeyDtype kKeyDtypes[] = {KeyDtype::fp8,  KeyDtype::mxfp4, KeyDtype::nvfp4, KeyDtype::fp8_unscaled,
                                          KeyDtype::int8, KeyDtype::bf16,  KeyDtype::fp32};
inline constexpr int kKeyDtypeCount = std::size(kKeyDtypes);
inline constexpr std::span kQuantisedKeyDtypes = std::span(kKeyDtypes).first<5>();
inline constexpr KvDtype kKvDtypes[] = {KvDtype::bf16, KvDtype::fp32, KvDtype::fp8, KvDtype::fp8_ds_mla,
                                        KvDtype::fp8_ds_v4};

inline std::byte* raw(Bytes& bytes) { return reinterpret_cast<std::byte*>(bytes.data()); }

/// An output array of 32-bit values between guard words.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count) : all_(count + 2 * kGuard, kMark) {}

  T* data() { return all_.data() + kGuard; }

  /// Fails the test if a guard has changed.
  [[nodiscard]] std::vector<T> values() const {
    const auto intact =
        std::count(all_.begin(), all_.begin() + kGuard, kMark) + std::count(all_.end() - kGuard, all_.end(), kMark);
    EXPECT_EQ(intact, 2 * kGuard) << "a write outside the output";
    return {all_.begin() + kGuard, all_.end() - kGuard};
  }

  static constexpr T kMark = -7777777;

 private:
  static constexpr int64_t kGuard = 64;
  std::vector<T> all_;
};

/// The kernel table's rows, and the emulated path.
std::vector<KernelTableRow> all_paths();
std::string path_name(const testing::TestParamInfo<KernelTableRow>& info);

/// A test that runs once on each path, and is skipped on those that this CPU lacks.
class PathTest : public testing::TestWithParam<KernelTableRow> {
 protected:
  void SetUp() override;
  /// Fails the test unless the context runs this path.
  static Context make_context(int threads = 1);
};

#define FULMEN_PATH_SUITE(Suite)                                           \
  using Suite = PathTest; /* NOLINT(bugprone-macro-parentheses): a name */ \
  INSTANTIATE_TEST_SUITE_P(Paths, Suite, testing::ValuesIn(all_paths()), path_name)

/// Whether `call` throws an Error that holds every one of `words`.
testing::AssertionResult fails_naming(FunctionRef<void()> call, std::initializer_list<std::string_view> words);
/// These name the first difference.
testing::AssertionResult same_positions(std::span<const int32_t> actual, std::span<const int32_t> expected);
testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected);

/// first .. last, both included.
Ints sequence(int32_t first, int32_t last);
Ints joined(Ints first, const Ints& second);

}  // namespace fulmen::test

namespace fulmen {
inline void PrintTo(const KernelTableRow& row, std::ostream* out) { *out << row.isa; }
}  // namespace fulmen
