#include <algorithm>
#include <numeric>

#include "base/names.h"
#include "bench/benchmarks.h"
#include "fulmen/select.h"

namespace fulmen {
namespace {

enum class Order : uint8_t { random, tied, ascending, descending, outlier, zeros, alike };
constexpr Names<Order, 7> kOrders = {{{{"random", Order::random},
                                       {"tied", Order::tied},
                                       {"ascending", Order::ascending},
                                       {"descending", Order::descending},
                                       {"outlier", Order::outlier},
                                       {"zeros", Order::zeros},
                                       {"alike", Order::alike}}}};
enum class Layout : uint8_t { plain, shuffled, causal, ragged };
constexpr Names<Layout, 4> kKeyLayouts = {{{{"plain", Layout::plain},
                                            {"shuffled", Layout::shuffled},
                                            {"causal", Layout::causal},
                                            {"ragged", Layout::ragged}}}};
constexpr int64_t kPageSize = 64;
constexpr float kOutlier = 100;   ///< the size of one channel of keys and queries, beside the others
constexpr float kUnlike = 1e-3F;  ///< the size of what tells keys apart that are alike

bool is_ordered(Order order) { return order == Order::tied || order == Order::ascending || order == Order::descending; }

/// Which keys each row sees, and where they lie.
struct Requests {
  Requests(const SelectCase& shape, Layout layout, std::mt19937_64& random)
      : count(layout == Layout::ragged ? shape.rows : 1), width(ceil_div(shape.keys, kPageSize)), table(count * width) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      int64_t length = shape.keys;
      if (layout == Layout::causal) length = std::max<int64_t>(shape.keys - (shape.rows - 1 - row), 0);
      if (layout == Layout::ragged) length = ceil_div(shape.keys * (row + 1), shape.rows);
      lengths.push_back(static_cast<int32_t>(length));
    }
    if (layout == Layout::ragged) std::shuffle(lengths.begin(), lengths.end(), random);
    for (int64_t request = 0; request < count; ++request) pages += ceil_div(length_of(request), kPageSize);
    std::vector<int32_t> order(pages);
    std::iota(order.begin(), order.end(), 0);
    if (layout == Layout::shuffled || layout == Layout::ragged) std::shuffle(order.begin(), order.end(), random);
    for (int64_t request = 0, next = 0; request < count; ++request) {
      const int64_t used = ceil_div(length_of(request), kPageSize);
      std::copy_n(order.begin() + next, used, table.begin() + request * width);
      next += used;
    }
  }

  [[nodiscard]] int64_t length_of(int64_t request) const { return count == 1 ? lengths.back() : lengths[request]; }

  int64_t count;
  int64_t width;
  int64_t pages = 0;
  std::vector<int32_t> table;
  std::vector<int32_t> lengths;
};

/// Ordered scores come from one key at growing sizes, under positive weights.
KeyCache make_keys(const SelectCase& shape, const Requests& requests, Order order, std::mt19937_64& random) {
  KeyCache cache(requests.pages, kPageSize, shape.dim, shape.dtype);
  const std::vector<float> pattern = normal_values(random, shape.dim);
  // Random keys are drawn from this, which takes a fraction of the time of fresh numbers.
  constexpr int64_t kPool = int64_t{1} << 16;
  const std::vector<float> pool = normal_values(random, kPool + shape.dim);
  // Small enough for the dtypes that saturate.
  const float step = std::ldexp(32.0F, -std::ilogb(shape.keys));
  std::vector<float> key(shape.dim);
  for (int64_t request = 0; request < requests.count; ++request) {
    for (int64_t position = 0; position < requests.length_of(request); ++position) {
      if (!is_ordered(order)) {
        const float* first = &pool[random() % kPool];
        std::transform(first, first + shape.dim, &pool[random() % kPool], key.begin(),
                       [](float a, float b) { return 0.6F * a + 0.8F * b; });
        if (order == Order::outlier) key[0] *= kOutlier;
        if (order == Order::zeros) std::ranges::transform(key, key.begin(), [](float value) { return value * 0; });
        if (order == Order::alike) {
          std::ranges::transform(pattern, key, key.begin(), [](float a, float b) { return a + kUnlike * b; });
        }
      } else {
        const auto rank = static_cast<float>(order == Order::ascending ? position + 1 : shape.keys - position);
        const float size = order == Order::tied ? 1 : rank * step;
        std::transform(pattern.begin(), pattern.end(), key.begin(), [=](float value) { return value * size; });
      }
      const int64_t page = requests.table[request * requests.width + position / kPageSize];
      const int64_t slot = page * kPageSize + position % kPageSize;
      cache.store({&slot, 1}, key.data());
    }
  }
  return cache;
}

