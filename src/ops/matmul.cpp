#include "ops/matmul.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/table.h"
#include "ops/scratch.h"

namespace fulmen {
namespace {

/// Tasks start on whole cache lines of output, and whole panels.
constexpr int64_t kOutputStep = 32;
constexpr int64_t kTasksPerThread = 6;
/// For few rows. Memory idles while a task ends and the next begins, and a late thread leaves it to the others.
constexpr int64_t kStreamsPerThread = 2;
constexpr int64_t kMostStreamedRows = 4;

/// How one product is cut: `columns` tasks across its outputs for each block of rows.
struct Grid {
  int64_t first_task;
  int64_t rows;
  int64_t outputs;
  int64_t columns;
};

void check_shapes(const Product& product) {
  const WeightMatrix& weights = *product.weights;
  const Tensor& along_rows = product.transposed ? product.input : product.output;
  const Tensor& along_columns = product.transposed ? product.output : product.input;
  if (along_columns.width != weights.columns || weights.columns < 1 || product.first < 0 ||
      product.first + along_rows.width > weights.rows || product.input.rows != product.output.rows) {
    fail("multiply: a [", weights.rows, ", ", weights.columns, "] matrix from row ", product.first, " cannot take [",
         product.input.rows, ", ", product.input.width, "] to [", product.output.rows, ", ", product.output.width, "]");
  }
  const WeightFormat& format = format_of(weights.type);
  if (has_scale_tensor(weights.type) &&
      (weights.block_rows < 1 || weights.block_columns < 1 ||
       (weights.block_columns % 16 != 0 && weights.block_columns < weights.columns))) {
    fail("multiply: the ", format.name, " blocks are [", weights.block_rows, ", ", weights.block_columns,
         "]; their width must be a multiple of 16 or cover all ", weights.columns, " columns");
  }
  if (const int64_t run = std::max<int64_t>(format.columns, CodedRun::kColumns);
      is_coded(weights.type) && weights.columns % run != 0) {
    fail("multiply: a row of ", format.name, " has ", weights.columns, " columns; it must have a multiple of ", run);
  }
}

}  // namespace

int64_t matmul_scratch_bytes(int threads) { return threads * kMatmulScratch * 4; }

void multiply(Context& context, std::span<const Product> products, Rounding allowed) {
  const ModelOps& ops = *context.kernels().model;
  const auto is_int8 = [&](const Product& product) {
    return allowed.int8 && ops.matmul_int8 != nullptr && is_coded(product.weights->type) && !product.transposed;
  };
  // Another worker must round the same rows again, so int8 products are cut across their outputs as little as can be.
  int64_t work = 0;
  int64_t most_rows = 0;
  for (const Product& product : products) {
    check_shapes(product);
    const int64_t rows = is_int8(product) ? product.input.rows : std::min(product.input.rows, kMostTaskRows);
    work += rows * product.input.width * product.output.width;
    most_rows = std::max(most_rows, rows);
  }
  const int64_t share =
      ceil_div(work, (most_rows > kMostStreamedRows ? kTasksPerThread : kStreamsPerThread) * context.threads());

  std::vector<Grid> grids;
  grids.reserve(products.size());
  int64_t tasks = 0;
  for (const Product& product : products) {
    const int64_t count = product.input.rows;
    const int64_t most = is_int8(product) ? kMostInt8Rows : kMostTaskRows;
    const int64_t rows =
        count <= most ? std::max<int64_t>(count, 1) : round_up(ceil_div(count, ceil_div(count, most)), 6);
    const int64_t outputs =
        product.transposed ? product.output.width : round_up(share / (rows * product.input.width) + 1, kOutputStep);
    grids.push_back({tasks, rows, outputs, ceil_div(product.output.width, outputs)});
    tasks += ceil_div(count, rows) * grids.back().columns;
  }

  auto* scratch = reinterpret_cast<float*>(context.scratch(matmul_scratch_bytes(context.threads())));
  std::vector<int64_t> last_rows(context.threads(), -1);  // of each worker, as the number of their first task
  context.executor().run(tasks, [&](int64_t index, int worker) {
    const auto grid = std::prev(std::partition_point(
        grids.begin(), grids.end(), [&](const Grid& candidate) { return candidate.first_task <= index; }));
    const Product& product = products[grid - grids.begin()];
    const int64_t row = (index - grid->first_task) / grid->columns * grid->rows;
    const int64_t output = (index - grid->first_task) % grid->columns * grid->outputs;
    const int64_t own_rows = index - (index - grid->first_task) % grid->columns;
    const MatmulTask task = {
        .weights = product.weights,
        .first = product.first + output,
        .count = product.transposed ? product.input.width : std::min(grid->outputs, product.output.width - output),
        .input = product.input.row(row),
        .input_stride = product.input.stride,
        .output = product.output.row(row) + output,
        .output_stride = product.output.stride,
        .rows = std::min(grid->rows, product.input.rows - row),
        .scratch = scratch + worker * kMatmulScratch,
        .repeats = std::exchange(last_rows[worker], own_rows) == own_rows};
    if (is_int8(product) && ops.matmul_int8(task)) return;
    const auto narrow = product.transposed ? ops.matmul_transposed_bf16 : ops.matmul_bf16;
    if (allowed.bf16 && narrow != nullptr && narrow(task)) return;
    (product.transposed ? ops.matmul_transposed : ops.matmul)(task);
  });
}

}  // namespace fulmen
