#include "support.h"

#include <bit>
#include <numeric>

#include "fulmen/error.h"

namespace fulmen::test {

uint64_t Random::bits() {
  uint64_t z = state_ += 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27) * 0x94D049BB133111EBU;
  return z ^ z >> 31;
}

float Random::normal() {
  const uint64_t word = bits();
  const auto sum = static_cast<float>((word & 0x1FFFFF) + (word >> 21 & 0x1FFFFF) + (word >> 43));
  return (sum - 0x1.8p21F) * 1.0000001F * 0x1p-20F;  // the odd factor fills the low mantissa bits
}

Floats Random::normals(int64_t count) {
  Floats values(count);
  for (float& value : values) value = normal();
  return values;
}

Ints Random::permutation(int64_t count) {
  Ints order = sequence(0, static_cast<int32_t>(count - 1));
  for (int64_t i = count; i > 1; --i) std::swap(order[i - 1], order[bits() % i]);
  return order;
}

std::vector<KernelTableRow> all_paths() {
  std::vector<KernelTableRow> paths(kernel_table().begin(), kernel_table().end());
  paths.push_back({"emulated", true, emulated::kernel_set});
  return paths;
}

std::string path_name(const testing::TestParamInfo<KernelTableRow>& info) { return std::string(info.param.isa); }

void PathTest::SetUp() {
  if (!GetParam().runs_here) GTEST_SKIP() << "this CPU cannot run " << GetParam().isa;
}

Context PathTest::make_context(int threads) {
  const KernelTableRow& path = GetParam();
  Context context =
      path.isa == "emulated" ? Context(make_thread_pool(threads), path.load()) : Context(threads, path.isa);
  EXPECT_EQ(context.isa(), path.isa);
  return context;
}

testing::AssertionResult fails_naming(FunctionRef<void()> call, std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    for (const std::string_view word : words) {
      if (message.find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << word << "' is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "there was no error";
}

namespace {

template <class T>
testing::AssertionResult same_words(std::span<const T> actual, std::span<const T> expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values instead of " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual[i]) != std::bit_cast<uint32_t>(expected[i])) {
      return testing::AssertionFailure() << "entry " << i << " is " << actual[i] << " instead of " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult same_positions(std::span<const int32_t> actual, std::span<const int32_t> expected) {
  return same_words(actual, expected);
}

testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected) {
  return same_words(actual, expected);
}

Ints sequence(int32_t first, int32_t last) {
  Ints values(last - first + 1);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace fulmen::test