void check_case(const SelectCase& shape, Layout layout) {
  key_bytes(shape.dtype, shape.dim);
  check_range("bench: heads", shape.heads, 1, kMaxHeads);
  check_range("bench: k", shape.k, 1, kMostBenchElements / shape.heads);
  const int64_t row_elements = std::max(shape.heads * shape.dim, shape.k * (shape.block_size > 0 ? shape.heads : 1));
  check_range("bench: rows", shape.rows, 1, kMostBenchElements / row_elements);
  check_range("bench: keys", shape.keys, 1,
              kMostBenchElements / shape.dim / (layout == Layout::ragged ? shape.rows : 1));
}

/// The most that the instruction which a screen issues could do.
struct Ceiling {
  Arithmetic arithmetic = Arithmetic::fp32;
  double scale = 1;
  const char* note = "";
};

/// x86's 16-bit products issue as often as its 8-bit ones, with half as many terms. Winograd's inner product gets two
/// terms from each multiplication.
Ceiling ceiling_of(std::string_view isa, const SelectCase& shape) {
  constexpr int64_t kWidestInt8 = 128;  // wider keys have several scales
  constexpr Ceiling kBytes = {.arithmetic = Arithmetic::int8};
  constexpr Ceiling kWords = {.arithmetic = Arithmetic::int8, .scale = 0.5, .note = ", halved for 16-bit products"};
  constexpr Ceiling kPairedBytes = {
      .arithmetic = Arithmetic::int8, .scale = 2, .note = ", doubled for Winograd's inner product"};
  constexpr Ceiling kPairedWords = {.arithmetic = Arithmetic::int8,
                                    .note = ", halved for 16-bit products and doubled for Winograd's"};
  const bool is_paired = isa == "avx512bf16";
  if (shape.dtype == KeyDtype::fp32 || (shape.dtype == KeyDtype::int8 && shape.dim > kWidestInt8)) return {};
  if (shape.dtype == KeyDtype::int8) return isa == "avx2" ? kWords : kBytes;
  if (shape.dtype == KeyDtype::mxfp4) return is_paired ? kPairedBytes : kBytes;
  if (shape.dtype == KeyDtype::bf16 || !isa.starts_with("avx")) return {.arithmetic = Arithmetic::bf16};
  return is_paired ? kPairedWords : kWords;
}

}  // namespace

SelectMeasurement bench_select(Context& context, const SelectCase& shape, double seconds) {
  const Order order = kOrders.parse("order of scores", shape.scores);
  const Layout layout = kKeyLayouts.parse("layout", shape.layout);
  check_case(shape, layout);

  std::mt19937_64 random(1);
  const Requests requests(shape, layout, random);
  const KeyCache cache = make_keys(shape, requests, order, random);
  std::vector<float> queries = normal_values(random, shape.rows * shape.heads * shape.dim);
  if (order == Order::outlier) {
    for (int64_t head = 0; head < shape.rows * shape.heads; ++head) queries[head * shape.dim] *= kOutlier;
  }
  std::vector<float> weights = normal_values(random, shape.rows * shape.heads);
  if (is_ordered(order)) {
    for (float& weight : weights) weight = std::abs(weight);
  }
  SelectParams params = {.queries = queries.data(),
                         .weights = shape.block_size > 0 ? nullptr : weights.data(),
                         .lengths = requests.lengths.data(),
                         .rows = shape.rows,
                         .heads = shape.heads,
                         .keys = cache.view(),
                         .table = {requests.table.data(), requests.count, requests.width},
                         .k = shape.k,
                         .block_size = shape.block_size};
  std::vector<int32_t> selected(shape.rows * params.groups() * shape.k);
  params.selected = selected.data();
  SelectParams best_only = params;
  best_only.k = 1;

  const SelectStats stats = select(context, params);
  const auto run = [&] { select(context, params); };
  const double scores = std::accumulate(requests.lengths.begin(), requests.lengths.end(), 0.0);
  double skipped = 0;  // a row with no choice to make is not scored
  for (const int32_t length : requests.lengths) {
    if (ceil_div(length, std::max<int64_t>(shape.block_size, 1)) <= shape.k) skipped += length;
  }
  const Ceiling ceiling = ceiling_of(context.kernels().isa, shape);
  const Pages& pages = cache.view().pages;
  const Workload workload = {.run = run,
                             .operations = 2 * scores * static_cast<double>(shape.heads * shape.dim),
                             .memory = {pages.data, static_cast<std::size_t>(pages.count * pages.stride)},
                             .bytes = static_cast<double>(pages.count * pages.stride),
                             .arithmetic = ceiling.arithmetic,
                             .peak_scale = ceiling.scale,
                             .peak_note = ceiling.note,
                             .issued = 1 - skipped / scores};
  SelectMeasurement result = {measure_workload(context, workload, seconds)};
  result.scratch_bytes_per_thread = context.scratch_bytes() / context.threads();
  result.top_k_share = 1 - time_ratio([&] { select(context, best_only); }, run, seconds / 2);
  result.rescored_per_row = static_cast<double>(stats.rescored) / static_cast<double>(shape.rows);
  return result;
}

}  // namespace fulmen
